//! Exchanging tensors with other libraries through DLPack, without copies where possible.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::slice;

use opweave_abi as abi;
use opweave_plugin::__private::{dtype_from_abi, dtype_to_abi};

use crate::base::{Error, Result, ensure};
use crate::tensor::memory::{Allocation, Storage};
use crate::tensor::{DType, Tensor, byte_size, check_rank, count, outside_pools};

const VERSION: [u32; 2] = [1, 0];
const READ_ONLY: u64 = 1;
/// Since DLPack 1.1: an element of under 8 bits takes a whole byte.
const PADDED: u64 = 4;
/// Its address is the data of the containers that this library has given away, and of nothing else.
static CONTAINER: u8 = 0;
/// Host memory that CUDA has pinned.
const DEVICE_CUDA_HOST: i32 = 3;

/// DLPack's struct of this name. Cast a pointer to any other declaration of it.
#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensorVersioned {
    /// The major and the minor version.
    pub version: [u32; 2],
    /// For the producer's use.
    pub manager_ctx: *mut c_void,
    /// What the consumer calls, once, to give back the elements and this struct.
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    /// Bit 0 says that the consumer must not change the elements. Bit 2 says that each element of
    /// under 8 bits takes a whole byte.
    pub flags: u64,
    /// The elements.
    pub dl_tensor: abi::Tensor,
}

impl Tensor {
    /// Takes over a DLPack tensor. Its elements are never changed.
    ///
    /// They are copied only if they are strided or misaligned, or are booleans with bytes above 1,
    /// which count as true. Strings have the plugin ABI's type code and layout. Elements of under
    /// 8 bits must be flagged as padded. A container must come from [`into_dlpack`](Self::into_dlpack).
    ///
    /// One on a GPU must be contiguous, and ready for work on that device's default stream. A run copies
    /// it within the device, unless it came from [`into_dlpack_on`](Self::into_dlpack_on).
    ///
    /// The deleter is called exactly once: before this returns if it fails or copies, and otherwise
    /// by whichever thread drops the last tensor that shares the elements.
    ///
    /// # Safety
    /// `managed` must be valid as DLPack describes, and the caller's to give away. Nothing may change
    /// the elements until the deleter is called, which must be possible on any thread.
    pub unsafe fn from_dlpack(managed: NonNull<DLManagedTensorVersioned>) -> Result<Self> {
        let owner = Imported(managed);
        // SAFETY: every version starts with this field.
        let [major, minor] = unsafe { (*managed.as_ptr()).version };
        if major != VERSION[0] {
            return Err(Error::unsupported(format_args!(
                "the tensor has DLPack version {major}.{minor}, and only 1.x is supported"
            )));
        }
        // SAFETY: the caller's promise, for a version whose layout we know. `owner` keeps the
        // elements until it is dropped, which is after any copy.
        unsafe {
            if let Some(container) = Self::container_in(managed) {
                return Ok(container);
            }
            let layout = Layout::read(&(*managed.as_ptr()).dl_tensor)?;
            if bits(layout.dtype) < 8 && (*managed.as_ptr()).flags & PADDED == 0 {
                return Err(Error::unsupported(format_args!(
                    "the {} elements are packed; give each a byte, and set DLPack's flag for padding",
                    layout.dtype
                )));
            }
            if layout.device.kind == abi::DEVICE_CUDA {
                return layout.on_gpu(owner);
            }
            let Some(address) = layout.shareable()? else { return layout.copy() };
            let storage =
                Storage::foreign(Allocation { is_lent: true, ..Allocation::new(address, owner) });
            Ok(Self::over(storage, layout.dtype, &layout.shape))
        }
    }

