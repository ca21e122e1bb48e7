//! One array, row by row, in the type that an input wants.

use std::io::{self, BufReader, Read};

use super::fortran::RowMajor;
use crate::base::{Error, Result, ensure};
use crate::io::data::field::Field;
use crate::io::data::stream::{Tail, spool};
use crate::io::data::{LARGEST_RECORD, elements, too_large};
use crate::io::kept::Column;
use crate::io::tensors::npy::Layout;
use crate::tensor::{DType, count};

pub(super) struct Array {
    layout: Layout,
    /// The elements in row-major order, and nothing after them.
    bytes: BufReader<Box<dyn Read + Send>>,
    row_size: usize,
    row: Vec<u8>,
}

impl Array {
    /// Elements that a file is known to hold.
    pub(super) fn in_file(layout: Layout, start: Tail) -> Result<Self> {
        let size = row_size(&layout)? as u64 * layout.shape[0] as u64;
        if layout.is_fortran {
            return Self::new(Box::new(RowMajor::new(start, &layout)), layout);
        }
        Self::new(Box::new(start.take(size)), layout)
    }

    /// A whole `.npy` file, of `size` bytes if that is known.
    pub(super) fn in_stream(
        mut bytes: impl Read + Send + 'static,
        size: Option<u64>,
    ) -> Result<Self> {
        let (layout, start) = Layout::read(&mut bytes)?;
        size.map_or(Ok(()), |size| layout.check_size(size.saturating_sub(start)))?;
        if !layout.is_fortran {
            return Self::new(Box::new(bytes), layout);
        }
        let (file, size) = spool(bytes)?;
        layout.check_size(size)?;
        Self::in_file(layout, Tail { file, position: 0 })
    }

    fn new(bytes: Box<dyn Read + Send>, layout: Layout) -> Result<Self> {
        let bytes = BufReader::with_capacity(1 << 16, bytes);
        Ok(Self { row_size: row_size(&layout)?, layout, bytes, row: vec![] })
    }

    pub(super) fn rows(&self) -> usize {
        self.layout.shape[0]
    }

    pub(super) fn column(&self, name: &str) -> Column {
        let shape = self.layout.shape[1..].iter().copied().map(Some).collect();
        Column { shape, ..Column::new(name, self.layout.dtype) }
    }

    /// Checks that its type and shape suit a field which is filled from this many arrays.
    pub(super) fn check(&self, field: &mut Field, arrays: usize) -> Result<()> {
        let (Layout { dtype, shape, .. }, wanted) = (&self.layout, field.dtype());
        ensure!(
            (*dtype == DType::String) == (wanted == DType::String) && wanted != DType::Map,
            "it holds {dtype}, but the input takes {wanted}"
        );
        ensure!(
            arrays == 1 || self.row_size == self.layout.width,
            "arrays that share an input must have one value in each row, but this is {shape:?}"
        );
        self.fit(field, arrays)
    }

    pub(super) fn fit(&self, field: &mut Field, arrays: usize) -> Result<()> {
        if arrays == 1 { field.fit(&self.layout.shape[1..]) } else { field.fit_columns(arrays) }
    }

    /// The inner error is that of a value, after which the next row can be read.
    pub(super) fn read_row(&mut self, field: &mut Field) -> Result<Result<()>> {
        self.row.resize(self.row_size, 0);
        self.bytes.read_exact(&mut self.row).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Error::invalid(format_args!(
                "the data ends here, but should have {} rows",
                self.rows()
            )),
            _ => Error::invalid(error),
        })?;
        self.layout.to_little_endian(&mut self.row);

        let (row, Layout { dtype, width, .. }) = (&self.row, &self.layout);
        Ok(match *dtype {
            DType::String => row.chunks_exact(*width).try_for_each(|element| {
                self.layout.decode_string(element, &mut field.bytes).map(|()| field.end_string())
            }),
            _ => elements::push(field, *dtype, row),
        })
    }

    /// Reads past the last row, which is when a checksum is known.
    pub(super) fn finish(&mut self) -> Result<()> {
        let extra = self.bytes.read(&mut [0]).map_err(Error::invalid)?;
        ensure!(extra == 0, "there is more data after the array's {} rows", self.rows());
        Ok(())
    }
}

fn row_size(layout: &Layout) -> Result<usize> {
    ensure!(!layout.shape.is_empty(), "the array has rank 0, so it has no rows");
    count(&layout.shape)?;
    let size = count(&layout.shape[1..])?.checked_mul(layout.width);
    size.filter(|&size| size <= LARGEST_RECORD).ok_or_else(|| too_large("a row"))
}
