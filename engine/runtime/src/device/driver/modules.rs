//! The modules of one GPU, each of which is compiled at its first launch.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::ptr;

use cust::sys;
use parking_lot::{Mutex, RwLock};

use super::context::{Context, Handle};
use crate::base::{Error, Result};

/// The address and the length of a module's PTX.
type Key = (usize, usize);
type ByName = HashMap<Vec<u8>, Handle<sys::CUfunction>>;

#[derive(Default)]
pub(super) struct Modules {
    /// Locked while one compiles, which does not hold up launches of known functions.
    loaded: Mutex<HashMap<Key, Handle<sys::CUmodule>>>,
    functions: RwLock<HashMap<Key, ByName>>,
}

impl Modules {
    /// The context must be current.
    pub(super) fn function(
        &self,
        context: &Context,
        ptx: &[u8],
        entry: &[u8],
    ) -> Result<sys::CUfunction> {
        let key = (ptx.as_ptr().addr(), ptx.len());
        if let Some(function) = self.functions.read().get(&key).and_then(|known| known.get(entry)) {
            return Ok(function.0);
        }
        let mut loaded = self.loaded.lock();
        let module = match loaded.get(&key) {
            Some(module) => module.0,
            None => loaded.entry(key).or_insert(Handle(compile(context, ptx)?)).0,
        };
        let (name, mut function) = (CString::new(entry).map_err(Error::invalid)?, ptr::null_mut());
        // SAFETY: a loaded module and a terminated name.
        let found = unsafe { sys::cuModuleGetFunction(&mut function, module, name.as_ptr()) };
        context
            .check(found)
            .map_err(|error| error.context(format_args!("looking for the function {name:?}")))?;
        self.functions.write().entry(key).or_default().insert(entry.into(), Handle(function));
        Ok(function)
    }

    /// # Safety
    /// The context must be current, and all work must have ended.
    pub(super) unsafe fn unload(&mut self) {
        self.functions.get_mut().clear();
        for (_, module) in self.loaded.get_mut().drain() {
            // SAFETY: the caller's promise.
            _ = unsafe { sys::cuModuleUnload(module.0) };
        }
    }
}

/// Goes below cust, which has no access to the compiler's log.
fn compile(context: &Context, ptx: &[u8]) -> Result<sys::CUmodule> {
    use sys::CUjit_option::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};

    let text = CString::new(ptx.strip_suffix(b"\0").unwrap_or(ptx)).map_err(Error::invalid)?;
    let (mut module, mut log) = (ptr::null_mut(), vec![0_u8; 4096]);
    let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values =
        [log.as_mut_ptr().cast::<c_void>(), ptr::without_provenance_mut(log.len() - 1)];
    // SAFETY: terminated text, and two options whose values describe `log`.
    let loaded = context.check(unsafe {
        sys::cuModuleLoadDataEx(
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
