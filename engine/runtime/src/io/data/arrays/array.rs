//! One array, row by row, in the type that an input wants.

use std::io::{self, BufReader, Read};

use super::fortran::RowMajor;
use crate::base::{Error, Result, ensure};
use crate::io::data::field::Field;
use crate::io::data::stream::{Tail, spool};
use crate::io::data::{LARGEST_RECORD, too_large};
use crate::io::narrow::SmallFloat;
use crate::io::numbers::{integer_at, integer_range};
use crate::io::tensors::npy::Layout;
use crate::tensor::{DType, bf16, count, f16};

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

    pub(super) fn read_row(&mut self, field: &mut Field) -> Result<()> {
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
        let mut elements = row.chunks_exact(*width);
        match *dtype {
            DType::String => elements.try_for_each(|element| {
                self.layout.decode_string(element, &mut field.bytes).map(|()| field.end_string())
            }),
            same if same == field.dtype() => {
                field.bytes.extend_from_slice(row);
                Ok(())
            }
            DType::F16 => {
                push_floats(row, |x| f16::from_le_bytes(x).into(), f16::MANTISSA_DIGITS, field)
            }
            DType::BF16 => {
                push_floats(row, |x| bf16::from_le_bytes(x).into(), bf16::MANTISSA_DIGITS, field)
            }
            DType::F32 => {
                push_floats(row, |x| f32::from_le_bytes(x).into(), f32::MANTISSA_DIGITS, field)
            }
            DType::F64 => push_floats(row, f64::from_le_bytes, f64::MANTISSA_DIGITS, field),
            other => match (integer_range(other), SmallFloat::of(other)) {
                (Some(range), _) => {
                    elements.try_for_each(|x| field.push_integer(integer_at(x, &range)))
                }
                (_, Some(float)) => push_floats(row, |[x]| float.value(x), float.digits(), field),
                _ => elements.try_for_each(|flag| field.push_integer((flag != [0]).into())),
            },
        }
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

/// Floats of so many binary `digits` serve as integers only where they cannot have been rounded.
fn push_floats<const WIDTH: usize>(
    row: &[u8],
    widen: impl Fn([u8; WIDTH]) -> f64,
    digits: u32,
    field: &mut Field,
) -> Result<()> {
    let mut values = row.as_chunks().0.iter().copied().map(widen);
    let dtype = field.dtype();
    if dtype != DType::Bool && integer_range(dtype).is_none() {
        return values.try_for_each(|value| field.push_float(value));
    }
    values.try_for_each(|value| {
        ensure!(value.fract() == 0.0, "{value} is not a whole number, which {dtype} needs");
        ensure!(
            value.abs() < (1_u64 << digits) as f64,
            "{value:e} may have been rounded when it was saved as a float; save integers"
        );
        field.push_integer(value as i128)
    })
}
