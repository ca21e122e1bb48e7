//! Tensors written out in a pipeline file.

use toml::Value;

use crate::base::{Error, Result, ensure};
use crate::io::numbers::{from_floats, from_integers, integer_range};
use crate::tensor::{DType, Tensor, count};

/// `value` is one element or nested arrays. If it is flat, `shape` may arrange it.
pub(super) fn tensor(dtype: DType, shape: Option<&[usize]>, value: &Value) -> Result<Tensor> {
    let (mut written, mut elements) = (vec![], vec![value]);
    while let Some(Value::Array(first)) = elements.first() {
        let rows = elements.iter().map(|row| row.as_array().filter(|row| row.len() == first.len()));
        let rows = rows.collect::<Option<Vec<_>>>();
        let rows = rows.ok_or_else(|| Error::invalid("the arrays in `value` differ in length"))?;
        written.push(first.len());
        elements = rows.into_iter().flatten().collect();
    }
    let shape = shape.unwrap_or(&written);
    ensure!(
        shape == written || written.len() <= 1 && count(shape)? == elements.len(),
        "`value` has the shape {written:?}, not {shape:?}"
    );

    let number = |value: &Value| value.as_float().or(value.as_integer().map(|int| int as f64));
    match dtype {
        DType::Bool => Tensor::new(shape, each(dtype, &elements, Value::as_bool)?),
        DType::String => Tensor::from_strings(shape, &each(dtype, &elements, Value::as_str)?),
        _ if integer_range(dtype).is_some() => {
            from_integers(dtype, shape, each(dtype, &elements, Value::as_integer)?)
        }
        _ => from_floats(dtype, shape, &each(dtype, &elements, number)?),
    }
}

fn each<'a, T>(
    dtype: DType,
    elements: &[&'a Value],
    read: impl Fn(&'a Value) -> Option<T>,
) -> Result<Vec<T>> {
    let read = |(index, &element): (usize, &&'a Value)| {
        let found = element.type_str();
        read(element)
            .ok_or_else(|| Error::invalid(format_args!("element {index} is {found}, not {dtype}")))
    };
    elements.iter().enumerate().map(read).collect()
}
