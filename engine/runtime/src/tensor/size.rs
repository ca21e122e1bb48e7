//! Sizes of shapes, checked for overflow.

use opweave_abi as abi;

use crate::base::{Error, Result, ensure};
use crate::tensor::DType;
use crate::tensor::memory::out_of_memory;

/// The number of elements in a shape. The product of its non-zero sizes must fit too, so that no
/// part of a valid shape overflows.
#[inline]
pub(crate) fn count(shape: &[usize]) -> Result<usize> {
    check_rank(shape.len())?;
    let product = shape
        .iter()
        .try_fold(1_i64, |product, &size| product.checked_mul(i64::try_from(size.max(1)).ok()?));
    ensure!(product.is_some(), "the shape {shape:?} has too many elements");
    Ok(shape.iter().product())
}

#[inline]
pub(crate) fn check_rank(rank: usize) -> Result<()> {
    ensure!(rank <= abi::MAX_RANK as usize, "rank {rank} is above the limit of {}", abi::MAX_RANK);
    Ok(())
}

/// The bytes that a tensor takes.
#[inline(always)]
pub(crate) fn byte_size(dtype: DType, shape: &[usize], string_bytes: usize) -> Result<usize> {
    ensure!(!dtype.is_container(), "expected a tensor, not a {dtype}");
    let slots = count(shape)? + usize::from(dtype == DType::String);
    let size = slots.checked_mul(dtype.size()).and_then(|size| size.checked_add(string_bytes));
    size.ok_or_else(|| out_of_memory(format_args!("{dtype} {shape:?} is too large")))
}

/// Checks that plain elements of this type and shape take `found` bytes.
pub(crate) fn check_bytes(dtype: DType, shape: &[usize], found: usize) -> Result<()> {
    ensure!(dtype != DType::String, "a tensor of strings cannot be made from plain bytes");
    let needed = byte_size(dtype, shape, 0)?;
    ensure!(needed == found, "{dtype} {shape:?} takes {needed} bytes, not {found}");
    Ok(())
}

pub(super) fn check_count(shape: &[usize], found: usize) -> Result<()> {
    let needed = count(shape)?;
    ensure!(needed == found, "the shape {shape:?} takes {needed} elements, not {found}");
    Ok(())
}

/// Checks the offsets that a kernel wrote for strings of at most `bytes` in all.
pub(crate) fn check_offsets(offsets: &[usize], bytes: usize) -> Result<()> {
    if offsets.first() == Some(&0) && offsets.is_sorted() && offsets.last() <= Some(&bytes) {
        return Ok(());
    }
    Err(Error::misuse("string offsets must start at 0, never fall, and stay within their bytes"))
}
