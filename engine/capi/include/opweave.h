/* Embedding opweave. Generated from the opweave-capi crate.
 *
 * 1. Errors. A function that returns an error returns null on success. Any other error is the
 *    caller's, to return from a body or to pass to `opweave_error_free`. A null argument is an error
 *    unless the function says otherwise, but a list may be null if it is empty. After a failure, the
 *    handles that the function was to store are null.
 * 2. Ownership. Arguments are borrowed until the function returns, unless it says that it takes them
 *    over, which it then does even if it fails. Each handle has a function that frees it, and they
 *    may be freed in any order.
 * 3. Options. Set `size` to the size of the struct and zero what you do not need; null options mean
 *    the defaults. Later versions add fields at the end. An older library refuses those that are set.
 * 4. Threads. Every function may be called from any thread, at the same time as others, also on one
 *    handle, except that a context works only on its body's thread, until the body returns, and that
 *    nothing may be used while or after it is freed. Callbacks and deleters run on any thread unless
 *    they say otherwise, and must not unwind or jump out of the library.
 * 5. Order. An operation is a body and the variables that it reads and writes. The result equals
 *    running the bodies one by one in push order. Variables hold no data: they stand for yours.
 * 6. Nesting. A body pushes and waits only through its context or by `opweave_predictor_run`, and
 *    only if it is blocking. Anything else fails at once, since it could deadlock the pool.
 * 7. Tensors. They are DLPack's, in host memory. Include dlpack.h, before or after this file, to use
 *    their fields; the `opweave_tensor_` functions serve without it. Strings have the type code
 *    `OPWEAVE_TYPE_STRING`, which other libraries do not know. Nor can they read a sequence, a map or
 *    none, which travel as tensors too. A deleter must not block.
 * 8. Fork. A child can make an engine of its own if no other thread was in the library. One that it
 *    inherited runs nothing, and freeing that or its predictors leaves the parent's operators alone.
 */

#ifndef OPWEAVE_H
#define OPWEAVE_H

#include <stddef.h>
#include <stdint.h>
#include "opweave_plugin.h"

// The version of this header.
#define OPWEAVE_VERSION "0.1.0"

struct DLManagedTensorVersioned;

// The plugin is mapped from a hidden copy beside its file, which may then be overwritten. Loading
// the path again, once its content or options have changed, gives new predictors the new code.
#define OPWEAVE_LOAD_REPLACEABLE 1

// The plugin runs in a worker process, whatever `CUSTOM_OP_ISOLATION` says.
#define OPWEAVE_LOAD_ISOLATED 2

// The plugin runs in this process, whatever `CUSTOM_OP_ISOLATION` says.
#define OPWEAVE_LOAD_IN_PROCESS 4

// The body runs on the custom-op pool, where it may block, push nested work and wait for that.
#define OPWEAVE_PUSH_BLOCKING 1

// The push fails as overloaded, in place of waiting, when too much is pending.
#define OPWEAVE_PUSH_OR_REFUSE 2

// The body replaces what it writes, so it runs in spite of those variables' marks and clears them.
#define OPWEAVE_PUSH_OVERWRITE 4

// The run fails as overloaded, in place of waiting, when too much is pending.
#define OPWEAVE_RUN_OR_REFUSE 1

// Cancels the runs whose options name it.
typedef struct OpweaveCanceller OpweaveCanceller;

// An engine's settings.
typedef struct OpweaveConfig OpweaveConfig;

// A running body's link to the engine.
typedef struct OpweaveContext OpweaveContext;

// A scheduler with its two pools, memory, a device and the operators that it knows.
typedef struct OpweaveEngine OpweaveEngine;

// One of the `OPWEAVE_ERROR_` kinds, and a message.
typedef struct OpweaveError OpweaveError;

// A planned graph. Many threads may run it at once. It keeps its engine alive.
typedef struct OpweavePredictor OpweavePredictor;

// Keeps an operation open after its body has returned.
typedef struct OpweaveToken OpweaveToken;

// Something that operations read and write.
typedef struct OpweaveVar OpweaveVar;

