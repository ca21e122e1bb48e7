//! Tensors that stay on a GPU: where they are, and how they get to the host or to another library.

use std::ptr::NonNull;

#[cfg(not(feature = "cuda"))]
use super::absent::{copy_to_host, lend};
#[cfg(feature = "cuda")]
use super::driver::{copy_to_host, lend};
use crate::base::{Device, Result};
use crate::tensor::memory::Storage;
use crate::tensor::{DLManagedTensorVersioned, Tensor, byte_size, outside_pools};

impl Tensor {
    /// Where its elements are. Only those on the CPU can be read.
    pub fn device(&self) -> Device {
        match self.is_on_host() {
            true => Device::Cpu,
            false => Device::Cuda(self.storage().device.index as u16),
        }
    }

    /// The same tensor in host memory. For one on a GPU, this waits for its elements and copies them.
    pub fn to_cpu(&self) -> Result<Self> {
        self.on_host_in(outside_pools)
    }

    pub(crate) fn on_host_in(&self, memory: impl FnOnce(usize) -> Result<Storage>) -> Result<Self> {
        let Device::Cuda(index) = self.device() else { return Ok(self.clone()) };
        let (dtype, shape) = (self.dtype(), self.shape());
        let size = byte_size(dtype, shape, 0)?;
        Self::read_in(dtype, shape, size, memory, |to| copy_to_host(self, index, to))
    }

    /// Like [`into_dlpack`](Self::into_dlpack), but also for a tensor on a GPU, which is always
    /// read-only. Work that is enqueued on `stream` from now on finds its elements ready.
    ///
    /// The stream is a `CUstream`, of which 1 is the default stream. With `None` nothing waits.
    ///
    /// # Safety
    /// The stream must be a live one of the tensor's device.
    pub unsafe fn into_dlpack_on(
        self,
        stream: Option<usize>,
    ) -> Result<NonNull<DLManagedTensorVersioned>> {
        if self.is_on_host() {
            return self.into_dlpack();
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { lend(self, stream)? }.export())
    }
}
