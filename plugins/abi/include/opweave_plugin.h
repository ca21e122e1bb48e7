/* The opweave plugin ABI. Generated from the opweave-abi crate.
 *
 * 1. Versions. A struct whose first field is `size` only ever grows. Whoever fills it in sets `size`
 *    to its size in bytes; the reader takes missing fields as zero and ignores extra ones. In an
 *    array of such structs, the first element's `size` is the stride. Check the host's `size` before
 *    using a service that is newer than version 1.0. Other structs never change.
 * 2. Flags. An unknown bit in a `hints` field is ignored. An unknown bit in a `flags` field makes the
 *    host refuse the whole plugin.
 * 3. Errors. A function that returns a status returns null on success. Any other status belongs to
 *    the receiver, who returns it in turn or passes it to `status_free`. Nothing may unwind across
 *    the boundary. After a failure, use nothing that the function was to store. The host only logs a
 *    failure of `destroy`, `state_free`, `shutdown` or a cancellation callback.
 * 4. Pointers. Unless an item says otherwise, a pointer argument is borrowed until the function
 *    returns, and the receiver copies what it keeps. A pointer may be null if its count is zero.
 *    Whoever allocates frees: the host never looks behind a context, an instance or a state.
 * 5. Threads. Callbacks run on any thread, and several run at once, also for one node. Nothing relies
 *    on thread-local state. Services marked "any thread" work from any thread while their handle
 *    lives; the others work only on the thread of the callback that received the handle.
 */

#ifndef OPWEAVE_PLUGIN_H
#define OPWEAVE_PLUGIN_H

#include <stdint.h>

// Differs between versions that cannot work together.
#define OPWEAVE_ABI_MAJOR 1

// Rises when something is added. Any two minor versions work together.
#define OPWEAVE_ABI_MINOR 1

// Signed integers of 8, 16, 32 or 64 bits. Since 1.1 also of 2 or 4, which are narrow types: an
// element of such a type takes one byte, and fills its lowest bits.
#define OPWEAVE_TYPE_INT 0

// Unsigned integers of the same widths.
#define OPWEAVE_TYPE_UINT 1

// IEEE floats of 16, 32 or 64 bits.
#define OPWEAVE_TYPE_FLOAT 2

// bfloat16, with 16 bits.
#define OPWEAVE_TYPE_BFLOAT 4

// Booleans, with 8 bits. Each byte is 0 or 1.
#define OPWEAVE_TYPE_BOOL 6

// Byte strings, with 64 bits. For n strings the data is n + 1 unsigned 64-bit offsets that start
// at 0 and never fall, followed at once by the bytes that they index.
#define OPWEAVE_TYPE_STRING 128

// Since 1.1. A narrow float with 8 bits, which DLPack and ONNX know by the same name.
#define OPWEAVE_TYPE_FLOAT8_E4M3FN 10

// Since 1.1. Likewise.
#define OPWEAVE_TYPE_FLOAT8_E4M3FNUZ 11

// Since 1.1. Likewise.
#define OPWEAVE_TYPE_FLOAT8_E5M2 12

// Since 1.1. Likewise.
#define OPWEAVE_TYPE_FLOAT8_E5M2FNUZ 13

// Since 1.1. Likewise.
#define OPWEAVE_TYPE_FLOAT8_E8M0 14

// Since 1.1. Likewise, with 4 bits.
#define OPWEAVE_TYPE_FLOAT4_E2M1 17

// Since 1.1. A container, with 64 bits: tensors of one type, or maps. A container has one axis, for
// its length, and no data to read. The extension `opweave.containers` makes and opens it.
#define OPWEAVE_TYPE_SEQUENCE 129

// Since 1.1. A container, with 64 bits: a vector of keys, and a vector of values.
#define OPWEAVE_TYPE_MAP 130

// Since 1.1. A container, with 64 bits and length 0: an optional value that is not there.
#define OPWEAVE_TYPE_NONE 131

// Host memory.
#define OPWEAVE_DEVICE_CPU 1

// The memory of a CUDA device.
#define OPWEAVE_DEVICE_CUDA 2

// The most axes that a tensor has.
#define OPWEAVE_MAX_RANK 32

// No value: an attribute without a default that the node does not set.
#define OPWEAVE_ATTR_NONE 0

// Signed 64-bit integers, as `int64_t`.
#define OPWEAVE_ATTR_INT 1

