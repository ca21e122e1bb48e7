//! Device memory that comes from another library, or goes to one.
//!
//! Another library's tensor is ready on the legacy default stream, as DLPack has it by default.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::Gpu;
use super::api;
use super::context::Context;
use super::copy::{like, size};
use super::streams::StreamId;
use crate::base::{Error, ErrorKind, Result, ensure};
use crate::device::Access;
use crate::tensor::Tensor;
use crate::tensor::memory::{Allocation, Storage};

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
    if let Some(stream) = stream {
        // SAFETY: the caller's promise.
        unsafe { uses.streams.lead(ptr::with_exposed_provenance_mut(stream), uses)? };
    }
    let address = NonNull::new(tensor.address()).unwrap_or(NonNull::dangling());
    let device_record = tensor.storage().allocation().and_then(|it| it.device_record.clone());
    let loan = Allocation { device_record, ..Allocation::new(address, Loan(Some(tensor.clone()))) };
    like(&tensor, |_| Ok(Storage::foreign_on(tensor.storage().device, loan)))
}

/// A library gives a tensor back as soon as its last reader is enqueued, on any stream. So the
/// memory is kept until all the work that the device then has is done.
struct Loan(Option<Tensor>);

impl Drop for Loan {
    fn drop(&mut self) {
        let Some(tensor) = self.0.take() else { return };
        let streams = tensor.uses().map(|uses| uses.streams.clone());
        if let Some(streams) = streams.filter(|streams| !streams.context.is_inherited()) {
            let release = move || {
                // SAFETY: it has no arguments. If it fails, the device runs nothing any more.
                _ = unsafe { api::cuCtxSynchronize() };
                drop(tensor);
            };
            streams.returns.run(&streams.context, Box::new(release));
        }
    }
}
