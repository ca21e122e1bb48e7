//! Which texts are of about one length. A tokenizer pads a batch to its longest text, which on a CPU
//! costs more than a larger batch gains.

use std::ops::RangeInclusive;

use crate::tensor::{DType, Tensor};

/// Shorter texts cost little, and longer strings are cut off or are no texts.
const LENGTHS: (usize, usize) = (16, 4096);

/// The bytes of the longest string, as far as they matter.
pub(crate) fn longest<'t>(tensors: impl Iterator<Item = &'t Tensor>) -> usize {
    let texts = tensors.filter(|it| it.dtype() == DType::String).flat_map(Tensor::strings);
    texts.flatten().map(<[u8]>::len).max().unwrap_or(0).clamp(LENGTHS.0, LENGTHS.1)
}

/// The lengths that may share a batch with this one.
pub(crate) fn like(length: usize) -> RangeInclusive<usize> {
    length * 4 / 5..=length * 5 / 4
}