    /// The container, if `managed` is one from [`into_dlpack`](Self::into_dlpack).
    ///
    /// # Safety
    /// `managed` must be valid as DLPack describes.
    #[doc(hidden)]
    pub unsafe fn container_in(managed: NonNull<DLManagedTensorVersioned>) -> Option<Self> {
        let marker = ptr::from_ref(&CONTAINER).cast_mut().cast();
        let managed = managed.as_ptr();
        // SAFETY: the caller's promise. Only an `Exported` has the marker and refers to itself.
        unsafe {
            let is_ours = (*managed).version[0] == VERSION[0]
                && (*managed).dl_tensor.data == marker
                && (*managed).manager_ctx == managed.cast();
            is_ours.then(|| (*managed.cast::<Exported>()).tensor.clone())
        }
    }

    /// Gives a tensor in host memory away as DLPack, without copying. The receiver calls the deleter
    /// once, on any thread, and may do so after the engine is gone.
    ///
    /// It is marked read-only unless its memory is the engine's own and nothing else shares it, as
    /// with most outputs of a run. A container shows only its type and length, and can be opened only
    /// by this library.
    ///
    /// ```
    /// use opweave::Tensor;
    ///
    /// let tensor = Tensor::from(vec![1.0_f32, 2.0]);
    /// let managed = tensor.clone().into_dlpack()?;
    /// // SAFETY: it is valid, and nothing else uses it.
    /// let back = unsafe { Tensor::from_dlpack(managed) }?;
    /// assert_eq!(back.data::<f32>()?.as_ptr(), tensor.data::<f32>()?.as_ptr());
    /// # Ok::<(), opweave::Error>(())
    /// ```
    pub fn into_dlpack(self) -> Result<NonNull<DLManagedTensorVersioned>> {
        if !self.dtype.is_container() {
            self.raw()?;
        }
        Ok(self.export())
    }

    /// The same on any device.
    pub(crate) fn export(self) -> NonNull<DLManagedTensorVersioned> {
        let (is_container, is_padded) = (self.dtype.is_container(), bits(self.dtype) < 8);
        let flags = if self.is_writable() { 0 } else { READ_ONLY };
        let managed = DLManagedTensorVersioned {
            version: if DType::NARROW.contains(&self.dtype) { [1, 1] } else { VERSION },
            manager_ctx: ptr::null_mut(),
            deleter: Some(DELETE),
            flags: if is_padded { flags | PADDED } else { flags },
            dl_tensor: abi::Tensor::ABSENT,
        };
        let strides = row_major(self.shape());
        let exported = Box::leak(Box::new(Exported { managed, strides, tensor: self }));
        // The description points into the tensor, so it is made once that has its place.
        exported.managed.dl_tensor =
            abi::Tensor { strides: exported.strides.as_ptr(), ..exported.tensor.to_abi() };
        if is_container {
            exported.managed.dl_tensor.data = ptr::from_ref(&CONTAINER).cast_mut().cast();
        }
        exported.managed.manager_ctx = ptr::from_mut(exported).cast();
        NonNull::from(exported).cast()
    }
}

/// A tensor that was given away, behind the struct that the consumer sees.
#[repr(C)]
struct Exported {
    managed: DLManagedTensorVersioned,
    strides: Vec<i64>,
    tensor: Tensor,
}

/// A static, since a function may have several addresses.
static DELETE: unsafe extern "C" fn(*mut DLManagedTensorVersioned) = Exported::delete;

impl Exported {
    unsafe extern "C" fn delete(managed: *mut DLManagedTensorVersioned) {
        if !managed.is_null() {
            // SAFETY: the consumer calls this once, with the box that `into_dlpack` leaked.
            drop(unsafe { Box::from_raw(managed.cast::<Self>()) });
        }
    }
}

/// Another library's tensor, which goes back to it when this is dropped.
struct Imported(NonNull<DLManagedTensorVersioned>);

// SAFETY: it only calls the deleter, which `from_dlpack`'s caller allows on any thread.
unsafe impl Send for Imported {}
// SAFETY: a shared reference gives access to nothing.
unsafe impl Sync for Imported {}

