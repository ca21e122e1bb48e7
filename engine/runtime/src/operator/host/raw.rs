//! Copying a plugin's data into the host's own types.

use std::mem::MaybeUninit;

use opweave_abi as abi;
use opweave_plugin::__private::dtype_from_abi;

use crate::base::{Error, Result, ensure};
use crate::tensor::{DType, Tensor, check_offsets, check_rank, count};

/// A struct that starts with its size, and for which all zeros are valid.
pub(crate) trait Growable: Copy {}

impl Growable for abi::Plugin {}
impl Growable for abi::Operator {}
impl Growable for abi::Port {}
impl Growable for abi::Attribute {}
impl Growable for abi::Example {}
impl Growable for abi::Kernel {}
impl Growable for abi::Request {}
impl Growable for abi::Launch {}

/// Copies a struct of an older or newer version, by the ABI's rule 1.
///
/// # Safety
/// `from` must be null, or point at as many bytes as its first field says.
pub(crate) unsafe fn sized<T: Growable>(from: *const T) -> Result<T> {
    // SAFETY: the caller's promise; what is not copied stays zero, which `Growable` allows.
    unsafe {
        let size = size_of_first(from)?.min(size_of::<T>());
        let mut copy = MaybeUninit::<T>::zeroed();
        copy.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(from.cast(), size);
        Ok(copy.assume_init())
    }
}

/// Copies an array of such structs.
///
/// # Safety
/// As for `sized`, for `count` structs in a row.
pub(crate) unsafe fn sized_array<T: Growable>(first: *const T, count: u64) -> Result<Vec<T>> {
    // SAFETY: the caller's promise.
    (0..count as usize)
        .map(|at| unsafe { sized(first.byte_add(at * size_of_first(first)?)) })
        .collect()
}

/// # Safety
/// As for `sized`.
unsafe fn size_of_first<T>(from: *const T) -> Result<usize> {
    // SAFETY: the caller's promise.
    match unsafe { from.cast::<usize>().as_ref() } {
        Some(&size) if size > 8 && size % 8 == 0 => Ok(size),
        _ => Err(Error::misuse("a struct is null, or its `size` field is not set")),
    }
}

/// # Safety
/// `text` must point at as many bytes as it says.
pub(crate) unsafe fn text(text: abi::Str) -> String {
    // SAFETY: the caller's promise.
    String::from_utf8_lossy(unsafe { text.as_bytes() }).into_owned()
}

#[inline]
pub(crate) fn dtype(dtype: abi::DataType) -> Result<DType> {
    dtype_from_abi(dtype).ok_or_else(|| Error::unsupported(format_args!("{dtype:?} is unknown")))
}

/// Borrows sizes that may be unknown.
///
/// # Safety
/// If `ndim` is a valid rank, `sizes` must be null or point at as many sizes, for `'a`.
#[inline]
pub(crate) unsafe fn sizes<'a>(sizes: *const i64, ndim: i32) -> Result<&'a [i64]> {
    ensure!(ndim == 0 || (ndim > 0 && !sizes.is_null()), "a shape is null or has rank {ndim}");
    check_rank(ndim as usize)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { abi::slice(sizes, ndim as u64) })
}

/// Borrows a shape.
///
/// # Safety
/// As for `sizes`.
#[inline]
pub(crate) unsafe fn shape<'a>(shape: *const i64, ndim: i32) -> Result<&'a [usize]> {
    // SAFETY: the caller's promise.
    let sizes = unsafe { sizes(shape, ndim)? };
    ensure!(sizes.iter().all(|&size| size >= 0), "the shape {sizes:?} has a negative size");
    // SAFETY: the two types have one layout, and agree on these values.
    Ok(unsafe { abi::slice(shape.cast(), ndim as u64) })
}

/// Copies a tensor in host memory.
///
/// # Safety
/// `tensor` must point at what it describes.
pub(crate) unsafe fn tensor(tensor: &abi::Tensor) -> Result<Tensor> {
    let is_plain = tensor.device.kind == abi::DEVICE_CPU && tensor.strides.is_null();
    ensure!(is_plain, "a tensor must be in host memory, without strides");
    // SAFETY: the caller's promise.
    unsafe {
        let (dtype, shape) = (dtype(tensor.dtype)?, shape(tensor.shape, tensor.ndim)?);
        let count = count(shape)?;
        ensure!(!dtype.is_container(), "expected a tensor, not a {dtype}");
        let needs_data = count > 0 || dtype == DType::String;
        ensure!(!(needs_data && tensor.data.is_null()), "a tensor's data is null");
        if dtype != DType::String {
            let bytes = abi::slice(tensor.data.cast(), (count * dtype.size()) as u64);
            return Tensor::from_bytes(dtype, shape, bytes);
        }
        let offsets = abi::slice(tensor.data.cast::<usize>(), count as u64 + 1);
        check_offsets(offsets, usize::MAX)?;
        let bytes = abi::slice(offsets.as_ptr_range().end.cast::<u8>(), offsets[count] as u64);
        let strings: Vec<_> = offsets.windows(2).map(|pair| &bytes[pair[0]..pair[1]]).collect();
        Tensor::from_strings(shape, &strings)
    }
}