// 64-bit floats, as `double`. The host converts integers.
#define OPWEAVE_ATTR_FLOAT 2

// Byte strings, as string structs. The host turns a pipeline's file reference into its content.
#define OPWEAVE_ATTR_STRING 3

// Tensor structs in host memory.
#define OPWEAVE_ATTR_TENSOR 4

// Signed 64-bit integers that are 0 or 1.
#define OPWEAVE_ATTR_BOOL 5

// Added to another kind: a list of any length in place of exactly one value.
#define OPWEAVE_ATTR_LIST 256

// The input, an attribute or an option is wrong; trying again will not help.
#define OPWEAVE_ERROR_INVALID_INPUT 1

// The request is valid, but not implemented.
#define OPWEAVE_ERROR_UNSUPPORTED 2

// Something that the work needs, such as a server or a file, cannot be had.
#define OPWEAVE_ERROR_UNAVAILABLE 3

// Time ran out.
#define OPWEAVE_ERROR_DEADLINE 4

// The work was cancelled.
#define OPWEAVE_ERROR_CANCELLED 5

// There is too much work at the moment.
#define OPWEAVE_ERROR_OVERLOADED 6

// Memory ran out.
#define OPWEAVE_ERROR_OUT_OF_MEMORY 7

// A device failed.
#define OPWEAVE_ERROR_DEVICE 8

// Code met a bug of its own. An unknown kind is read as this one.
#define OPWEAVE_ERROR_PANIC 9

// Code broke a rule of the interface.
#define OPWEAVE_ERROR_MISUSE 10

// Since 1.1. The worker process of an isolated plugin crashed, exited or was killed.
#define OPWEAVE_ERROR_CRASHED 11

// Log level: errors.
#define OPWEAVE_LOG_ERROR 1

// Log level: warnings.
#define OPWEAVE_LOG_WARN 2

// Log level: information.
#define OPWEAVE_LOG_INFO 3

// Log level: details for debugging.
#define OPWEAVE_LOG_DEBUG 4

// A node may omit this input or output.
#define OPWEAVE_PORT_OPTIONAL 1

// The last input or output stands for one or more; if also optional, for any number.
#define OPWEAVE_PORT_VARIADIC 2

// The tensor is in host memory even for a CUDA kernel.
#define OPWEAVE_PORT_HOST 4

// The kernel changes this input in place, and later nodes see the change. The host hands over a
// copy unless the storage is unshared and the engine's own.
#define OPWEAVE_PORT_MUTATED 8

// The kernel reads only the type and shape of this input, so its data may be null. It cannot also
// be mutated.
#define OPWEAVE_PORT_SHAPE_ONLY 16

// The kernel accepts strides on this input.
#define OPWEAVE_PORT_HINT_STRIDED 1

// This output may take over an input's buffer. Without it, `output_reuse` never succeeds.
#define OPWEAVE_PORT_HINT_REUSES_INPUT 2

// This output may be an input, or a view of one.
#define OPWEAVE_PORT_HINT_VIEW 4

// An output of this input's type holds only copies of the elements of inputs with this hint, and
// their values do not decide which. The host can then follow shapes through a pure operator.
#define OPWEAVE_PORT_HINT_COPIED 8

// A node must set this attribute.
#define OPWEAVE_ATTRIBUTE_REQUIRED 1

// The string is usually a file's content, so a file's name in its place is a mistake.
#define OPWEAVE_ATTRIBUTE_HINT_FILE 1

// The kernel has no mutable state.
#define OPWEAVE_STATE_NONE 0

// There is one state for each concurrent call, such as a connection, so that calls overlap.
#define OPWEAVE_STATE_POOLED 1

// There is one state for each clone of a predictor, and its calls come in push order.
#define OPWEAVE_STATE_ORDERED 2

// A kernel may call `defer`.
#define OPWEAVE_OPERATOR_FINISHES_LATER 1

// Since 1.1. A node may set attributes that the operator does not declare.
#define OPWEAVE_OPERATOR_OPEN_ATTRIBUTES 2

// No kernel sleeps, waits or does I/O, so it runs on the compute pool. It may call only operators
// that never block.
#define OPWEAVE_OPERATOR_HINT_NEVER_BLOCKS 1

// The outputs depend only on the inputs and attributes, and there is no other effect. Only such
// operators are folded, merged or removed.
#define OPWEAVE_OPERATOR_HINT_PURE 2

