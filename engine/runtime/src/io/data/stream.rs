//! The bytes of a file or a pipe.

use std::fs::File;
use std::io::{self, Cursor, Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use crate::base::{Error, Result};
use crate::io::unavailable;

/// Bytes that are read in order.
pub(super) struct Stream {
    /// The first bytes, if they were looked at.
    start: Cursor<Vec<u8>>,
    file: File,
    /// Known for a whole regular file.
    pub(super) size: Option<u64>,
}

impl Stream {
    /// Opens standard input for `None`.
    pub(super) fn open(path: Option<&Path>) -> Result<Self> {
        let standard_input = || io::stdin().as_fd().try_clone_to_owned().map(File::from);
        let mut file = path.map_or_else(standard_input, File::open).map_err(Error::invalid)?;
        let metadata = file.metadata().map_err(Error::invalid)?;
        let is_whole = metadata.is_file() && file.stream_position().is_ok_and(|at| at == 0);
        Ok(Self { start: Cursor::default(), file, size: is_whole.then_some(metadata.len()) })
    }

    /// Enough of the first bytes to recognise a binary format. They are still to be read.
    pub(super) fn start(&mut self) -> Result<&[u8]> {
        (&self.file).take(9).read_to_end(self.start.get_mut()).map_err(Error::invalid)?;
        Ok(self.start.get_ref())
    }

    /// All of it, with its size, to be read in any order.
    pub(super) fn into_file(self) -> Result<(Arc<File>, u64)> {
        match self.size {
            Some(size) => Ok((Arc::new(self.file), size)),
            None => spool(self),
        }
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&mut self.start).chain(&self.file).read(buffer)
    }
}

/// Copies bytes to a temporary file without a name, and counts them.
pub(super) fn spool(mut bytes: impl Read) -> Result<(Arc<File>, u64)> {
    let copy = |mut file| Ok((io::copy(&mut bytes, &mut file)?, file));
    let (size, file) = tempfile::tempfile().and_then(copy).map_err(|error| {
        unavailable(format_args!("cannot copy it to {}: {error}", std::env::temp_dir().display()))
    })?;
    Ok((Arc::new(file), size))
}

/// One of several places from which a file is read at once.
pub(in crate::io) struct Tail {
    pub(in crate::io) file: Arc<File>,
    pub(in crate::io) position: u64,
}

impl Read for Tail {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.position).inspect(|&count| self.position += count as u64)
    }
}
