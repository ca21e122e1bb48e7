//! The test host's table, and the services of a call handle.
//!
//! A handle is a pointer to one of the host's own structs, and a status is a boxed [`Error`]. Only
//! this crate calls the services, with a live handle and valid pointers; `SAFETY` comments in the
//! host cite that as "the ABI".

use std::ffi::c_void;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::Relaxed};
use std::{mem, ptr, thread};

use opweave_abi as abi;

use super::attrs;
use super::frame::{Frame, Listener, Notify};
use super::kernel::{self, Spec};
use super::loading::{self, string};
use super::memory::{Memory, Tensor};
use crate::boundary::text;
use crate::{DType, Error, ErrorKind, Result, older_host};

const THREAD_BUDGET: u64 = 4;

pub(crate) static TABLE: abi::Host = abi::Host {
    size: size_of::<abi::Host>() as u64,
    abi_major: abi::ABI_MAJOR,
    abi_minor: abi::ABI_MINOR,
    describe_plugin: loading::describe_plugin,
    register_operator: loading::register_operator,
    option: loading::option,
    session,
    extension,
    log,
    status_new,
    status_kind,
    status_message,
    status_free,
    infer_output: kernel::infer_output,
    block_new: kernel::block_new,
    block_free: kernel::block_free,
    release_input: kernel::release_input,
    output,
    output_reuse,
    output_value,
    scratch,
    value_of_input,
    value_new,
    value_view,
    value_tensor,
    value_release,
    parallel_for,
    thread_budget,
    call_start,
    call_wait,
    defer,
    complete,
    end_of_data,
    is_cancelled,
    on_cancel,
    time_left,
    seed,
    run_seed,
    secret_option: loading::option,
    // A test has one node.
    block_share: older_host::share_nothing,
    block_find: older_host::find_nothing,
};

type Call = *mut abi::Call;
type Status = *mut abi::Status;
type Data = *mut *mut c_void;

pub(super) fn serve(service: impl FnOnce() -> Result<()>) -> Status {
    service().map_or_else(|error| Box::into_raw(Box::new(error)).cast(), |()| ptr::null_mut())
}

/// # Safety
/// `status` is null or a status of this host that nobody else will use.
pub(super) unsafe fn to_result(status: Status) -> Result<()> {
    // SAFETY: the caller's promise.
    if status.is_null() { Ok(()) } else { Err(*unsafe { Box::from_raw(status.cast()) }) }
}

/// # Safety
/// `call` must be live for `'a`.
unsafe fn frame<'a>(call: Call) -> &'a Frame {
    // SAFETY: the caller's promise.
    unsafe { &*call.cast() }
}

/// Runs a service, and stores what it returns.
///
/// # Safety
/// `call` must be live, and `result` valid for writing.
unsafe fn store<T>(
    call: Call,
    result: *mut T,
    service: impl FnOnce(&Frame) -> Result<T>,
) -> Status {
    // SAFETY: the caller's promise.
    serve(|| unsafe { service(frame(call)).map(|value| result.write(value)) })
}

/// # Safety
/// `layout` must be as the ABI says.
unsafe fn allocate(layout: *const abi::Layout) -> Result<Tensor> {
    // SAFETY: the caller's promise.
    let (layout, shape) =
        unsafe { (*layout, abi::slice((*layout).shape.cast(), (*layout).ndim as u64)) };
    let dtype = DType::from_abi(layout.dtype).ok_or_else(|| Error::unsupported("unknown type"))?;
    Tensor::new(dtype, shape, layout.string_bytes as usize)
}

/// A well-spread number that is the same in every process.
pub(super) fn mix(parts: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(parts)
}

extern "C" fn session(_: *mut abi::Loader) -> *mut abi::Session {
    ptr::dangling_mut()
}

extern "C" fn extension(_: *mut abi::Session, _: abi::Str) -> *const c_void {
    ptr::null()
}

#[allow(clippy::print_stderr, reason = "a test shows it when it fails")]
unsafe extern "C" fn log(_: *mut abi::Session, _: u32, message: abi::Str) {
    // SAFETY: the ABI.
    eprintln!("{}", unsafe { string(message) });
}