// Like pure, but the outputs also depend on the call's seeds. It is removed if unused, and never
// folded.
#define OPWEAVE_OPERATOR_HINT_RANDOM 4

// A call's time follows from the sizes of its tensors, so small ones are quick; on CUDA it only
// enqueues work. The host may then run it in sequence with nodes that it could overlap.
#define OPWEAVE_OPERATOR_HINT_PREDICTABLE 8

// Its work may grow with the product of its tensors' sizes, as a matrix multiplication's does.
// The host is then more careful about folding it.
#define OPWEAVE_OPERATOR_HINT_COSTLY 16

// Given large constant weights, it keeps every thread of its budget busy.
#define OPWEAVE_OPERATOR_HINT_USES_EVERY_THREAD 32

// Its inputs broadcast, and each element of its only output follows in one way from those at its
// position. The host may then put the axes of all of them in another order.
#define OPWEAVE_OPERATOR_HINT_ELEMENTWISE 64

// Memory that outlives a call. The plugin owns it, and frees it with `block_free`.
typedef struct OpweaveBlock OpweaveBlock;

// One run of a kernel. It lives until `run` has returned and, after `defer`, `complete` is called.
typedef struct OpweaveCall OpweaveCall;

// One loading of a plugin. It lives until `opweave_plugin_init` returns.
typedef struct OpweaveLoader OpweaveLoader;

// A node being planned. It lives until `infer` or `create` returns.
typedef struct OpweaveNode OpweaveNode;

// A plugin's link to the engine that loaded it. It lives until `shutdown` has returned.
typedef struct OpweaveSession OpweaveSession;

// A failure: a kind and a message. Only the host makes one. Its owner may pass it to another
// thread.
typedef struct OpweaveStatus OpweaveStatus;

// Borrowed bytes with a length and no terminator. Names and messages are UTF-8.
typedef struct {
  // The first byte.
  const uint8_t *data;
  // The number of bytes.
  uint64_t len;
} OpweaveStr;

// A plugin's instance in one engine.
typedef struct {
  // The size of this struct.
  uint64_t size;
  // The major version of the ABI that the plugin was built with.
  uint32_t abi_major;
  // The minor version of the ABI that the plugin was built with.
  uint32_t abi_minor;
  // Features that the host must understand. None is defined yet.
  uint32_t flags;
  // Features that the host may ignore. None is defined yet.
  uint32_t hints;
  // The name that messages use.
  OpweaveStr name;
  // The plugin's own version, in any form.
  OpweaveStr version;
  // Passed to `shutdown`.
  void *context;
  // Optional. If `describe_plugin` succeeded, called exactly once, after every other callback
  // of this instance, also when loading fails later. If the engine was dropped with work still
  // running, that can be inside the last `complete`.
  OpweaveStatus *(*shutdown)(void *context);
} OpweavePlugin;

// An element type, laid out as DLPack's `DLDataType`.
typedef struct {
  // One of the type constants.
  uint8_t code;
  // The width of an element. During inference, 0 means that the type is unknown.
  uint8_t bits;
  // 1, or 0 in a tensor that stands for an omitted optional input.
  uint16_t lanes;
} OpweaveDataType;

// An input or output of an operator. The host checks types and ranks before a kernel sees them.
typedef struct {
  // The size of this struct.
  uint64_t size;
  // The name that pipelines use.
  OpweaveStr name;
  // What it means.
  OpweaveStr doc;
  // Port flags.
  uint32_t flags;
  // Port hints.
  uint32_t hints;
  // The allowed element types.
  const OpweaveDataType *types;
  // How many. 0 allows every type but containers and narrow types, and the latter too for an
  // input that is shape only or has the copied hint.
  uint64_t num_types;
  // Bit r allows rank r; 0 allows every rank.
  uint64_t ranks;
} OpweavePort;

// The value of an attribute. It owns nothing, and lives as long as the struct that holds it.
typedef struct {
  // One of the attribute kinds.
  uint32_t kind;
  // The number of elements at `data`.
  uint64_t count;
  // The elements.
  const void *data;
} OpweaveAttrValue;

// An attribute of an operator. The host refuses a node that sets an undeclared one, unless the
// operator has open attributes.
typedef struct {
  // The size of this struct.
  uint64_t size;
  // The name.
  OpweaveStr name;
  // What it means.
  OpweaveStr doc;
  // One of the attribute kinds.
  uint32_t kind;
  // Attribute flags.
  uint32_t flags;
  // The value for a node that does not set it, or zeros for none.
  OpweaveAttrValue default_value;
  // Since 1.1. Attribute hints.
  uint64_t hints;
} OpweaveAttribute;

