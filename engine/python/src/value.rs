//! Values as they cross to and from the package's Python code.
//!
//! | Value | Crosses as |
//! |---|---|
//! | Numbers | A DLPack capsule. An output of a narrow type is a pair of its name and its bits |
//! | Numbers on a GPU | A `GpuArray`. An input may also be a capsule |
//! | Strings | A pair of the shape and a list of `bytes` |
//! | A sequence | A list |
//! | A map | A dict: for an input, of the tensors `keys` and `values`; for an output, the map itself |
//! | None | `None` |

use std::ffi::CStr;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use opweave::{DLManagedTensorVersioned as Managed, DType, Device, Element, Tensor, bf16, f16};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule, PyDict, PyString};
use pyo3::{IntoPyObjectExt, ffi};

use crate::error::OrRaise;
use crate::gpu::GpuArray;
use crate::queue;

/// The names of capsules that no consumer has taken.
const VERSIONED: &CStr = c"dltensor_versioned";
const UNVERSIONED: &CStr = c"dltensor";

type Object<'py> = Bound<'py, PyAny>;

/// A capsule whose elements the engine may be reading.
///
/// The producer's deleter needs the GIL, so the engine never gets it. The capsule stays untaken, and
/// calls the deleter itself when it is released.
pub(crate) struct Loan(Option<Py<PyCapsule>>);

impl Loan {
    /// Releases the capsule here and now, unless an operator still has the elements.
    pub(crate) fn end(self: Arc<Self>, _: Python<'_>) {
        drop(Arc::into_inner(self).and_then(|mut loan| loan.0.take()));
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|capsule| queue::release(capsule.into_any()));
    }
}

