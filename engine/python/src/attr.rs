//! Attributes as they cross to and from the package's Python code: `bool`, `int`, `float`, `bytes`, a
//! tensor as a [value](crate::value), or a list of these.

use std::collections::BTreeMap;

use opweave::opweave_plugin::AttrValue;
use opweave::{Attr, hosted};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList};

use crate::error::{OrRaise, from_sdk, invalid};
use crate::value;

pub(crate) fn import(value: &Bound<'_, PyAny>) -> PyResult<Attr> {
    Ok(if value.is_instance_of::<PyBool>() {
        Attr::Bool(value.extract()?)
    } else if value.is_instance_of::<PyInt>() {
        Attr::Int(value.extract()?)
    } else if value.is_instance_of::<PyFloat>() {
        Attr::Float(value.extract()?)
    } else if let Ok(bytes) = value.cast::<PyBytes>() {
        Attr::String(bytes.as_bytes().into())
    } else if let Ok(list) = value.cast::<PyList>() {
        Attr::List(list.iter().map(|item| import(&item)).collect::<PyResult<_>>()?)
    } else {
        Attr::Tensor(value::copy(value)?)
    })
}

pub(crate) fn export_all<'py>(
    py: Python<'py>,
    attrs: &BTreeMap<String, Attr>,
) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    attrs.iter().try_for_each(|(name, attr)| dict.set_item(name, export(py, attr)?))?;
    Ok(dict)
}

fn export<'py>(py: Python<'py>, attr: &Attr) -> PyResult<Bound<'py, PyAny>> {
    match attr {
        Attr::Bool(value) => value.into_bound_py_any(py),
        Attr::Int(value) => value.into_bound_py_any(py),
        Attr::Float(value) => value.into_bound_py_any(py),
        Attr::String(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        Attr::Tensor(tensor) => value::export(py, tensor.clone()),
        Attr::List(items) => {
            let items = items.iter().map(|item| export(py, item));
            items.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        _ => Err(invalid("an attribute has a kind that Python cannot take")).or_raise(py),
    }
}

/// The SDK's form, for a default or an example.
pub(crate) fn describe(value: &Bound<'_, PyAny>) -> PyResult<AttrValue> {
    let py = value.py();
    Ok(match import(value)? {
        Attr::Bool(value) => value.into(),
        Attr::Int(value) => value.into(),
        Attr::Float(value) => value.into(),
        Attr::String(bytes) => opweave::opweave_plugin::Bytes(bytes.to_vec()).into(),
        Attr::Tensor(tensor) => hosted::array(&tensor).map_err(from_sdk).or_raise(py)?.into(),
        _ => {
            let bytes = |strings: Vec<Vec<u8>>| -> Vec<_> {
                strings.into_iter().map(opweave::opweave_plugin::Bytes).collect()
            };
            (value.extract::<Vec<i64>>().map(AttrValue::from))
                .or_else(|_| value.extract::<Vec<f64>>().map(AttrValue::from))
                .or_else(|_| value.extract().map(|strings| bytes(strings).into()))?
        }
    })
}
