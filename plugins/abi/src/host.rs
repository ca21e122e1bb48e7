//! What the host offers a plugin: opaque handles and the table of services.

use core::ffi::c_void;

use crate::{DataType, NamedAttr, Operator, Plugin, Str, Tensor};

/// A failure: a kind and a message. Only the host makes one. Its owner may pass it to another
/// thread.
pub struct Status {
    _opaque: (),
}

/// One loading of a plugin. It lives until `opweave_plugin_init` returns.
pub struct Loader {
    _opaque: (),
}

/// A plugin's link to the engine that loaded it. It lives until `shutdown` has returned.
pub struct Session {
    _opaque: (),
}

/// A node being planned. It lives until `infer` or `create` returns.
pub struct Node {
    _opaque: (),
}

/// One run of a kernel. It lives until `run` has returned and, after `defer`, `complete` is called.
pub struct Call {
    _opaque: (),
}

/// Memory that outlives a call. The plugin owns it, and frees it with `block_free`.
pub struct Block {
    _opaque: (),
}

/// A reference to a tensor, which one call owns and any of its threads may use. It keeps the
/// storage alive until it is released. 0 is no value.
pub type Value = u64;

/// The input, an attribute or an option is wrong; trying again will not help.
pub const ERROR_INVALID_INPUT: i32 = 1;
/// The request is valid, but not implemented.
pub const ERROR_UNSUPPORTED: i32 = 2;
/// Something that the work needs, such as a server or a file, cannot be had.
pub const ERROR_UNAVAILABLE: i32 = 3;
/// Time ran out.
pub const ERROR_DEADLINE: i32 = 4;
/// The work was cancelled.
pub const ERROR_CANCELLED: i32 = 5;
/// There is too much work at the moment.
pub const ERROR_OVERLOADED: i32 = 6;
/// Memory ran out.
pub const ERROR_OUT_OF_MEMORY: i32 = 7;
/// A device failed.
pub const ERROR_DEVICE: i32 = 8;
/// Code met a bug of its own. An unknown kind is read as this one.
pub const ERROR_PANIC: i32 = 9;
/// Code broke a rule of the interface.
pub const ERROR_MISUSE: i32 = 10;
/// Since 1.1. The worker process of an isolated plugin crashed, exited or was killed.
pub const ERROR_CRASHED: i32 = 11;

/// Log level: errors.
pub const LOG_ERROR: u32 = 1;
/// Log level: warnings.
pub const LOG_WARN: u32 = 2;
/// Log level: information.
pub const LOG_INFO: u32 = 3;
/// Log level: details for debugging.
pub const LOG_DEBUG: u32 = 4;

/// The type and shape of a tensor to allocate.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The element type.
    pub dtype: DataType,
    /// The rank.
    pub ndim: i32,
    /// `ndim` sizes.
    pub shape: *const i64,
    /// For strings, the total length of their bytes; otherwise 0.
    pub string_bytes: u64,
}

/// A call of one operator from another.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// The size of this struct.
    pub size: u64,
    /// The domain of the operator to call.
    pub domain: Str,
    /// Its name.
    pub name: Str,
    /// The version of the domain; 0 means the newest.
    pub opset: i64,
    /// The attributes.
    pub attrs: *const NamedAttr,
    /// How many.
    pub num_attrs: u64,
    /// The inputs, with 0 for an omitted one. They must not change until the call has ended.
    pub inputs: *const Value,
    /// How many.
    pub num_inputs: u64,
    /// Null, or for each output 0 or the value to write it into: one from `value_new`, or a view of
    /// one, that nothing else uses until the call has ended.
    pub outputs: *const Value,
    /// How many outputs to ask for.
    pub num_outputs: u64,
}

