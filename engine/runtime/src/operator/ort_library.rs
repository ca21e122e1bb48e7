//! Mapping a custom-operator library for ONNX Runtime, from an edited copy in memory.
//!
//! Such a library keeps its engine's table of functions in globals, and ONNX Runtime may have loaded
//! it into this process too. The copy has globals of its own, and needs no `libonnxruntime`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr;

use object::LittleEndian as LE;
use object::elf::{self as names, ProgramHeader64};
use object::read::elf::{Dyn, ProgramHeader, Sym};
use opweave_ort::RegisterCustomOps;
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};

use super::elf::{self, Elf};
use super::format::{Code, Format, no_python};
use super::library::{Fingerprint, open, refused};
use super::math::MathLibraries;
use crate::base::{Error, Result};

/// At least as large as any processor's page.
const PAGE: u64 = 1 << 16;

type Mapped = BTreeMap<(PathBuf, Fingerprint), (RegisterCustomOps, MathLibraries)>;

/// Nothing is unloaded, so each library is copied once.
static MAPPED: Mutex<Mapped> = Mutex::new(BTreeMap::new());

/// Maps `bytes`, which were read from `path`.
///
/// # Safety
/// The library must keep the rules of ONNX Runtime's API.
pub(super) unsafe fn map(path: &Path, bytes: &[u8], content: Fingerprint) -> Result<Code> {
    let (key, mut mapped) = ((path.to_owned(), content), MAPPED.lock());
    if let Some(&(entry, math)) = mapped.get(&key) {
        return Ok(Code::Ort(path.into(), entry, math));
    }
    let (file, format) = elf::check(bytes)?;
    // SAFETY: it only looks for a symbol.
    let has_python =
        !unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"Py_IsInitialized".as_ptr()) }.is_null();
    if format == Format::OrtForPython && !has_python {
        return Err(no_python());
    }
    let mut copy = Copy { file: &file, bytes: bytes.into() };
    copy.edit(path.parent().unwrap_or(path)).map_err(elf::damaged)?;

    let cannot =
        |error: std::io::Error| Error::invalid(error).context("cannot copy it into memory");
    let memory =
        memfd_create(c"opweave-ort", MemfdFlags::CLOEXEC).map_err(|it| cannot(it.into()))?;
    let mut memory = File::from(memory);
    memory.write_all(&copy.bytes).map_err(cannot)?;
    // A debugger would take `self` to be itself.
    let name =
        fs::canonicalize("/proc/self/fd").map_err(cannot)?.join(memory.as_raw_fd().to_string());
    let library = open(&name).map_err(|error| {
        Error::invalid(error.message().trim_start_matches(&format!("{}: ", name.display())))
    })?;
    // The linker knows it by that name, which must never stand for another.
    let (library, _) = (ManuallyDrop::new(library), memory.into_raw_fd());
    // SAFETY: by the API, the symbol has this type.
    let entry = unsafe { library.symbol(elf::ORT_ENTRY) }.map_err(refused)?;
    let &mut (entry, math) = mapped.entry(key).or_insert((entry, MathLibraries::of(&library)));
    Ok(Code::Ort(path.into(), entry, math))
}

struct Copy<'a> {
    file: &'a Elf<'a>,
    bytes: Vec<u8>,
}

