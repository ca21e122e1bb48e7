//! The engine's errors as exceptions, and the reverse.

use std::fmt::Display;

use opweave::{ErrorKind, hosted, opweave_plugin};
use pyo3::exceptions::{PyException, PyKeyboardInterrupt};
use pyo3::prelude::*;

use crate::gil::{self, Held};

const KINDS: [(ErrorKind, &str); 11] = [
    (ErrorKind::InvalidInput, "invalid_input"),
    (ErrorKind::Unsupported, "unsupported"),
    (ErrorKind::Unavailable, "unavailable"),
    (ErrorKind::Deadline, "deadline"),
    (ErrorKind::Cancelled, "cancelled"),
    (ErrorKind::Overloaded, "overloaded"),
    (ErrorKind::OutOfMemory, "out_of_memory"),
    (ErrorKind::Device, "device"),
    (ErrorKind::Misuse, "misuse"),
    (ErrorKind::Crashed, "crashed"),
    (ErrorKind::Panic, "panic"),
];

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
    let name = KINDS.iter().find(|(kind, _)| *kind == error.kind()).map_or("panic", |it| it.1);
    exception.setattr("kind", name)?;
    exception.setattr("message", error.message())?;
    exception.setattr("node", error.node())?;
    exception.setattr("operator", error.operator())?;
    exception.setattr("plugin", error.plugin())?;
    if let Some(cause) = error.exception().and_then(|cause| cause.downcast_ref::<Held>()) {
        // In naive mode, Ctrl-C arrives inside the operator.
        if cause.bind(py).is_instance_of::<PyKeyboardInterrupt>() {
            return Ok(PyErr::from_value(cause.bind(py).clone()));
        }
        exception.setattr("__cause__", &**cause)?;
    } else if let Some(text) = error.exception().and_then(|cause| cause.downcast_ref::<String>()) {
        let cause =
            py.get_type::<PyException>().call1((format!("in the worker process:\n{text}"),))?;
        exception.setattr("__cause__", cause)?;
    }
    Ok(PyErr::from_value(exception))
}

/// What an operator, or the file that holds it, has raised.
pub(crate) fn from_exception(py: Python<'_>, raised: PyErr) -> opweave::Error {
    type Origin = (String, String, Option<String>);

    let raised = raised.into_value(py).into_bound(py).into_any();
    let explain = || -> PyResult<(String, String, Option<Origin>, Bound<'_, PyAny>)> {
        let explain = py.import("opweave._exceptions")?.getattr("explain")?;
        gil::call(&explain, (&raised, hosted::is_worker()))?.extract()
    };
    let Ok((name, message, origin, cause)) = explain() else {
        return opweave::Error::new(ErrorKind::Panic, PyErr::from_value(raised));
    };
    gil::release(raised);
    let kind = kind(&name).unwrap_or(ErrorKind::Panic);
    let error = match origin {
        Some(origin) => hosted::error_in(kind, &message, origin),
        None => opweave::Error::new(kind, message),
    };
    match cause.extract::<Option<String>>() {
        Ok(text) => text.into_iter().fold(error, opweave::Error::caused_by),
        Err(_) => error.caused_by(Held::from(cause)),
    }
}

pub(crate) fn from_sdk(error: opweave_plugin::Error) -> opweave::Error {
    let same = KINDS.iter().find(|(kind, _)| *kind as i32 == error.kind() as i32);
    opweave::Error::new(same.map_or(ErrorKind::Panic, |it| it.0), error.message())
}

pub(crate) fn kind(name: &str) -> Option<ErrorKind> {
    KINDS.iter().find(|it| it.1 == name).map(|it| it.0)
}

pub(crate) fn invalid(message: impl Display) -> opweave::Error {
    opweave::Error::new(ErrorKind::InvalidInput, message)
}

/// An error for the package's Python code to raise.
#[pyfunction]
pub(crate) fn error(py: Python<'_>, kind: &str, message: &str) -> PyResult<PyErr> {
    exception(py, &opweave::Error::new(self::kind(kind).unwrap_or(ErrorKind::Panic), message))
}