// An attribute's name and value.
typedef struct {
  // The name.
  OpweaveStr name;
  // The value.
  OpweaveAttrValue value;
} OpweaveNamedAttr;

// Where memory is, laid out as DLPack's `DLDevice`.
typedef struct {
  // One of the device constants.
  int32_t kind;
  // Which device of that kind.
  int32_t index;
} OpweaveDevice;

// A tensor, laid out as DLPack's `DLTensor`. Rank 0 and empty tensors are ordinary.
//
// It owns nothing, and its data is read-only unless an item says otherwise. An omitted optional
// input is all zeros. In `infer` and `create` a tensor tells what is known before any run, and
// parts of it may be unknown.
typedef struct {
  // The elements, aligned for their type. Null if the value is unknown, was released, or is an
  // input of which only the shape was asked for; never null because the tensor is empty.
  void *data;
  // Where `data` is.
  OpweaveDevice device;
  // The rank, or -1 if it is unknown.
  int32_t ndim;
  // The element type.
  OpweaveDataType dtype;
  // `ndim` sizes. A negative size is unknown; within one graph, equal numbers below -1 stand
  // for the same unknown size.
  const int64_t *shape;
  // Steps in elements, or null for row-major order without gaps. Always null unless the input
  // has the strided hint.
  const int64_t *strides;
  // Always 0.
  uint64_t byte_offset;
} OpweaveTensor;

// A call of an operator, for checking the plugin. The host copies it, tensors included.
typedef struct {
  // The size of this struct.
  uint64_t size;
  // The attributes.
  const OpweaveNamedAttr *attrs;
  // How many.
  uint64_t num_attrs;
  // The inputs, in host memory.
  const OpweaveTensor *inputs;
  // How many.
  uint64_t num_inputs;
  // The expected outputs, in host memory.
  const OpweaveTensor *outputs;
  // How many; 0 leaves them unstated.
  uint64_t num_outputs;
  // 0, or the kind of error that the call ends with.
  int64_t failure;
} OpweaveExample;

// What `infer` and `create` know of a node. All of it, also the data of constants and attributes,
// lives only until the callback returns: copy what runs will need.
typedef struct {
  // The size of this struct.
  uint64_t size;
  // The version of the operator's domain that the graph asks for.
  int64_t opset;
  // Where the kernel will run.
  OpweaveDevice device;
  // One value for each declared attribute, in their order, with defaults filled in.
  const OpweaveAttrValue *attrs;
  // How many.
  uint64_t num_attrs;
  // What is known of the inputs. Constants have their data, in host memory.
  const OpweaveTensor *inputs;
  // How many. Optional inputs at the end may be left out.
  uint64_t num_inputs;
  // How many outputs the node has. Optional outputs at the end may be left out.
  uint64_t num_outputs;
  // Since 1.1. For an operator with open attributes: those that it has not declared, in the kinds
  // that the graph gives them. An empty list is one of integers.
  const OpweaveNamedAttr *other_attrs;
  // Since 1.1. How many.
  uint64_t num_other_attrs;
  // Since 1.1. The node's name, for messages.
  OpweaveStr name;
} OpweaveNodeArgs;

// What `run` receives. It lives as long as the call handle, as do the inputs, and any thread may
// read it.
typedef struct {
  // The size of this struct.
  uint64_t size;
  // What `create` made. Concurrent calls and all clones of a predictor share it.
  void *instance;
  // What `state_new` made, or null. No other call uses it until this one ends.
  void *state;
  // The inputs. Only those declared as mutated may be written.
  const OpweaveTensor *inputs;
  // How many. Optional inputs at the end may be left out.
  uint64_t num_inputs;
  // How many outputs the call must set.
  uint64_t num_outputs;
} OpweaveRunArgs;

