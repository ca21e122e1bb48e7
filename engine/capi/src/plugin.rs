//! Adding operators, from libraries and from the program itself.

use std::ffi::{c_char, c_void};
use std::sync::atomic::Ordering::{Acquire, Release};

use opweave_abi::{Host as OpweaveHost, Loader as OpweaveLoader, Status as OpweaveStatus};
use runtime::LoadOptions;
use runtime::scheduler::Result;

use crate::boundary::{array, guard, is_null, misuse, os_text, required, utf8};
use crate::engine::Shared;
use crate::options::{self, check_flags};
use crate::{OpweaveEngine, OpweaveError};

/// The plugin is mapped from a hidden copy beside its file, which may then be overwritten. Loading
/// the path again, once its content or options have changed, gives new predictors the new code.
pub const OPWEAVE_LOAD_REPLACEABLE: u32 = 1;
/// The plugin runs in a worker process, whatever `CUSTOM_OP_ISOLATION` says.
pub const OPWEAVE_LOAD_ISOLATED: u32 = 2;
/// The plugin runs in this process, whatever `CUSTOM_OP_ISOLATION` says.
pub const OPWEAVE_LOAD_IN_PROCESS: u32 = 4;

/// A value that a plugin asks for by name, such as an endpoint.
#[repr(C)]
pub struct OpweavePluginOption {
    /// The name.
    pub name: *const c_char,
    /// The value, in UTF-8.
    pub value: *const c_char,
}

/// How a plugin is loaded.
#[repr(C)]
pub struct OpweaveLoadOptions {
    /// The size of this struct.
    pub size: usize,
    /// Load flags.
    pub flags: u32,
    /// The plugin's options. One that it never asks for is an error.
    pub options: *const OpweavePluginOption,
    /// How many.
    pub num_options: usize,
}

/// Like a plugin's `opweave_plugin_init`, with a pointer of the program's.
pub type OpweaveInit = Option<
    unsafe extern "C" fn(
        data: *mut c_void,
        host: *const OpweaveHost,
        loader: *mut OpweaveLoader,
    ) -> *mut OpweaveStatus,
>;

/// Loads a plugin library, and registers all of its operators or none. Loading the same content
/// again does nothing. The library is never unloaded and, unless it is replaceable, its file must
/// not be overwritten in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_engine_load_plugin(
    engine: *mut OpweaveEngine,
    path: *const c_char,
    options: *const OpweaveLoadOptions,
) -> *mut OpweaveError {
    // SAFETY: the contract, by which the library keeps the rules of the plugin ABI.
    guard(|| unsafe {
        let (engine, path) = (&required(engine, "engine")?.0.engine, os_text(path, "path")?);
        let OpweaveLoadOptions { flags, options, num_options, .. } = options::read(options)?;
        check_flags(
            flags,
            OPWEAVE_LOAD_REPLACEABLE | OPWEAVE_LOAD_ISOLATED | OPWEAVE_LOAD_IN_PROCESS,
        )?;
        let mut how = LoadOptions::default();
        how.replaceable = flags & OPWEAVE_LOAD_REPLACEABLE != 0;
        how.isolated = match flags & !OPWEAVE_LOAD_REPLACEABLE {
            0 => None,
            OPWEAVE_LOAD_ISOLATED => Some(true),
            OPWEAVE_LOAD_IN_PROCESS => Some(false),
            _ => return Err(misuse("a plugin cannot be both isolated and in this process")),
        };
        for option in array(options, num_options, "options")? {
            how.options
                .push((utf8(option.name, "name")?.into(), utf8(option.value, "value")?.into()));
        }
        Ok(engine.load_plugin_as(path, &how)?)
    })
}

/// Lets this program be the worker process for its own isolated plugins, so that it needs no
/// `opweave` command. Call it first in `main`, and return from there if the result is not 0.
#[unsafe(no_mangle)]
pub extern "C" fn opweave_serve_if_worker() -> u32 {
    runtime::serve_if_worker().into()
}

/// Registers operators of this program, all or none. It calls `init` once, on this thread, and from
/// then on they are a plugin like any other. `data` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_engine_register(
    engine: *mut OpweaveEngine,
    init: OpweaveInit,
    data: *mut c_void,
) -> *mut OpweaveError {
    // SAFETY: the contract, by which `init` keeps the rules of the plugin ABI.
    guard(|| unsafe {
        let (engine, init) = (required(engine, "engine")?, init.ok_or_else(|| is_null("init"))?);
        Ok(engine.0.engine.register_raw(|host, loader| init(data, host, loader))?)
    })
}

impl Shared {
    /// Does nothing once it has succeeded. It is left until a predictor needs it, so that a plugin
    /// on the path can first be loaded with options.
    ///
    /// # Safety
    /// The libraries must keep the rules of the plugin ABI.
    pub(crate) unsafe fn load_custom_op_path(&self) -> Result<()> {
        if !self.has_loaded_custom_op_path.load(Acquire) {
            // SAFETY: the caller's promise.
            unsafe { self.engine.load_custom_op_path() }?;
            self.has_loaded_custom_op_path.store(true, Release);
        }
        Ok(())
    }
}
