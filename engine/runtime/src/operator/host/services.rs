//! The services of a call handle, but for calling other operators.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::time::Instant;

use opweave_abi as abi;
use parking_lot::ReentrantMutex;

use super::frame::{CallTensor, Frame, State};
use super::kernel::{Kernel, Opaque};
use super::{log_failure, raw, serve, to_result};
use crate::base::{Error, Result, ensure};
use crate::device::Access;
use crate::operator::PortInfo;
use crate::tensor::{DType, Tensor, byte_size};

impl Frame<'_> {
    #[inline]
    fn output_port(&self, index: u64) -> Result<&PortInfo> {
        if index as usize >= self.kernel.num_outputs {
            return Err(Error::misuse(format_args!("it has no output {index}")));
        }
        Ok(self.kernel.operator.output(index as usize))
    }

    /// The place for an output of this type and rank, if its port allows them and it is not yet set.
    #[inline(always)]
    fn vacancy<'s>(
        &self,
        outputs: &'s mut [Option<CallTensor>],
        index: u64,
        (dtype, rank): (DType, usize),
    ) -> Result<&'s mut Option<CallTensor>> {
        let port = self.output_port(index)?;
        port.check("output", Some(dtype), Some(rank)).map_err(|it| Error::misuse(it.message()))?;
        match &mut outputs[index as usize] {
            Some(_) => Err(Error::misuse(format_args!("output `{}` is set twice", port.name))),
            unset => Ok(unset),
        }
    }

    /// Checks an output against its port and sets it.
    #[inline(always)]
    fn set_output(&self, state: &mut State, index: u64, held: CallTensor) -> Result<()> {
        let (port, tensor) = (self.output_port(index)?, &held.tensor);
        let place =
            self.vacancy(&mut state.outputs, index, (tensor.dtype(), tensor.shape().len()))?;
        if !self.kernel.is_in_place(port, tensor) {
            return Err(Error::misuse(format_args!(
                "output `{}` is on the wrong device",
                port.name
            )));
        }
        *place = Some(held);
        Ok(())
    }

    /// Sets an output to a tensor, or copies that into the one that was given for it.
    #[inline(always)]
    pub(super) fn set_value(&self, state: &mut State, index: u64, held: CallTensor) -> Result<()> {
        let Some(given) = self.given(index, held.tensor.dtype(), held.tensor.shape())? else {
            return self.set_output(state, index, held);
        };
        let bytes = held.tensor.bytes()?;
        self.set_output(state, index, CallTensor { tensor: given.clone(), room: None })?;
        // SAFETY: by the ABI only this call uses a given tensor, which has this size. The kernel has
        // no pointer to it, since the output was not set before.
        unsafe { given.address().copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    /// The tensor that a calling operator wants an output written into.
    #[inline(always)]
    fn given(&self, index: u64, dtype: DType, shape: &[usize]) -> Result<Option<&Tensor>> {
        let Some(Some(given)) = self.given.get(index as usize) else { return Ok(None) };
        let fits = given.dtype() == dtype && given.shape() == shape;
        ensure!(fits, "output {index} is {dtype} {shape:?}, but was to be written into {given}");
        Ok(Some(given))
    }

    #[inline(always)]
    pub(super) fn readable_input(&self, state: &State, index: u64) -> Result<&Tensor> {
        let input = self.inputs.get(index as usize).and_then(Option::as_ref);
        let is_readable = |input: &&Tensor| {
            !input.address().is_null() && state.reused.unbounded_shr(index as u32) & 1 == 0
        };
        let gone = || Error::misuse(format_args!("input {index} is missing, released or reused"));
        input.filter(is_readable).ok_or_else(gone)
    }
}

impl State {
    pub(super) fn add_value(&mut self, held: CallTensor) -> abi::Value {
        self.values.push(Some(Box::new(held)));
        self.values.len() as u64
    }

    pub(super) fn value(&self, value: abi::Value) -> Result<&CallTensor> {
        let held = self.values.get((value as usize).wrapping_sub(1)).and_then(Option::as_deref);
        held.ok_or_else(|| Error::misuse(format_args!("value {value} does not exist")))
    }
}

/// # Safety
/// `layout` must be as the ABI says.
#[inline]
unsafe fn read_layout<'a>(layout: *const abi::Layout) -> Result<(DType, &'a [usize], usize)> {
    // SAFETY: the caller's promise.
    let (layout, shape) = unsafe { (&*layout, raw::shape((*layout).shape, (*layout).ndim)?) };
    let dtype = raw::dtype(layout.dtype)?;
    Ok((dtype, shape, if dtype == DType::String { layout.string_bytes as usize } else { 0 }))
}

