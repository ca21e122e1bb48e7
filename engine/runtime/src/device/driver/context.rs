//! A GPU's primary context: making it current, and knowing whether it has failed.

use std::cell::Cell;
use std::ptr;
use std::sync::OnceLock;

use super::api::{self, CUdevice_attribute::*, Code};
use crate::base::{Device, Error, ErrorKind, Result};
use crate::tensor::memory::out_of_memory;

/// The codes after which, by the driver's documentation, the process cannot use the device again:
/// errors of the hardware, a time-out, each way in which a kernel can fault, and being ended by MPS.
const FATAL: [Code; 14] = [214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];
/// CUDA 11.8's, which is the first to take our PTX.
const OLDEST_DRIVER: i32 = 11080;

thread_local! {
    /// The context that this thread [holds](Context::hold).
    static HELD: Cell<api::CUcontext> = const { Cell::new(ptr::null_mut()) };
}

/// One of the driver's handles.
pub(super) struct Handle<T>(pub(super) T);

// SAFETY: the driver's handles may be used from any thread on which their context is current.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

pub(super) struct Context {
    pub(super) device: Device,
    /// The driver's number for the device.
    number: i32,
    primary: Handle<api::CUcontext>,
    failure: OnceLock<Error>,
    process: u32,
}

/// What a device can do.
#[derive(Clone, Copy)]
pub(crate) struct Abilities {
    /// Such as 90 for 9.0.
    pub(crate) compute_capability: u32,
    pub(crate) multiprocessors: u32,
    pub(crate) memory: usize,
}

/// While it lives, a context is current. The thread then gets its own back, since it may be an
/// embedder's that works with another GPU.
pub(crate) struct Entered(Option<api::CUcontext>);

/// The same, for code that runs nobody else's. It has what the thread held before.
pub(crate) struct Held(api::CUcontext);

impl Context {
    pub(super) fn open(index: u16) -> Result<Self> {
        static FIRST_PROCESS: OnceLock<u32> = OnceLock::new();
        api::load()?;
        if *FIRST_PROCESS.get_or_init(std::process::id) != std::process::id() {
            return Err(Error::new(ErrorKind::Device, "CUDA cannot be used after a fork"));
        }
        let (mut version, mut count, mut number, mut primary) = (0, 0, 0, ptr::null_mut());
        // SAFETY: valid places.
        unsafe {
            outcome(api::cuInit(0))?;
            outcome(api::cuDriverGetVersion(&mut version))?;
            outcome(api::cuDeviceGetCount(&mut count))?;
        }
        if version < OLDEST_DRIVER {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return Err(Error::new(
                ErrorKind::Device,
                format_args!(
                    "the NVIDIA driver is for CUDA {major}.{minor}; update it to 520 (CUDA 11.8) or later"
                ),
            ));
        }
        if i32::from(index) >= count {
            return Err(Error::invalid(format_args!("the machine has {count} CUDA devices")));
        }
        // SAFETY: valid places.
        unsafe {
            outcome(api::cuDeviceGet(&mut number, index.into()))?;
            outcome(api::cuDevicePrimaryCtxRetain(&mut primary, number))?;
        }
        let (device, process) = (Device::Cuda(index), std::process::id());
        Ok(Self { device, number, primary: Handle(primary), failure: OnceLock::new(), process })
    }

    pub(super) fn abilities(&self) -> Result<Abilities> {
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: a valid place.
            outcome(unsafe { api::cuDeviceGetAttribute(&mut value, which, self.number) })
                .map(|()| value as u32)
        };
        let mut memory = 0;
        // SAFETY: a valid place.
        outcome(unsafe { api::cuDeviceTotalMem_v2(&mut memory, self.number) })?;
        Ok(Abilities {
            compute_capability: 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            memory,
        })
    }

    pub(super) fn raw(&self) -> api::CUcontext {
        self.primary.0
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
        let held = HELD.get();
        if held == self.raw() {
            return Entered(None);
        }
        let before = Some(current()).filter(|&current| current != self.raw());
        if before.is_some() {
            // Until the hold ends, its context must be asked for again.
            HELD.set(ptr::null_mut());
            // SAFETY: a live context.
            _ = unsafe { api::cuCtxSetCurrent(self.raw()) };
        }
        Entered(before)
    }

    /// Makes it current, and lets [`enter`](Self::enter) trust that without asking the driver.
    pub(super) fn hold(&self) -> Result<Held> {
        self.health()?;
        // SAFETY: a live context.
        self.check(unsafe { api::cuCtxPushCurrent_v2(self.raw()) })?;
        Ok(Held(HELD.replace(self.raw())))
    }

    /// The outcome of a call in this context.
    #[inline]
    pub(super) fn check(&self, code: Code) -> Result<()> {
        if code == api::SUCCESS { Ok(()) } else { Err(self.error(code)) }
    }

    #[cold]
    fn error(&self, code: Code) -> Error {
        let device = self.device;
        if code == api::OUT_OF_MEMORY {
            return out_of_memory(format_args!("the driver has no more for {device}"));
        }
        if !FATAL.contains(&code) {
            return from_code(code);
        }
        let text = api::describe(code);
        let message = format!(
            "{device} has failed until the process restarts: {text} (CUDA error {code}); an earlier \
             kernel may be the cause, which OPWEAVE_ENGINE_TYPE=naive names"
        );
        self.failure.get_or_init(|| Error::new(ErrorKind::Device, message)).clone()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: `open` retained it, and all that was made in it holds this.
            _ = unsafe { api::cuDevicePrimaryCtxRelease_v2(self.number) };
        }
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(before) = self.0 {
            // SAFETY: it is null, or was current on this thread a moment ago.
            _ = unsafe { api::cuCtxSetCurrent(before) };
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        HELD.set(self.0);
        // SAFETY: `hold` pushed on this thread, and the place is valid.
        _ = unsafe { api::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
    }
}

fn current() -> api::CUcontext {
    let mut current = ptr::null_mut();
    // SAFETY: a valid place. After a failure it stays null.
    _ = unsafe { api::cuCtxGetCurrent(&mut current) };
    current
}

/// That of a call which needs no context.
fn outcome(code: Code) -> Result<()> {
    match code {
        api::SUCCESS => Ok(()),
        api::OUT_OF_MEMORY => Err(out_of_memory("the GPU is full")),
        _ => Err(from_code(code)),
    }
}

fn from_code(code: Code) -> Error {
    Error::new(ErrorKind::Device, format_args!("CUDA error {code}: {}", api::describe(code)))
}
