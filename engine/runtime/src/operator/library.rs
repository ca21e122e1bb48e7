//! A plugin's file: reading it, and mapping just what was read, for good.
//!
//! The dynamic linker opens the file again, by its path. Giving it our descriptor would lose
//! `$ORIGIN` and a debugger's symbols. So the path must name the same unchanged file before and
//! after, or the library is closed before the engine has called it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::io::{Read, Write};
use std::mem::ManuallyDrop;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use dlopen2::raw::Library;
use parking_lot::Mutex;

use super::format::{Code, Format};
use super::math::MathLibraries;
use super::{elf, ort_library};
use crate::base::{Error, ErrorKind, Result, ensure};

/// The length and a hash of a file's content.
pub(super) type Fingerprint = (usize, u64);

/// What each path held when this process first mapped it. The dynamic linker knows a library by its
/// path, and would silently answer with that old code.
static MAPPED: Mutex<BTreeMap<PathBuf, Fingerprint>> = Mutex::new(BTreeMap::new());

/// A copy of a library, beside it so that `$ORIGIN` means the same. Dropping it removes the file.
pub(crate) struct HiddenCopy(pub(super) PathBuf);

impl HiddenCopy {
    pub(super) fn write(LibraryFile { path: original, bytes, .. }: &LibraryFile) -> Result<Self> {
        let mut name = OsString::from(".");
        name.push(original.file_name().unwrap_or_default());
        name.push(format!(".{:016x}", RandomState::new().hash_one(std::process::id())));
        let path = original.with_file_name(name);
        let cannot = |error| Error::invalid(error).context("cannot write a copy beside it");
        let mut file = File::create_new(&path).map_err(cannot)?;
        let copy = Self(path);
        file.write_all(bytes).map_err(cannot)?;
        Ok(copy)
    }
}

impl Drop for HiddenCopy {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

pub(crate) struct LibraryFile {
    /// Absolute, so that the dynamic linker will not search for it.
    pub(super) path: PathBuf,
    pub(crate) bytes: Vec<u8>,
    /// Open, so that no other file gets its inode.
    _file: File,
    version: Version,
}

/// A file's device and inode, its size, and when it was last written.
type Version = (u64, u64, u64, i64, i64);

fn version(file: &Metadata) -> Version {
    (file.dev(), file.ino(), file.len(), file.mtime(), file.mtime_nsec())
}

impl LibraryFile {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let path = fs::canonicalize(path).map_err(Error::invalid)?;
        ensure!(path.is_file(), "it is not a file");
        let (mut file, mut bytes) = (File::open(&path).map_err(Error::invalid)?, Vec::new());
        let version = version(&file.metadata().map_err(Error::invalid)?);
        file.read_to_end(&mut bytes).map_err(Error::invalid)?;
        Ok(Self { path, bytes, _file: file, version })
    }

    /// Refuses one that is damaged, or is no plugin.
    pub(crate) fn format(&self) -> Result<Format> {
        match is_script(&self.path) {
            true => Ok(Format::Script),
            false => elf::check(&self.bytes).map(|(_, format)| format),
        }
    }

    /// Makes it ready to start. A plugin that `is_replaceable` is mapped from a copy.
    ///
    /// # Safety
    /// As for `map`.
    pub(super) unsafe fn code(
        &self,
        format: Format,
        content: Fingerprint,
        is_replaceable: bool,
    ) -> Result<(Code, Option<HiddenCopy>)> {
        let needs_copy = is_replaceable && format == Format::Plugin;
        let copy = needs_copy.then(|| HiddenCopy::write(self)).transpose()?;
        // SAFETY: the caller's promise. Nothing writes to the copy.
        let code = unsafe {
            match format {
                Format::Plugin => self.map(copy.as_ref().map(|copy| &*copy.0), content)?,
                Format::Script => Code::Script(self.path.as_path().into(), self.bytes[..].into()),
                _ => ort_library::map(&self.path, &self.bytes, content)?,
            }
        };
        Ok((code, copy))
    }

    pub(super) fn fingerprint(&self) -> Fingerprint {
        (self.bytes.len(), xxhash_rust::xxh64::xxh64(&self.bytes, 0))
    }

    /// Fails unless its path still names what was read.
    pub(super) fn check_is_unchanged(&self) -> Result<()> {
        let is_same = fs::metadata(&self.path).is_ok_and(|now| version(&now) == self.version);
        let why = "the file was replaced while it was being loaded; try again";
        is_same.then_some(()).ok_or_else(|| Error::new(ErrorKind::Unavailable, why))
    }

    /// Maps the file, or a `copy` of its bytes that nothing else writes to.
    ///
    /// # Safety
    /// The library must keep the rules of the ABI, and not be overwritten in place.
    unsafe fn map(&self, copy: Option<&Path>, content: Fingerprint) -> Result<Code> {
        let (path, mut mapped) = (copy.unwrap_or(&self.path), MAPPED.lock());
        ensure!(
            mapped.get(path).is_none_or(|&first| first == content),
            "it has changed since this process loaded it; load it as replaceable to get the new code"
        );
        let check_is_unchanged = || copy.map_or_else(|| self.check_is_unchanged(), |_| Ok(()));
        check_is_unchanged()?;
        let library = open(path);
        if let Err(error) = check_is_unchanged() {
            // Closing may leave it mapped, and then the path stands for code that nobody has checked.
            drop(library);
            if Library::open_with_flags(path, Some(libc::RTLD_NOW | libc::RTLD_NOLOAD)).is_ok() {
                mapped.entry(path.into()).or_default();
            }
            return Err(error);
        }
        let library = library?;
        mapped.insert(path.into(), content);
        Code::of(library)
    }
}

impl Code {
    /// Maps a plugin library that another process has checked.
    ///
    /// # Safety
    /// The library must keep the rules of the ABI.
    pub(super) unsafe fn map(path: &Path) -> Result<Self> {
        Self::of(open(path)?)
    }

    fn of(library: Library) -> Result<Self> {
        // Never closed: its thread-local destructors and its PTX must outlive every engine.
        let library = ManuallyDrop::new(library);
        // SAFETY: by the ABI, the symbol has this type.
        let init = unsafe { library.symbol(elf::ENTRY) }.map_err(refused)?;
        Ok(Self::Plugin(init, MathLibraries::of(&library)))
    }
}

fn is_script(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "py")
}

pub(super) fn open(path: &Path) -> Result<Library> {
    Library::open_with_flags(path, Some(libc::RTLD_NOW | libc::RTLD_LOCAL)).map_err(refused)
}

pub(super) fn refused(error: dlopen2::Error) -> Error {
    match error {
        dlopen2::Error::OpeningLibraryError(why) | dlopen2::Error::SymbolGettingError(why) => {
            Error::invalid(why)
        }
        other => Error::invalid(other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_replaced_after_its_check_is_not_mapped() {
        let folder = tempfile::tempdir().unwrap();
        let [path, new] = ["plugin.so", "new.so"].map(|name| folder.path().join(name));
        [&path, &new].iter().for_each(|path| fs::write(path, "same size").unwrap());
        let file = LibraryFile::read(&path).unwrap();
        fs::rename(new, &path).unwrap();
        // SAFETY: neither file is a library, so no code runs.
        let error = unsafe { file.map(None, file.fingerprint()) }.err().unwrap();
        assert!(error.message().contains("replaced while it was being loaded"), "{error}");
    }
}