unsafe extern "C" fn status_new(kind: i32, message: abi::Str) -> Status {
    // SAFETY: the ABI.
    serve(|| Err(Error::new(ErrorKind::from_code(kind), unsafe { string(message) })))
}

unsafe extern "C" fn status_kind(status: *const abi::Status) -> i32 {
    // SAFETY: the ABI.
    unsafe { &*status.cast::<Error>() }.kind() as i32
}

unsafe extern "C" fn status_message(status: *const abi::Status) -> abi::Str {
    // SAFETY: the ABI.
    text(unsafe { &*status.cast::<Error>() }.message())
}

unsafe extern "C" fn status_free(status: Status) {
    // SAFETY: the ABI.
    drop(unsafe { to_result(status) });
}

unsafe extern "C" fn output(
    call: Call,
    index: u64,
    layout: *const abi::Layout,
    data: Data,
) -> Status {
    // SAFETY: the ABI.
    unsafe { store(call, data, |frame| frame.set_output(index as usize, allocate(layout)?)) }
}

unsafe extern "C" fn output_reuse(call: Call, index: u64, input: u64, data: Data) -> Status {
    // SAFETY: the ABI.
    unsafe { store(call, data, |frame| frame.reuse(index as usize, input as usize)) }
}

unsafe extern "C" fn output_value(call: Call, index: u64, value: abi::Value) -> Status {
    // SAFETY: the ABI.
    let frame = unsafe { frame(call) };
    serve(|| frame.set_output(index as usize, frame.value(value)?).map(drop))
}

unsafe extern "C" fn scratch(call: Call, bytes: u64, data: Data) -> Status {
    let allocate = |frame: &Frame| {
        let memory = Memory::new(bytes as usize)?;
        let address = memory.address();
        frame.state().scratch.push(memory);
        Ok(address)
    };
    // SAFETY: the ABI.
    unsafe { store(call, data, allocate) }
}

unsafe extern "C" fn value_of_input(call: Call, index: u64, value: *mut abi::Value) -> Status {
    // SAFETY: the ABI.
    unsafe { store(call, value, |frame| Ok(frame.add_value(frame.input(index as usize)?.clone()))) }
}

unsafe extern "C" fn value_new(
    call: Call,
    layout: *const abi::Layout,
    value: *mut abi::Value,
) -> Status {
    // SAFETY: the ABI.
    unsafe { store(call, value, |frame| Ok(frame.add_value(allocate(layout)?))) }
}

unsafe extern "C" fn value_view(
    call: Call,
    base: abi::Value,
    offset: u64,
    shape: *const i64,
    ndim: i32,
    value: *mut abi::Value,
) -> Status {
    // SAFETY: the ABI.
    unsafe {
        let (offset, shape) = (offset as usize, abi::slice(shape.cast(), ndim as u64));
        store(call, value, |frame| Ok(frame.add_value(frame.value(base)?.view(offset, shape)?)))
    }
}

unsafe extern "C" fn value_tensor(
    call: Call,
    value: abi::Value,
    tensor: *mut abi::Tensor,
) -> Status {
    // SAFETY: the ABI. The shape is shared with the frame's copy of the value, so it stays.
    unsafe { store(call, tensor, |frame| Ok(frame.value(value)?.to_abi())) }
}

unsafe extern "C" fn value_release(call: Call, value: abi::Value) {
    // SAFETY: the ABI.
    let values = &mut unsafe { frame(call) }.state().values;
    values.get_mut((value as usize).wrapping_sub(1)).map(Option::take);
}

unsafe extern "C" fn parallel_for(
    _: Call,
    count: u64,
    chunk: Option<unsafe extern "C" fn(*mut c_void, u64) -> Status>,
    context: *mut c_void,
) -> Status {
    let (next, context) = (AtomicU64::new(0), AtomicPtr::new(context));
    let claim = || next.fetch_update(Relaxed, Relaxed, |at| (at < count).then(|| at + 1)).ok();
    let work = || {
        while let Some((chunk, index)) = chunk.zip(claim()) {
            // SAFETY: the ABI, which lets the chunk and its context be used from several threads.
            let result = unsafe { to_result(chunk(context.load(Relaxed), index)) };
            result.inspect_err(|_| next.store(count, Relaxed))?;
        }
        Ok(())
    };
    serve(|| {
        thread::scope(|scope| {
            let others: Vec<_> = (1..count.min(THREAD_BUDGET)).map(|_| scope.spawn(work)).collect();
            let own = work();
            others.into_iter().flat_map(|other| other.join()).fold(own, Result::and)
        })
    })
}

