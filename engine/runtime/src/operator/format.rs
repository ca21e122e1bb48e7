//! The kinds of file that can be loaded as a plugin, and their entry points.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use opweave_abi as abi;
use opweave_ort::RegisterCustomOps;
use opweave_plugin::{Level, Plugin};
use serde::{Deserialize, Serialize};

use super::host::{Loading, write_log};
use super::math::MathLibraries;
use super::options::Options;
use super::{Instance, Operator};
use crate::base::{Error, Result};

/// Adds the operators of a Python file, given its path and its content.
pub type ScriptLoader = fn(&mut Plugin<'_>, &Path, &[u8]) -> Result<()>;

/// Set in a process that has the Python package.
pub(crate) static SCRIPT_LOADER: OnceLock<ScriptLoader> = OnceLock::new();

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
pub(crate) enum Format {
    Plugin,
    /// A custom-operator library for ONNX Runtime.
    Ort,
    /// One that is a Python extension module too, and so needs the interpreter's symbols.
    OrtForPython,
    Script,
}

impl Format {
    pub(crate) fn needs_python(self) -> bool {
        matches!(self, Self::OrtForPython | Self::Script)
    }
}

/// A plugin that is ready to be started in this process.
#[derive(Clone)]
pub(super) enum Code {
    Plugin(abi::PluginInit, MathLibraries),
    Ort(Arc<Path>, RegisterCustomOps, MathLibraries),
    Script(Arc<Path>, Arc<[u8]>),
}

impl Code {
    /// Calls its entry point.
    ///
    /// # Safety
    /// It must keep the rules of its ABI.
    pub(super) unsafe fn start(&self, options: &Options) -> Result<(Arc<Instance>, Vec<Operator>)> {
        let options: Vec<_> = options.iter().map(|(name, value)| (&**name, &**value)).collect();
        let init = |host, loader| {
            let through_sdk = |name, setup: &dyn Fn(&mut Plugin<'_>) -> _| {
                // SAFETY: these are the arguments of an entry point.
                unsafe { opweave_plugin::__private::init(host, loader, name, "", setup) }
            };
            match self {
                // SAFETY: the caller's promise.
                Self::Plugin(init, _) => unsafe { init(host, loader) },
                Self::Ort(path, entry, _) => {
                    let name = stem(path).strip_prefix("lib").unwrap_or(stem(path));
                    // SAFETY: the caller's promise. It is a copy for us alone, and is never closed.
                    through_sdk(name, &|it| unsafe { opweave_ort::register(it, *entry, log) })
                }
                Self::Script(path, source) => through_sdk(stem(path), &|plugin| {
                    let load = SCRIPT_LOADER.get().ok_or_else(no_python)?;
                    Ok(load(plugin, path, source)?)
                }),
            }
        };
        // SAFETY: the caller's promise.
        let (instance, mut operators) = unsafe { Loading::run(&options, false, init)? };
        if let Self::Plugin(_, math) | Self::Ort(.., math) = self {
            operators.iter_mut().for_each(|operator| operator.math = *math);
        }
        Ok((instance, operators))
    }
}

pub(super) fn no_python() -> Error {
    Error::unsupported(
        "it needs Python, which this process does not have; load it from Python, or isolate it \
         (with --isolate, for the command) to run it in a Python worker process",
    )
}

/// A file's name up to its first dot.
fn stem(path: &Path) -> &str {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    name.split('.').find(|part| !part.is_empty()).unwrap_or("plugin")
}

fn log(level: Level, line: &str) {
    write_log(level as u32, line);
}
