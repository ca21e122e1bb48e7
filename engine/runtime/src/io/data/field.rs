//! One input's part of a record, while it is read.

use std::sync::Arc;

use opweave_plugin::__private::{narrow, widen};

use super::nested::Entries;
use crate::base::{Error, Result, ensure};
use crate::graph::{Dim, Input};
use crate::io::kept::Column;
use crate::io::narrow::SmallFloat;
use crate::io::numbers::{integer_bytes, integer_range};
use crate::tensor::memory::Storage;
use crate::tensor::{DType, Tensor, bf16, f16};

/// Elements of an input's type, in buffers that serve every record.
pub(super) struct Field {
    pub(super) name: Arc<str>,
    input: Input,
    /// Little-endian numbers, or the strings end to end.
    pub(super) bytes: Vec<u8>,
    /// Where each string starts, and where the last ends.
    bounds: Vec<usize>,
    shape: Vec<usize>,
    /// For a map, what it has in place of elements.
    map: Option<Box<Entries>>,
    /// Whether it has been given a shape. A kept field that has none is null.
    pub(super) is_set: bool,
}

impl Field {
    pub(super) fn new(input: &Input) -> Self {
        let (name, map) = (input.name().into(), Entries::of(input).map(Box::new));
        Self {
            name,
            input: input.clone(),
            bytes: vec![],
            bounds: vec![0],
            shape: vec![],
            map,
            is_set: false,
        }
    }

    pub(super) fn kept(column: &Column) -> Self {
        Self::new(&Input::new(&column.name, column.dtype, None))
    }

    /// Makes it one string.
    pub(super) fn set_text(&mut self, text: &[u8]) {
        self.push_string(text);
        self.set_shape(&[]);
    }

    pub(super) fn map(&mut self) -> Option<&mut Entries> {
        self.map.as_deref_mut()
    }

    pub(super) fn dtype(&self) -> DType {
        self.input.dtype()
    }

    /// Whether the input's shape has room for several elements in a record.
    pub(super) fn takes_lists(&self) -> bool {
        self.input.shape().is_some() && fixed_count(&self.input) != Some(1)
    }

    pub(super) fn clear(&mut self) {
        self.is_set = false;
        self.bytes.clear();
        self.bounds.truncate(1);
        self.map().map(Entries::clear);
    }

    pub(super) fn push_string(&mut self, string: &[u8]) {
        self.bytes.extend_from_slice(string);
        self.end_string();
    }

    /// Makes a string of what was added to `bytes` since the last.
    pub(super) fn end_string(&mut self) {
        self.bounds.push(self.bytes.len());
    }

    /// Adds a value, which only a float type may round.
    pub(super) fn push_integer(&mut self, value: i128) -> Result<()> {
        let dtype = self.dtype();
        if let Some(range) = integer_range(dtype).or((dtype == DType::Bool).then_some(0..=1)) {
            ensure!(range.contains(&value), "{value} does not fit {dtype}");
            self.bytes.extend_from_slice(&integer_bytes(value, &range)[..dtype.size()]);
            return Ok(());
        }
        // It is rounded once, not by way of the nearest `f64`.
        self.push_float(match dtype {
            DType::F32 => (value as f32).into(),
            DType::BF16 if value.unsigned_abs() <= u64::MAX.into() => widen(value),
            _ => value as f64,
        })
    }

    /// Adds a value to a field of floats. It is rounded, but never to infinity.
    #[inline]
    pub(super) fn push_float(&mut self, value: f64) -> Result<()> {
        macro_rules! push {
            ($rounded:expr) => {{
                let rounded = $rounded;
                self.bytes.extend_from_slice(&rounded.to_le_bytes());
                f64::from(rounded)
            }};
        }
        let stored = match self.dtype() {
            DType::F16 => push!(f16::from_f32(narrow(value))),
            DType::BF16 => push!(bf16::from_f32(narrow(value))),
            DType::F32 => push!(value as f32),
            DType::F64 => push!(value),
            dtype => {
                let bits = SmallFloat::of(dtype).and_then(|float| float.nearest(value));
                let unfit = || Error::invalid(format_args!("{value:e} does not fit {dtype}"));
                self.bytes.push(bits.ok_or_else(unfit)?);
                value
            }
        };
        ensure!(stored.is_finite() == value.is_finite(), "{value:e} does not fit {}", self.dtype());
        Ok(())
    }

    pub(super) fn set_shape(&mut self, shape: &[usize]) {
        self.is_set = true;
        shape.clone_into(&mut self.shape);
    }

    /// Takes the input's shape for elements that came in the shape `found`. The two may differ in
    /// axes of size 1.
    pub(super) fn fit(&mut self, found: &[usize]) -> Result<()> {
        self.set_shape(&[]);
        let Some([_, wanted @ ..]) = self.input.shape() else {
            self.shape.extend_from_slice(found);
            return Ok(());
        };
        let allows = |dim: &Dim, size: usize| !matches!(dim, Dim::Fixed(fixed) if *fixed != size);
        if wanted.len() == found.len() && wanted.iter().zip(found).all(|(dim, &n)| allows(dim, n)) {
            self.shape.extend_from_slice(found);
            return Ok(());
        }
        let mut sizes = found.iter().copied().filter(|&size| size != 1);
        let size_for =
            |dim: &Dim| if *dim == Dim::Fixed(1) { 1 } else { sizes.next().unwrap_or(1) };
        self.shape.extend(wanted.iter().map(size_for));
        // Of two free axes, either could be the one of size 1.
        let free = wanted.iter().zip(&self.shape).filter(|(dim, _)| !matches!(dim, Dim::Fixed(_)));
        let is_certain = free.clone().count() <= 1 || free.clone().all(|(_, &size)| size != 1);
        ensure!(
            is_certain
                && sizes.next().is_none()
                && wanted.iter().zip(&self.shape).all(|(dim, &n)| allows(dim, n)),
            "input `{}` is {}, but a record has {}",
            self.name,
            self.input,
            match found {
                [] => "a single value".into(),
                [count] => format!("{count} values"),
                _ => format!("the shape {found:?}"),
            }
        );
        Ok(())
    }

    /// The same for one value from each of `count` columns, which fill a fixed shape row by row.
    pub(super) fn fit_columns(&mut self, count: usize) -> Result<()> {
        if fixed_count(&self.input) != Some(count) {
            return self.fit(&[count]);
        }
        self.shape.clear();
        self.shape.extend(fixed_sizes(&self.input).into_iter().flatten().flatten());
        Ok(())
    }

    pub(super) fn tensor(&mut self, memory: &dyn Fn(usize) -> Result<Storage>) -> Result<Tensor> {
        if let Some(map) = self.map() {
            map.tensor(memory)
        } else if self.dtype() == DType::String {
            let strings = self.bounds.windows(2).map(|pair| &self.bytes[pair[0]..pair[1]]);
            Tensor::from_strings_in(&self.shape, strings, memory)
        } else {
            Tensor::from_bytes_in(self.dtype(), &self.shape, &self.bytes, memory)
        }
    }
}

/// The number of elements that every record has for this input, if its shape says.
pub(super) fn fixed_count(input: &Input) -> Option<usize> {
    fixed_sizes(input)?.try_fold(1_usize, |count, size| count.checked_mul(size?))
}

fn fixed_sizes(input: &Input) -> Option<impl Iterator<Item = Option<usize>>> {
    let size = |dim: &Dim| if let Dim::Fixed(size) = dim { Some(*size) } else { None };
    Some(input.shape()?.iter().skip(1).map(size))
}
