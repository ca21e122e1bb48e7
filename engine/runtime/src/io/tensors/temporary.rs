//! An output file that has no name until it is complete, so that it goes however the process ends.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, BufWriter, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path, PathBuf};

use crate::base::{Error, Result, ensure};
use crate::io::{atomic, unavailable};

/// How a name starts that a complete file has for a moment, on its way to replacing another.
const PREFIX: &str = ".opweave-";

pub(in crate::io) struct TemporaryFile {
    pub(in crate::io) file: BufWriter<File>,
    destination: PathBuf,
}

impl TemporaryFile {
    pub(in crate::io) fn new(path: &Path) -> Result<Self> {
        let destination = destination(path)?;
        let folder = destination.parent().unwrap_or(&destination);
        ensure!(folder.is_dir(), "the folder {} does not exist", folder.display());
        let linkable =
            File::options().read(true).write(true).custom_flags(libc::O_TMPFILE).open(folder);
        let file = linkable.or_else(|_| tempfile::tempfile_in(folder)).map_err(|error| {
            Error::invalid(format_args!("cannot write in {}: {}", folder.display(), error.kind()))
        })?;
        Ok(Self { file: BufWriter::with_capacity(1 << 16, file), destination })
    }

    pub(super) fn folder(&self) -> &Path {
        self.destination.parent().unwrap_or(&self.destination)
    }

    /// Gives the file its name, and the permissions of the one that it replaces. Where the file
    /// system cannot name an open file, it is copied.
    pub(in crate::io) fn publish(mut self) -> Result<()> {
        self.file.rewind().map_err(unavailable)?; // which flushes
        let (mut file, path) = (self.file.get_ref(), &self.destination);
        if let Ok(replaced) = fs::metadata(path) {
            file.set_permissions(replaced.permissions()).map_err(unavailable)?;
        }
        file.sync_all().map_err(unavailable)?;
        if link(file, path).is_ok() {
            return Ok(());
        }
        // Only a rename replaces a file in one step.
        match tempfile::Builder::new()
            .prefix(PREFIX)
            .make_in(self.folder(), |name| link(file, name))
        {
            Ok(named) => named.persist(path).map_err(|failure| unavailable(failure.error)),
            Err(_) => atomic::write(path, PREFIX, |copy| {
                io::copy(&mut file, copy).map(drop).map_err(unavailable)
            }),
        }
    }
}

/// Gives a new name to a file that was opened with `O_TMPFILE`.
fn link(file: &File, name: &Path) -> io::Result<()> {
    let from = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let (to, here) = (CString::new(name.as_os_str().as_bytes())?, libc::AT_FDCWD);
    // SAFETY: both paths end in NUL and outlive the call.
    match unsafe { libc::linkat(here, from.as_ptr(), here, to.as_ptr(), libc::AT_SYMLINK_FOLLOW) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The absolute path of the file to make or replace. A link is written through, even to a new file.
fn destination(path: &Path) -> Result<PathBuf> {
    ensure!(!path.as_os_str().as_encoded_bytes().ends_with(b"/"), "this names a folder");
    match fs::metadata(path) {
        Ok(existing) => {
            ensure!(existing.is_file(), "this exists, and is not a regular file");
            ensure!(!existing.permissions().readonly(), "this exists, and is read-only");
            path.canonicalize()
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => match fs::read_link(path) {
            Ok(target) => return destination(&path.with_file_name("").join(target)),
            Err(_) => path::absolute(path),
        },
        Err(error) => Err(error),
    }
    .map_err(Error::invalid)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::io::testing::{names_in, write};

    #[test]
    fn a_file_that_cannot_be_linked_is_copied() {
        let folder = tempfile::tempdir().unwrap();
        let destination = write(&folder, "out", "before");
        let unlinked = tempfile::NamedTempFile::new_in(&folder).unwrap().into_file();
        assert!(link(&unlinked, &folder.path().join("other")).is_err());
        let mut temporary =
            TemporaryFile { file: BufWriter::new(unlinked), destination: destination.clone() };
        temporary.file.write_all(b"after").unwrap();
        temporary.publish().unwrap();
        assert_eq!(fs::read_to_string(destination).unwrap(), "after");
        assert_eq!(names_in(&folder), ["out"]);
    }
}
