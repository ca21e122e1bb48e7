//! Tensors from numbers of a wider type, refusing any value that does not fit.

use std::ops::RangeInclusive;

use opweave_plugin::__private::narrow;

use super::narrow::SmallFloat;
use crate::base::{Error, Result, ensure};
use crate::graph::Input;
use crate::tensor::{DType, Element, Tensor, bf16, f16};

impl Input {
    /// Gives NumPy's default types the width that this input wants.
    ///
    /// `f64` is rounded for a float input, and integers take the width of an integer input; a value
    /// that does not fit is an error. A float of 8 bits or fewer also takes `f32`. The same happens
    /// inside a sequence or a map. Any other type, and any shape, is returned as it is.
    pub fn convert(&self, tensor: Tensor) -> Result<Tensor> {
        convert(tensor, self.dtype, &self.item_types).map_err(|error| self.blame(error))
    }

    /// Makes a sequence for this input of items that may differ in type until they are
    /// [converted](Self::convert).
    pub fn convert_items(&self, items: Vec<Tensor>) -> Result<Tensor> {
        convert_items(items, &self.item_types).map_err(|error| self.blame(error))
    }

    fn blame(&self, error: Error) -> Error {
        error.context(format_args!("input `{}`", self.name))
    }

    /// An input of this name for a part of its value, which may have any shape.
    pub(super) fn part(&self, types: &[DType]) -> Self {
        let (&dtype, items) = types.split_first().unwrap_or((&DType::None, &[]));
        Self { item_types: items.into(), ..Self::new(&self.name, dtype, None) }
    }
}

impl Tensor {
    /// The same values in a type that Rust has: `f32` for a [narrow](DType::NARROW) float, and `i8`
    /// or `u8` for a narrow integer. Any other tensor is returned as it is.
    pub fn widened(&self) -> Result<Self> {
        let (dtype, shape) = (self.dtype(), self.shape());
        if let Some(float) = SmallFloat::of(dtype) {
            let values = self.bytes()?.iter().map(|&bits| float.value(bits) as f32);
            return Self::new(shape, values.collect());
        }
        let wide = match dtype {
            DType::I4 | DType::I2 => DType::I8,
            DType::U4 | DType::U2 => DType::U8,
            _ => return Ok(self.clone()),
        };
        from_integers(wide, shape, integers_of(self).into_iter().flatten())
    }
}

fn convert(tensor: Tensor, dtype: DType, inside: &[DType]) -> Result<Tensor> {
    let (shape, is_small) = (tensor.shape(), SmallFloat::of(dtype).is_some());
    let converted = match (tensor.dtype(), dtype, inside) {
        (DType::Sequence, DType::Sequence, _) => Some(convert_items(tensor.items()?, inside)),
        (DType::Map, DType::Map, &[_, value]) => {
            let (keys, values) = tensor.entries()?;
            Some(Tensor::map(keys, convert(values, value, &[])?))
        }
        (given, ..) if given == dtype => None,
        (DType::F64, ..) if is_float(dtype) => Some(from_floats(dtype, shape, tensor.data()?)),
        (DType::F32, ..) if is_small => {
            let values = tensor.data::<f32>()?.iter().map(|&value| f64::from(value));
            Some(from_floats(dtype, shape, &values.collect::<Vec<_>>()))
        }
        _ => integer_range(dtype)
            .and(integers_of(&tensor))
            .map(|values| from_integers(dtype, shape, values)),
    };
    converted.unwrap_or(Ok(tensor))
}

fn convert_items(items: Vec<Tensor>, types: &[DType]) -> Result<Tensor> {
    let Some((&dtype, inside)) = types.split_first() else { return Tensor::sequence(items) };
    let items = items.into_iter().enumerate().map(|(index, item)| {
        convert(item, dtype, inside).map_err(|error| error.context(format_args!("item {index}")))
    });
    Tensor::sequence(items.collect::<Result<_>>()?)
}

fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
        || SmallFloat::of(dtype).is_some()
}

/// The values of an integer type.
pub(super) fn integer_range(dtype: DType) -> Option<RangeInclusive<i128>> {
    let values = 1_i128 << (8 * dtype.size());
    match dtype {
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => Some(-values / 2..=values / 2 - 1),
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => Some(0..=values - 1),
        DType::I4 => Some(-8..=7),
        DType::U4 => Some(0..=15),
        DType::I2 => Some(-2..=1),
        DType::U2 => Some(0..=3),
        _ => None,
    }
}