impl Drop for Imported {
    fn drop(&mut self) {
        // SAFETY: the tensor is ours, and the deleter has the same place in every version.
        unsafe {
            if let Some(deleter) = (*self.0.as_ptr()).deleter {
                deleter(self.0.as_ptr());
            }
        }
    }
}

/// A checked description of elements.
struct Layout {
    device: abi::Device,
    first: *mut u8,
    dtype: DType,
    shape: Vec<usize>,
    /// In elements.
    strides: Vec<i64>,
}

impl Layout {
    /// # Safety
    /// The shape and the strides must each be null or hold `ndim` numbers.
    unsafe fn read(tensor: &abi::Tensor) -> Result<Self> {
        let abi::Tensor { data, device, ndim, dtype, shape, strides, byte_offset } = *tensor;
        if ![abi::DEVICE_CPU, abi::DEVICE_CUDA, DEVICE_CUDA_HOST].contains(&device.kind) {
            return Err(Error::unsupported(format_args!(
                "the tensor is on DLPack device type {}; copy it to the CPU first",
                device.kind
            )));
        }
        let abi::DataType { code, bits, lanes } = dtype;
        let dtype = dtype_from_abi(dtype).ok_or_else(|| {
            Error::unsupported(format_args!(
                "the DLPack type with code {code}, bits {bits} and lanes {lanes} is not supported"
            ))
        })?;
        ensure!(!dtype.is_container(), "this {dtype} was not made by this library, or is a copy");
        ensure!(ndim >= 0, "the tensor's rank is {ndim}");
        check_rank(ndim as usize)?;
        ensure!(ndim == 0 || !shape.is_null(), "the tensor has rank {ndim} and a null shape");
        // SAFETY: the caller's promise.
        let [sizes, strides] =
            [shape, strides].map(|list| unsafe { abi::slice(list, ndim as u64) });
        ensure!(sizes.iter().all(|&size| size >= 0), "the shape {sizes:?} has a negative size");
        let shape: Vec<_> = sizes.iter().map(|&size| size as usize).collect();
        let size = byte_size(dtype, &shape, 0)?;
        ensure!(size <= isize::MAX as usize, "{dtype} {shape:?} is too large");
        ensure!(shape.contains(&0) || !data.is_null(), "the data of {dtype} {shape:?} is null");
        let strides = if strides.is_empty() { row_major(&shape) } else { strides.to_vec() };
        let first = data.cast::<u8>().wrapping_add(byte_offset as usize);
        Ok(Self { device, first, dtype, shape, strides })
    }

    /// Whether the elements are in row-major order, without gaps.
    fn is_contiguous(&self) -> bool {
        let mut axes = self.shape.iter().zip(&self.strides).zip(row_major(&self.shape));
        axes.all(|((&size, &stride), plain)| size == 1 || stride == plain)
    }

    /// # Safety
    /// It must describe the tensor of `owner`.
    unsafe fn on_gpu(self, owner: Imported) -> Result<Tensor> {
        let managed = owner.0.as_ptr();
        // SAFETY: the caller's promise. Only an `Exported` has that deleter and refers to itself.
        unsafe {
            let has_our_deleter = (*managed).deleter.is_some_and(|it| ptr::fn_addr_eq(it, DELETE));
            if has_our_deleter && (*managed).manager_ctx == managed.cast() {
                return Ok(Tensor::clone(&(*managed.cast::<Exported>()).tensor));
            }
        }
        let Self { device, first, dtype, ref shape, .. } = self;
        ensure!(u16::try_from(device.index).is_ok(), "there is no cuda:{}", device.index);
        ensure!(dtype != DType::String, "strings cannot be on a GPU");
        ensure!(
            shape.contains(&0) || self.is_contiguous(),
            "the tensor is on a GPU and has the strides {:?}; make it contiguous first",
            self.strides
        );
        let address = NonNull::new(first).unwrap_or(NonNull::dangling());
        let allocation = Allocation { is_lent: true, ..Allocation::new(address, owner) };
        Ok(Tensor::over(Storage::foreign_on(device, allocation), dtype, shape))
    }