pub(super) unsafe extern "C" fn output(
    call: *mut abi::Call,
    index: u64,
    layout: *const abi::Layout,
    data: *mut *mut c_void,
) -> *mut abi::Status {
    serve(|| {
        // SAFETY: the ABI.
        let (frame, (dtype, shape, room)) = unsafe { (Frame::of(call), read_layout(layout)?) };
        let on_host = frame.kernel.is_on_host(frame.output_port(index)?);
        ensure!(on_host || dtype != DType::String, "strings cannot be on a GPU");
        let (host, mut state) = (&frame.predictor.resources.host, frame.state.lock());
        let tensor = match (frame.given(index, dtype, shape)?, frame.kernel.gpu()) {
            (Some(given), _) => given.clone(),
            (None, Some(gpu)) if !on_host => {
                Tensor::allocate_in(dtype, shape, |bytes| frame.storage_on(gpu, bytes))?
            }
            (None, _) if frame.remote.is_some() => {
                let (bytes, remote) = (byte_size(dtype, shape, room)?, frame.remote.as_ref());
                let shared = remote.map_or(Ok(None), |remote| remote.output_storage(bytes))?;
                Tensor::over(shared.map_or_else(|| host.storage(bytes), Ok)?, dtype, shape)
            }
            (None, _) => {
                let State { outputs, spare, .. } = &mut *state;
                let place = frame.vacancy(outputs, index, (dtype, shape.len()))?;
                let new = Tensor::allocate_or_reuse(host, spare, dtype, shape, room)?;
                let held =
                    place.get_or_insert_with(|| CallTensor { tensor: new(), room: Some(room) });
                // SAFETY: the ABI.
                unsafe { data.write(held.tensor.address().cast()) };
                return Ok(());
            }
        };
        let address = tensor.address();
        frame.set_output(&mut state, index, CallTensor { tensor, room: Some(room) })?;
        // SAFETY: the ABI.
        unsafe { data.write(address.cast()) };
        Ok(())
    })
}

pub(super) unsafe extern "C" fn output_reuse(
    call: *mut abi::Call,
    index: u64,
    input: u64,
    data: *mut *mut c_void,
) -> *mut abi::Status {
    serve(|| {
        // SAFETY: the ABI.
        let (frame, data) = unsafe { (Frame::of(call), &mut *data) };
        *data = ptr::null_mut();
        let (port, mut state) = (frame.output_port(index)?, frame.state.lock());
        let Ok(tensor) = frame.readable_input(&state, input) else { return Ok(()) };
        if port.hints & abi::PORT_HINT_REUSES_INPUT != 0
            && input < u64::BITS.into()
            && tensor.is_writable()
            && frame.kernel.is_in_place(port, tensor)
            && tensor.dtype() != DType::String
            && !frame.kernel.operator.input(input as usize).has(abi::PORT_MUTATED)
            && frame.given.is_empty()
        {
            frame.follow(tensor, Access::Write)?;
            frame.set_output(
                &mut state,
                index,
                CallTensor { tensor: tensor.clone(), room: None },
            )?;
            state.reused |= 1 << input;
            *data = tensor.address().cast();
        }
        Ok(())
    })
}

pub(super) unsafe extern "C" fn output_value(
    call: *mut abi::Call,
    index: u64,
    value: abi::Value,
) -> *mut abi::Status {
    serve(|| {
        // SAFETY: the ABI.
        let frame = unsafe { Frame::of(call) };
        let mut state = frame.state.lock();
        let held = state.value(value)?.clone();
        frame.set_value(&mut state, index, held)
    })
}

