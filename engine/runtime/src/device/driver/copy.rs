//! Copies between the host and GPUs. Only those of weights block.

use std::sync::Arc;

use super::Gpu;
use super::api;
use super::streams::{Checkpoint, StreamId, Streams, Uses};
use crate::base::{Error, Result, ensure};
use crate::device::{Access, COMPUTE_STREAMS, Done};
use crate::tensor::memory::{Pool, Storage};
use crate::tensor::{DType, Tensor, byte_size};

impl Gpu {
    /// A copy of a constant that has arrived, in memory of its exact size.
    pub(crate) fn upload_weight(&self, tensor: &Tensor) -> Result<Tensor> {
        let copy = like(tensor, |bytes| self.device_pool.uncached(bytes))?;
        // SAFETY: new memory of the same size.
        unsafe { self.upload_bytes(copy.address(), tensor.bytes()?) }.map(|()| copy)
    }

    /// # Safety
    /// `to` must be device memory for all of `bytes` that nothing else uses.
    pub(super) unsafe fn upload_bytes(&self, to: *mut u8, bytes: &[u8]) -> Result<()> {
        if !bytes.is_empty() {
            let (_entered, stream) = (self.enter()?, self.streams.raw(StreamId::UPLOAD));
            // SAFETY: the caller's promise, and the wait below outlasts the copy.
            self.context().check(unsafe {
                api::cuMemcpyHtoDAsync_v2(to as u64, bytes.as_ptr().cast(), bytes.len(), stream)
            })?;
        }
        self.streams.drain(StreamId::UPLOAD)
    }

    /// The tensor if it is in this device's memory, or else a prefetcher's copy of it there.
    pub(crate) fn resident(&self, tensor: &Tensor) -> Option<Tensor> {
        let copy = if tensor.is_on_host() { tensor.twin() } else { Some(tensor.clone()) };
        copy.filter(|copy| self.owns(copy))
    }

