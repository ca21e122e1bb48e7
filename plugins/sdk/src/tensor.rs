//! Borrowed tensors whose type is known only at run time.

use std::ffi::c_void;
use std::marker::PhantomData;

use opweave_abi as abi;

use crate::{DType, DevicePtr, Element, Error, Result};

/// A borrowed tensor of any type, in row-major order.
#[derive(Clone, Copy, Debug)]
pub struct TensorRef<'a> {
    dtype: DType,
    shape: &'a [usize],
    data: *const c_void,
    on_host: bool,
    _data: PhantomData<&'a [u8]>,
}

// SAFETY: it is a shared borrow of plain data.
unsafe impl Send for TensorRef<'_> {}
// SAFETY: as above.
unsafe impl Sync for TensorRef<'_> {}

impl<'a> TensorRef<'a> {
    /// # Safety
    /// `raw` comes from the host with all sizes known, and its shape and data stay valid and
    /// unchanged for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn from_abi(raw: &abi::Tensor) -> Result<Self> {
        let dtype = DType::from_abi(raw.dtype)
            .ok_or_else(|| Error::unsupported("the element type is newer than this plugin"))?;
        // SAFETY: sizes are not negative, so they read the same as `usize`.
        let shape = unsafe { abi::slice(raw.shape.cast(), raw.ndim as u64) };
        let on_host = raw.device.kind == abi::DEVICE_CPU;
        Ok(Self { dtype, shape, data: raw.data, on_host, _data: PhantomData })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The elements, if they have type `T` and are in host memory.
    #[inline(always)]
    pub fn data<T: Element>(&self) -> Result<&'a [T]> {
        let data = self.host_data(T::DTYPE)?;
        // SAFETY: the host provides `len` aligned and valid elements of this type for `'a`.
        Ok(unsafe { abi::slice(data.cast(), self.len() as u64) })
    }

    /// The bytes of the elements, for moving data of any type but strings.
    pub fn bytes(&self) -> Result<&'a [u8]> {
        if self.dtype == DType::String {
            return Err(Error::unsupported("a tensor of strings is not supported here"));
        }
        if self.dtype.is_container() {
            return Err(Error::invalid(format_args!("expected a tensor, not a {}", self.dtype)));
        }
        let data = self.host_data(self.dtype)?;
        // SAFETY: as in `data`; elements have no padding.
        Ok(unsafe { abi::slice(data.cast(), (self.len() * self.dtype.size()) as u64) })
    }

    /// The elements, if they are strings.
    pub fn strings(&self) -> Result<Strings<'a>> {
        let data = self.host_data(DType::String)?.cast::<u64>();
        // SAFETY: the layout of `TYPE_STRING`: one more offset than strings, then their bytes.
        unsafe {
            let offsets = abi::slice(data, self.len() as u64 + 1);
            let bytes = abi::slice(data.add(offsets.len()).cast(), offsets[self.len()]);
            Ok(Strings { offsets, bytes })
        }
    }

    /// The address of the elements, if they are on a CUDA device.
    pub fn device_ptr(&self) -> Result<DevicePtr> {
        if self.on_host || self.data.is_null() {
            return Err(Error::misuse("the tensor's data is not on a CUDA device"));
        }
        Ok(DevicePtr(self.data as u64))
    }

    #[inline(always)]
    pub(crate) fn host_data(&self, dtype: DType) -> Result<*const c_void> {
        if self.dtype != dtype {
            Err(Error::invalid(format_args!("expected {dtype} elements, not {}", self.dtype)))
        } else if !self.on_host || self.data.is_null() {
            Err(Error::misuse("the tensor's data is on a device, released or not asked for"))
        } else {
            Ok(self.data)
        }
    }
}

/// The elements of a tensor of byte strings.
#[derive(Clone, Copy, Debug)]
pub struct Strings<'a> {
    offsets: &'a [u64],
    bytes: &'a [u8],
}

impl<'a> Strings<'a> {
    /// The number of strings.
    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// One string as bytes. Panics if `index` is out of range.
    pub fn bytes(&self, index: usize) -> &'a [u8] {
        &self.bytes[self.offsets[index] as usize..self.offsets[index + 1] as usize]
    }

    /// One string as text, or an error if it is not UTF-8. Panics if `index` is out of range.
    pub fn text(&self, index: usize) -> Result<&'a str> {
        str::from_utf8(self.bytes(index))
            .map_err(|error| Error::invalid(format_args!("string {index} is not text: {error}")))
    }

    /// Every string as bytes.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &'a [u8]> + use<'a> {
        let strings = *self;
        (0..self.len()).map(move |index| strings.bytes(index))
    }

    /// Every string as text, or an error that names the first that is not UTF-8.
    pub fn texts(&self) -> Result<Vec<&'a str>> {
        (0..self.len()).map(|index| self.text(index)).collect()
    }
}

/// Describes a tensor to allocate. A size beyond `i64` reads as negative, which the host refuses.
#[inline]
pub(crate) fn layout(dtype: DType, shape: &[usize], string_bytes: usize) -> abi::Layout {
    abi::Layout {
        dtype: dtype.to_abi(),
        ndim: rank(shape),
        shape: shape.as_ptr().cast(),
        string_bytes: string_bytes as u64,
    }
}

/// The rank for the ABI. The host refuses one that is too large before it reads the sizes.
#[inline]
pub(crate) fn rank<T>(shape: &[T]) -> i32 {
    i32::try_from(shape.len()).unwrap_or(i32::MAX)
}

/// Borrows memory that the host has just allocated.
///
/// # Safety
/// `data` is aligned, holds `len` elements' worth of initialised bytes, and is ours alone for `'a`.
#[inline]
pub(crate) unsafe fn fresh<'a, T: Element>(data: *mut c_void, len: usize) -> &'a mut [T] {
    // SAFETY: every bit pattern is a valid element, except of `bool`, which is cleared first.
    unsafe {
        if T::DTYPE == DType::Bool {
            data.cast::<T>().write_bytes(0, len);
        }
        std::slice::from_raw_parts_mut(data.cast(), len)
    }
}

/// Lays out strings in the memory that `allocate` gives.
///
/// # Safety
/// That memory fits the layout, and is ours alone meanwhile.
pub(crate) unsafe fn write_strings(
    shape: &[usize],
    strings: impl Iterator<Item: AsRef<[u8]>> + Clone,
    allocate: impl FnOnce(&abi::Layout) -> Result<*mut c_void>,
) -> Result<()> {
    let (count, total) = strings.clone().fold((0, 0_usize), |(count, total), string| {
        (count + 1, total.saturating_add(string.as_ref().len()))
    });
    check_count(shape, count)?;
    let data = allocate(&layout(DType::String, shape, total))?;
    // SAFETY: it has room for the offsets and, after them, `total` bytes.
    let (offsets, bytes) = unsafe {
        (fresh::<u64>(data, count + 1), fresh::<u8>(data.byte_add(8 * (count + 1)), total))
    };
    let mut end = 0;
    offsets[0] = 0;
    for (string, offset) in strings.zip(&mut offsets[1..]) {
        let string = string.as_ref();
        bytes[end..][..string.len()].copy_from_slice(string);
        end += string.len();
        *offset = end as u64;
    }
    Ok(())
}

/// Checks that `found` elements fill `shape`.
pub(crate) fn check_count(shape: &[usize], found: usize) -> Result<()> {
    if shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size)) == Some(found) {
        return Ok(());
    }
    Err(Error::misuse(format_args!("{found} elements do not fill the shape {shape:?}")))
}
