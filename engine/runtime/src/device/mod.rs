//! The CUDA device. This is the only module that knows cust.

#[cfg(not(feature = "cuda"))]
mod absent;
#[cfg(feature = "cuda")]
mod driver;
mod exchange;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

#[cfg(not(feature = "cuda"))]
pub(crate) use self::absent::{Gpu, Recording, Tape, Uses};
#[cfg(feature = "cuda")]
pub(crate) use self::driver::{Gpu, Recording, Tape, Uses};
use crate::base::{Device, Error, ErrorKind, Result};
use crate::tensor::Tensor;
use crate::tensor::memory::{Allocation, Limit, Storage};
use crate::trace::Meter;

/// How many streams of each GPU run kernels. They are named by any number, modulo this.
pub(crate) const COMPUTE_STREAMS: usize = 3;

/// What work on a stream does with memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// What gets tensors once they have been downloaded.
pub(crate) type Done = Box<dyn FnOnce(Result<Vec<Tensor>>) + Send>;

/// Where a replay finds an input.
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only the driver reads it"))]
pub(crate) enum Feed<'t> {
    FromHost(&'t Tensor),
    FromDevice(&'t Tensor),
}

/// What a replay does with an output.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Delivery {
    ToHost,
    ToDevice,
}

// For device memory and pinned memory: the GPU's work on it.

impl Allocation {
    #[inline]
    pub(crate) fn uses(&self) -> Option<&Uses> {
        self.device_record.as_ref()?.downcast_ref()
    }
}

impl Storage {
    #[inline]
    pub(crate) fn uses(&self) -> Option<&Uses> {
        self.allocation()?.uses()
    }
}

impl Tensor {
    #[inline]
    pub(crate) fn uses(&self) -> Option<&Uses> {
        self.storage().uses()
    }
}

/// An engine's GPUs, each of which is opened when it is first asked for.
pub(crate) struct Gpus {
    /// That of host memory, and the most bytes on each GPU.
    limits: (Arc<Limit>, usize),
    is_naive: bool,
    /// There is one if the engine writes a trace.
    tracer: Option<Arc<Meter>>,
    open: Mutex<Vec<Arc<Gpu>>>,
    next_stream: AtomicUsize,
}

impl Gpus {
    pub(crate) fn new(
        limits: (Arc<Limit>, usize),
        is_naive: bool,
        tracer: Option<Arc<Meter>>,
    ) -> Self {
        Self { limits, is_naive, tracer, open: Mutex::default(), next_stream: AtomicUsize::new(0) }
    }

    /// `None` for the CPU.
    pub(crate) fn get(&self, device: Device) -> Result<Option<Arc<Gpu>>> {
        let Device::Cuda(index) = device else { return Ok(None) };
        let mut open = self.open.lock();
        if open.first().is_some_and(|gpu| gpu.is_inherited()) {
            return Err(Error::new(ErrorKind::Device, "CUDA cannot be used after a fork"));
        }
        if !open.iter().any(|gpu| gpu.device() == device) {
            open.push(Arc::new(Gpu::open(
                index,
                &self.limits,
                self.is_naive,
                self.tracer.as_ref(),
            )?));
        }
        Ok(open.iter().find(|gpu| gpu.device() == device).cloned())
    }

    pub(crate) fn report_times(&self) {
        self.open.lock().iter().for_each(|gpu| gpu.report_times());
    }

    /// The first of `count` streams for a run. Runs take turns, so that concurrent ones overlap.
    #[inline]
    pub(crate) fn take_streams(&self, count: usize) -> usize {
        if count == 0 { 0 } else { self.next_stream.fetch_add(count, Relaxed) % COMPUTE_STREAMS }
    }
}
