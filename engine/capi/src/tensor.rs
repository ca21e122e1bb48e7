//! Making and reading DLPack tensors, for programs that have no library to do it.

use std::ffi::c_void;
use std::ptr::NonNull;

use opweave_abi::{self as abi, Str as OpweaveStr, Tensor as OpweaveTensor};
use runtime::scheduler::{Error, ErrorKind, Result};
use runtime::{DLManagedTensorVersioned, DType, Tensor};

use crate::OpweaveError;
use crate::boundary::{Data, Destroy, array, misuse, required, store};

/// DLPack's flag for elements of under 8 bits that take a byte each.
const PADDED: u64 = 4;

/// The caller's elements, in the form that the runtime imports.
#[repr(C)]
struct Lent {
    managed: DLManagedTensorVersioned,
    _destroy: Option<Destroy>,
}

impl Lent {
    /// # Safety
    /// `elements` must be valid, and its data stay so until `destroy` is dropped.
    unsafe fn import(elements: &OpweaveTensor, destroy: Option<Destroy>) -> Result<Tensor> {
        let managed = DLManagedTensorVersioned {
            version: [1, 1],
            manager_ctx: std::ptr::null_mut(),
            deleter: Some(Self::delete),
            flags: PADDED,
            dl_tensor: *elements,
        };
        let lent = NonNull::from(Box::leak(Box::new(Self { managed, _destroy: destroy })));
        // SAFETY: the caller's promise.
        Ok(unsafe { Tensor::from_dlpack(lent.cast()) }?)
    }

    unsafe extern "C" fn delete(managed: *mut DLManagedTensorVersioned) {
        // SAFETY: the box that `import` leaked, which comes back once.
        drop(unsafe { Box::from_raw(managed.cast::<Self>()) });
    }
}

/// Gives a tensor away. One on a GPU is ready on the default stream.
pub(crate) fn give(tensor: Tensor) -> runtime::Result<NonNull<DLManagedTensorVersioned>> {
    // SAFETY: every device has that stream.
    unsafe { tensor.into_dlpack_on(Some(1)) }
}

fn copy(tensor: &Tensor) -> runtime::Result<Tensor> {
    match tensor.dtype() {
        DType::String => Tensor::from_strings(tensor.shape(), &Vec::from_iter(tensor.strings()?)),
        dtype => Tensor::from_bytes(dtype, tensor.shape(), tensor.bytes()?),
    }
}

/// # Safety
/// `tensor` must be null or valid for `'a`.
unsafe fn elements<'a>(tensor: *const DLManagedTensorVersioned) -> Result<&'a OpweaveTensor> {
    // SAFETY: the caller's promise. Every version starts with its number.
    unsafe {
        match required(tensor.cast::<u32>(), "tensor")? {
            1 => Ok(&(*tensor).dl_tensor),
            major => {
                Err(Error::new(ErrorKind::Unsupported, format!("the tensor is DLPack {major}")))
            }
        }
    }
}

/// Makes a tensor of the elements that `elements` describes, which may have strides and an offset.
/// An element of under 8 bits takes a byte, and fills its lowest bits.
///
/// With a null `destroy`, they are copied to the host. Otherwise they are shared as an input's are, and must not
/// change until `destroy` is called with `data`, which happens exactly once, also after a failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_tensor_new(
    elements: *const OpweaveTensor,
    destroy: Option<unsafe extern "C" fn(data: *mut c_void)>,
    data: *mut c_void,
    out: *mut *mut DLManagedTensorVersioned,
) -> *mut OpweaveError {
    let destroy = destroy.map(|destroy| Destroy(Data(data), destroy));
    // SAFETY: the contract. Without a destructor, the elements are used only during this call.
    unsafe {
        store(out, || {
            let is_shared = destroy.is_some();
            let tensor = Lent::import(required(elements, "elements")?, destroy)?;
            Ok(give(if is_shared { tensor } else { copy(&tensor.to_cpu()?)? })?.as_ptr())
        })
    }
}

/// Makes a tensor from copies of byte strings, which must fill the shape.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_tensor_from_strings(
    shape: *const i64,
    ndim: i32,
    strings: *const OpweaveStr,
    num_strings: usize,
    out: *mut *mut DLManagedTensorVersioned,
) -> *mut OpweaveError {
    let size = |size: i64| {
        let refuse = |_| Error::new(ErrorKind::InvalidInput, format!("a size or rank is {size}"));
        usize::try_from(size).map_err(refuse)
    };
    // SAFETY: the contract.
    unsafe {
        store(out, || {
            let shape = array(shape, size(ndim.into())?, "shape")?.iter().copied().map(size);
            let strings = array(strings, num_strings, "strings")?.iter();
            let strings = strings.map(|string| array(string.data, string.len as usize, "a string"));
            let (shape, strings): (Result<Vec<_>>, Result<Vec<_>>) =
                (shape.collect(), strings.collect());
            Ok(Tensor::from_strings(&shape?, &strings?)?.into_dlpack()?.as_ptr())
        })
    }
}

/// Stores a tensor's `dl_tensor`, whose pointers live as long as the tensor. Those from this library
/// are contiguous and have no offset. Treat the elements as read-only. A container has no elements
/// to read, and its one size is its length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_tensor_elements(
    tensor: *const DLManagedTensorVersioned,
    out: *mut OpweaveTensor,
) -> *mut OpweaveError {
    // SAFETY: the contract.
    unsafe { store(out, || elements(tensor).copied()) }
}

/// Stores one of a tensor's strings, counted in row-major order. It lives as long as the tensor, and
/// has no terminator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_tensor_string(
    tensor: *const DLManagedTensorVersioned,
    index: usize,
    out: *mut OpweaveStr,
) -> *mut OpweaveError {
    // SAFETY: the contract. Strings are one more offset than their number, and then the bytes.
    unsafe {
        store(out, || {
            let OpweaveTensor { data, dtype, ndim, shape, byte_offset, .. } = *elements(tensor)?;
            if dtype.code != abi::TYPE_STRING {
                return Err(misuse("the tensor does not hold strings"));
            }
            let count = array(shape, ndim as usize, "shape")?.iter().product::<i64>() as usize;
            if index >= count {
                return Err(misuse(format_args!("`index` is {index}, but must be below {count}")));
            }
            let first = data.wrapping_byte_add(byte_offset as usize).cast::<u64>();
            let (offsets, bytes) = (array(first, count + 1, "data")?, first.add(count + 1));
            let (start, end) = (offsets[index], offsets[index + 1]);
            Ok(OpweaveStr { data: bytes.cast::<u8>().add(start as usize), len: end - start })
        })
    }
}

/// Calls a tensor's deleter, if it has one; null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opweave_tensor_free(tensor: *mut DLManagedTensorVersioned) {
    // SAFETY: the contract. The deleter has the same place in every version.
    unsafe {
        if !tensor.is_null()
            && let Some(deleter) = (*tensor).deleter
        {
            deleter(tensor);
        }
    }
}
