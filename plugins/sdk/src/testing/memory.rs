//! The test host's memory and tensors.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::sync::Arc;

use opweave_abi as abi;

use crate::tensor::rank;
use crate::{Array, DType, Error, ErrorKind, Result, TensorRef, ensure};

/// A block that is aligned as the ABI says, and starts as all ones.
pub(super) struct Memory(Vec<Line>);

#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "used through `address`")] UnsafeCell<[u8; 64]>);

// SAFETY: the host hands out only its address, and the ABI says who may then write when.
unsafe impl Sync for Memory {}

impl Memory {
    pub(super) fn new(bytes: usize) -> Result<Self> {
        let (mut lines, count) = (Vec::new(), bytes.div_ceil(64));
        let refuse =
            |_| Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {bytes} bytes"));
        lines.try_reserve_exact(count).map_err(refuse)?;
        lines.resize_with(count, || Line([u8::MAX; 64].into()));
        Ok(Self(lines))
    }

    pub(super) fn address(&self) -> *mut c_void {
        self.0.as_ptr().cast_mut().cast()
    }
}

/// Consecutive elements of a shared block.
#[derive(Clone)]
pub(super) struct Tensor {
    pub(super) dtype: DType,
    pub(super) shape: Arc<[usize]>,
    pub(super) is_constant: bool,
    memory: Arc<Memory>,
    /// Where it starts in the block, and how much it takes, in bytes.
    start: usize,
    bytes: usize,
}

impl Tensor {
    pub(super) fn new(dtype: DType, shape: &[usize], string_bytes: usize) -> Result<Self> {
        ensure!(!dtype.is_container(), "expected a tensor, not a {dtype}");
        let bytes = count(shape)?.saturating_mul(dtype.size());
        let extra = if dtype == DType::String { string_bytes.saturating_add(8) } else { 0 };
        let bytes = bytes.saturating_add(extra);
        let memory = Arc::new(Memory::new(bytes)?);
        Ok(Self { dtype, shape: shape.into(), is_constant: false, memory, start: 0, bytes })
    }

    pub(super) fn copy(array: &Array, is_constant: bool) -> Result<Self> {
        let view = array.view();
        let strings = view.strings().map_or(0, |strings| strings.iter().map(<[u8]>::len).sum());
        let tensor = Self::new(view.dtype(), view.shape(), strings)?;
        // SAFETY: the two have one layout, and nobody has seen the new block yet.
        unsafe { tensor.address().copy_from(array.to_abi().data, tensor.bytes) };
        Ok(Self { is_constant, ..tensor })
    }

    /// Copies it, once nothing writes to it any more.
    pub(super) fn to_array(&self) -> Result<Array> {
        self.check_offsets()?;
        // SAFETY: the block holds what the description says, and outlives the copy.
        Array::copy(unsafe { TensorRef::from_abi(&self.to_abi())? })
    }

    pub(super) fn check_offsets(&self) -> Result<()> {
        if self.dtype == DType::String {
            // SAFETY: a tensor of strings starts with one more offset than it has elements.
            let offsets: &[usize] =
                unsafe { abi::slice(self.address().cast(), count(&self.shape)? as u64 + 1) };
            let fits = offsets.last() <= Some(&(self.bytes - size_of_val(offsets)));
            ensure!(offsets[0] == 0 && offsets.is_sorted() && fits, "its strings are unfinished");
        }
        Ok(())
    }

    pub(super) fn view(&self, offset: usize, shape: &[usize]) -> Result<Self> {
        let (len, whole, size) = (count(shape)?, count(&self.shape)?, self.dtype.size());
        let fits = offset.checked_add(len).is_some_and(|end| end <= whole);
        ensure!(fits, "a view of {shape:?} from element {offset} does not fit {:?}", self.shape);
        ensure!(self.dtype != DType::String || len == whole, "a view must cover all strings");
        let (start, bytes) = (self.start + offset * size, self.bytes - (whole - len) * size);
        Ok(Self { shape: shape.into(), start, bytes, ..self.clone() })
    }

    /// # Safety
    /// Nothing else may be using `to`, which has the same type and shape and holds no strings.
    pub(super) unsafe fn copy_into(&self, to: &Self) {
        // SAFETY: the caller's promise.
        unsafe { to.address().copy_from(self.address(), to.bytes) }
    }

    pub(super) fn is_unshared(&self) -> bool {
        !self.is_constant && Arc::strong_count(&self.memory) == 1
    }

    pub(super) fn address(&self) -> *mut c_void {
        self.memory.address().wrapping_byte_add(self.start)
    }

    pub(super) fn to_abi(&self) -> abi::Tensor {
        abi::Tensor {
            data: self.address(),
            device: CPU,
            ndim: rank(&self.shape),
            dtype: self.dtype.to_abi(),
            shape: self.shape.as_ptr().cast(),
            ..abi::Tensor::ABSENT
        }
    }
}

pub(super) const CPU: abi::Device = abi::Device { kind: abi::DEVICE_CPU, index: 0 };

/// The number of elements of a shape that the ABI can carry.
fn count(shape: &[usize]) -> Result<usize> {
    ensure!(shape.len() <= abi::MAX_RANK as usize, "rank {} is too high", shape.len());
    let grow = |count: i64, &size: &usize| count.checked_mul(size.max(1).try_into().ok()?);
    ensure!(shape.iter().try_fold(1, grow).is_some(), "the shape {shape:?} is too large");
    Ok(shape.iter().product())
}
