//! NumPy's `.npz`: a zip archive of `.npy` files.

use std::cell::Cell;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufWriter, Cursor, Read, Seek, SeekFrom, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::entries::Entries;
use super::npy;
use super::spool::{Format, Spool};
use crate::base::{Error, Result};
use crate::io::unavailable;
use crate::tensor::Tensor;

pub(super) const FORMAT: Format =
    Format { admit: |_, tensor| npy::admit(tensor).and_then(|()| tensor.widened()), write };

pub(super) fn recognises(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"PK\x05\x06")
}

pub(super) fn read(bytes: &[u8], wanted: &str) -> Result<Tensor> {
    open(bytes)?.tensor(wanted)
}

pub(super) fn open(bytes: &[u8]) -> Result<Entries<'_>> {
    let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(damaged)?;
    let names = names(&archive)?;
    let read = move |index| {
        let entry = archive.by_index(index).map_err(damaged)?;
        // The stated size only bounds the reading. Trying for one more byte checks the checksum.
        let (most, mut content) = (entry.size().saturating_add(1), Vec::new());
        entry.take(most).read_to_end(&mut content).map_err(damaged)?;
        npy::read(&content)
    };
    Ok(Entries { names, read: Box::new(read) })
}

/// The names of the arrays, in the archive's order.
pub(in crate::io) fn names(archive: &ZipArchive<impl Read + Seek>) -> Result<Vec<String>> {
    if archive.has_duplicate_names() {
        return Err(damaged("two arrays have the same name"));
    }
    let files = archive.file_names().map(|file| file.map_err(damaged));
    files.map(|file| file.map(|file| file.strip_suffix(".npy").unwrap_or(&file).into())).collect()
}

pub(in crate::io) fn damaged(cause: impl Display) -> Error {
    Error::invalid(format_args!("not a valid .npz file: {cause}"))
}

fn write(file: &mut BufWriter<File>, arrays: Vec<Spool>) -> Result<()> {
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    let failure = &Cell::new(None);
    let check = || failure.take().map_or(Ok(()), |error| Err(unavailable(error)));
    let mut archive = ZipWriter::new(Quiet { file: Some(file), failure, position: 0, length: 0 });
    for array in arrays {
        archive.start_file(format!("{}.npy", array.name), options).map_err(unavailable)?;
        npy::write(&mut archive, array)?;
        check()?;
    }
    archive.finish().map_err(unavailable)?;
    check()
}

/// A new file that puts its first failure aside, and then only pretends to be written. A `ZipWriter`
/// that has seen a failure tries to finish as it is dropped, and prints what goes wrong.
struct Quiet<'a, W> {
    file: Option<W>,
    failure: &'a Cell<Option<io::Error>>,
    position: u64,
    length: u64,
}

impl<W> Quiet<'_, W> {
    fn attempt(&mut self, action: impl FnOnce(&mut W) -> io::Result<()>) {
        if let Some(Err(error)) = self.file.as_mut().map(action) {
            self.file = None;
            self.failure.set(Some(error));
        }
    }
}

impl<W: Write> Write for Quiet<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(|file| file.write_all(bytes));
        self.position += bytes.len() as u64;
        self.length = self.length.max(self.position);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.attempt(W::flush);
        Ok(())
    }
}

impl<W: Seek> Seek for Quiet<'_, W> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::Current(offset) => self.position.saturating_add_signed(offset),
            SeekFrom::End(offset) => self.length.saturating_add_signed(offset),
        };
        if std::mem::replace(&mut self.position, position) != position {
            self.attempt(|file| file.seek(SeekFrom::Start(position)).map(drop));
        }
        Ok(position)
    }
}
