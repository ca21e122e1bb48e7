//! One column's values, until their row group is written.

use std::fs::File;

use bytes::Bytes;
use parquet::column::writer::ColumnWriter;
use parquet::data_type::ByteArray;
use parquet::errors::ParquetError;
use parquet::file::writer::SerializedRowGroupWriter;

use super::arrow::{Field, Kind};
use super::levels;
use super::types::integer;
use crate::base::{Error, Result, ensure};
use crate::io::kept::{Column, Meaning};
use crate::io::numbers::{integer_at, integer_range};
use crate::tensor::{DType, Tensor, bf16};

pub(super) struct Buffer {
    /// For a map, that of its values. Its shape has the sizes that all rows so far have shared.
    column: Column,
    is_nullable: bool,
    values: Values,
    /// For a map.
    keys: Option<(DType, Values)>,
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
}

#[derive(Default)]
struct Values {
    /// Little-endian numbers, or strings end to end.
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

/// A tensor in a type that Parquet has.
fn admit(tensor: &Tensor) -> Result<Tensor> {
    match tensor.dtype() {
        DType::BF16 => Tensor::new(
            tensor.shape(),
            tensor.data::<bf16>()?.iter().map(|it| it.to_f32()).collect(),
        ),
        _ => tensor.widened(),
    }
}

impl Buffer {
    pub(super) fn holds(dtype: DType) -> bool {
        use DType::*;
        matches!(dtype, Bool | F16 | F32 | F64 | String) || integer(dtype).is_some()
    }

    pub(super) fn kept(column: &Column) -> Self {
        let mut column = column.clone();
        if let Ok(empty) = Tensor::from_bytes(column.dtype, &[0], &[]).and_then(|it| admit(&it)) {
            column.dtype = empty.dtype();
        }
        // Arrow's readers fail at a null in a list of fixed size, and the arrays that have those have none.
        let is_nullable = column.shape.iter().all(Option::is_none);
        let (values, keys, definitions, repetitions) = Default::default();
        Self { column, is_nullable, values, keys, definitions, repetitions }
    }

    /// For values like `first`, or like its rows. `varying` tells the sizes that will differ.
    pub(super) fn output(
        name: &str,
        first: &Tensor,
        has_rows: bool,
        varying: &[bool],
    ) -> Result<Self> {
        let (like, shape, keys) = match first.dtype() {
            DType::Sequence if has_rows => return Self::output(name, &first.item(0)?, false, &[]),
            DType::Map => {
                first.entries().map(|(keys, values)| (values, vec![None], Some(keys.dtype())))?
            }
            _ => {
                let size = |(at, &size): (usize, &usize)| {
                    Some(size).filter(|_| varying.get(at) != Some(&true))
                };
                (
                    first.clone(),
                    first.shape()[has_rows.into()..].iter().enumerate().map(size).collect(),
                    None,
                )
            }
        };
        let dtype = admit(&like)?.dtype();
        if !Self::holds(dtype) {
            return Err(Error::unsupported(format_args!(
                "Parquet cannot hold {first} here; write .jsonl"
            )));
        }
        let (column, keys) =
            (Column { shape, ..Column::new(name, dtype) }, keys.map(|it| (it, Values::default())));
        Ok(Self { is_nullable: false, keys, ..Self::kept(&column) })
    }

    pub(super) fn name(&self) -> &str {
        &self.column.name
    }

    pub(super) fn sizes(&self) -> &[Option<usize>] {
        &self.column.shape
    }

    /// Notes the sizes of some rows, of which `None` has varied.
    pub(super) fn meet(&mut self, sizes: impl Iterator<Item = Option<usize>>) {
        for (known, size) in self.column.shape.iter_mut().zip(sizes) {
            known.take_if(|known| Some(*known) != size);
        }
    }

    /// About the memory that it takes, also while it is written.
    pub(super) fn bytes(&self) -> usize {
        let all = [Some(&self.values), self.keys.as_ref().map(|it| &it.1)].into_iter().flatten();
        all.map(|it| it.bytes.len() + 40 * it.ends.len()).sum::<usize>()
            + 4 * self.definitions.len()
    }

