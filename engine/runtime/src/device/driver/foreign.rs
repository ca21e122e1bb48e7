//! Device memory that comes from another library, or goes to one.
//!
//! Another library's tensor is ready on the legacy default stream, as DLPack has it by default.

use std::mem;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use parking_lot::Mutex;

use super::Gpu;
use super::api;
use super::context::Context;
use super::copy::{like, size};
use super::streams::{StreamId, Streams};
use crate::base::{Error, ErrorKind, Result, ensure};
use crate::device::Access;
use crate::tensor::Tensor;
use crate::tensor::memory::{Allocation, Hoard, Storage};

/// Returned tensors are freed once there are this many, or they have this many bytes.
const MANY_RETURNS: (usize, usize) = (256, 256 << 20);

/// `CU_STREAM_LEGACY`.
const LEGACY: api::CUstream = ptr::without_provenance_mut(1);

impl Gpu {
    /// A copy of a tensor that is on this device, but not in this engine's memory. It blocks, since
    /// the owner could not tell when it may change its elements again.
    pub(crate) fn adopt(&self, tensor: &Tensor) -> Result<Tensor> {
        let copy = like(tensor, |bytes| self.take(&self.device_pool, None, bytes))?;
        let (_entered, bytes) = (self.enter()?, size(tensor)?);
        let (to, from) = (copy.address() as u64, tensor.address() as u64);
        // SAFETY: both have this many bytes, and the wait outlasts the copy.
        unsafe {
            tensor.uses().map_or(Ok(()), |uses| uses.streams.lead(LEGACY, uses))?;
            if bytes > 0 {
                self.context().check(api::cuMemcpyDtoDAsync_v2(to, from, bytes, LEGACY))?;
            }
            self.context().check(api::cuStreamSynchronize(LEGACY)).map(|()| copy)
        }
    }
}

fn refuse_inherited(context: &Context) -> Result<()> {
    match context.is_inherited() {
        true => Err(Error::new(ErrorKind::Device, "CUDA cannot be used after a fork")),
        false => Ok(()),
    }
}

/// Waits for a tensor on the GPU of this index, and copies its bytes.
pub(crate) fn copy_to_host(tensor: &Tensor, index: u16, to: &mut [u8]) -> Result<()> {
    let (context, stream) = match tensor.uses() {
        Some(uses) => {
            let (streams, id) = (&uses.streams, StreamId::download(0));
            refuse_inherited(&streams.context)?;
            streams.follow(id, uses, Access::Read)?;
            (streams.context.clone(), streams.raw(id))
        }
        None => (Arc::new(Context::open(index)?), LEGACY),
    };
    let (_entered, from) = (context.enter()?, tensor.address() as u64);
    // SAFETY: the tensor has as many bytes, and the wait outlasts the copy.
    unsafe {
        if !to.is_empty() {
            context.check(api::cuMemcpyDtoHAsync_v2(
                to.as_mut_ptr().cast(),
                from,
                to.len(),
                stream,
            ))?;
        }
        context.check(api::cuStreamSynchronize(stream))
    }
}

/// The same tensor for another library, which may read it on a stream from now on.
///
/// # Safety
/// The stream must be one of the tensor's device.
pub(crate) unsafe fn lend(tensor: Tensor, stream: Option<usize>) -> Result<Tensor> {
    let Some(uses) = tensor.uses() else {
        let is_ready = stream.is_none_or(|stream| stream == LEGACY.addr());
        ensure!(is_ready, "another library's tensor is ready only on the default stream");
        return Ok(tensor);
    };
    refuse_inherited(&uses.streams.context)?;
    if uses.streams.returns.are_many() {
        uses.streams.give_up();
    }
    if let Some(stream) = stream {
        // SAFETY: the caller's promise.
        unsafe { uses.streams.lead(ptr::with_exposed_provenance_mut(stream), uses)? };
    }
    let address = NonNull::new(tensor.address()).unwrap_or(NonNull::dangling());
    let device_record = tensor.storage().allocation().and_then(|it| it.device_record.clone());
    let loan = Allocation { device_record, ..Allocation::new(address, Loan(Some(tensor.clone()))) };
    like(&tensor, |_| Ok(Storage::foreign_on(tensor.storage().device, loan)))
}

struct Loan(Option<Tensor>);

impl Drop for Loan {
    fn drop(&mut self) {
        let Some(tensor) = self.0.take() else { return };
        let streams = tensor.uses().map(|uses| uses.streams.clone());
        if let Some(streams) = streams.filter(|streams| !streams.context.is_inherited()) {
            let mut returned = streams.returns.0.lock();
            returned.bytes += size(&tensor).unwrap_or(0);
            returned.tensors.push(tensor);
            let is_closed = returned.is_closed;
            drop(returned);
            if is_closed {
                streams.give_up();
            }
        }
    }
}

/// The tensors that other libraries have given back.
///
/// A library does so as soon as its last reader is enqueued, on any stream. So the memory is kept until
/// the whole device has been waited for. One wait serves many tensors, and comes only within a call of
/// the engine, since it would spoil a CUDA graph that the library is capturing.
#[derive(Default)]
pub(super) struct Returns(Mutex<Returned>);

#[derive(Default)]
struct Returned {
    tensors: Vec<Tensor>,
    bytes: usize,
    /// Whether the engine has been dropped, so that no later call would free them.
    is_closed: bool,
}

impl Returns {
    fn are_many(&self) -> bool {
        let returned = self.0.lock();
        returned.tensors.len() >= MANY_RETURNS.0 || returned.bytes >= MANY_RETURNS.1
    }

    pub(super) fn close(&self) {
        self.0.lock().is_closed = true;
    }
}

impl Hoard for Streams {
    fn give_up(&self) {
        let mut returned = self.returns.0.lock();
        let (tensors, bytes) = (mem::take(&mut returned.tensors), mem::take(&mut returned.bytes));
        drop(returned);
        if tensors.is_empty() {
            return;
        }
        let _entered = self.context.enter_to_clean_up();
        // SAFETY: it has no arguments.
        if unsafe { api::cuCtxSynchronize() } != api::SUCCESS {
            // The readers may still be running. Once closed, the driver's own free waits for them.
            let mut returned = self.returns.0.lock();
            if !returned.is_closed {
                returned.bytes += bytes;
                returned.tensors.extend(tensors);
            }
        }
    }
}