// Receives a message, which may have several lines, with one of the `OPWEAVE_LOG_` levels. Several
// threads may be in it at once. It must not use an engine.
typedef void (*OpweaveLog)(void *data, uint32_t level, const char *message);

// A value that a plugin asks for by name, such as an endpoint.
typedef struct {
  // The name.
  const char *name;
  // The value, in UTF-8.
  const char *value;
} OpweavePluginOption;

// How a plugin is loaded.
typedef struct {
  // The size of this struct.
  size_t size;
  // Load flags.
  uint32_t flags;
  // The plugin's options. One that it never asks for is an error.
  const OpweavePluginOption *options;
  // How many.
  size_t num_options;
} OpweaveLoadOptions;

// Like a plugin's `opweave_plugin_init`, with a pointer of the program's.
typedef OpweaveStatus *(*OpweaveInit)(void *data, const OpweaveHost *host, OpweaveLoader *loader);

// How a predictor is made.
typedef struct {
  // The size of this struct.
  size_t size;
  // How many threads one operator may keep busy; 0 means `OPWEAVE_MATH_THREADS`.
  size_t math_threads;
  // Where its nodes run: "cpu", "cuda" or "cuda:N"; null means `OPWEAVE_DEVICE`.
  const char *device;
  // What the seeds that operators see are derived from.
  uint64_t seed;
  // The names of the outputs that stay on that device. One that ends in `*` stands for all that start so.
  const char *const *device_outputs;
  // How many.
  size_t num_device_outputs;
} OpweavePredictorOptions;

// What is known of an input or an output before any run. Later versions may add fields.
typedef struct {
  // Its name.
  const char *name;
  // Its element type, or zeros if that is unknown.
  OpweaveDataType dtype;
  // Its rank, or -1 if that is unknown.
  int32_t ndim;
  // The size of each axis, or -1 if that is not fixed.
  const int64_t *shape;
  // The name of each axis' size, such as "batch", or null. Sizes of one name are equal.
  const char *const *size_names;
  // What a container holds, from the outside in: for a sequence its items' type, and for a map its
  // keys' and its values'. A sequence of maps thus has three.
  const OpweaveDataType *item_types;
  // How many those are; 0 if they are not known.
  int32_t num_item_types;
  // 1 if it may be none, and else 0. A run may leave out such an input.
  int32_t is_optional;
} OpweaveValueInfo;

// The work of an operation. It returns null, or an error that marks the variables that it writes,
// so that later operations on them are skipped with the same root cause.
typedef OpweaveError *(*OpweaveBody)(OpweaveContext *context, void *data);

// How an operation runs.
typedef struct {
  // The size of this struct.
  size_t size;
  // Push flags.
  uint32_t flags;
  // Among ready operations, a positive one goes before 0, and a negative one after.
  int32_t priority;
  // What errors and the stall report call the operation. It is copied.
  const char *name;
  // Called with `data` exactly once, on any thread: when the body has returned or is skipped, or
  // when the push fails for any reason but options that the library cannot read.
  void (*destroy)(void *data);
} OpweavePushOptions;

// An input of a run.
typedef struct {
  // Its name in the graph.
  const char *name;
  // The run takes it over, even if it fails, and never changes its elements. It copies them only
  // if they are strided or misaligned. The deleter is called exactly once, when nothing uses them:
  // that can be after a cancelled run has returned, or when an output that shares them is freed.
  // One tensor may serve several inputs of a run.
  struct DLManagedTensorVersioned *tensor;
} OpweaveInput;

// How one run is made.
typedef struct {
  // The size of this struct.
  size_t size;
  // Run flags.
  uint32_t flags;
  // Among ready work, a positive one goes before 0, and a negative one after.
  int32_t priority;
  // How long after the call its deadline is, when it is cancelled and fails; 0 means never.
  uint64_t timeout_ms;
  // What can cancel it, or null.
  const OpweaveCanceller *canceller;
} OpweaveRunOptions;