    /// Adds a value, or each of its rows.
    pub(super) fn push(&mut self, value: &Tensor, has_rows: bool) -> Result<()> {
        let differs = || {
            let why = "but of another type or rank in the first batch; write .jsonl, where batches may differ";
            Error::invalid(format_args!("it is {value}, {why}"))
        };
        let tensor = match (value.dtype(), &mut self.keys) {
            (DType::Sequence, _) if has_rows => {
                return value.items()?.iter().try_for_each(|item| self.push(item, false));
            }
            (DType::None, _) if self.is_nullable => {
                self.definitions.push(0);
                self.repetitions.push(0);
                return Ok(());
            }
            (DType::Map, Some((dtype, own))) => {
                let (keys, values) = value.entries()?;
                (keys.dtype() == *dtype).then_some(()).ok_or_else(differs)?;
                own.push(&keys, Meaning::Plain)?;
                admit(&values)?
            }
            (_, None) => admit(value)?,
            _ => return Err(differs()),
        };
        let (rows, shape) = tensor.shape().split_at(has_rows.into());
        if tensor.dtype() != self.column.dtype || shape.len() != self.column.shape.len() {
            return Err(differs());
        }
        self.meet(shape.iter().copied().map(Some));
        let start = self.definitions.len();
        for (definition, repetition) in levels::of(shape, self.is_nullable.into()) {
            self.definitions.push(definition);
            self.repetitions.push(repetition);
        }
        let (len, rows) = (self.definitions.len() - start, rows.first().copied().unwrap_or(1));
        for all in [&mut self.definitions, &mut self.repetitions] {
            (1..rows).for_each(|_| all.extend_from_within(start..start + len));
            all.truncate(start + len * rows);
        }
        self.values.push(&tensor, self.column.meaning)
    }

    pub(super) fn field(&self) -> Field {
        let required = |name: &str, kind| Field { name: name.into(), is_nullable: false, kind };
        let Column { dtype, meaning, shape, .. } = &self.column;
        let element = Kind::Element(*dtype, *meaning);
        let kind = match self.keys {
            Some((keys, _)) => {
                let keys = required("key", Kind::Element(keys, Meaning::Plain));
                Kind::Map(
                    required("key_value", Kind::Struct(vec![keys, required("value", element)]))
                        .into(),
                )
            }
            None => shape.iter().rfold(element, |item, size| {
                Kind::List(
                    size.filter(|size| (1..1 << 31).contains(size)),
                    required("element", item).into(),
                )
            }),
        };
        Field { is_nullable: self.is_nullable, ..required(self.name(), kind) }
    }

    pub(super) fn write(
        &mut self,
        group: &mut SerializedRowGroupWriter<'_, File>,
    ) -> Result<(), ParquetError> {
        let keys = self.keys.as_mut().map(|(dtype, keys)| (*dtype, keys));
        for (dtype, values) in keys.into_iter().chain([(self.column.dtype, &mut self.values)]) {
            let Some(mut column) = group.next_column()? else { continue };
            values.write(dtype, column.untyped(), [&self.definitions, &self.repetitions])?;
            column.close()?;
        }
        self.definitions.clear();
        self.repetitions.clear();
        Ok(())
    }
}

impl Values {
    fn push(&mut self, tensor: &Tensor, meaning: Meaning) -> Result<()> {
        if tensor.dtype() != DType::String {
            self.bytes.extend_from_slice(tensor.bytes()?);
            return Ok(());
        }
        for string in tensor.strings()? {
            let is_allowed = meaning != Meaning::Plain || str::from_utf8(string).is_ok();
            ensure!(is_allowed, "Parquet holds only UTF-8 strings; write .npz");
            self.bytes.extend_from_slice(string);
            self.ends.push(self.bytes.len());
        }
        Ok(())
    }

    fn write(
        &mut self,
        dtype: DType,
        column: &mut ColumnWriter<'_>,
        levels: [&[i16]; 2],
    ) -> Result<(), ParquetError> {
        let (bytes, mut ends) =
            (Bytes::from(std::mem::take(&mut self.bytes)), std::mem::take(&mut self.ends));
        if dtype == DType::F16 {
            ends.extend((2..=bytes.len()).step_by(2));
        }
        let starts = [0].into_iter().chain(ends.iter().copied());
        let strings =
            starts.zip(&ends).map(|(start, &end)| ByteArray::from(bytes.slice(start..end)));
        let range = integer_range(dtype).unwrap_or(0..=1);
        let integers = || bytes.chunks_exact(dtype.size()).map(|it| integer_at(it, &range));
        macro_rules! write {
            ($column:ident, $values:expr) => {
                $column.write_batch(&$values.collect::<Vec<_>>(), Some(levels[0]), Some(levels[1]))
            };
        }
        use ColumnWriter::*;
        match column {
            BoolColumnWriter(it) => write!(it, bytes.iter().map(|&byte| byte != 0)),
            Int32ColumnWriter(it) => write!(it, integers().map(|value| value as i32)),
            Int64ColumnWriter(it) => write!(it, integers().map(|value| value as i64)),
            FloatColumnWriter(it) => {
                write!(it, bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes))
            }
            DoubleColumnWriter(it) => {
                write!(it, bytes.as_chunks().0.iter().copied().map(f64::from_le_bytes))
            }
            ByteArrayColumnWriter(it) => write!(it, strings),
            FixedLenByteArrayColumnWriter(it) => write!(it, strings.map(Into::into)),
            Int96ColumnWriter(_) => Err(ParquetError::NYI("INT96".into())),
        }
        .map(drop)
    }
}
