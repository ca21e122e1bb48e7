//! What a plugin tells the host: descriptions and callbacks.

use core::ffi::c_void;

use crate::{AttrValue, Call, DataType, Device, NamedAttr, Node, Status, Str, Tensor};

/// A plugin's instance in one engine.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Plugin {
    /// The size of this struct.
    pub size: u64,
    /// The major version of the ABI that the plugin was built with.
    pub abi_major: u32,
    /// The minor version of the ABI that the plugin was built with.
    pub abi_minor: u32,
    /// Features that the host must understand. None is defined yet.
    pub flags: u32,
    /// Features that the host may ignore. None is defined yet.
    pub hints: u32,
    /// The name that messages use.
    pub name: Str,
    /// The plugin's own version, in any form.
    pub version: Str,
    /// Passed to `shutdown`.
    pub context: *mut c_void,
    /// Optional. If `describe_plugin` succeeded, called exactly once, after every other callback
    /// of this instance, also when loading fails later. If the engine was dropped with work still
    /// running, that can be inside the last `complete`.
    pub shutdown: Option<unsafe extern "C" fn(context: *mut c_void) -> *mut Status>,
}

/// A node may omit this input or output.
pub const PORT_OPTIONAL: u32 = 1;
/// The last input or output stands for one or more; if also optional, for any number.
pub const PORT_VARIADIC: u32 = 2;
/// The tensor is in host memory even for a CUDA kernel.
pub const PORT_HOST: u32 = 4;
/// The kernel changes this input in place, and later nodes see the change. The host hands over a
/// copy unless the storage is unshared and the engine's own.
pub const PORT_MUTATED: u32 = 8;
/// The kernel reads only the type and shape of this input, so its data may be null. It cannot also
/// be mutated.
pub const PORT_SHAPE_ONLY: u32 = 16;

/// The kernel accepts strides on this input.
pub const PORT_HINT_STRIDED: u32 = 1;
/// This output may take over an input's buffer. Without it, `output_reuse` never succeeds.
pub const PORT_HINT_REUSES_INPUT: u32 = 2;
/// This output may be an input, or a view of one.
pub const PORT_HINT_VIEW: u32 = 4;
/// An output of this input's type holds only copies of the elements of inputs with this hint, and
/// their values do not decide which. The host can then follow shapes through a pure operator.
pub const PORT_HINT_COPIED: u32 = 8;

/// An input or output of an operator. The host checks types and ranks before a kernel sees them.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Port {
    /// The size of this struct.
    pub size: u64,
    /// The name that pipelines use.
    pub name: Str,
    /// What it means.
    pub doc: Str,
    /// Port flags.
    pub flags: u32,
    /// Port hints.
    pub hints: u32,
    /// The allowed element types.
    pub types: *const DataType,
    /// How many. 0 allows every type but containers and narrow types, and the latter too for an
    /// input that is shape only or has the copied hint.
    pub num_types: u64,
    /// Bit r allows rank r; 0 allows every rank.
    pub ranks: u64,
}

/// A node must set this attribute.
pub const ATTRIBUTE_REQUIRED: u32 = 1;

/// The string is usually a file's content, so a file's name in its place is a mistake.
pub const ATTRIBUTE_HINT_FILE: u64 = 1;

/// An attribute of an operator. The host refuses a node that sets an undeclared one, unless the
/// operator has open attributes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Attribute {
    /// The size of this struct.
    pub size: u64,
    /// The name.
    pub name: Str,
    /// What it means.
    pub doc: Str,
    /// One of the attribute kinds.
    pub kind: u32,
    /// Attribute flags.
    pub flags: u32,
    /// The value for a node that does not set it, or zeros for none.
    pub default_value: AttrValue,
    /// Since 1.1. Attribute hints.
    pub hints: u64,
}

/// A call of an operator, for checking the plugin. The host copies it, tensors included.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Example {
    /// The size of this struct.
    pub size: u64,
    /// The attributes.
    pub attrs: *const NamedAttr,
    /// How many.
    pub num_attrs: u64,
    /// The inputs, in host memory.
    pub inputs: *const Tensor,
    /// How many.
    pub num_inputs: u64,
    /// The expected outputs, in host memory.
    pub outputs: *const Tensor,
    /// How many; 0 leaves them unstated.
    pub num_outputs: u64,
    /// 0, or the kind of error that the call ends with.
    pub failure: i64,
}

/// What `infer` and `create` know of a node. All of it, also the data of constants and attributes,
/// lives only until the callback returns: copy what runs will need.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NodeArgs {
    /// The size of this struct.
    pub size: u64,
    /// The version of the operator's domain that the graph asks for.
    pub opset: i64,
    /// Where the kernel will run.
    pub device: Device,
    /// One value for each declared attribute, in their order, with defaults filled in.
    pub attrs: *const AttrValue,
    /// How many.
    pub num_attrs: u64,
    /// What is known of the inputs. Constants have their data, in host memory.
    pub inputs: *const Tensor,
    /// How many. Optional inputs at the end may be left out.
    pub num_inputs: u64,
    /// How many outputs the node has. Optional outputs at the end may be left out.
    pub num_outputs: u64,
    /// Since 1.1. For an operator with open attributes: those that it has not declared, in the kinds
    /// that the graph gives them. An empty list is one of integers.
    pub other_attrs: *const NamedAttr,
    /// Since 1.1. How many.
    pub num_other_attrs: u64,
    /// Since 1.1. The node's name, for messages.
    pub name: Str,
}

