//! Tensors from numbers of a wider type, refusing any value that does not fit.

use std::ops::RangeInclusive;

use opweave_plugin::__private::narrow;

use crate::base::{Error, Result, ensure};
use crate::graph::Input;
use crate::tensor::{DType, Element, Tensor, bf16, f16};

impl Input {
    /// Gives NumPy's default types the width that this input wants.
    ///
    /// `f64` is rounded for a float input, and integers take the width of an integer input; a value
    /// that does not fit is an error. Any other type, and any shape, is returned as it is.
    pub fn convert(&self, tensor: Tensor) -> Result<Tensor> {
        let (dtype, shape) = (self.dtype, tensor.shape());
        let converted = match (tensor.dtype(), dtype) {
            (given, _) if given == dtype => None,
            (DType::F64, DType::F16 | DType::BF16 | DType::F32) => {
                Some(from_floats(dtype, shape, tensor.data()?))
            }
            _ => integer_range(dtype)
                .and(integers_of(&tensor))
                .map(|values| from_integers(dtype, shape, values)),
        };
        let blame = |error: Error| error.context(format_args!("input `{}`", self.name));
        converted.unwrap_or(Ok(tensor)).map_err(blame)
    }
}

/// The values of an integer type.
pub(super) fn integer_range(dtype: DType) -> Option<RangeInclusive<i128>> {
    let values = 1_i128 << (8 * dtype.size());
    match dtype {
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => Some(-values / 2..=values / 2 - 1),
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => Some(0..=values - 1),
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
    if range.contains(&bits) { bits } else { bits - (1 << (8 * element.len())) }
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
        bytes.extend_from_slice(&value.to_le_bytes()[..dtype.size()]);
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
        _ => Err(wrong_kind(dtype, "a float")),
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
        for &dtype in DType::ALL {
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