// Receives a run's result: an error and no outputs, or null and the outputs. It owns the error
// and each tensor, but the list lives only until it returns.
typedef void (*OpweaveDone)(void *data,
                            OpweaveError *error,
                            struct DLManagedTensorVersioned *const *outputs,
                            size_t num_outputs);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Makes a variable for this body's nested work, which can use no other.
OpweaveError *opweave_context_var_new(OpweaveContext *context, OpweaveVar **out);

// Waits for this body's nested work, and runs it meanwhile, so that it needs no free thread. The
// operation takes on any nested failure that no wait has reported.
OpweaveError *opweave_context_wait(OpweaveContext *context);

// Returns 1 once the work has been cancelled, else 0.
int32_t opweave_context_is_cancelled(OpweaveContext *context);

// Keeps the operation open, without a thread, until the token is finished, even if the body fails.
OpweaveError *opweave_context_finish_later(OpweaveContext *context, OpweaveToken **out);

// Gives an operation its result, null or an error, and frees both the token and the error.
OpweaveError *opweave_token_finish(OpweaveToken *token, OpweaveError *result);

// Makes an error, for a body to return. The message is copied, and may be null.
OpweaveError *opweave_error_new(int32_t kind, const char *message);

// Returns the kind of an error, or 0 for null.
int32_t opweave_error_kind(const OpweaveError *error);

// Returns the message of an error, which lives as long as the error, or "" for null.
const char *opweave_error_message(const OpweaveError *error);

// Frees an error; null is allowed.
void opweave_error_free(OpweaveError *error);

// Makes a canceller, for any number of runs on any engines.
OpweaveError *opweave_canceller_new(OpweaveCanceller **out);

// Cancels its runs, now and later. They fail at once; operators that have not started are skipped,
// and running ones are told. A run that has ended keeps its result.
OpweaveError *opweave_canceller_cancel(OpweaveCanceller *canceller);

// Frees a canceller, also while its runs go on; null is allowed.
void opweave_canceller_free(OpweaveCanceller *canceller);

// Makes a sequence, of type `OPWEAVE_TYPE_SEQUENCE` and of shape [`num_items`]. It takes over the
// items as a run does its inputs. One tensor may serve as several items.
OpweaveError *opweave_tensor_sequence(struct DLManagedTensorVersioned *const *items,
                                      size_t num_items,
                                      struct DLManagedTensorVersioned **out);

// Makes a map, of type `OPWEAVE_TYPE_MAP`, from two vectors of one length, which it takes over. The
// keys are strings or 64-bit integers.
OpweaveError *opweave_tensor_map(struct DLManagedTensorVersioned *keys,
                                 struct DLManagedTensorVersioned *values,
                                 struct DLManagedTensorVersioned **out);

// Makes the empty optional, of type `OPWEAVE_TYPE_NONE`. Any other optional is simply its value.
OpweaveError *opweave_tensor_none(struct DLManagedTensorVersioned **out);

// Stores one of a sequence's items, for the caller to free. It shares the elements, read-only, and
// may outlive the sequence.
OpweaveError *opweave_tensor_item(const struct DLManagedTensorVersioned *tensor,
                                  size_t index,
                                  struct DLManagedTensorVersioned **out);

// Stores the vector of a map's keys, as `opweave_tensor_item` does an item.
OpweaveError *opweave_tensor_keys(const struct DLManagedTensorVersioned *tensor,
                                  struct DLManagedTensorVersioned **out);

// Stores the vector of a map's values, in the order of its keys, as `opweave_tensor_item` does an item.
OpweaveError *opweave_tensor_values(const struct DLManagedTensorVersioned *tensor,
                                    struct DLManagedTensorVersioned **out);

// Returns the library's version, such as "1.2.3". `OPWEAVE_VERSION` is the header's.
const char *opweave_version(void);

// Reads the settings from the environment.
OpweaveError *opweave_config_from_env(OpweaveConfig **out);

// Changes a setting as its environment variable would, such as "CUSTOM_OP_NUM_THREADS" to "4".
OpweaveError *opweave_config_set(OpweaveConfig *config, const char *name, const char *value);

// Frees settings; null is allowed.
void opweave_config_free(OpweaveConfig *config);

