//! Plugins and their operators. Built-ins, libraries and in-process operators all arrive through
//! the same entry point of the ABI.

pub(crate) mod attrs;
mod cache;
mod description;
pub(crate) mod elf;
pub(crate) mod format;
pub(crate) mod host;
pub(crate) mod info;
pub(crate) mod isolation;
pub(crate) mod library;
pub(crate) mod loader;
mod math;
pub(crate) mod options;
pub(crate) mod ort_library;
mod registry;
mod resources;

use std::sync::{Arc, OnceLock};

use opweave_abi as abi;

pub(crate) use self::cache::{CallCache, CallKey};
pub(crate) use self::description::{Example, MOST_OUTPUTS, Operator};
pub use self::info::{AttrInfo, OperatorInfo, PortInfo};
pub use self::loader::LoadOptions;
pub(crate) use self::registry::{Catalog, Registry, too_new};
pub(crate) use self::resources::Resources;
use crate::base::{Error, Result};

/// What a session handle points at.
pub(crate) struct Session {
    /// `None` for the built-ins.
    pub(crate) name: Option<String>,
}

/// A plugin's instance in one engine. It shuts down when its last operator is dropped.
pub(crate) struct Instance {
    /// Apart from the instance, since the plugin may use it while that is being dropped.
    pub(crate) session: Arc<Session>,
    /// Only its versions, context and callback are still valid.
    pub(crate) raw: abi::Plugin,
    /// The file that a replaceable plugin was mapped from, which is kept for debuggers.
    pub(crate) copy: OnceLock<library::HiddenCopy>,
    /// The options that it has asked for as secrets.
    pub(crate) secret_options: OnceLock<Vec<String>>,
    /// For a library: a hash of its file, and of its options that are no secrets.
    pub(crate) digest: OnceLock<u64>,
    /// For an isolated plugin, of which this is only the stand-in: who runs its workers.
    pub(crate) supervisor: Option<isolation::Supervisor>,
}

// SAFETY: by the ABI's rule 5, `shutdown` may be called on any thread.
unsafe impl Send for Instance {}
// SAFETY: a shared reference only reads plain fields.
unsafe impl Sync for Instance {}

impl Instance {
    fn new(
        name: Option<String>,
        raw: abi::Plugin,
        supervisor: Option<isolation::Supervisor>,
    ) -> Self {
        let (session, (copy, secret_options, digest)) =
            (Arc::new(Session { name }), Default::default());
        Self { session, raw, copy, secret_options, digest, supervisor }
    }

    pub(crate) fn check_flags(&self, flags: u32, known: u32) -> Result<()> {
        check_flags(&self.raw, flags, known)
    }
}

/// Refuses a plugin of another major version, or with flags outside `known`.
pub(crate) fn check_flags(plugin: &abi::Plugin, flags: u32, known: u32) -> Result<()> {
    if plugin.abi_major == abi::ABI_MAJOR && flags & !known == 0 {
        return Ok(());
    }
    Err(Error::unsupported(format_args!(
        "it was built for version {}.{} of the plugin ABI and needs what this engine, with \
         version {}.{}, does not have",
        plugin.abi_major,
        plugin.abi_minor,
        abi::ABI_MAJOR,
        abi::ABI_MINOR
    )))
}

impl Drop for Instance {
    fn drop(&mut self) {
        if let Some(shutdown) = self.raw.shutdown {
            let name = self.session.name.as_deref().unwrap_or_default();
            // SAFETY: every operator, and so every kernel, holds this instance: it is the last call.
            unsafe {
                host::log_failure(shutdown(self.raw.context), format_args!("plugin `{name}`"))
            };
        }
    }
}
