//! Parquet, through the `parquet` crate's column readers and writers, without Arrow.
//!
//! That crate trusts some of a file's sizes. `guard` checks those before it sees them.

mod arrow;
mod buffer;
mod cursor;
mod guard;
mod levels;
mod types;
mod writer;

use std::cell;
use std::fmt::Display;
use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once};

use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};

pub(super) use self::cursor::{Cell, Cursor};
use self::guard::{Chunks, Pages};
pub(super) use self::types::{Leaf, iso_8601};
pub(super) use self::writer::Writer;
use crate::base::{Error, Result};

pub(super) struct ParquetFile {
    chunks: Chunks,
    metadata: ParquetMetaData,
    rows: u64,
}

impl ParquetFile {
    /// Reads the footer of a file of this size.
    pub(super) fn open((file, size): (Arc<File>, u64)) -> Result<Self> {
        let chunks = Chunks::new(file, size);
        let metadata = attempt(|| ParquetMetaDataReader::new().parse_and_finish(&chunks))?;
        let mut groups = metadata.row_groups().iter().map(|group| group.num_rows());
        let rows = groups.try_fold(0_i64, |sum, rows| sum.checked_add(rows).filter(|_| rows >= 0));
        match rows.filter(|&rows| rows == metadata.file_metadata().num_rows()) {
            Some(rows) => Ok(Self { chunks, metadata, rows: rows as u64 }),
            None => Err(damaged("its counts of rows disagree")),
        }
    }

    pub(super) fn rows(&self) -> u64 {
        self.rows
    }

    /// `None` after the last row group.
    pub(super) fn rows_in(&self, group: usize) -> Option<u64> {
        self.metadata.row_groups().get(group).map(|group| group.num_rows() as u64)
    }

    pub(super) fn leaves(&self) -> Vec<Leaf> {
        Leaf::all(self.metadata.file_metadata().schema_descr())
    }

    /// A value of the footer's own metadata.
    pub(super) fn note(&self, key: &str) -> Option<&str> {
        let notes = self.metadata.file_metadata().key_value_metadata()?;
        notes.iter().find(|note| note.key == key)?.value.as_deref()
    }

    pub(super) fn cursor(&self, group: usize, leaf: &Leaf) -> Result<Cursor> {
        let group = self.metadata.row_group(group);
        let chunk = group.columns().get(leaf.index).ok_or_else(|| damaged("it is missing"))?;
        if let Compression::LZO | Compression::BROTLI(_) = chunk.compression() {
            let why = "it is compressed with Brotli or LZO; save it with snappy, zstd, gzip or lz4";
            return Err(Error::unsupported(why));
        }
        let pages = attempt(|| Pages::new(&self.chunks, chunk, group.num_rows()))?;
        Cursor::new(leaf, pages, group.num_rows() as u64, chunk.uncompressed_size().unsigned_abs())
    }
}

thread_local!(static IS_CAUGHT: cell::Cell<bool> = const { cell::Cell::new(false) });

/// For a front end, which owns the panic hook: prints nothing for a panic that becomes the error of
/// a damaged Parquet file.
pub fn hide_caught_panics() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| _ = (!IS_CAUGHT.get()).then(|| usual(info))));
    });
}

/// Calls the crate, which panics at some kinds of damage.
fn attempt<T>(call: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    IS_CAUGHT.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(call));
    IS_CAUGHT.set(false);
    match result {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(ParquetError::External(cause))) => {
            Err(cause.downcast().map_or_else(damaged, |ours: Box<Error>| *ours))
        }
        Ok(Err(ParquetError::General(why) | ParquetError::EOF(why))) => Err(damaged(why)),
        Ok(Err(other)) => Err(damaged(other)),
        Err(_) => Err(damaged("a part of it makes no sense")),
    }
}

fn damaged(why: impl Display) -> Error {
    Error::invalid(format_args!("the file is damaged, or is not Parquet: {why}"))
}