// An operator's implementation for one kind of device. Only `run` is required.
typedef struct {
  // The size of this struct.
  uint64_t size;
  // One of the device constants. A kernel for a device that the host does not know is ignored.
  int32_t device;
  // One of the state constants.
  uint32_t state;
  // Passed to every callback of this kernel.
  void *context;
  // Prepares a node, once, and stores anything in `instance`, which starts as null and stays the
  // plugin's. If it fails, `destroy` is not called. It must not wait for the engine.
  OpweaveStatus *(*create)(void *context,
                           OpweaveNode *node,
                           const OpweaveNodeArgs *args,
                           void **instance);
  // Frees an instance, after all of its calls and states, on any thread.
  OpweaveStatus *(*destroy)(void *context, void *instance);
  // Makes a state, just before the first call that needs it. Required for a kernel with state.
  // Later calls may use the state on other threads.
  OpweaveStatus *(*state_new)(void *context, void *instance, void **state);
  // Frees a state. A state whose call failed as a panic is freed and made anew.
  OpweaveStatus *(*state_free)(void *context, void *instance, void *state);
  // Computes the outputs. For CUDA the device's primary context is current, and returning means
  // that the work is enqueued on the call's stream.
  OpweaveStatus *(*run)(void *context, OpweaveCall *call, const OpweaveRunArgs *args);
} OpweaveKernel;

// An operator. The host copies all of it, except what the contexts point at.
typedef struct {
  // The size of this struct.
  uint64_t size;
  // The domain, such as `vision` or `com.example`. Empty is ONNX's own.
  OpweaveStr domain;
  // The name within the domain, without dots.
  OpweaveStr name;
  // What it does.
  OpweaveStr doc;
  // The first version of the domain that this description holds for; 0 means 1.
  int64_t first_opset;
  // The last such version; 0 means every later one.
  int64_t last_opset;
  // Operator flags.
  uint32_t flags;
  // Operator hints.
  uint32_t hints;
  // The inputs.
  const OpweavePort *inputs;
  // How many.
  uint64_t num_inputs;
  // The outputs.
  const OpweavePort *outputs;
  // How many.
  uint64_t num_outputs;
  // The attributes.
  const OpweaveAttribute *attrs;
  // How many.
  uint64_t num_attrs;
  // The examples.
  const OpweaveExample *examples;
  // How many.
  uint64_t num_examples;
  // The kernels, at most one for each kind of device.
  const OpweaveKernel *kernels;
  // How many.
  uint64_t num_kernels;
  // Passed to `infer` and `extension`.
  void *context;
  // Optional. Tells what it can of the outputs, through `infer_output`, or refuses the node.
  OpweaveStatus *(*infer)(void *context, OpweaveNode *node, const OpweaveNodeArgs *args);
  // Optional. Stores the operator's table for a named extension, or null. The table must stay
  // valid until the plugin's shutdown. None is defined yet.
  OpweaveStatus *(*extension)(void *context, OpweaveStr name, const void **table);
  // Since 1.1. Empty, or the name of the operator in the same domain that computes its gradients.
  // That takes this one's inputs, its outputs and a gradient for each output, and those of its
  // attributes that it declares too. It gives the gradients of the first inputs, in their order.
  OpweaveStr backward;
} OpweaveOperator;

// The type and shape of a tensor to allocate.
typedef struct {
  // The element type.
  OpweaveDataType dtype;
  // The rank.
  int32_t ndim;
  // `ndim` sizes.
  const int64_t *shape;
  // For strings, the total length of their bytes; otherwise 0.
  uint64_t string_bytes;
} OpweaveLayout;

// A reference to a tensor, which one call owns and any of its threads may use. It keeps the
// storage alive until it is released. 0 is no value.
typedef uint64_t OpweaveValue;

// A call of one operator from another.
typedef struct {
  // The size of this struct.
  uint64_t size;
  // The domain of the operator to call.
  OpweaveStr domain;
  // Its name.
  OpweaveStr name;
  // The version of the domain; 0 means the newest.
  int64_t opset;
  // The attributes.
  const OpweaveNamedAttr *attrs;
  // How many.
  uint64_t num_attrs;
  // The inputs, with 0 for an omitted one. They must not change until the call has ended.
  const OpweaveValue *inputs;
  // How many.
  uint64_t num_inputs;
  // Null, or for each output 0 or the value to write it into: one from `value_new`, or a view of
  // one, that nothing else uses until the call has ended.
  const OpweaveValue *outputs;
  // How many outputs to ask for.
  uint64_t num_outputs;
} OpweaveRequest;

