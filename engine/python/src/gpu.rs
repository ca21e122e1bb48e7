//! Outputs that stay on a GPU.

use opweave::{Device, Tensor};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::arrays::Arrays;
use crate::error::OrRaise;
use crate::value;

type Object<'py> = Bound<'py, PyAny>;

/// DLPack's number for CUDA's device memory.
const CUDA: i32 = 2;

/// A read-only tensor on a GPU. Pass it to a run, or to another library's `from_dlpack`.
#[pyclass(frozen, module = "opweave")]
pub(crate) struct GpuArray(pub(crate) Tensor);

#[pymethods]
impl GpuArray {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// The engine's name for the element type, such as `"f16"`.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn device(&self) -> String {
        self.0.device().to_string()
    }

    /// Waits for the elements, and copies them to the host.
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let copy = py.detach(|| self.0.to_cpu()?.widened()).or_raise(py)?;
        let array = Arrays::get(py)?.output(value::export(py, copy)?)?;
        // Memory from outside the engine's pool is exported as read-only.
        array.call_method0("copy")
    }

    /// It never changes, so it serves as its own copy.
    fn __copy__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __deepcopy__<'py>(this: Bound<'py, Self>, _memo: Object<'py>) -> Bound<'py, Self> {
        this
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Object<'py>> {
        if max_version.is_none_or(|(major, _)| major < 1) {
            return Err(PyBufferError::new_err("it is read-only, which takes DLPack 1.0 or later"));
        }
        if copy == Some(true) || dl_device.is_some_and(|it| it != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err(
                "it is only shared on its own GPU; call `numpy()` for a copy on the host",
            ));
        }
        // By the protocol, `None` is the default stream and -1 asks for no wait.
        let stream = usize::try_from(stream.unwrap_or(1)).ok();
        // SAFETY: the protocol has the consumer pass a stream of the tensor's device.
        value::lend(py, unsafe { self.0.clone().into_dlpack_on(stream) })
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (CUDA, if let Device::Cuda(index) = self.0.device() { index.into() } else { 0 })
    }

    #[pyo3(signature = (*_arguments, **_keywords))]
    fn __array__(
        &self,
        _arguments: &Bound<'_, PyTuple>,
        _keywords: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        Err(PyTypeError::new_err(format!("it is on {}; call `numpy()` to copy it", self.device())))
    }

    fn __repr__(&self) -> String {
        format!("<opweave.GpuArray {} on {}>", self.0, self.0.device())
    }
}
