//! Checking a file's sizes before memory is taken for them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, Length, SerializedPageReader};
use parquet::schema::types::ColumnDescPtr;

use super::damaged;
use super::levels::{longest_row, varint};
use crate::base::Error;
use crate::io::data::Tail;

/// The most bytes of a page, unpacked, or of the footer.
const LARGEST_PAGE: u64 = 1 << 30;
/// The most strings in a dictionary or a page, and the most elements in a row. Each takes memory
/// when it is read, even if it takes none in the file.
const MOST_VALUES: u64 = 1 << 24;

fn refuse<T>(error: Error) -> Result<T> {
    Err(ParquetError::External(Box::new(error)))
}

/// An empty buffer with room for so many bytes.
fn room(bytes: u64) -> std::result::Result<Vec<u8>, String> {
    let mut buffer = vec![];
    if bytes > LARGEST_PAGE || buffer.try_reserve_exact(bytes as usize).is_err() {
        let why = "which is more than the limit of 1 GiB or the memory that is left";
        return Err(format!("a part of it claims {bytes} bytes, {why}"));
    }
    Ok(buffer)
}

/// A file, as the crate reads it.
#[derive(Clone)]
pub(super) struct Chunks {
    file: Arc<File>,
    size: u64,
    /// For the pages of a column: their unpacked bytes together, and the most that one byte can become.
    column: Option<(u64, u64)>,
}

impl Chunks {
    pub(super) fn new(file: Arc<File>, size: u64) -> Self {
        Self { file, size, column: None }
    }
}

impl Length for Chunks {
    fn len(&self) -> u64 {
        self.size
    }
}

/// Bytes that are refused when they are read. The crate also asks for some that it never reads.
pub(super) struct Checked(std::result::Result<BufReader<Tail>, String>);

impl Read for Checked {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.as_mut().map_err(|why| io::Error::other(why.clone()))?.read(buffer)
    }
}

/// A page's header opens with its kind, its unpacked size and its packed one, as Thrift's `i32`s.
fn check_header(mut header: &[u8], (total, ratio): (u64, u64)) -> std::result::Result<(), String> {
    let mut number = || {
        header = header.strip_prefix(&[0x15])?;
        varint(&mut header).map(|zigzag| zigzag / 2)
    };
    match [number(), number(), number()] {
        [_, Some(size), Some(packed)] if size > total.min(packed.saturating_mul(ratio)) => {
            Err(format!("a page claims {size} bytes, which it cannot hold"))
        }
        [_, Some(size), Some(_)] => room(size).map(drop),
        _ => Err("a page has no header".into()),
    }
}

impl ChunkReader for Chunks {
    type T = Checked;

    /// In a column, only the header of a page is read so.
    fn get_read(&self, position: u64) -> Result<Self::T> {
        let mut bytes = BufReader::with_capacity(1024, Tail { file: self.file.clone(), position });
        let header = bytes.fill_buf()?;
        let checked = self.column.map_or(Ok(()), |limits| check_header(header, limits));
        Ok(Checked(checked.map(|()| bytes)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        if start.saturating_add(length as u64) > self.size {
            return refuse(damaged(format_args!("it claims {length} bytes that it does not have")));
        }
        let mut bytes = room(length as u64).map_err(ParquetError::General)?;
        bytes.resize(length, 0);
        self.file.read_exact_at(&mut bytes, start)?;
        Ok(bytes.into())
    }
}

/// The pages of a column in one row group.
pub(super) struct Pages {
    pages: SerializedPageReader<Chunks>,
    column: ColumnDescPtr,
    /// The elements so far of the row that the last page has ended in.
    open_row: u64,
}

impl Pages {
    pub(super) fn new(file: &Chunks, chunk: &ColumnChunkMetaData, rows: i64) -> Result<Self> {
        let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
        if start < 0 || chunk.compressed_size() < 0 {
            return refuse(damaged("it is at a negative place"));
        }
        let ratio = match chunk.compression() {
            Compression::UNCOMPRESSED => 1,
            Compression::SNAPPY => 22,
            Compression::LZ4 | Compression::LZ4_RAW => 255,
            Compression::GZIP(_) => 1032,
            _ => 1 << 15,
        };
        let column = Some((chunk.uncompressed_size().unsigned_abs(), ratio));
        let file = Arc::new(Chunks { column, ..file.clone() });
        let pages = SerializedPageReader::new(file, chunk, rows as usize, None)?;
        Ok(Self { pages, column: chunk.column_descr_ptr(), open_row: 0 })
    }

    /// `None` if its parts do not fit in it.
    fn most_values(&mut self, page: &Page) -> Option<u64> {
        let (column, count) = (&self.column, u64::from(page.num_values()));
        let mut rest = &page.buffer()[..];
        let mut part = |len: Option<u32>| {
            let len =
                len.or_else(|| rest.split_off(..4)?.try_into().ok().map(u32::from_le_bytes))?;
            rest.split_off(..len as usize)
        };
        let repetitions = match *page {
            Page::DictionaryPage { .. } => {
                let least =
                    if column.physical_type() == Type::FIXED_LEN_BYTE_ARRAY { 1 } else { 4 };
                return (count * least <= rest.len() as u64).then_some(count);
            }
            Page::DataPage { .. } => {
                let repetitions = if column.max_rep_level() > 0 { part(None)? } else { &[] };
                (column.max_def_level() == 0 || part(None).is_some()).then_some(repetitions)?
            }
            Page::DataPageV2 { rep_levels_byte_len, def_levels_byte_len, .. } => {
                part(Some(rep_levels_byte_len))
                    .filter(|_| part(Some(def_levels_byte_len)).is_some())?
            }
        };
        let mut most = longest_row(repetitions, column.max_rep_level(), count, &mut self.open_row);
        if let Encoding::DELTA_LENGTH_BYTE_ARRAY | Encoding::DELTA_BYTE_ARRAY = page.encoding() {
            // The strings' lengths are unpacked all at once. Their count follows two other numbers.
            most = most.max([(); 3].map(|()| varint(&mut rest))[2].unwrap_or(0));
        }
        Some(most)
    }
}

impl PageReader for Pages {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        let Some(page) = self.pages.get_next_page()? else { return Ok(None) };
        match self.most_values(&page) {
            None => refuse(damaged("a page claims more than it holds")),
            Some(most) if most > MOST_VALUES => refuse(Error::invalid(format_args!(
                "a row or a page claims {most} values, and the limit is {MOST_VALUES}"
            ))),
            _ => Ok(Some(page)),
        }
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.pages.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.pages.skip_next_page()
    }
}

impl Iterator for Pages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