    /// The first element, if a tensor can use the elements where they are.
    ///
    /// # Safety
    /// The elements must be there.
    unsafe fn shareable(&self) -> Result<Option<NonNull<u8>>> {
        let len = count(&self.shape)?;
        if len == 0 {
            return Ok(None);
        }
        let is_plain = self.is_contiguous() && self.first.addr().is_multiple_of(self.dtype.size());
        let is_shareable = match self.dtype {
            DType::String => {
                ensure!(is_plain, "a tensor of strings must be contiguous and aligned to 8 bytes");
                // SAFETY: strings start with this many offsets, which are aligned.
                let offsets = unsafe { slice::from_raw_parts(self.first.cast::<i64>(), len + 1) };
                ensure!(
                    offsets[0] == 0 && offsets.is_sorted(),
                    "the offsets of strings must start at 0 and never fall"
                );
                true
            }
            dtype if is_plain && bits(dtype) < 8 => {
                // SAFETY: this many bytes, without gaps.
                let bytes = unsafe { slice::from_raw_parts(self.first, len) };
                bytes.iter().all(|byte| byte >> bits(dtype) == 0)
            }
            DType::Bool if is_plain => {
                // SAFETY: this many bytes, without gaps.
                let bytes = unsafe { slice::from_raw_parts(self.first, len) };
                bytes.iter().fold(0, |bits, byte| bits | byte) <= 1
            }
            _ => is_plain,
        };
        Ok(NonNull::new(self.first).filter(|_| is_shareable))
    }

    /// # Safety
    /// The elements must be there.
    unsafe fn copy(&self) -> Result<Tensor> {
        let Self { first, dtype, ref shape, ref strides, .. } = *self;
        if dtype == DType::String {
            // Any strings but none are shared.
            return Tensor::from_strings(shape, &[""; 0]);
        }
        let gather = match dtype.size() {
            1 => gather::<1>,
            2 => gather::<2>,
            4 => gather::<4>,
            _ => gather::<8>,
        };
        Tensor::read_in(dtype, shape, byte_size(dtype, shape, 0)?, outside_pools, |to| {
            if !to.is_empty() {
                // SAFETY: the caller's promise.
                unsafe { gather(first, shape, strides, to) };
            }
            Ok(())
        })
    }
}

/// Copies elements of `SIZE` bytes in row-major order into `to`, which they fill.
///
/// # Safety
/// There must be at least one, and the strides must lead from `first` to each.
unsafe fn gather<const SIZE: usize>(
    first: *const u8,
    shape: &[usize],
    strides: &[i64],
    to: &mut [u8],
) {
    let step = strides.first().map_or(0, |&stride| (stride as isize).wrapping_mul(SIZE as isize));
    let start = |index: usize| first.wrapping_offset(step.wrapping_mul(index as isize));
    // SAFETY: the caller's promise, for the elements with each index on the first axis.
    unsafe {
        match shape {
            [size, rest @ ..] if !rest.is_empty() => {
                for (index, to) in to.chunks_exact_mut(to.len() / size).enumerate() {
                    gather::<SIZE>(start(index), rest, &strides[1..], to);
                }
            }
            _ if step == SIZE as isize => {
                to.copy_from_slice(slice::from_raw_parts(first, to.len()))
            }
            _ => {
                for (index, to) in to.as_chunks_mut::<SIZE>().0.iter_mut().enumerate() {
                    *to = start(index).cast::<[u8; SIZE]>().read();
                }
            }
        }
    }
}

fn bits(dtype: DType) -> u8 {
    dtype_to_abi(dtype).bits
}

/// The strides of a valid shape without gaps.
fn row_major(shape: &[usize]) -> Vec<i64> {
    let after = |axis: usize| shape[axis + 1..].iter().product::<usize>() as i64;
    (0..shape.len()).map(after).collect()
}

#[cfg(test)]
mod tests;
