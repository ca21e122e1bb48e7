//! The engine's errors as exceptions.

use std::fmt::Display;

use opweave::ErrorKind;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

pyo3::create_exception!(
    opweave,
    Error,
    PyException,
    "A root cause: its `kind` and `message`, and the `node`, `operator` and `plugin` if it has any."
);

/// Raises the error of an engine's result.
pub(crate) trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for opweave::Result<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.or_else(|error| Err(exception(py, &error)?))
    }
}

/// The details are plain attributes, which Python pickles with any exception.
fn exception(py: Python<'_>, error: &opweave::Error) -> PyResult<PyErr> {
    let exception = py.get_type::<Error>().call1((error.to_string(),))?;
    exception.setattr("kind", name(error.kind()))?;
    exception.setattr("message", error.message())?;
    exception.setattr("node", error.node())?;
    exception.setattr("operator", error.operator())?;
    exception.setattr("plugin", error.plugin())?;
    Ok(PyErr::from_value(exception))
}

fn name(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::InvalidInput => "invalid_input",
        ErrorKind::Unsupported => "unsupported",
        ErrorKind::Unavailable => "unavailable",
        ErrorKind::Deadline => "deadline",
        ErrorKind::Cancelled => "cancelled",
        ErrorKind::Overloaded => "overloaded",
        ErrorKind::OutOfMemory => "out_of_memory",
        ErrorKind::Device => "device",
        ErrorKind::Misuse => "misuse",
        ErrorKind::Crashed => "crashed",
        _ => "panic",
    }
}

pub(crate) fn invalid(message: impl Display) -> opweave::Error {
    opweave::Error::new(ErrorKind::InvalidInput, message)
}

/// An error for the package's Python code to raise.
#[pyfunction]
pub(crate) fn invalid_input(py: Python<'_>, message: &str) -> PyResult<PyErr> {
    exception(py, &invalid(message))
}

/// Another.
#[pyfunction]
pub(crate) fn unsupported(py: Python<'_>, message: &str) -> PyResult<PyErr> {
    exception(py, &opweave::Error::new(ErrorKind::Unsupported, message))
}
