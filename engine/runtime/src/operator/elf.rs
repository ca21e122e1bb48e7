//! What a plugin's file says, before any of it runs.

use std::env::consts::ARCH;

use object::elf::DT_NEEDED;
use object::read::elf::{Dyn, ElfFile64};
use object::{Architecture, LittleEndian, Object, ObjectKind, ObjectSegment, ObjectSymbol};

use super::format::Format;
use crate::base::{Error, Result, ensure};

pub(super) const ENTRY: &str = "opweave_plugin_init";
pub(super) const ORT_ENTRY: &str = "RegisterCustomOps";

pub(super) type Elf<'a> = ElfFile64<'a, LittleEndian>;

/// Refuses a file that the dynamic linker would crash on or report badly, before any of it runs.
pub(crate) fn check(bytes: &[u8]) -> Result<(Elf<'_>, Format)> {
    ensure!(bytes.starts_with(b"\x7fELF"), "it is not a shared library");
    let file = Elf::parse(bytes).map_err(damaged)?;
    ensure!(file.kind() == ObjectKind::Dynamic, "it is not a shared library");
    let ours = match ARCH {
        "x86_64" => Architecture::X86_64,
        "aarch64" => Architecture::Aarch64,
        _ => file.architecture(),
    };
    ensure!(
        file.architecture() == ours,
        "it was built for {:?}, not for {ours:?}",
        file.architecture()
    );
    file.segments().try_for_each(|segment| segment.data().map(drop)).map_err(damaged)?;
    let exports =
        |name| file.dynamic_symbols().any(|it| it.is_definition() && it.name() == Ok(name));
    // A file stripped of its section headers shows no symbols, and is left to the linker.
    if file.dynamic_symbols().next().is_none() || exports(ENTRY) {
        return Ok((file, Format::Plugin));
    }
    ensure!(
        exports(ORT_ENTRY),
        "it is not an opweave plugin: it does not export {ENTRY} (in Rust, add `export_plugin!`), \
         nor ONNX Runtime's {ORT_ENTRY}"
    );
    let mut imports = file.dynamic_symbols().filter(|it| it.is_undefined() && !it.is_weak());
    let needs_python = imports.any(|it| it.name().is_ok_and(|name| name.starts_with("PyErr_")))
        && !needs(&file)?.0.iter().any(|library| library.starts_with("libpython"));
    Ok((file, if needs_python { Format::OrtForPython } else { Format::Ort }))
}

/// The shared libraries that a file names, and the versions of their symbols that it uses.
pub(crate) fn needs(file: &Elf<'_>) -> Result<(Vec<String>, Vec<String>)> {
    let (sections, data) = (file.elf_section_table(), file.data());
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let (mut libraries, mut versions) = (Vec::new(), Vec::new());
    let mut read = || {
        if let Some((entries, link)) = sections.dynamic(LittleEndian, data)? {
            let strings = sections.strings(LittleEndian, data, link)?;
            for entry in entries.iter().filter(|entry| entry.tag(LittleEndian) == DT_NEEDED) {
                libraries.push(text(entry.string(LittleEndian, strings)?));
            }
        }
        if let Some((mut needs, link)) = sections.gnu_verneed(LittleEndian, data)? {
            let strings = sections.strings(LittleEndian, data, link)?;
            while let Some((_, mut names)) = needs.next()? {
                while let Some(version) = names.next()? {
                    versions.push(text(version.name(LittleEndian, strings)?));
                }
            }
        }
        Ok(())
    };
    read().map_err(damaged)?;
    Ok((libraries, versions))
}

pub(super) fn damaged(why: object::Error) -> Error {
    Error::invalid(format_args!("it is truncated or damaged ({why})"))
}
