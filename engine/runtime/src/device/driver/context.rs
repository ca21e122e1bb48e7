//! A GPU's primary context: making it current, and knowing whether it has failed.

use std::borrow::Cow;
use std::ffi::CStr;
use std::ptr;
use std::sync::OnceLock;

use cust::error::CudaError;
use cust::sys;

use crate::base::{Device, Error, ErrorKind, Result};
use crate::tensor::memory::out_of_memory;

/// The codes after which, by the driver's documentation, the process cannot use the device again:
/// errors of the hardware, a time-out, each way in which a kernel can fault, and being ended by MPS.
const FATAL: [i32; 14] = [214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

/// One of the driver's handles.
pub(super) struct Handle<T>(pub(super) T);

// SAFETY: the driver's handles may be used from any thread on which their context is current.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

pub(super) struct Context {
    pub(super) device: Device,
    primary: cust::context::Context,
    failure: OnceLock<Error>,
    process: u32,
}

/// While it lives, a context is current. The thread then gets its own back, since it may be an
/// embedder's that works with another GPU.
pub(crate) struct Entered(Option<sys::CUcontext>);

impl Context {
    pub(super) fn open(index: u16) -> Result<Self> {
        // SAFETY: it takes only flags. cust would hide the code of a mismatched driver.
        let started = unsafe { sys::cuInit(0) };
        if started as i32 != 0 {
            return Err(from_code(started));
        }
        let count = cust::device::Device::num_devices().map_err(from_cust)?;
        if u32::from(index) >= count {
            return Err(Error::invalid(format_args!("the machine has {count} CUDA devices")));
        }
        let _restores = Entered(Some(current()));
        let primary = cust::device::Device::get_device(index.into());
        let primary = primary.and_then(cust::context::Context::new).map_err(from_cust)?;
        let (device, process) = (Device::Cuda(index), std::process::id());
        Ok(Self { device, primary, failure: OnceLock::new(), process })
    }

    pub(super) fn raw(&self) -> sys::CUcontext {
        self.primary.as_raw()
    }

    /// Whether it came through a fork, after which the driver must not be called.
    pub(super) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// The fatal error, if any call has met one.
    #[inline]
    pub(super) fn health(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Makes it current for new work, unless it has failed.
    #[inline]
    pub(super) fn enter(&self) -> Result<Entered> {
        self.health().map(|()| self.enter_to_clean_up())
    }

    /// If this fails, so does the next call, with a code that says that no context is current.
    pub(super) fn enter_to_clean_up(&self) -> Entered {
        let before = Some(current()).filter(|&current| current != self.raw());
        if before.is_some() {
            // SAFETY: a live context.
            _ = unsafe { sys::cuCtxSetCurrent(self.raw()) };
        }
        Entered(before)
    }

    /// The outcome of a call in this context.
    #[inline]
    pub(super) fn check(&self, result: sys::CUresult) -> Result<()> {
        if result as i32 == 0 { Ok(()) } else { Err(self.error(result)) }
    }

    #[cold]
    fn error(&self, result: sys::CUresult) -> Error {
        let (device, code) = (self.device, result as i32);
        if code == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as i32 {
            return out_of_memory(format_args!("the driver has no more for {device}"));
        }
        if !FATAL.contains(&code) {
            return from_code(result);
        }
        let text = describe(result);
        let message = format!(
            "{device} has failed until the process restarts: {text} (CUDA error {code}); an earlier \
             kernel may be the cause, which OPWEAVE_ENGINE_TYPE=naive names"
        );
        self.failure.get_or_init(|| Error::new(ErrorKind::Device, message)).clone()
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(before) = self.0 {
            // SAFETY: it is null, or was current on this thread a moment ago.
            _ = unsafe { sys::cuCtxSetCurrent(before) };
        }
    }
}

fn current() -> sys::CUcontext {
    let mut current = ptr::null_mut();
    // SAFETY: a valid place. After a failure it stays null.
    _ = unsafe { sys::cuCtxGetCurrent(&mut current) };
    current
}

fn describe(result: sys::CUresult) -> Cow<'static, str> {
    let mut text = ptr::null();
    // SAFETY: the driver stores null or a static, terminated string.
    unsafe {
        sys::cuGetErrorString(result, &mut text);
        if text.is_null() { c"unknown" } else { CStr::from_ptr(text) }.to_string_lossy()
    }
}

fn from_code(result: sys::CUresult) -> Error {
    Error::new(
        ErrorKind::Device,
        format_args!("CUDA error {}: {}", result as i32, describe(result)),
    )
}

/// Uses the variant's name, since cust's `Display` panics if the driver has no text.
fn from_cust(error: CudaError) -> Error {
    match error {
        CudaError::OutOfMemory => out_of_memory("the GPU is full"),
        other => Error::new(ErrorKind::Device, format_args!("CUDA error {other:?}")),
    }
}
