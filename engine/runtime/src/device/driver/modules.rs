//! The modules of one GPU, each of which is compiled at its first launch.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::ptr;

use parking_lot::{Mutex, RwLock};

use super::api;
use super::context::{Context, Handle};
use crate::base::{Error, Result};

/// The address and the length of a module's PTX.
type Key = (usize, usize);
/// Each function, and the most dynamic shared memory that the driver has been told of.
type ByName = HashMap<Vec<u8>, (Handle<api::CUfunction>, u32)>;

/// A function must ask for more shared memory than this.
const USUAL_SHARED_BYTES: u32 = 48 << 10;

#[derive(Default)]
pub(super) struct Modules {
    /// Locked while one compiles, which does not hold up launches of known functions.
    loaded: Mutex<HashMap<Key, Handle<api::CUmodule>>>,
    functions: RwLock<HashMap<Key, ByName>>,
}

impl Modules {
    /// The context must be current.
    pub(super) fn function(
        &self,
        context: &Context,
        ptx: &[u8],
        entry: &[u8],
        shared_bytes: u32,
    ) -> Result<api::CUfunction> {
        let key = (ptx.as_ptr().addr(), ptx.len());
        let known = || {
            let functions = self.functions.read();
            let (function, allowed) = functions.get(&key)?.get(entry)?;
            (shared_bytes <= *allowed).then_some(function.0)
        };
        if let Some(function) = known() {
            return Ok(function);
        }
        let mut loaded = self.loaded.lock();
        // Another thread may have asked for more meanwhile, which must not be lowered.
        if let Some(function) = known() {
            return Ok(function);
        }
        let module = match loaded.get(&key) {
            Some(module) => module.0,
            None => loaded.entry(key).or_insert(Handle(compile(context, ptx)?)).0,
        };
        let (name, mut function) = (CString::new(entry).map_err(Error::invalid)?, ptr::null_mut());
        // SAFETY: a loaded module and a terminated name.
        let found = unsafe { api::cuModuleGetFunction(&mut function, module, name.as_ptr()) };
        context
            .check(found)
            .map_err(|error| error.context(format_args!("looking for the function {name:?}")))?;
        if shared_bytes > USUAL_SHARED_BYTES {
            let most = api::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: a live function.
            let asked = unsafe { api::cuFuncSetAttribute(function, most, shared_bytes as i32) };
            context.check(asked).map_err(|error| {
                error.context(format_args!("asking for {shared_bytes} bytes of shared memory"))
            })?;
        }
        let found = (Handle(function), shared_bytes.max(USUAL_SHARED_BYTES));
        self.functions.write().entry(key).or_default().insert(entry.into(), found);
        Ok(function)
    }

    /// # Safety
    /// The context must be current, and all work must have ended.
    pub(super) unsafe fn unload(&mut self) {
        self.functions.get_mut().clear();
        for (_, module) in self.loaded.get_mut().drain() {
            // SAFETY: the caller's promise.
            _ = unsafe { api::cuModuleUnload(module.0) };
        }
    }
}

fn compile(context: &Context, ptx: &[u8]) -> Result<api::CUmodule> {
    use api::CUjit_option::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};

    let text = CString::new(ptx.strip_suffix(b"\0").unwrap_or(ptx)).map_err(Error::invalid)?;
    let (mut module, mut log) = (ptr::null_mut(), vec![0_u8; 4096]);
    let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values =
        [log.as_mut_ptr().cast::<c_void>(), ptr::without_provenance_mut(log.len() - 1)];
    // SAFETY: terminated text, and two options whose values describe `log`.
    let loaded = context.check(unsafe {
        api::cuModuleLoadDataEx(
            &mut module,
            text.as_ptr().cast(),
            2,
            options.as_mut_ptr(),
            values.as_mut_ptr(),
        )
    });
    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
    loaded
        .map(|()| module)
        .map_err(|error| error.context(format_args!("compiling PTX ({})", log.trim())))
}