/// Adds to `loans` what a value other than a sequence borrows. The inner error is about the value's content.
pub(crate) fn import(
    value: &Object<'_>,
    loans: &mut Vec<Arc<Loan>>,
) -> PyResult<opweave::Result<Tensor>> {
    if let Ok(capsule) = value.cast::<PyCapsule>() {
        return borrow(capsule.clone(), loans);
    }
    if let Ok(array) = value.cast::<GpuArray>() {
        return Ok(Ok(array.get().0.clone()));
    }
    if value.is_instance_of::<PyDict>() {
        let keys = import(&value.get_item("keys")?, loans)?;
        let values = import(&value.get_item("values")?, loans)?;
        return Ok(keys.and_then(|keys| Tensor::map(keys, values?)));
    }
    if value.is_none() {
        return Ok(Ok(Tensor::none()));
    }
    let (shape, strings): (Vec<usize>, Vec<Bound<'_, PyBytes>>) = value.extract()?;
    let strings: Vec<_> = strings.iter().map(|string| string.as_bytes()).collect();
    Ok(Tensor::from_strings(&shape, &strings))
}

/// Lends `work` the tensor of a value.
pub(crate) fn with_tensor<T>(
    value: &Object<'_>,
    work: impl FnOnce(&Tensor) -> opweave::Result<T>,
) -> PyResult<T> {
    let mut loans = Vec::new();
    let result = import(value, &mut loans)?.and_then(|tensor| work(&tensor));
    loans.into_iter().for_each(|loan| loan.end(value.py()));
    result.or_raise(value.py())
}

/// Whether it is a capsule, and not of complex numbers.
pub(crate) fn is_real(value: &Object<'_>) -> bool {
    const COMPLEX: u8 = 5;
    let managed = value.cast().ok().and_then(|capsule| describe(capsule).ok());
    managed.is_some_and(|managed| managed.dl_tensor.dtype.code != COMPLEX)
}

/// A tensor that shares nothing with the value.
pub(crate) fn copy(value: &Object<'_>) -> PyResult<Tensor> {
    with_tensor(value, |tensor| match tensor.dtype() {
        DType::String => Ok(tensor.clone()),
        dtype => Tensor::from_bytes(dtype, tensor.shape(), tensor.bytes()?),
    })
}

pub(crate) fn export(py: Python<'_>, tensor: Tensor) -> PyResult<Object<'_>> {
    match tensor.dtype() {
        _ if tensor.device() != Device::Cpu => GpuArray(tensor).into_bound_py_any(py),
        DType::String => {
            let strings = tensor.strings().or_raise(py)?.map(|bytes| PyBytes::new(py, bytes));
            (tensor.shape(), strings.collect::<Vec<_>>()).into_bound_py_any(py)
        }
        DType::Sequence => {
            if let Some((keys, values)) = tensor.as_table() {
                let (keys, mut values) = (scalars(py, &keys)?, scalars(py, &values)?.into_iter());
                let mut row = || {
                    let dict = PyDict::new(py);
                    keys.iter()
                        .zip(&mut values)
                        .try_for_each(|(key, value)| dict.set_item(key, value))
                        .map(|()| dict)
                };
                return (0..tensor.len())
                    .map(|_| row())
                    .collect::<PyResult<Vec<_>>>()?
                    .into_bound_py_any(py);
            }
            let items = tensor.items().or_raise(py)?;
            drop(tensor); // so that an item which nothing else holds is writable
            let mut keys = None;
            let items = items.into_iter().map(|item| match item.dtype() {
                DType::Map => dict(py, &item, &mut keys),
                _ => export(py, item),
            });
            items.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        DType::Map => dict(py, &tensor, &mut None),
        DType::None => Ok(py.None().into_bound(py)),
        DType::BF16 => lend(py, widen(&tensor).and_then(give_copy)),
        narrow if DType::NARROW.contains(&narrow) => {
            let bits = tensor.bytes().and_then(|bits| Tensor::new(tensor.shape(), bits.to_vec()));
            (narrow.name(), lend(py, bits.and_then(give_copy))?).into_bound_py_any(py)
        }
        _ => lend(py, tensor.into_dlpack()),
    }
}

fn borrow(
    capsule: Bound<'_, PyCapsule>,
    loans: &mut Vec<Arc<Loan>>,
) -> PyResult<opweave::Result<Tensor>> {
    let mut managed = describe(&capsule)?;
    let loan = Arc::new(Loan(Some(capsule.unbind())));
    loans.push(loan.clone());
    managed.manager_ctx = Arc::into_raw(loan).cast_mut().cast();
    managed.deleter = Some(drop_loan);
    // SAFETY: the loan keeps what the producer described until our deleter drops it, which any
    // thread may do. The manual forbids changing an input while it is in use.
    Ok(unsafe { Tensor::from_dlpack(Box::leak(Box::new(managed)).into()) })
}

pub(crate) fn lend(
    py: Python<'_>,
    managed: opweave::Result<NonNull<Managed>>,
) -> PyResult<Object<'_>> {
    let managed = managed.or_raise(py)?.cast();
    // SAFETY: the pointer is what the name says, and the destructor expects.
    let capsule = unsafe {
        PyCapsule::new_with_pointer_and_destructor(py, managed, VERSIONED, Some(drop_untaken))
    };
    capsule.map(Bound::into_any)
}

/// The maps of a sequence usually have equal keys, so `last` keeps those of the one before.
fn dict<'py>(
    py: Python<'py>,
    map: &Tensor,
    last: &mut Option<(Tensor, Vec<Object<'py>>)>,
) -> PyResult<Object<'py>> {
    let ((keys, values), dict) = (map.entries().or_raise(py)?, PyDict::new(py));
    let (_, keys) = match last.take().filter(|(last, _)| *last == keys) {
        Some(same) => last.insert(same),
        None => last.insert((keys.clone(), scalars(py, &keys)?)),
    };
    keys.iter()
        .zip(scalars(py, &values)?)
        .try_for_each(|(key, value)| dict.set_item(key, value))?;
    Ok(dict.into_any())
}

/// The elements as Python's own numbers or strings.
fn scalars<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Vec<Object<'py>>> {
    fn each<'py, T: Element + Into<U>, U: IntoPyObject<'py>>(
        py: Python<'py>,
        tensor: &Tensor,
    ) -> PyResult<Vec<Object<'py>>> {
        let elements = tensor.data::<T>().or_raise(py)?.iter();
        elements.map(|&element| Into::<U>::into(element).into_bound_py_any(py)).collect()
    }

    let text = |bytes: &[u8]| {
        let (encoding, errors) = (Some(c"utf-8"), Some(c"surrogateescape"));
        PyString::from_encoded_object(&PyBytes::new(py, bytes), encoding, errors)
            .map(Bound::into_any)
    };
    let tensor = &tensor.widened().or_raise(py)?;
    match tensor.dtype() {
        DType::String => tensor.strings().or_raise(py)?.map(text).collect(),
        DType::Bool => each::<bool, bool>(py, tensor),
        DType::F16 => each::<f16, f64>(py, tensor),
        DType::BF16 => each::<bf16, f64>(py, tensor),
        DType::F32 => each::<f32, f64>(py, tensor),
        DType::F64 => each::<f64, f64>(py, tensor),
        DType::I8 => each::<i8, i64>(py, tensor),
        DType::I16 => each::<i16, i64>(py, tensor),
        DType::I32 => each::<i32, i64>(py, tensor),
        DType::U8 => each::<u8, i64>(py, tensor),
        DType::U16 => each::<u16, i64>(py, tensor),
        DType::U32 => each::<u32, i64>(py, tensor),
        DType::U64 => each::<u64, u64>(py, tensor),
        _ => each::<i64, i64>(py, tensor),
    }
}