/// The elements, if they are integers.
pub(super) fn integers_of(tensor: &Tensor) -> Option<impl Iterator<Item = i128>> {
    let (range, size) = (integer_range(tensor.dtype())?, tensor.dtype().size());
    Some(tensor.bytes().ok()?.chunks_exact(size).map(move |element| integer_at(element, &range)))
}

/// The value of a little-endian element whose type has this range.
pub(super) fn integer_at(element: &[u8], range: &RangeInclusive<i128>) -> i128 {
    let bits = element.iter().rev().fold(0, |bits, &byte| bits << 8 | i128::from(byte));
    if range.contains(&bits) { bits } else { bits - (range.end() - range.start() + 1) }
}

/// Little-endian bytes that start with the element for a value in the type's range.
pub(super) fn integer_bytes(value: i128, range: &RangeInclusive<i128>) -> [u8; 16] {
    (value & (range.end() - range.start())).to_le_bytes()
}

/// A tensor of an integer type.
pub(super) fn from_integers(
    dtype: DType,
    shape: &[usize],
    values: impl IntoIterator<Item: Into<i128>>,
) -> Result<Tensor> {
    let range = integer_range(dtype).ok_or_else(|| wrong_kind(dtype, "an integer"))?;
    let mut bytes = Vec::new();
    for (index, value) in values.into_iter().map(Into::into).enumerate() {
        ensure!(range.contains(&value), "element {index}, {value}, does not fit {dtype}");
        bytes.extend_from_slice(&integer_bytes(value, &range)[..dtype.size()]);
    }
    Tensor::from_bytes(dtype, shape, &bytes)
}

/// A tensor of a float type. Values are rounded, but never to infinity.
pub(super) fn from_floats(dtype: DType, shape: &[usize], values: &[f64]) -> Result<Tensor> {
    match dtype {
        DType::F16 => round(shape, values, |value| f16::from_f32(narrow(value))),
        DType::BF16 => round(shape, values, |value| bf16::from_f32(narrow(value))),
        DType::F32 => round(shape, values, |value| value as f32),
        DType::F64 => Tensor::new(shape, values.to_vec()),
        _ => {
            let float = SmallFloat::of(dtype).ok_or_else(|| wrong_kind(dtype, "a float"))?;
            let round = |(index, &value): (usize, &f64)| {
                float.nearest(value).ok_or_else(|| {
                    Error::invalid(format_args!("element {index}, {value:e}, does not fit {dtype}"))
                })
            };
            let bytes = values.iter().enumerate().map(round).collect::<Result<Vec<_>>>()?;
            Tensor::from_bytes(dtype, shape, &bytes)
        }
    }
}

fn round<T: Element + Into<f64>>(
    shape: &[usize],
    values: &[f64],
    narrow: impl Fn(f64) -> T,
) -> Result<Tensor> {
    let rounded: Vec<_> = values.iter().map(|&value| narrow(value)).collect();
    for (index, (value, &rounded)) in values.iter().zip(&rounded).enumerate() {
        let fits = rounded.into().is_finite() == value.is_finite();
        ensure!(fits, "element {index}, {value:e}, does not fit {}", T::DTYPE);
    }
    Tensor::new(shape, rounded)
}

fn wrong_kind(dtype: DType, kind: &str) -> Error {
    Error::invalid(format_args!("{dtype} is not {kind} type"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::testing::assert_refused;

    #[test]
    fn integers_fit_up_to_the_ends_of_their_range() {
        assert_eq!(integer_range(DType::I8), Some(-128..=127));
        assert_eq!(integer_range(DType::U64), Some(0..=u64::MAX.into()));
        for &dtype in DType::ALL.iter().chain(DType::NARROW) {
            let Some((least, most)) = integer_range(dtype).map(RangeInclusive::into_inner) else {
                continue;
            };
            let tensor = from_integers(dtype, &[2], [least, most]).unwrap();
            assert!(integers_of(&tensor).unwrap().eq([least, most]));
            assert_refused(from_integers(dtype, &[2], [0, least - 1]), "element 1");
            assert_refused(from_integers(dtype, &[1], [most + 1]), "does not fit");
        }
    }

    #[test]
    fn floats_are_rounded_but_never_to_infinity() {
        let tensor = from_floats(DType::F32, &[2], &[0.1, f64::INFINITY]).unwrap();
        assert_eq!(tensor, vec![0.1, f32::INFINITY].into());
        assert_refused(from_floats(DType::F16, &[1], &[1e5]), "element 0, 1e5, does not fit f16");
    }
}