// The host's services. Memory that they allocate is aligned to 64 bytes, overlaps no other block,
// counts against the engine's memory limit, and holds arbitrary but initialised bytes.
typedef struct {
  // The size of this struct.
  uint64_t size;
  // The host's major version. The fields up to `describe_plugin` are the same in every version.
  uint32_t abi_major;
  // The host's minor version.
  uint32_t abi_minor;
  // Names the plugin and its versions; the host copies the struct and its strings. It must come
  // first, and its failure must be returned.
  OpweaveStatus *(*describe_plugin)(OpweaveLoader *loader, const OpweavePlugin *plugin);
  // Adds an operator. Its contexts and callbacks must stay valid until the plugin's shutdown.
  OpweaveStatus *(*register_operator)(OpweaveLoader *loader, const OpweaveOperator *description);
  // Returns 1 and stores the embedder's value for an option, which lives as long as the loader,
  // or returns 0. An option that the plugin never asks for makes the loading fail.
  uint32_t (*option)(OpweaveLoader *loader, OpweaveStr name, OpweaveStr *value);
  // Returns the plugin's session, or null before `describe_plugin` has succeeded.
  OpweaveSession *(*session)(OpweaveLoader *loader);
  // Returns a further table by name, or null. It lives as long as the process. Any thread.
  const void *(*extension)(OpweaveSession *session, OpweaveStr name);
  // Writes to the embedder's log. Any thread.
  void (*log)(OpweaveSession *session, uint32_t level, OpweaveStr message);
  // Makes a status, which the caller owns, from one of the error kinds and a copy of a message.
  // Any thread.
  OpweaveStatus *(*status_new)(int32_t kind, OpweaveStr message);
  // Returns the kind of a status. Any thread.
  int32_t (*status_kind)(const OpweaveStatus *status);
  // Returns the message of a status, which lives as long as the status. Any thread.
  OpweaveStr (*status_message)(const OpweaveStatus *status);
  // Frees a status; null is allowed. Any thread.
  void (*status_free)(OpweaveStatus *status);
  // In `infer`: tells the type and shape of an output, as far as they are known.
  OpweaveStatus *(*infer_output)(OpweaveNode *node, uint64_t index, const OpweaveTensor *known);
  // In `create`: allocates host memory, for packed weights say, that lives until `block_free`.
  OpweaveStatus *(*block_new)(OpweaveNode *node, uint64_t bytes, OpweaveBlock **block, void **data);
  // Frees a block; null is allowed. Any thread.
  void (*block_free)(OpweaveBlock *block);
  // In `create`: says that runs will not read a constant input. They get its type and shape.
  OpweaveStatus *(*release_input)(OpweaveNode *node, uint64_t index);
  // Allocates an output, on the kernel's device unless it is declared as on the host. The host
  // owns it, and the kernel may write it, from any thread, until the call ends. Each output is
  // set exactly once, by this, `output_reuse` or `output_value`. If a calling operator gave the
  // buffer, it may be aligned only for its element. Any thread.
  OpweaveStatus *(*output)(OpweaveCall *call,
                           uint64_t index,
                           const OpweaveLayout *layout,
                           void **data);
  // Makes an input, with its type, shape and content, an output that may be written, if nothing
  // else uses its storage. Otherwise stores null and leaves the output unset. Like the input,
  // it may be aligned only for its element.
  OpweaveStatus *(*output_reuse)(OpweaveCall *call, uint64_t index, uint64_t input, void **data);
  // Sets an output to a value, without copying. The value may then be released. Any thread.
  OpweaveStatus *(*output_value)(OpweaveCall *call, uint64_t index, OpweaveValue value);
  // Allocates a block on the kernel's device. It lives until the call ends and, on CUDA, the
  // stream has passed the call's work. Any thread.
  OpweaveStatus *(*scratch)(OpweaveCall *call, uint64_t bytes, void **data);
  // Stores a reference to an input. Any thread.
  OpweaveStatus *(*value_of_input)(OpweaveCall *call, uint64_t index, OpweaveValue *value);
  // Allocates a tensor in host memory, which may be written until it is passed on. Any thread.
  OpweaveStatus *(*value_new)(OpweaveCall *call, const OpweaveLayout *layout, OpweaveValue *value);
  // Stores a view of consecutive elements of `base`, from element `offset`, in a new shape. A
  // view of strings must cover all of them. Any thread.
  OpweaveStatus *(*value_view)(OpweaveCall *call,
                               OpweaveValue base,
                               uint64_t offset,
                               const int64_t *shape,
                               int32_t ndim,
                               OpweaveValue *value);
  // Describes a value. The pointers live until the value is released. Only the data of one from
  // `value_new` may be written. Any thread.
  OpweaveStatus *(*value_tensor)(OpweaveCall *call, OpweaveValue value, OpweaveTensor *tensor);
  // Releases a value before the end of the call, which releases the rest. Any thread.
  void (*value_release)(OpweaveCall *call, OpweaveValue value);
  // Calls `chunk` with each index below `count`, on this thread and on idle compute threads
  // within the budget, and returns when all have ended. After a failure, which it returns,
  // further indices are skipped. A chunk must not block.
  OpweaveStatus *(*parallel_for)(OpweaveCall *call,
                                 uint64_t count,
                                 OpweaveStatus *(*chunk)(void *context, uint64_t index),
                                 void *context);
  // Returns how many threads the call may keep busy; at least 1. Any thread.
  uint64_t (*thread_budget)(OpweaveCall *call);
  // Starts another operator and stores a ticket for it. The request is copied, and its values
  // may then be released. Several may run at once. The failure of one that is never waited for
  // becomes this call's failure.
  OpweaveStatus *(*call_start)(OpweaveCall *call, const OpweaveRequest *request, uint64_t *ticket);
  // Waits for a ticket, once, and stores as many outputs as the request asked for, as values of
  // this call. This needs no free thread, so it cannot deadlock.
  OpweaveStatus *(*call_wait)(OpweaveCall *call, uint64_t ticket, OpweaveValue *outputs);
  // Keeps the call open, without a thread, until `complete`, even if `run` fails. The operator
  // must have declared that it finishes later.
  OpweaveStatus *(*defer)(OpweaveCall *call);
  // Ends a deferred call, exactly once, with null or a status, which the host takes over. The
  // caller must not use the handle, the arguments or the outputs again. The callback of
  // `on_cancel` can run inside it. Any thread.
  void (*complete)(OpweaveCall *call, OpweaveStatus *status);
  // In a source, which is an operator with ordered state and no inputs: says that there is no
  // more data, in place of setting the outputs. Any thread.
  void (*end_of_data)(OpweaveCall *call);
  // Returns 1 once the run has been cancelled, as it is at its deadline, else 0. Any thread.
  uint32_t (*is_cancelled)(OpweaveCall *call);
  // Has `notify` called exactly once, on any thread, before the call ends: with 1 as soon as the
  // run is cancelled, or else with 0 at the end. The call's end waits for it, so it must return
  // quickly. Of the call's services it may use only `complete`. `context` stays the plugin's, so
  // `notify` is the place to free it. It can run inside `on_cancel`, if the run is already
  // cancelled, and inside `complete`, so hold no lock there that it needs.
  void (*on_cancel)(OpweaveCall *call,
                    OpweaveStatus *(*notify)(void *context, uint32_t cancelled),
                    void *context);
  // Returns the nanoseconds until the run's deadline, or all ones without one. Any thread.
  uint64_t (*time_left)(OpweaveCall *call);
  // Returns a seed that differs between nodes, runs and clones of a predictor, and not with
  // scheduling or optimisation. Any thread.
  uint64_t (*seed)(OpweaveCall *call);
  // Since 1.1. Returns a seed that all nodes of a run share, for an operator that has a seed of
  // its own. It is 0 in the first run of a predictor whose seed is 0. Any thread.
  uint64_t (*run_seed)(OpweaveCall *call);
  // Since 1.1. Like `option`, for a password or a key, which the host then never stores.
  uint32_t (*secret_option)(OpweaveLoader *loader, OpweaveStr name, OpweaveStr *value);
  // Since 1.1. In `create`: offers a filled block, which is never written again, to the plugin's
  // later nodes that have the same constant input on the same device. `layout` names how it was
  // made from that input. The plugin still frees its handle.
  void (*block_share)(OpweaveNode *node, uint64_t input, OpweaveStr layout, OpweaveBlock *block);
  // Since 1.1. In `create`: returns 1 and stores a new handle for a block that was offered for
  // this constant and layout, or returns 0. The block lives until its last handle is freed.
  uint32_t (*block_find)(OpweaveNode *node,
                         uint64_t input,
                         OpweaveStr layout,
                         OpweaveBlock **block,
                         void **data);
} OpweaveHost;