/// What a capsule of either version says, without its owner.
fn describe(capsule: &Bound<'_, PyCapsule>) -> PyResult<Managed> {
    let (manager_ctx, deleter, flags) = (ptr::null_mut(), None, 0);
    if capsule.is_valid_checked(Some(UNVERSIONED)) {
        // SAFETY: such a capsule holds a `DLManagedTensor`, which starts with the description.
        let dl_tensor = unsafe { capsule.pointer_checked(Some(UNVERSIONED))?.cast().read() };
        return Ok(Managed { version: [1, 0], manager_ctx, deleter, flags, dl_tensor });
    }
    // SAFETY: such a capsule holds this struct, since the package asks for no version above 1.
    let theirs: Managed = unsafe { capsule.pointer_checked(Some(VERSIONED))?.cast().read() };
    Ok(Managed { manager_ctx, deleter, ..theirs })
}

unsafe extern "C" fn drop_loan(managed: *mut Managed) {
    // SAFETY: it is called once, with the box and the loan that `borrow` leaked.
    drop(unsafe { Arc::from_raw(Box::from_raw(managed).manager_ctx.cast::<Loan>()) });
}

/// A consumer that takes the tensor renames the capsule.
unsafe extern "C" fn drop_untaken(capsule: *mut ffi::PyObject) {
    // SAFETY: Python calls this once, with the GIL, for a capsule from `lend`.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, VERSIONED.as_ptr()) == 1 {
            let managed = ffi::PyCapsule_GetPointer(capsule, VERSIONED.as_ptr()).cast::<Managed>();
            (*managed).deleter.inspect(|delete| delete(managed));
        }
    }
}

/// A copy in `f32`, since NumPy has no `bf16`.
fn widen(tensor: &Tensor) -> opweave::Result<Tensor> {
    let elements = tensor.data::<bf16>()?.iter().map(|element| element.to_f32()).collect();
    Tensor::new(tensor.shape(), elements)
}

/// Gives away a tensor that was made just for this, as writable.
fn give_copy(copy: Tensor) -> opweave::Result<NonNull<Managed>> {
    let mut managed = copy.into_dlpack()?;
    // SAFETY: nothing else has seen the struct or the elements.
    unsafe { managed.as_mut().flags = 0 };
    Ok(managed)
}