extern "C" fn thread_budget(_: Call) -> u64 {
    THREAD_BUDGET
}

unsafe extern "C" fn call_start(
    call: Call,
    request: *const abi::Request,
    ticket: *mut u64,
) -> Status {
    // SAFETY: the ABI.
    unsafe {
        store(call, ticket, |frame| {
            let request @ abi::Request { opset, num_outputs, .. } = *request;
            let name = loading::full_name(&string(request.domain), &string(request.name));
            let attrs = attrs::copy_named(request.attrs, request.num_attrs);
            let outputs = Some(num_outputs as usize);
            let spec = Spec::new(&frame.run.registry, &name, opset, &attrs, outputs)?;
            let tensor = |&value| (value != 0).then(|| frame.value(value)).transpose();
            let tensors = |values, count| -> Result<_> {
                abi::slice(values, count).iter().map(tensor).collect()
            };
            let inputs = tensors(request.inputs, request.num_inputs)?;
            frame.nest(spec, inputs, tensors(request.outputs, num_outputs)?)
        })
    }
}

unsafe extern "C" fn call_wait(call: Call, ticket: u64, outputs: *mut abi::Value) -> Status {
    // SAFETY: the ABI.
    let frame = unsafe { frame(call) };
    serve(|| {
        let result = frame.state().tickets.get_mut(ticket as usize).and_then(Option::take);
        let result = result.ok_or_else(|| Error::misuse(format!("ticket {ticket} is not open")))?;
        for (position, tensor) in result?.into_iter().enumerate() {
            // SAFETY: by the ABI there is room for as many outputs as the request asked for.
            unsafe { outputs.add(position).write(frame.add_value(tensor)) };
        }
        Ok(())
    })
}

unsafe extern "C" fn defer(call: Call) -> Status {
    // SAFETY: the ABI.
    let frame = unsafe { frame(call) };
    serve(|| {
        frame.check_thread()?;
        if !frame.kernel.spec.operator.finishes_later() {
            Err(Error::misuse("it did not declare that it finishes later"))
        } else if mem::replace(&mut frame.state().is_deferred, true) {
            Err(Error::misuse("a call can be deferred only once"))
        } else {
            Ok(())
        }
    })
}

unsafe extern "C" fn complete(call: Call, status: Status) {
    // SAFETY: the ABI. The frame is let go before the result is sent, which ends its life.
    let (completion, result) =
        unsafe { (frame(call).state().completion.take(), to_result(status)) };
    _ = completion.map(|completion| completion.send(result));
}

unsafe extern "C" fn end_of_data(call: Call) {
    // SAFETY: the ABI.
    unsafe { frame(call) }.state().at_end_of_data = true;
}

unsafe extern "C" fn is_cancelled(call: Call) -> u32 {
    // SAFETY: the ABI.
    unsafe { frame(call) }.is_cancelled().into()
}

unsafe extern "C" fn on_cancel(call: Call, notify: Option<Notify>, context: *mut c_void) {
    // SAFETY: the ABI.
    let frame = unsafe { frame(call) };
    frame.state().listeners.extend(notify.map(|notify| Listener(notify, context)));
    if frame.is_cancelled() {
        frame.notify(true);
    }
}

unsafe extern "C" fn time_left(call: Call) -> u64 {
    // SAFETY: the ABI.
    let time = unsafe { frame(call) }.run.time_left();
    time.and_then(|time| time.as_nanos().try_into().ok()).unwrap_or(u64::MAX)
}

unsafe extern "C" fn seed(call: Call) -> u64 {
    // SAFETY: the ABI.
    mix(unsafe { frame(call) }.run.seed)
}

unsafe extern "C" fn run_seed(call: Call) -> u64 {
    // SAFETY: the ABI.
    unsafe { frame(call) }.run.number
}