// The type of `opweave_plugin_init`, the one symbol that a plugin exports.
//
// It is called once for each engine that loads the plugin, perhaps on several threads at once, so
// what belongs to one engine goes in the contexts, not in globals. It calls `describe_plugin`,
// then `register_operator` for each operator. If it fails, nothing is registered. `host` lives as
// long as the process; `loader` lives until the function returns.
typedef OpweaveStatus *(*OpweavePluginInit)(const OpweaveHost *host, OpweaveLoader *loader);

// A launch of a kernel from PTX text.
typedef struct {
  // The size of this struct.
  uint64_t size;
  // The module. The host compiles it once and knows it by its address, so it must stay
  // unchanged for as long as the process lives.
  OpweaveStr ptx;
  // The name of the entry function.
  OpweaveStr entry;
  // Blocks in x, y and z. If any is 0, nothing is launched.
  uint32_t grid[3];
  // Threads of a block in x, y and z.
  uint32_t block[3];
  // Bytes of dynamic shared memory.
  uint64_t shared_bytes;
  // The bytes of each of the entry function's parameters.
  const OpweaveStr *params;
  // How many.
  uint64_t num_params;
} OpweaveLaunch;

// The table of the extension `opweave.cuda`, for CUDA kernels. A host built without CUDA has none.
typedef struct {
  // The size of this struct.
  uint64_t size;
  // Stores the `CUstream` on which the inputs are ready and all work must be enqueued. The host
  // owns it; use it only during this call.
  OpweaveStatus *(*stream)(OpweaveCall *call, void **stream);
  // Enqueues a kernel on the call's stream, with a copy of the parameters.
  OpweaveStatus *(*launch)(OpweaveCall *call, const OpweaveLaunch *launch);
  // Waits for the call's stream and copies device memory to the host. This blocks.
  OpweaveStatus *(*read_back)(OpweaveCall *call, void *to, const void *from, uint64_t bytes);
  // In `create`: copies bytes to device memory that lives until `block_free`.
  OpweaveStatus *(*block_upload)(OpweaveNode *node,
                                 OpweaveStr bytes,
                                 OpweaveBlock **block,
                                 void **data);
  // Since 1.1, in `create`: the compute capability of the GPU, such as 90 for 9.0, or 0 for none.
  uint32_t (*compute_capability)(OpweaveNode *node);
  // Since 1.1, in `create`: how many multiprocessors that GPU has.
  uint32_t (*multiprocessors)(OpweaveNode *node);
} OpweaveCuda;

