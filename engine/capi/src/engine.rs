//! Settings and engines.

use std::ffi::c_char;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use runtime::scheduler::Result;
use runtime::{Config, Device, Engine, ErrorKind};

use crate::OpweaveError;
use crate::boundary::{create, free, guard, os_text, required, utf8};
use crate::callbacks::CallbackThread;
use crate::log::Wanted;

/// An engine's settings.
pub struct OpweaveConfig(RwLock<Config>);

/// A scheduler with its two pools, memory, a device and the operators that it knows.
pub struct OpweaveEngine(pub(crate) Arc<Shared>);

/// What an engine's handle and its predictors keep alive together.
pub(crate) struct Shared {
    pub(crate) engine: Engine,
    pub(crate) callbacks: CallbackThread,
    pub(crate) has_loaded_custom_op_path: AtomicBool,
    /// Last, since a plugin may log as it shuts down.
    _log_level: Wanted,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.callbacks.close(self.engine.scheduler());
    }
}

/// Returns the library's version, such as "1.2.3". `OPWEAVE_VERSION` is the header's.
#[unsafe(no_mangle)]
pub extern "C" fn opweave_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Reads the settings from the environment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_config_from_env(
    out: *mut *mut OpweaveConfig,
) -> *mut OpweaveError {
    // SAFETY: the contract.
    unsafe { create(out, || Ok(OpweaveConfig(Config::from_env()?.into()))) }
}

/// Changes a setting as its environment variable would, such as "CUSTOM_OP_NUM_THREADS" to "4".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_config_set(
    config: *mut OpweaveConfig,
    name: *const c_char,
    value: *const c_char,
) -> *mut OpweaveError {
    guard(|| {
        // SAFETY: the contract.
        let (config, name, value) =
            unsafe { (required(config, "config")?, utf8(name, "name")?, os_text(value, "value")?) };
        Ok(config.0.write().unwrap_or_else(PoisonError::into_inner).set(name, value)?)
    })
}

/// Frees settings; null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_config_free(config: *mut OpweaveConfig) {
    // SAFETY: the contract.
    unsafe { free(config) }
}

/// Makes an engine. A null `config` means the environment's. Threads start when they are needed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_engine_new(
    config: *const OpweaveConfig,
    out: *mut *mut OpweaveEngine,
) -> *mut OpweaveError {
    let copy = |config: &OpweaveConfig| {
        Ok(config.0.read().unwrap_or_else(PoisonError::into_inner).clone())
    };
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            let config = config.as_ref().map_or_else(Config::from_env, copy)?;
            Ok(OpweaveEngine(Arc::new(Shared {
                _log_level: Wanted::new(config.log),
                engine: Engine::new(config)?,
                callbacks: CallbackThread::default(),
                has_loaded_custom_op_path: AtomicBool::new(false),
            })))
        })
    }
}

/// # Safety
/// `name` must be null or terminated.
pub(crate) unsafe fn named_device(name: *const c_char) -> Result<Option<Device>> {
    // SAFETY: the caller's promise.
    (!name.is_null()).then(|| Ok(unsafe { utf8(name, "device") }?.parse()?)).transpose()
}

/// Fails if a GPU, such as "cuda:1", cannot be used; null means `OPWEAVE_DEVICE`. After a kernel has
/// faulted there, that lasts until the process ends, so a service's health check should ask this.
/// It waits for no work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_engine_check_device(
    engine: *mut OpweaveEngine,
    device: *const c_char,
) -> *mut OpweaveError {
    // SAFETY: the contract.
    guard(|| unsafe {
        let engine = &required(engine, "engine")?.0.engine;
        Ok(engine.check_device(named_device(device)?.unwrap_or(engine.config().device))?)
    })
}

/// Refuses further pushes and runs, waits as `opweave_wait_all` does, and joins the pools' threads.
/// If that takes longer than `timeout_ms`, it cancels what is left and fails, and freeing the engine
/// does not wait. Here 0 leaves no time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_engine_shutdown(
    engine: *mut OpweaveEngine,
    timeout_ms: u64,
) -> *mut OpweaveError {
    guard(|| {
        // SAFETY: the contract.
        let Shared { engine, callbacks, .. } = &*unsafe { required(engine, "engine") }?.0;
        // Linux counts seconds in 63 bits, so this cannot overflow.
        let deadline = Instant::now() + Duration::from_millis(timeout_ms);
        engine.scheduler().shutdown(deadline).inspect_err(|error| {
            if error.kind() == ErrorKind::Deadline && engine.scheduler().stats().pending > 0 {
                callbacks.abandon();
            }
        })
    })
}

/// Frees an engine's handle; null is allowed. The engine ends when its predictors are freed too: it
/// finishes its work, calls the callbacks that are due, joins its threads and shuts its plugins
/// down. In a body, freeing returns at once, and that happens afterwards; in a run's callback, it
/// does not wait for other runs' callbacks. Every other call on the handle must have returned, and
/// so must the push of that body.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_engine_free(engine: *mut OpweaveEngine) {
    // SAFETY: the contract.
    unsafe { free(engine) }
}
