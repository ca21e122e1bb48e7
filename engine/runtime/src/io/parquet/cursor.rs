//! One column of a row group, row by row.

use bytes::Bytes;
use parquet::column::reader::{ColumnReader, get_column_reader};
use parquet::data_type::{ByteArray, Int96};

use super::guard::Pages;
use super::levels::{self, Shape};
use super::types::Leaf;
use super::{attempt, damaged};
use crate::base::Result;
use crate::io::kept::Meaning;
use crate::tensor::{DType, Tensor};

/// How many rows without lists are read at once, and about their most bytes.
const STEP: (u64, u64) = (1024, 1 << 20);

/// A row's value.
pub(in crate::io) struct Cell<'a> {
    pub(in crate::io) dtype: DType,
    pub(in crate::io) shape: Shape,
    /// Little-endian.
    pub(in crate::io) numbers: &'a [u8],
    pub(in crate::io) strings: &'a [Bytes],
}

impl Cell<'_> {
    pub(in crate::io) fn bytes(&self) -> usize {
        self.numbers.len() + self.strings.iter().map(Bytes::len).sum::<usize>()
    }

    pub(in crate::io) fn tensor(&self) -> Result<Tensor> {
        match self.dtype {
            DType::String => Tensor::from_strings(&self.shape, self.strings),
            dtype => Tensor::from_bytes(dtype, &self.shape, self.numbers),
        }
    }
}

pub(in crate::io) struct Cursor {
    reader: ColumnReader,
    leaf: Leaf,
    dtype: DType,
    meaning: Meaning,
    step: usize,
    /// What has been read: so many rows, with these levels and values.
    rows: usize,
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
    numbers: Vec<u8>,
    strings: Vec<Bytes>,
    /// The next of those rows, and its first value.
    next: (usize, usize),
}

impl Cursor {
    pub(super) fn new(leaf: &Leaf, pages: Pages, rows: u64, bytes: u64) -> Result<Self> {
        let column = leaf.column()?;
        // The guard bounds one row of lists.
        let step = if leaf.lists.is_empty() { STEP.1 / (bytes / rows.max(1)).max(1) } else { 1 };
        Ok(Self {
            reader: get_column_reader(leaf.descriptor.clone(), Box::new(pages)),
            leaf: leaf.clone(),
            dtype: column.dtype,
            meaning: column.meaning,
            step: step.clamp(1, STEP.0) as usize,
            rows: 0,
            definitions: vec![],
            repetitions: vec![],
            numbers: vec![],
            strings: vec![],
            next: (0, 0),
        })
    }

    /// The next row's value, or `None` for a null. The inner error is that row's alone.
    pub(in crate::io) fn next(&mut self) -> Result<Result<Option<Cell<'_>>>> {
        if self.next.0 == self.rows {
            self.refill()?;
        }
        let ((row, first), most) = (self.next, self.leaf.descriptor.max_def_level());
        let shape = match &self.leaf.lists[..] {
            [] => Ok(self.definitions.get(row).is_none_or(|&it| it == most).then(Shape::new)),
            lists => levels::shape((&self.definitions, &self.repetitions), lists, most),
        };
        let count = if let Ok(Some(shape)) = &shape { shape.iter().product() } else { 0 };
        self.next = (row + 1, first + count);
        let (dtype, size) = (self.dtype, self.dtype.size());
        let (numbers, strings) = match dtype {
            DType::String => (Some(&[][..]), self.strings.get(first..first + count)),
            _ => (self.numbers.get(first * size..(first + count) * size), Some(&[][..])),
        };
        let (numbers, strings) =
            numbers.zip(strings).ok_or_else(|| damaged("values are missing"))?;
        Ok(shape.map(|shape| shape.map(|shape| Cell { dtype, shape, numbers, strings })))
    }

    fn refill(&mut self) -> Result<()> {
        let Self { reader, definitions, repetitions, numbers, strings, .. } = self;
        definitions.clear();
        repetitions.clear();
        numbers.clear();
        strings.clear();
        let (size, is_decimal) =
            (self.dtype.size(), matches!(self.meaning, Meaning::Decimal { .. }));
        macro_rules! each {
            ($reader:ident, $value:pat => $add:expr) => {{
                let (mut values, levels) =
                    (vec![], (Some(&mut *definitions), Some(&mut *repetitions)));
                let read =
                    attempt(|| $reader.read_records(self.step, levels.0, levels.1, &mut values));
                for $value in values.into_iter().filter(|_| read.is_ok()) {
                    $add;
                }
                read?.0
            }};
        }
        let mut add = |value: Value| match value {
            Value::Integer(it) if is_decimal => strings.push(decimal(&it.to_be_bytes())),
            Value::Integer(it) => numbers.extend_from_slice(&it.to_le_bytes()[..size]),
            Value::Bytes(it) if is_decimal => strings.push(decimal(it.data())),
            Value::Bytes(it) if self.dtype == DType::F16 => numbers.extend_from_slice(it.data()),
            Value::Bytes(it) => strings.push(Bytes::from_owner(it)),
        };
        use ColumnReader::*;
        self.rows = match reader {
            BoolColumnReader(it) => each!(it, value => add(Value::Integer(i64::from(value)))),
            Int32ColumnReader(it) => each!(it, value => add(Value::Integer(i64::from(value)))),
            Int64ColumnReader(it) => each!(it, value => add(Value::Integer(value))),
            Int96ColumnReader(it) => {
                each!(it, value => add(Value::Integer(Int96::to_micros(&value))))
            }
            FloatColumnReader(it) => each!(it, value => numbers.extend(f32::to_le_bytes(value))),
            DoubleColumnReader(it) => each!(it, value => numbers.extend(f64::to_le_bytes(value))),
            ByteArrayColumnReader(it) => each!(it, value => add(Value::Bytes(value))),
            FixedLenByteArrayColumnReader(it) => {
                each!(it, value => add(Value::Bytes(ByteArray::from(value))))
            }
        };
        self.next = (0, 0);
        let has_levels = self.leaf.lists.is_empty() || !self.definitions.is_empty();
        if self.rows > 0 && has_levels {
            Ok(())
        } else {
            Err(damaged("it has fewer rows than it claims"))
        }
    }
}

enum Value {
    Integer(i64),
    Bytes(ByteArray),
}

/// A big-endian integer in 16 bytes.
fn decimal(bytes: &[u8]) -> Bytes {
    let sign = if bytes.first().is_some_and(|&byte| byte >= 0x80) { -1 } else { 0 };
    let value = bytes.iter().fold(sign, |all: i128, &byte| all << 8 | i128::from(byte));
    Bytes::copy_from_slice(&value.to_be_bytes())
}