pub(super) unsafe extern "C" fn scratch(
    call: *mut abi::Call,
    bytes: u64,
    data: *mut *mut c_void,
) -> *mut abi::Status {
    serve(|| {
        // SAFETY: the ABI.
        let (frame, data) = unsafe { (Frame::of(call), &mut *data) };
        let storage = match frame.kernel.gpu() {
            Some(gpu) => frame.storage_on(gpu, bytes as usize)?,
            None => frame.predictor.resources.host.storage(bytes as usize)?,
        };
        *data = storage.address().cast();
        frame.state.lock().scratch.push(storage);
        Ok(())
    })
}

/// Runs a service that makes a value.
///
/// # Safety
/// `call` must be live, and `value` valid for writing.
#[inline]
pub(super) unsafe fn make_value(
    call: *mut abi::Call,
    value: *mut abi::Value,
    make: impl FnOnce(&Frame<'_>, &State) -> Result<CallTensor>,
) -> *mut abi::Status {
    serve(|| {
        // SAFETY: the caller's promise.
        let (frame, value) = unsafe { (Frame::of(call), &mut *value) };
        let mut state = frame.state.lock();
        let held = make(frame, &state)?;
        *value = state.add_value(held);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn value_of_input(
    call: *mut abi::Call,
    index: u64,
    value: *mut abi::Value,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    unsafe {
        make_value(call, value, |frame, state| {
            Ok(CallTensor { tensor: frame.readable_input(state, index)?.clone(), room: None })
        })
    }
}

pub(super) unsafe extern "C" fn value_new(
    call: *mut abi::Call,
    layout: *const abi::Layout,
    value: *mut abi::Value,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    unsafe {
        make_value(call, value, |frame, _| {
            let (dtype, shape, room) = read_layout(layout)?;
            Ok(CallTensor {
                tensor: Tensor::allocate(&frame.predictor.resources.host, dtype, shape, room)?,
                room: Some(room),
            })
        })
    }
}

pub(super) unsafe extern "C" fn value_view(
    call: *mut abi::Call,
    base: abi::Value,
    offset: u64,
    shape: *const i64,
    ndim: i32,
    value: *mut abi::Value,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    unsafe {
        make_value(call, value, |_, state| {
            let CallTensor { tensor, room } = state.value(base)?;
            Ok(CallTensor {
                tensor: tensor.view(offset as usize, raw::shape(shape, ndim)?)?,
                room: *room,
            })
        })
    }
}

pub(super) unsafe extern "C" fn value_tensor(
    call: *mut abi::Call,
    value: abi::Value,
    tensor: *mut abi::Tensor,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    serve(|| unsafe {
        tensor.write(Frame::of(call).state.lock().value(value)?.tensor.to_abi());
        Ok(())
    })
}

pub(super) unsafe extern "C" fn value_release(call: *mut abi::Call, value: abi::Value) {
    // SAFETY: the ABI.
    let frame = unsafe { Frame::of(call) };
    let values = &mut frame.state.lock().values;
    if let Some(released) = values.get_mut((value as usize).wrapping_sub(1)).and_then(Option::take)
    {
        frame.note_read(&released.tensor);
    }
    while values.last().is_some_and(Option::is_none) {
        values.pop();
    }
}

pub(super) unsafe extern "C" fn parallel_for(
    call: *mut abi::Call,
    count: u64,
    chunk: Option<unsafe extern "C" fn(*mut c_void, u64) -> *mut abi::Status>,
    context: *mut c_void,
) -> *mut abi::Status {
    serve(|| {
        let (chunk, context) =
            (chunk.ok_or_else(|| Error::misuse("the chunk is null"))?, &Opaque(context));
        // SAFETY: the ABI.
        let frame = unsafe { Frame::of(call) };
        // The loop spends the budget, so a math library in a chunk gets no more of it.
        let threads = if count > 1 { 1 } else { frame.predictor.library_threads };
        let chunk = |index| {
            // SAFETY: the ABI, which lets the chunk and its context be used from several threads.
            let call = || unsafe { to_result(chunk(context.get(), index as u64)) };
            frame.kernel.operator.math.limit(threads, call)
        };
        match frame.context() {
            Ok(Some(body)) => {
                Ok(body
                    .parallel_for(count as usize, frame.predictor.threads, |at| Ok(chunk(at)?))?)
            }
            _ => (0..count as usize).try_for_each(chunk),
        }
    })
}

pub(super) unsafe extern "C" fn thread_budget(call: *mut abi::Call) -> u64 {
    // SAFETY: the ABI.
    unsafe { Frame::of(call) }.predictor.threads as u64
}

pub(super) unsafe extern "C" fn defer(call: *mut abi::Call) -> *mut abi::Status {
    serve(|| {
        // SAFETY: the ABI.
        let frame = unsafe { Frame::of(call) };
        frame.context()?;
        let later = frame.later.as_ref().and_then(|(later, _)| later.upgrade());
        let later =
            later.ok_or_else(|| Error::misuse("it did not declare that it finishes later"))?;
        let mut state = frame.state.lock();
        if std::mem::replace(&mut state.was_deferred, true) {
            return Err(Error::misuse("a call can be deferred only once"));
        }
        state.deferred = Some(later);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn complete(call: *mut abi::Call, status: *mut abi::Status) {
    let keeps_frame_alive = {
        // SAFETY: the ABI.
        let (mut state, result) = unsafe { (Frame::of(call).state.lock(), to_result(status)) };
        state.failure = state.failure.take().or(result.err());
        state.deferred.take()
    };
    drop(keeps_frame_alive);
}

pub(super) unsafe extern "C" fn end_of_data(call: *mut abi::Call) {
    // SAFETY: the ABI.
    unsafe { Frame::of(call) }.state.lock().at_end_of_data = true;
}

pub(super) unsafe extern "C" fn is_cancelled(call: *mut abi::Call) -> u32 {
    // SAFETY: the ABI.
    unsafe { Frame::of(call) }.is_cancelled().into()
}

type Notify = unsafe extern "C" fn(*mut c_void, u32) -> *mut abi::Status;

/// A cancellation callback, which the first to ask for it calls. The other waits for that, unless it
/// is the callback itself, completing its call.
pub(super) struct Listener(ReentrantMutex<Cell<Option<Callback>>>);

type Callback = (Notify, Opaque, Arc<Kernel>);

impl Listener {
    pub(super) fn notify(&self, is_cancelled: bool) {
        let turn = self.0.lock();
        let callback = turn.take();
        if let Some((notify, context, kernel)) = callback {
            // SAFETY: this is its one call, and the kernel keeps the plugin from shutting down.
            unsafe {
                log_failure(
                    notify(context.0, is_cancelled.into()),
                    format_args!("node `{}`", kernel.name),
                )
            };
        }
    }
}

pub(super) unsafe extern "C" fn on_cancel(
    call: *mut abi::Call,
    notify: Option<Notify>,
    context: *mut c_void,
) {
    // SAFETY: the ABI.
    let frame = unsafe { Frame::of(call) };
    let callback = notify.map(|notify| (notify, Opaque(context), Arc::clone(&frame.kernel)));
    let listener = Arc::new(Listener(ReentrantMutex::new(Cell::new(callback))));
    frame.state.lock().listeners.push(listener.clone());
    if let Ok(Some(body)) = frame.context() {
        let later = frame.later.as_ref().map(|(later, _)| later.clone());
        // The callback keeps a deferred call open, so `complete` never waits for it. Whoever
        // completes may then hold a lock that the callback takes on a cancellation.
        let notify = move || match later.map(|later| later.upgrade()) {
            Some(None) => {} // the call is ending, which notifies
            _open => listener.notify(true),
        };
        match &frame.remote {
            Some(remote) => remote.on_cancel(Box::new(notify)),
            None => body.on_cancel(notify),
        }
    }
}

pub(super) unsafe extern "C" fn time_left(call: *mut abi::Call) -> u64 {
    // SAFETY: the ABI.
    let deadline = unsafe { Frame::of(call) }.deadline();
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    left.and_then(|left| left.as_nanos().try_into().ok()).unwrap_or(u64::MAX)
}

pub(super) unsafe extern "C" fn seed(call: *mut abi::Call) -> u64 {
    // SAFETY: the ABI.
    let frame = unsafe { Frame::of(call) };
    frame.forbid_recording();
    frame.seed
}

pub(super) unsafe extern "C" fn run_seed(call: *mut abi::Call) -> u64 {
    // SAFETY: the ABI.
    let frame = unsafe { Frame::of(call) };
    frame.forbid_recording();
    frame.run.seed
}