    /// Starts a copy of a host tensor through pinned memory, unless there is one here.
    pub(crate) fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        if let Some(here) = self.resident(tensor) {
            return Ok(here);
        }
        let stream = StreamId::UPLOAD;
        let copy = like(tensor, |bytes| self.take(&self.device_pool, Some(stream), bytes))?;
        let pinned = match self.owns(tensor) {
            true => tensor.clone(),
            false => tensor.copy_in(|bytes| self.pinned(bytes))?,
        };
        self.enqueue(stream, &copy, &pinned).map(|_| copy)
    }

    /// Starts a copy of a pinned tensor into a prefetcher's own memory, on the prefetchers' stream.
    pub(crate) fn upload_ahead(&self, pinned: &Tensor, memory: Storage) -> Result<Tensor> {
        let copy = like(pinned, |_| Ok(memory))?;
        self.enqueue(StreamId::PREFETCH, &copy, pinned).map(|_| copy)
    }

    /// Starts a copy of a device tensor on this GPU or another, for use on a compute stream there.
    pub(crate) fn copy_to(&self, to: &Self, tensor: &Tensor, stream: usize) -> Result<Tensor> {
        let compute = StreamId::compute(stream);
        if std::ptr::eq(self, to) {
            let copy = like(tensor, |bytes| self.storage(stream, bytes))?;
            return self.enqueue(compute, &copy, tensor).map(|_| copy);
        }
        // The streams here know nothing of those there, so the memory must be wholly idle.
        let copy = like(tensor, |bytes| to.take(&to.device_pool, None, bytes))?;
        let (_entered, out) = (self.enter()?, StreamId::download(stream));
        let (read, written, bytes) = (self.uses(tensor)?, to.uses(&copy)?, size(tensor)?);
        self.streams.follow(out, read, Access::Read)?;
        let [(to_address, to_context), (address, context)] = [(&copy, to), (tensor, self)]
            .map(|(tensor, gpu)| (tensor.address() as u64, gpu.context().raw()));
        if bytes > 0 {
            let raw = self.streams.raw(out);
            // SAFETY: both have this many bytes, and the uses noted below keep them from being reused.
            let copy = || unsafe {
                api::cuMemcpyPeerAsync(to_address, to_context, address, context, bytes, raw)
            };
            self.context().check(self.timeline.copy(&self.streams, out, copy))?;
        }
        self.streams.note(out, [(read, Access::Read)].into_iter());
        let followed = self
            .streams
            .checkpoint(out)
            .and_then(|checkpoint| to.streams.follow_foreign(compute, &checkpoint));
        followed.inspect_err(|_| _ = self.streams.drain(out))?;
        to.end(compute, [(written, Access::Write)].into_iter())?;
        Ok(copy)
    }

    /// Starts a copy of a device tensor into `host`, beside a compute stream. `done` gets it on a
    /// completion thread, or in naive mode before this returns.
    pub(crate) fn download(
        &self,
        tensor: &Tensor,
        stream: usize,
        host: &Arc<Pool>,
        done: Box<dyn FnOnce(Result<Tensor>) + Send>,
    ) {
        let start = || {
            let pinned = like(tensor, |bytes| self.pinned(bytes))?;
            Ok((self.enqueue(StreamId::download(stream), &pinned, tensor)?, pinned))
        };
        match start() {
            Ok((checkpoint, pinned)) => self.arrival(checkpoint, vec![pinned]).then(
                self,
                stream,
                host,
                Box::new(|copies| done(copies.map(|mut copies| copies.remove(0)))),
            ),
            Err(error) => done(Err(error)),
        }
    }

    pub(super) fn arrival(&self, checkpoint: Arc<Checkpoint>, pinned: Vec<Tensor>) -> Arrival {
        Arrival { pinned, checkpoint, streams: self.streams.clone() }
    }

    /// Copies between tensors of one size in device or pinned memory, and returns a checkpoint after that.
    fn enqueue(&self, stream: StreamId, to: &Tensor, from: &Tensor) -> Result<Arc<Checkpoint>> {
        let (_entered, bytes, raw) = (self.enter()?, size(from)?, self.streams.raw(stream));
        let uses = [(self.uses(from)?, Access::Read), (self.uses(to)?, Access::Write)];
        uses.iter().try_for_each(|&(uses, access)| self.streams.follow(stream, uses, access))?;
        let (sides, to, from) =
            ((to.is_on_host(), from.is_on_host()), to.address(), from.address());
        // SAFETY: both have this many bytes, and the uses noted below keep them from being reused.
        let copy = || unsafe {
            match sides {
                _ if bytes == 0 => api::SUCCESS,
                (true, _) => api::cuMemcpyDtoHAsync_v2(to.cast(), from as u64, bytes, raw),
                (false, true) => api::cuMemcpyHtoDAsync_v2(to as u64, from.cast(), bytes, raw),
                (false, false) => api::cuMemcpyDtoDAsync_v2(to as u64, from as u64, bytes, raw),
            }
        };
        self.context().check(self.timeline.copy(&self.streams, stream, copy))?;
        self.end(stream, uses.into_iter())?;
        self.streams.checkpoint(stream)
    }

    pub(super) fn uses<'t>(&self, tensor: &'t Tensor) -> Result<&'t Uses> {
        let uses = tensor.uses().filter(|uses| self.streams.owns(uses));
        uses.ok_or_else(|| Error::misuse(format_args!("{tensor} is not on {}", self.device())))
    }
}

/// Downloads that are on their way.
pub(crate) struct Arrival {
    pinned: Vec<Tensor>,
    checkpoint: Arc<Checkpoint>,
    streams: Arc<Streams>,
}

impl Arrival {
    /// Blocks until they are there. The context must be current.
    pub(super) fn wait(self, host: &Arc<Pool>) -> Result<Vec<Tensor>> {
        self.streams.wait(&self.checkpoint)?;
        // Pinned memory is scarce, and is not there after a fork, so users get ordinary memory.
        self.pinned.iter().map(|pinned| pinned.copy_in(|size| host.storage(size))).collect()
    }

    /// Gives them to `done` on a compute stream's completion thread, or in naive mode now.
    pub(super) fn then(self, gpu: &Gpu, stream: usize, host: &Arc<Pool>, done: Done) {
        let host = host.clone();
        if gpu.is_naive {
            return done(gpu.enter().and_then(|_entered| self.wait(&host)));
        }
        let job = Box::new(move || done(self.wait(&host)));
        gpu.completions[stream % COMPUTE_STREAMS].run(&gpu.streams.context, job);
    }
}

/// A tensor of the same type and shape, in new memory.
pub(super) fn like(
    tensor: &Tensor,
    memory: impl FnOnce(usize) -> Result<Storage>,
) -> Result<Tensor> {
    ensure!(tensor.dtype() != DType::String, "strings cannot be on a GPU");
    Tensor::allocate_in(tensor.dtype(), tensor.shape(), memory)
}

pub(super) fn size(tensor: &Tensor) -> Result<usize> {
    byte_size(tensor.dtype(), tensor.shape(), 0)
}
