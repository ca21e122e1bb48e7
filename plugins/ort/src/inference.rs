//! `OrtShapeInferContext`.

use std::ptr;
use std::sync::Mutex;

use opweave_plugin::{Dim, Error, Node, Result};

use crate::attrs::Attr;
use crate::info::Info;
use crate::shape::Shape;
use crate::status::{self, Text, c_string};
use crate::table::Out;
use crate::value::lock;

struct Inference<'a> {
    info: &'a Info,
    inputs: Vec<Shape>,
    outputs: Mutex<Vec<Option<Shape>>>,
}

/// Runs the operator's inference if it has any. It notes the outputs' types, and returns their shapes.
pub(crate) fn infer(info: &mut Info, node: &Node<'_>) -> Result<Vec<Option<Vec<Dim>>>> {
    // An unknown size is named by its place in this list.
    let mut unknown: Vec<Dim> = vec![];
    let mut name = |&dim: &Dim| {
        let place = unknown.iter().position(|known| known.is_same(dim)).unwrap_or_else(|| {
            unknown.push(dim);
            unknown.len() - 1
        });
        c_string(dim.size().map_or(format!("d{place}"), |_| String::new()).as_bytes())
    };
    let input = |at| {
        let known = node.input(at).ok()?;
        Some(Shape { names: known.shape()?.iter().map(&mut name).collect(), ..Shape::of(&known) })
    };
    let (operator, none) = (info.operator.clone(), vec![None; info.outputs.len()]);
    // The C++ header cannot tell an unknown rank from rank 0.
    let inputs = (0..info.inputs.len()).map(input).collect::<Option<Vec<_>>>();
    let Some(inputs) = inputs.filter(|_| !operator.functions.infer.is_null()) else {
        return Ok(none);
    };

    let inference = Inference { info, inputs, outputs: vec![None; none.len()].into() };
    let arguments = [operator.raw, ptr::from_ref(&inference).cast(), ptr::null(), ptr::null()];
    // SAFETY: these are its arguments.
    unsafe { status::call_for_status(operator.functions.infer, arguments)? };
    let outputs = std::mem::take(&mut *lock(&inference.outputs));

    for (dtype, shape) in info.outputs.iter_mut().zip(&outputs) {
        *dtype = dtype.or(shape.as_ref().and_then(|it| it.dtype));
    }
    info.awaits_inference = false;
    let dims = |shape: Shape| {
        let named = |axis: usize| {
            let place: usize =
                shape.names.get(axis)?.to_str().ok()?.strip_prefix('d')?.parse().ok()?;
            unknown.get(place).copied()
        };
        let dim = |(axis, &size)| usize::try_from(size).ok().map(Dim::from).or_else(|| named(axis));
        shape.sizes.iter().enumerate().map(|it| dim(it).unwrap_or(Dim::UNKNOWN)).collect()
    };
    Ok(outputs.into_iter().map(|shape| shape.map(dims)).collect())
}

entries! {
    fn ShapeInferContext_GetInputCount(inference: &Inference, out: Out<usize>) {
        out.write(inference.inputs.len());
    }

    fn ShapeInferContext_GetInputTypeShape(inference: &Inference, index: usize, out: Out<*const Shape>) {
        let missing = || Error::invalid(format_args!("input {index} is missing"));
        out.write(inference.inputs.get(index).ok_or_else(missing)?);
    }

    fn ShapeInferContext_GetAttribute(inference: &Inference, name: Text, out: Out<*const Attr>) {
        out.write(inference.info.attr(name)?);
    }

    fn ShapeInferContext_SetOutputTypeShape(inference: &Inference, index: usize, shape: &Shape) {
        if let Some(output) = lock(&inference.outputs).get_mut(index) {
            *output = Some(shape.clone());
        }
    }

    plain:
}
