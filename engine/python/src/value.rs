//! Tensors as they cross to and from Python: numbers in a DLPack capsule, and strings in a list.

use std::ffi::CStr;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use opweave::{DLManagedTensorVersioned as Managed, DType, Tensor, bf16};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule};

use crate::error::OrRaise;
use crate::queue;

/// The names of capsules that no consumer has taken.
const VERSIONED: &CStr = c"dltensor_versioned";
const UNVERSIONED: &CStr = c"dltensor";

#[derive(FromPyObject, IntoPyObject)]
pub(crate) enum Value<'py> {
    #[pyo3(transparent)]
    Numbers(Bound<'py, PyCapsule>),
    /// The shape, and the elements in row-major order.
    Strings(Vec<usize>, Vec<Bound<'py, PyBytes>>),
}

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

impl<'py> Value<'py> {
    /// Adds to `loans` what the tensor borrows. The inner error is about the value's content.
    pub(crate) fn into_tensor(
        self,
        loans: &mut Vec<Arc<Loan>>,
    ) -> PyResult<opweave::Result<Tensor>> {
        let capsule = match self {
            Self::Numbers(capsule) => capsule,
            Self::Strings(shape, strings) => {
                let strings: Vec<_> = strings.iter().map(|string| string.as_bytes()).collect();
                return Ok(Tensor::from_strings(&shape, &strings));
            }
        };
        let mut managed = describe(&capsule)?;
        let loan = Arc::new(Loan(Some(capsule.unbind())));
        loans.push(loan.clone());
        managed.manager_ctx = Arc::into_raw(loan).cast_mut().cast();
        managed.deleter = Some(drop_loan);
        // SAFETY: the loan keeps what the producer described until our deleter drops it, which any
        // thread may do. The manual forbids changing an input while it is in use.
        Ok(unsafe { Tensor::from_dlpack(Box::leak(Box::new(managed)).into()) })
    }

    pub(crate) fn from_tensor(py: Python<'py>, tensor: Tensor) -> PyResult<Self> {
        let managed = match tensor.dtype() {
            DType::String => {
                let strings = tensor.strings().or_raise(py)?.map(|bytes| PyBytes::new(py, bytes));
                return Ok(Self::Strings(tensor.shape().into(), strings.collect()));
            }
            DType::BF16 => widen(&tensor),
            _ => tensor.into_dlpack(),
        };
        let managed = managed.or_raise(py)?.cast();
        // SAFETY: the pointer is what the name says, and the destructor expects.
        let capsule = unsafe {
            PyCapsule::new_with_pointer_and_destructor(py, managed, VERSIONED, Some(drop_untaken))
        };
        capsule.map(Self::Numbers)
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
    // SAFETY: it is called once, with the box and the loan that `into_tensor` leaked.
    drop(unsafe { Arc::from_raw(Box::from_raw(managed).manager_ctx.cast::<Loan>()) });
}

/// A consumer that takes the tensor renames the capsule.
unsafe extern "C" fn drop_untaken(capsule: *mut ffi::PyObject) {
    // SAFETY: Python calls this once, with the GIL, for a capsule from `from_tensor`.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, VERSIONED.as_ptr()) == 1 {
            let managed = ffi::PyCapsule_GetPointer(capsule, VERSIONED.as_ptr()).cast::<Managed>();
            (*managed).deleter.inspect(|delete| delete(managed));
        }
    }
}

/// A writable copy in `f32`, since NumPy has no `bf16`.
fn widen(tensor: &Tensor) -> opweave::Result<NonNull<Managed>> {
    let elements = tensor.data::<bf16>()?.iter().map(|element| element.to_f32()).collect();
    let mut managed = Tensor::new(tensor.shape(), elements)?.into_dlpack()?;
    // SAFETY: nothing else has seen the struct or the elements.
    unsafe { managed.as_mut().flags = 0 };
    Ok(managed)
}