/// The host's services. Memory that they allocate is aligned to 64 bytes, overlaps no other block,
/// counts against the engine's memory limit, and holds arbitrary but initialised bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Host {
    /// The size of this struct.
    pub size: u64,
    /// The host's major version. The fields up to `describe_plugin` are the same in every version.
    pub abi_major: u32,
    /// The host's minor version.
    pub abi_minor: u32,
    /// Names the plugin and its versions; the host copies the struct and its strings. It must come
    /// first, and its failure must be returned.
    pub describe_plugin:
        unsafe extern "C" fn(loader: *mut Loader, plugin: *const Plugin) -> *mut Status,
    /// Adds an operator. Its contexts and callbacks must stay valid until the plugin's shutdown.
    pub register_operator:
        unsafe extern "C" fn(loader: *mut Loader, description: *const Operator) -> *mut Status,
    /// Returns 1 and stores the embedder's value for an option, which lives as long as the loader,
    /// or returns 0. An option that the plugin never asks for makes the loading fail.
    pub option: unsafe extern "C" fn(loader: *mut Loader, name: Str, value: *mut Str) -> u32,
    /// Returns the plugin's session, or null before `describe_plugin` has succeeded.
    pub session: unsafe extern "C" fn(loader: *mut Loader) -> *mut Session,
    /// Returns a further table by name, or null. It lives as long as the process. Any thread.
    pub extension: unsafe extern "C" fn(session: *mut Session, name: Str) -> *const c_void,
    /// Writes to the embedder's log. Any thread.
    pub log: unsafe extern "C" fn(session: *mut Session, level: u32, message: Str),

    /// Makes a status, which the caller owns, from one of the error kinds and a copy of a message.
    /// Any thread.
    pub status_new: unsafe extern "C" fn(kind: i32, message: Str) -> *mut Status,
    /// Returns the kind of a status. Any thread.
    pub status_kind: unsafe extern "C" fn(status: *const Status) -> i32,
    /// Returns the message of a status, which lives as long as the status. Any thread.
    pub status_message: unsafe extern "C" fn(status: *const Status) -> Str,
    /// Frees a status; null is allowed. Any thread.
    pub status_free: unsafe extern "C" fn(status: *mut Status),

    /// In `infer`: tells the type and shape of an output, as far as they are known.
    pub infer_output:
        unsafe extern "C" fn(node: *mut Node, index: u64, known: *const Tensor) -> *mut Status,
    /// In `create`: allocates host memory, for packed weights say, that lives until `block_free`.
    pub block_new: unsafe extern "C" fn(
        node: *mut Node,
        bytes: u64,
        block: *mut *mut Block,
        data: *mut *mut c_void,
    ) -> *mut Status,
    /// Frees a block; null is allowed. Any thread.
    pub block_free: unsafe extern "C" fn(block: *mut Block),
    /// In `create`: says that runs will not read a constant input. They get its type and shape.
    pub release_input: unsafe extern "C" fn(node: *mut Node, index: u64) -> *mut Status,

    /// Allocates an output, on the kernel's device unless it is declared as on the host. The host
    /// owns it, and the kernel may write it, from any thread, until the call ends. Each output is
    /// set exactly once, by this, `output_reuse` or `output_value`. If a calling operator gave the
    /// buffer, it may be aligned only for its element. Any thread.
    pub output: unsafe extern "C" fn(
        call: *mut Call,
        index: u64,
        layout: *const Layout,
        data: *mut *mut c_void,
    ) -> *mut Status,
    /// Makes an input, with its type, shape and content, an output that may be written, if nothing
    /// else uses its storage. Otherwise stores null and leaves the output unset. Like the input,
    /// it may be aligned only for its element.
    pub output_reuse: unsafe extern "C" fn(
        call: *mut Call,
        index: u64,
        input: u64,
        data: *mut *mut c_void,
    ) -> *mut Status,
    /// Sets an output to a value, without copying. The value may then be released. Any thread.
    pub output_value:
        unsafe extern "C" fn(call: *mut Call, index: u64, value: Value) -> *mut Status,
    /// Allocates a block on the kernel's device. It lives until the call ends and, on CUDA, the
    /// stream has passed the call's work. Any thread.
    pub scratch:
        unsafe extern "C" fn(call: *mut Call, bytes: u64, data: *mut *mut c_void) -> *mut Status,

    /// Stores a reference to an input. Any thread.
    pub value_of_input:
        unsafe extern "C" fn(call: *mut Call, index: u64, value: *mut Value) -> *mut Status,
    /// Allocates a tensor in host memory, which may be written until it is passed on. Any thread.
    pub value_new: unsafe extern "C" fn(
        call: *mut Call,
        layout: *const Layout,
        value: *mut Value,
    ) -> *mut Status,
    /// Stores a view of consecutive elements of `base`, from element `offset`, in a new shape. A
    /// view of strings must cover all of them. Any thread.
    pub value_view: unsafe extern "C" fn(
        call: *mut Call,
        base: Value,
        offset: u64,
        shape: *const i64,
        ndim: i32,
        value: *mut Value,
    ) -> *mut Status,
    /// Describes a value. The pointers live until the value is released. Only the data of one from
    /// `value_new` may be written. Any thread.
    pub value_tensor:
        unsafe extern "C" fn(call: *mut Call, value: Value, tensor: *mut Tensor) -> *mut Status,
    /// Releases a value before the end of the call, which releases the rest. Any thread.
    pub value_release: unsafe extern "C" fn(call: *mut Call, value: Value),

    /// Calls `chunk` with each index below `count`, on this thread and on idle compute threads
    /// within the budget, and returns when all have ended. After a failure, which it returns,
    /// further indices are skipped. A chunk must not block.
    pub parallel_for: unsafe extern "C" fn(
        call: *mut Call,
        count: u64,
        chunk: Option<unsafe extern "C" fn(context: *mut c_void, index: u64) -> *mut Status>,
        context: *mut c_void,
    ) -> *mut Status,
    /// Returns how many threads the call may keep busy; at least 1. Any thread.
    pub thread_budget: unsafe extern "C" fn(call: *mut Call) -> u64,

    /// Starts another operator and stores a ticket for it. The request is copied, and its values
    /// may then be released. Several may run at once. The failure of one that is never waited for
    /// becomes this call's failure.
    pub call_start: unsafe extern "C" fn(
        call: *mut Call,
        request: *const Request,
        ticket: *mut u64,
    ) -> *mut Status,
    /// Waits for a ticket, once, and stores as many outputs as the request asked for, as values of
    /// this call. This needs no free thread, so it cannot deadlock.
    pub call_wait:
        unsafe extern "C" fn(call: *mut Call, ticket: u64, outputs: *mut Value) -> *mut Status,

    /// Keeps the call open, without a thread, until `complete`, even if `run` fails. The operator
    /// must have declared that it finishes later.
    pub defer: unsafe extern "C" fn(call: *mut Call) -> *mut Status,
    /// Ends a deferred call, exactly once, with null or a status, which the host takes over. The
    /// caller must not use the handle, the arguments or the outputs again. The callback of
    /// `on_cancel` can run inside it. Any thread.
    pub complete: unsafe extern "C" fn(call: *mut Call, status: *mut Status),
    /// In a source, which is an operator with ordered state and no inputs: says that there is no
    /// more data, in place of setting the outputs. Any thread.
    pub end_of_data: unsafe extern "C" fn(call: *mut Call),

    /// Returns 1 once the run has been cancelled, as it is at its deadline, else 0. Any thread.
    pub is_cancelled: unsafe extern "C" fn(call: *mut Call) -> u32,
    /// Has `notify` called exactly once, on any thread, before the call ends: with 1 as soon as the
    /// run is cancelled, or else with 0 at the end. The call's end waits for it, so it must return
    /// quickly. Of the call's services it may use only `complete`. `context` stays the plugin's, so
    /// `notify` is the place to free it. It can run inside `on_cancel`, if the run is already
    /// cancelled, and inside `complete`, so hold no lock there that it needs.
    pub on_cancel: unsafe extern "C" fn(
        call: *mut Call,
        notify: Option<unsafe extern "C" fn(context: *mut c_void, cancelled: u32) -> *mut Status>,
        context: *mut c_void,
    ),
    /// Returns the nanoseconds until the run's deadline, or all ones without one. Any thread.
    pub time_left: unsafe extern "C" fn(call: *mut Call) -> u64,
    /// Returns a seed that differs between nodes, runs and clones of a predictor, and not with
    /// scheduling or optimisation. Any thread.
    pub seed: unsafe extern "C" fn(call: *mut Call) -> u64,

    /// Since 1.1. Returns a seed that all nodes of a run share, for an operator that has a seed of
    /// its own. It is 0 in the first run of a predictor whose seed is 0. Any thread.
    pub run_seed: unsafe extern "C" fn(call: *mut Call) -> u64,
    /// Since 1.1. Like `option`, for a password or a key, which the host then never stores.
    pub secret_option: unsafe extern "C" fn(loader: *mut Loader, name: Str, value: *mut Str) -> u32,
    /// Since 1.1. In `create`: offers a filled block, which is never written again, to the plugin's
    /// later nodes that have the same constant input on the same device. `layout` names how it was
    /// made from that input. The plugin still frees its handle.
    pub block_share:
        unsafe extern "C" fn(node: *mut Node, input: u64, layout: Str, block: *mut Block),
    /// Since 1.1. In `create`: returns 1 and stores a new handle for a block that was offered for
    /// this constant and layout, or returns 0. The block lives until its last handle is freed.
    pub block_find: unsafe extern "C" fn(
        node: *mut Node,
        input: u64,
        layout: Str,
        block: *mut *mut Block,
        data: *mut *mut c_void,
    ) -> u32,
}