/// What `run` receives. It lives as long as the call handle, as do the inputs, and any thread may
/// read it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RunArgs {
    /// The size of this struct.
    pub size: u64,
    /// What `create` made. Concurrent calls and all clones of a predictor share it.
    pub instance: *mut c_void,
    /// What `state_new` made, or null. No other call uses it until this one ends.
    pub state: *mut c_void,
    /// The inputs. Only those declared as mutated may be written.
    pub inputs: *const Tensor,
    /// How many. Optional inputs at the end may be left out.
    pub num_inputs: u64,
    /// How many outputs the call must set.
    pub num_outputs: u64,
}

/// The kernel has no mutable state.
pub const STATE_NONE: u32 = 0;
/// There is one state for each concurrent call, such as a connection, so that calls overlap.
pub const STATE_POOLED: u32 = 1;
/// There is one state for each clone of a predictor, and its calls come in push order.
pub const STATE_ORDERED: u32 = 2;

/// An operator's implementation for one kind of device. Only `run` is required.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    /// The size of this struct.
    pub size: u64,
    /// One of the device constants. A kernel for a device that the host does not know is ignored.
    pub device: i32,
    /// One of the state constants.
    pub state: u32,
    /// Passed to every callback of this kernel.
    pub context: *mut c_void,
    /// Prepares a node, once, and stores anything in `instance`, which starts as null and stays the
    /// plugin's. If it fails, `destroy` is not called. It must not wait for the engine.
    pub create: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            node: *mut Node,
            args: *const NodeArgs,
            instance: *mut *mut c_void,
        ) -> *mut Status,
    >,
    /// Frees an instance, after all of its calls and states, on any thread.
    pub destroy:
        Option<unsafe extern "C" fn(context: *mut c_void, instance: *mut c_void) -> *mut Status>,
    /// Makes a state, just before the first call that needs it. Required for a kernel with state.
    /// Later calls may use the state on other threads.
    pub state_new: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            instance: *mut c_void,
            state: *mut *mut c_void,
        ) -> *mut Status,
    >,
    /// Frees a state. A state whose call failed as a panic is freed and made anew.
    pub state_free: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            instance: *mut c_void,
            state: *mut c_void,
        ) -> *mut Status,
    >,
    /// Computes the outputs. For CUDA the device's primary context is current, and returning means
    /// that the work is enqueued on the call's stream.
    pub run: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            call: *mut Call,
            args: *const RunArgs,
        ) -> *mut Status,
    >,
}

/// A kernel may call `defer`.
pub const OPERATOR_FINISHES_LATER: u32 = 1;
/// Since 1.1. A node may set attributes that the operator does not declare.
pub const OPERATOR_OPEN_ATTRIBUTES: u32 = 2;

/// No kernel sleeps, waits or does I/O, so it runs on the compute pool. It may call only operators
/// that never block.
pub const OPERATOR_HINT_NEVER_BLOCKS: u32 = 1;
/// The outputs depend only on the inputs and attributes, and there is no other effect. Only such
/// operators are folded, merged or removed.
pub const OPERATOR_HINT_PURE: u32 = 2;
/// Like pure, but the outputs also depend on the call's seeds. It is removed if unused, and never
/// folded.
pub const OPERATOR_HINT_RANDOM: u32 = 4;
/// A call's time follows from the sizes of its tensors, so small ones are quick; on CUDA it only
/// enqueues work. The host may then run it in sequence with nodes that it could overlap.
pub const OPERATOR_HINT_PREDICTABLE: u32 = 8;
/// Its work may grow with the product of its tensors' sizes, as a matrix multiplication's does.
/// The host is then more careful about folding it.
pub const OPERATOR_HINT_COSTLY: u32 = 16;
/// Given large constant weights, it keeps every thread of its budget busy.
pub const OPERATOR_HINT_USES_EVERY_THREAD: u32 = 32;
/// Its inputs broadcast, and each element of its only output follows in one way from those at its
/// position. The host may then put the axes of all of them in another order.
pub const OPERATOR_HINT_ELEMENTWISE: u32 = 64;

/// An operator. The host copies all of it, except what the contexts point at.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Operator {
    /// The size of this struct.
    pub size: u64,
    /// The domain, such as `vision` or `com.example`. Empty is ONNX's own.
    pub domain: Str,
    /// The name within the domain, without dots.
    pub name: Str,
    /// What it does.
    pub doc: Str,
    /// The first version of the domain that this description holds for; 0 means 1.
    pub first_opset: i64,
    /// The last such version; 0 means every later one.
    pub last_opset: i64,
    /// Operator flags.
    pub flags: u32,
    /// Operator hints.
    pub hints: u32,
    /// The inputs.
    pub inputs: *const Port,
    /// How many.
    pub num_inputs: u64,
    /// The outputs.
    pub outputs: *const Port,
    /// How many.
    pub num_outputs: u64,
    /// The attributes.
    pub attrs: *const Attribute,
    /// How many.
    pub num_attrs: u64,
    /// The examples.
    pub examples: *const Example,
    /// How many.
    pub num_examples: u64,
    /// The kernels, at most one for each kind of device.
    pub kernels: *const Kernel,
    /// How many.
    pub num_kernels: u64,
    /// Passed to `infer` and `extension`.
    pub context: *mut c_void,
    /// Optional. Tells what it can of the outputs, through `infer_output`, or refuses the node.
    pub infer: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            node: *mut Node,
            args: *const NodeArgs,
        ) -> *mut Status,
    >,
    /// Optional. Stores the operator's table for a named extension, or null. The table must stay
    /// valid until the plugin's shutdown. None is defined yet.
    pub extension: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            name: Str,
            table: *mut *const c_void,
        ) -> *mut Status,
    >,
    /// Since 1.1. Empty, or the name of the operator in the same domain that computes its gradients.
    /// That takes this one's inputs, its outputs and a gradient for each output, and those of its
    /// attributes that it declares too. It gives the gradients of the first inputs, in their order.
    pub backward: Str,
}