impl Copy<'_> {
    fn edit(&mut self, folder: &Path) -> object::Result<()> {
        self.edit_symbols()?;
        self.edit_needs(folder)
    }

    /// Overwrites the counterpart of a field in the original.
    fn set<T, const N: usize>(&mut self, field: &T, value: [u8; N]) {
        const { assert!(size_of::<T>() == N) };
        let at = ptr::from_ref(field).addr() - self.file.data().as_ptr().addr();
        self.bytes[at..at + N].copy_from_slice(&value);
    }

    fn edit_symbols(&mut self) -> object::Result<()> {
        const LOCAL_FUNCTION: u8 = 0x02;
        const WEAK_OBJECT: u8 = 0x21;
        const WEAK_THREAD_LOCAL: u8 = 0x26;
        const ABSOLUTE: u16 = 0xfff1;
        let table = self.file.elf_dynamic_symbol_table();
        for symbol in table.iter() {
            let name = table.symbol_name(LE, symbol)?;
            if name == b"OrtGetApiBase" && symbol.is_undefined(LE) {
                let address = (opweave_ort::api_base as *const ()).expose_provenance() as u64;
                self.set(&symbol.st_info, [LOCAL_FUNCTION]);
                self.set(&symbol.st_shndx, ABSOLUTE.to_le_bytes());
                self.set(&symbol.st_value, address.to_le_bytes());
            } else if symbol.st_bind() == names::STB_GNU_UNIQUE && !is_standard(name) {
                // The linker would share it with every other library of the process.
                let is_per_thread = symbol.st_type() == names::STT_TLS;
                self.set(
                    &symbol.st_info,
                    [if is_per_thread { WEAK_THREAD_LOCAL } else { WEAK_OBJECT }],
                );
            }
        }
        Ok(())
    }

    fn edit_needs(&mut self, folder: &Path) -> object::Result<()> {
        const WEAK_VERSION: u16 = 2;
        // The string at offset 0 is empty, which names the program itself.
        let (sections, data) = (self.file.elf_section_table(), self.file.data());
        if let Some((mut needs, link)) = sections.gnu_verneed(LE, data)? {
            let strings = sections.strings(LE, data, link)?;
            while let Some((need, mut versions)) = needs.next()? {
                if is_onnx_runtime(need.file(LE, strings)?) {
                    self.set(&need.vn_file, [0; 4]);
                    while let Some(version) = versions.next()? {
                        self.set(&version.vna_flags, WEAK_VERSION.to_le_bytes());
                    }
                }
            }
        }
        let Some((entries, link)) = sections.dynamic(LE, data)? else { return Ok(()) };
        let (strings, table) = (sections.strings(LE, data, link)?, sections.section(link)?);
        let mut paths = vec![];
        for entry in entries {
            if entry.tag(LE) == names::DT_NEEDED && is_onnx_runtime(entry.string(LE, strings)?) {
                self.set(&entry.d_val, [0; 8]);
            } else if [names::DT_RPATH, names::DT_RUNPATH].contains(&entry.tag(LE)) {
                let path = with_origin(entry.string(LE, strings)?, folder);
                if let Some(address) = self.end_of_memory().filter(|_| !path.is_empty()) {
                    let offset = (address + paths.len() as u64).wrapping_sub(table.sh_addr.get(LE));
                    self.set(&entry.d_val, offset.to_le_bytes());
                    paths.extend(path.into_iter().chain([0]));
                }
            }
        }
        self.add_segment(&paths);
        Ok(())
    }

    /// The first free address, if there is a header to spare for a segment there.
    fn end_of_memory(&self) -> Option<u64> {
        let end = |it: &ProgramHeader64<LE>| it.p_vaddr(LE).saturating_add(it.p_memsz(LE));
        let last = self.file.elf_program_headers().iter().map(end).max()?;
        self.spare_header().and(last.checked_add(PAGE)?.checked_next_multiple_of(PAGE))
    }

    /// One that the linker can do without.
    fn spare_header(&self) -> Option<usize> {
        let headers = self.file.elf_program_headers();
        let last = |kind| headers.iter().rposition(|header| header.p_type(LE) == kind);
        last(names::PT_NOTE).or(last(names::PT_GNU_RELRO))
    }

    fn add_segment(&mut self, content: &[u8]) {
        const LOAD: u32 = 1;
        const READABLE: u32 = 4;
        let place = self.end_of_memory().zip(self.spare_header());
        let Some((address, at)) = place.filter(|_| !content.is_empty()) else { return };
        let (header, size) = (&self.file.elf_program_headers()[at], content.len() as u64);
        let offset = self.bytes.len().next_multiple_of(PAGE as usize);
        self.bytes.resize(offset, 0);
        self.bytes.extend(content);
        self.set(&header.p_type, LOAD.to_le_bytes());
        self.set(&header.p_flags, READABLE.to_le_bytes());
        for (field, value) in [
            (&header.p_offset, offset as u64),
            (&header.p_vaddr, address),
            (&header.p_filesz, size),
            (&header.p_memsz, size),
            (&header.p_align, PAGE),
        ] {
            self.set(field, value.to_le_bytes());
        }
        // The headers of segments must be in the order of their addresses.
        let rest = &self.file.elf_program_headers()[at..];
        let start = rest.as_ptr().addr() - self.file.data().as_ptr().addr();
        self.bytes[start..][..size_of_val(rest)].rotate_left(size_of_val(header));
    }
}

/// Whether it is the name of that engine's own library. A wheel's copy has a hash after the hyphen.
pub(crate) fn is_onnx_runtime(name: &[u8]) -> bool {
    name.starts_with(b"libonnxruntime.so") || name.starts_with(b"libonnxruntime-")
}

/// Whether a mangled name is in C++'s standard library, whose globals must stay shared.
fn is_standard(name: &[u8]) -> bool {
    let name = name.strip_prefix(b"_ZGV").unwrap_or(name);
    let rest = &name[name.iter().take_while(|letter| b"_ZNK".contains(letter)).count()..];
    rest.starts_with(b"S") || rest.starts_with(b"9__gnu_cxx")
}

/// A search path with `$ORIGIN` spelt out, or nothing if it has none.
fn with_origin(paths: &[u8], folder: &Path) -> Vec<u8> {
    let expand =
        |path: &[u8]| match path.strip_prefix(b"$ORIGIN").or(path.strip_prefix(b"${ORIGIN}")) {
            Some(rest) => [folder.as_os_str().as_bytes(), rest].concat(),
            None => path.into(),
        };
    let expanded = paths.split(|&byte| byte == b':').map(expand).collect::<Vec<_>>().join(&b':');
    if expanded == paths { vec![] } else { expanded }
}