// Makes an engine. A null `config` means the environment's. Threads start when they are needed.
OpweaveError *opweave_engine_new(const OpweaveConfig *config, OpweaveEngine **out);

// Fails if a GPU, such as "cuda:1", cannot be used; null means `OPWEAVE_DEVICE`. After a kernel has
// faulted there, that lasts until the process ends, so a service's health check should ask this.
// It waits for no work.
OpweaveError *opweave_engine_check_device(OpweaveEngine *engine, const char *device);

// Refuses further pushes and runs, waits as `opweave_wait_all` does, and joins the pools' threads.
// If that takes longer than `timeout_ms`, it cancels what is left and fails, and freeing the engine
// does not wait. Here 0 leaves no time.
OpweaveError *opweave_engine_shutdown(OpweaveEngine *engine, uint64_t timeout_ms);

// Frees an engine's handle; null is allowed. The engine ends when its predictors are freed too: it
// finishes its work, calls the callbacks that are due, joins its threads and shuts its plugins
// down. In a body, freeing returns at once, and that happens afterwards; in a run's callback, it
// does not wait for other runs' callbacks. Every other call on the handle must have returned, and
// so must the push of that body.
void opweave_engine_free(OpweaveEngine *engine);

// Sends the whole library's log to `callback`, or with null nowhere, as at first. Call it before
// anything else, to hear of misspelt settings too. When it returns, the earlier callback has ended.
//
// The level is the most detailed `OPWEAVE_LOG` among the engines that exist, and without any, that
// of the environment at this call.
OpweaveError *opweave_log_set(OpweaveLog callback, void *data);

// Loads a plugin library, and registers all of its operators or none. Loading the same content
// again does nothing. The library is never unloaded and, unless it is replaceable, its file must
// not be overwritten in place.
OpweaveError *opweave_engine_load_plugin(OpweaveEngine *engine,
                                         const char *path,
                                         const OpweaveLoadOptions *options);

// Lets this program be the worker process for its own isolated plugins, so that it needs no
// `opweave` command. Call it first in `main`, and return from there if the result is not 0.
uint32_t opweave_serve_if_worker(void);

// Registers operators of this program, all or none. It calls `init` once, on this thread, and from
// then on they are a plugin like any other. `data` may be null.
OpweaveError *opweave_engine_register(OpweaveEngine *engine, OpweaveInit init, void *data);

// Reads and plans an ONNX model (.onnx) or a pipeline (.toml), from a file or an `hf://` path. An
// engine's first predictor loads the plugins of `CUSTOM_OP_PATH`; a graph never loads any.
OpweaveError *opweave_predictor_new(OpweaveEngine *engine,
                                    const char *graph,
                                    const OpweavePredictorOptions *options,
                                    OpweavePredictor **out);

// Makes a predictor that shares the plan and the weights, and has its own ordered operator state,
// which starts anew.
OpweaveError *opweave_predictor_clone(const OpweavePredictor *predictor, OpweavePredictor **out);

// Returns how many inputs a run must be given unless they may be none, or 0 for null.
size_t opweave_predictor_num_inputs(const OpweavePredictor *predictor);

// Returns how many outputs a run gives, or 0 for null.
size_t opweave_predictor_num_outputs(const OpweavePredictor *predictor);

// Describes an input. The description lives as long as the predictor.
OpweaveError *opweave_predictor_input(const OpweavePredictor *predictor,
                                      size_t index,
                                      const OpweaveValueInfo **out);

// Describes an output, as far as it can be inferred. The description lives as long as the predictor.
OpweaveError *opweave_predictor_output(const OpweavePredictor *predictor,
                                       size_t index,
                                       const OpweaveValueInfo **out);

// Frees a predictor; null is allowed. Runs with a callback go on, and outputs stay valid. If nothing
// else keeps its engine alive, that ends as `opweave_engine_free` says.
void opweave_predictor_free(OpweavePredictor *predictor);