// Since 1.1. The table of the extension `opweave.containers`. What a container holds is in host
// memory, is shared and not copied, and must not be written again. Any thread.
typedef struct {
  // The size of this struct.
  uint64_t size;
  // Stores a new container: a sequence of the parts, a map of two parts, or none of no parts.
  // A map's keys are 64-bit signed integers or strings. With a matrix of numbers as the values,
  // it stores a sequence with a map for each row.
  OpweaveStatus *(*make)(OpweaveCall *call,
                         OpweaveDataType dtype,
                         const OpweaveValue *parts,
                         uint64_t num_parts,
                         OpweaveValue *value);
  // Stores an item of a sequence, or with index 0 the keys of a map and with 1 its values.
  OpweaveStatus *(*part)(OpweaveCall *call,
                         OpweaveValue container,
                         uint64_t index,
                         OpweaveValue *value);
  // Stores the sequence that is an input followed by one more item. It takes constant time if
  // nothing else refers to that input, not even a value of this call.
  OpweaveStatus *(*append)(OpweaveCall *call, uint64_t input, OpweaveValue item, OpweaveValue *value);
} OpweaveContainers;


/* Makes a string struct from a literal, in an initializer. As an argument in C, it takes a cast:
 * (OpweaveStr)OPWEAVE_STR("text"). */
#define OPWEAVE_STR(literal) {(const uint8_t *)(literal), sizeof(literal) - 1}

/* The name of the extension whose table is OpweaveCuda. */
#define OPWEAVE_CUDA_EXTENSION "opweave.cuda"
/* The name of the extension whose table is OpweaveContainers. */
#define OPWEAVE_CONTAINERS_EXTENSION "opweave.containers"

#ifdef __cplusplus
extern "C"
#endif
__attribute__((visibility("default")))
OpweaveStatus *opweave_plugin_init(const OpweaveHost *host, OpweaveLoader *loader);

#endif /* OPWEAVE_PLUGIN_H */
