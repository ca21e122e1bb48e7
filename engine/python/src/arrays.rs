//! NumPy's arrays of numbers, to and from capsules without running any Python code, which would be
//! most of a small run's time. The two functions of NumPy's that it calls never let go of the GIL.

use opweave::DType;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyDict};

type Object<'py> = Bound<'py, PyAny>;

pub(crate) struct Arrays {
    ndarray: Py<PyAny>,
    from_dlpack: Py<PyAny>,
    /// The arguments that ask for DLPack 1.0.
    versioned: Py<PyDict>,
}

impl Arrays {
    pub(crate) fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static ARRAYS: PyOnceLock<Arrays> = PyOnceLock::new();
        ARRAYS.get_or_try_init(py, || {
            let (numpy, versioned) = (py.import("numpy")?, PyDict::new(py));
            versioned.set_item("max_version", (1, 0))?;
            Ok(Self {
                ndarray: numpy.getattr("ndarray")?.unbind(),
                from_dlpack: numpy.getattr("from_dlpack")?.unbind(),
                versioned: versioned.unbind(),
            })
        })
    }

    /// The capsule of an array that needs no preparation for an input of this type.
    pub(crate) fn plain_capsule<'py>(
        &self,
        given: &Object<'py>,
        dtype: DType,
    ) -> Option<Object<'py>> {
        let (py, is_special) =
            (given.py(), matches!(dtype, DType::BF16 | DType::String) || dtype.is_container());
        (given.get_type().is(&self.ndarray) && !is_special && !DType::NARROW.contains(&dtype))
            .then_some(())?;
        given.call_method(intern!(py, "__dlpack__"), (), Some(self.versioned.bind(py))).ok()
    }

    /// An output's capsule as an array. Anything else stays as it has [crossed](crate::value).
    pub(crate) fn output<'py>(&self, value: Object<'py>) -> PyResult<Object<'py>> {
        match value.is_instance_of::<PyCapsule>() {
            true => self.from_dlpack.bind(value.py()).call1((Offer(value.unbind()),)),
            false => Ok(value),
        }
    }
}

/// Offers a capsule to NumPy.
#[pyclass(frozen, module = "opweave._opweave")]
pub(crate) struct Offer(Py<PyAny>);

#[pymethods]
impl Offer {
    #[new]
    fn new(capsule: Py<PyAny>) -> Self {
        Self(capsule)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Object<'py>>,
        max_version: Option<&Object<'py>>,
        dl_device: Option<&Object<'py>>,
        copy: Option<&Object<'py>>,
    ) -> Object<'py> {
        _ = (stream, max_version, dl_device, copy); // it is in host memory, and of version 1.0
        self.0.bind(py).clone()
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (1, 0)
    }
}