// Pushes an operation, and never runs it here unless the engine is naive. It waits while
// `OPWEAVE_MAX_PENDING` operations are pending. A variable may be listed several times, and `data`
// may be null. By default the body runs on the compute pool, where it must never block.
OpweaveError *opweave_push(OpweaveEngine *engine,
                           OpweaveVar *const *reads,
                           size_t num_reads,
                           OpweaveVar *const *writes,
                           size_t num_writes,
                           OpweaveBody body,
                           void *data,
                           const OpweavePushOptions *options);

// Like `opweave_push`, for work nested in a blocking body. It never waits for room, and the
// body's operation ends only when this one has.
OpweaveError *opweave_context_push(OpweaveContext *context,
                                   OpweaveVar *const *reads,
                                   size_t num_reads,
                                   OpweaveVar *const *writes,
                                   size_t num_writes,
                                   OpweaveBody body,
                                   void *data,
                                   const OpweavePushOptions *options);

// Runs a predictor, and waits. It stores each output, in the predictor's order, for the caller to
// free. They are contiguous and not copied, and read-only if anything else shares their elements.
// In a blocking body or operator, the run nests in it.
OpweaveError *opweave_predictor_run(const OpweavePredictor *predictor,
                                    const OpweaveInput *inputs,
                                    size_t num_inputs,
                                    struct DLManagedTensorVersioned **outputs,
                                    size_t num_outputs,
                                    const OpweaveRunOptions *options);

// Starts a run, and never waits. Unless this returns an error, `done` is called exactly once, with
// `data`, which may be null, and with the outputs or whatever else goes wrong.
//
// An engine calls these callbacks one at a time, on a thread outside its pools, so they may use
// every function, but a slow one delays the others. A naive engine calls it before this returns.
// A body or an operator cannot start such a run.
OpweaveError *opweave_predictor_run_async(const OpweavePredictor *predictor,
                                          const OpweaveInput *inputs,
                                          size_t num_inputs,
                                          OpweaveDone done,
                                          void *data,
                                          const OpweaveRunOptions *options);

// Makes a tensor of the elements that `elements` describes, which may have strides and an offset.
// An element of under 8 bits takes a byte, and fills its lowest bits.
//
// With a null `destroy`, they are copied to the host. Otherwise they are shared as an input's are, and must not
// change until `destroy` is called with `data`, which happens exactly once, also after a failure.
OpweaveError *opweave_tensor_new(const OpweaveTensor *elements,
                                 void (*destroy)(void *data),
                                 void *data,
                                 struct DLManagedTensorVersioned **out);

// Makes a tensor from copies of byte strings, which must fill the shape.
OpweaveError *opweave_tensor_from_strings(const int64_t *shape,
                                          int32_t ndim,
                                          const OpweaveStr *strings,
                                          size_t num_strings,
                                          struct DLManagedTensorVersioned **out);

// Stores a tensor's `dl_tensor`, whose pointers live as long as the tensor. Those from this library
// are contiguous and have no offset. Treat the elements as read-only. A container has no elements
// to read, and its one size is its length.
OpweaveError *opweave_tensor_elements(const struct DLManagedTensorVersioned *tensor,
                                      OpweaveTensor *out);

// Stores one of a tensor's strings, counted in row-major order. It lives as long as the tensor, and
// has no terminator.
OpweaveError *opweave_tensor_string(const struct DLManagedTensorVersioned *tensor,
                                    size_t index,
                                    OpweaveStr *out);

// Calls a tensor's deleter, if it has one; null is allowed.
void opweave_tensor_free(struct DLManagedTensorVersioned *tensor);

// Waits for everything pushed so far, and may run compute operations meanwhile. The error names
// the root cause of each failure that no earlier wait has reported, and has the first one's kind.
OpweaveError *opweave_wait_all(OpweaveEngine *engine);

// Makes a variable.
OpweaveError *opweave_var_new(OpweaveEngine *engine, OpweaveVar **out);

// Waits for the writes of a variable pushed so far. If the last failed or was skipped, this gives
// the root cause, every time.
OpweaveError *opweave_var_wait(OpweaveVar *var);

// Frees a variable, also while operations use it or after its engine; null is allowed.
void opweave_var_free(OpweaveVar *var);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* OPWEAVE_H */
