//! What a kernel asks of its GPU. Each `stream` is a compute stream's number.

use std::ffi::c_void;
use std::ptr;

use opweave_abi as abi;
use smallvec::SmallVec;

use super::Gpu;
use super::api;
use super::memory::{self, Kind};
use super::streams::StreamId;
use crate::base::{ErrorKind, Result};
use crate::tensor::memory::Block;

impl Gpu {
    pub(crate) fn raw_stream(&self, stream: usize) -> *mut c_void {
        self.streams.raw(StreamId::compute(stream)).cast()
    }

    /// # Safety
    /// `launch` must be as the ABI says, so that its parameters match the function.
    pub(crate) unsafe fn launch(&self, stream: usize, launch: &abi::Launch) -> Result<()> {
        if launch.grid.contains(&0) {
            return Ok(());
        }
        let (_entered, context) = (self.enter()?, self.context());
        // SAFETY: the caller's promise.
        let ((function, shared), entry, params) = unsafe {
            let params = abi::slice(launch.params, launch.num_params);
            (self.function(launch)?, launch.entry.as_bytes(), params)
        };
        let mut params: SmallVec<[*mut c_void; 16]> =
            params.iter().map(|param| param.data.cast_mut().cast()).collect();
        let ([x, y, z], [u, v, w]) = (launch.grid, launch.block);
        let stream = self.streams.raw(StreamId::compute(stream));
        let (params, extra) = (params.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the caller's promise. The driver copies the parameters.
        let launched = unsafe {
            api::cuLaunchKernel(function, x, y, z, u, v, w, shared, stream, params, extra)
        };
        context.check(launched).map_err(|error| {
            error.context(format_args!("launching `{}`", String::from_utf8_lossy(entry)))
        })
    }

    /// A launch's function, and its dynamic shared memory. The context must be current.
    ///
    /// # Safety
    /// `launch` must be as the ABI says.
    pub(super) unsafe fn function(&self, launch: &abi::Launch) -> Result<(api::CUfunction, u32)> {
        // SAFETY: the caller's promise.
        let (ptx, entry) = unsafe { (launch.ptx.as_bytes(), launch.entry.as_bytes()) };
        let shared = launch.shared_bytes.min(i32::MAX as u64) as u32;
        let find = || self.modules.function(self.context(), ptx, entry, shared);
        let function = match find() {
            // A module takes device memory, which the caches may have filled.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.limit.0.make_room();
                find()
            }
            found => found,
        };
        Ok((function?, shared))
    }

    /// Copies from the device, once the stream's work so far has ended.
    ///
    /// # Safety
    /// Both addresses must be valid for this many bytes.
    pub(crate) unsafe fn read_back(
        &self,
        stream: usize,
        to: *mut c_void,
        from: u64,
        bytes: usize,
    ) -> Result<()> {
        let stream = StreamId::compute(stream);
        let (_entered, raw) = (self.enter()?, self.streams.raw(stream));
        if bytes > 0 {
            // SAFETY: the caller's promise, and the wait outlasts the copy.
            self.context().check(unsafe { api::cuMemcpyDtoHAsync_v2(to, from, bytes, raw) })?;
        }
        self.streams.drain(stream)
    }

    /// A copy of `bytes` in device memory that is not recycled.
    pub(crate) fn upload_block(&self, bytes: &[u8]) -> Result<Block> {
        let allocate = |bytes| memory::allocate(&self.streams, Kind::Unseen, bytes);
        let block = self.device_pool.block_from(bytes.len(), &allocate)?;
        // SAFETY: the block is new, and as large as the bytes.
        unsafe { self.upload_bytes(block.allocation.address.as_ptr(), bytes)? };
        Ok(block)
    }
}
