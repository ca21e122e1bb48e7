//! Testing an operator from its own description and examples, for `opweave check`. It is not a
//! stable interface.
//!
//! This really calls the operator, with its examples and with made-up inputs. One that crashes takes
//! the process with it, and one that hangs keeps its thread, so use a process that can be spared.

mod bench;
mod cases;
mod compare;
mod gradients;
mod inference;
mod leaks;
mod margins;
mod review;
mod rows;
mod timing;
mod trial;
mod values;

use std::path::Path;
use std::time::Duration;

use crate::api::Engine;
use crate::base::Result;
use crate::operator::format::Format;
use crate::operator::library::LibraryFile;
use crate::operator::ort_library::is_onnx_runtime;
use crate::operator::{OperatorInfo, elf};

/// What a check has to tell.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// It is about to make a call, which this describes in case the operator never returns.
    Calling(String),
    /// The operator is wrong.
    Fault(String),
    /// The operator may be wrong, or could not be checked in full.
    Warning(String),
}

/// Checks one of an engine's operators, and returns for how many different calls it could do so.
///
/// A call that takes longer than `patience` counts as hung. If the engine has a GPU, the operator's
/// CUDA kernel is compared with that for the CPU.
pub fn operator(
    engine: &Engine,
    operator: &OperatorInfo,
    patience: Duration,
    mut report: impl FnMut(Event),
) -> Result<usize> {
    let OperatorInfo { domain, name, first_opset, .. } = operator;
    let (operator, _) =
        engine.0.resources.registry.catalog().find(domain, name, Some(*first_opset))?;
    Ok(trial::Trial::new(engine, operator, patience, &mut report).run())
}

/// What a plugin's file needs of the machine that loads it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Needs {
    /// The shared libraries that it names.
    pub libraries: Vec<String>,
    /// The oldest glibc that has all of its symbols, such as `2.34`.
    pub glibc: Option<String>,
    /// Whether it runs only in a Python process.
    pub python: bool,
}

/// Reads a plugin's needs from its file, without loading it.
pub fn needs(plugin: impl AsRef<Path>) -> Result<Needs> {
    let read = LibraryFile::read(plugin.as_ref()).and_then(|file| match file.format()? {
        Format::Script => Ok((Format::Script, Default::default())),
        format => Ok((format, elf::needs(&elf::check(&file.bytes)?.0)?)),
    });
    let (format, (mut libraries, versions)) =
        read.map_err(|error| error.context(plugin.as_ref().display()))?;
    libraries.retain(|name| format == Format::Plugin || !is_onnx_runtime(name.as_bytes()));
    let numbers =
        |version: &str| version.split('.').map(str::parse).collect::<Result<Vec<u32>, _>>();
    let glibc = versions.iter().filter_map(|version| match version.strip_prefix("GLIBC_")? {
        "ABI_DT_RELR" => Some("2.36"),
        version => Some(version).filter(|version| numbers(version).is_ok()),
    });
    Ok(Needs {
        glibc: glibc.max_by_key(|version| numbers(version).ok()).map(String::from),
        libraries,
        python: format.needs_python(),
    })
}
