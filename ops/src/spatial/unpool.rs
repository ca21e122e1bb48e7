//! `MaxUnpool`.

use opweave_plugin::{
    Array, Attr, Call, DType, Dim, Error, Example, Node, Operator, Port, Result, ensure,
};

use super::window::{self, Window};
use crate::support::list::{List, ListSource, list_port};
use crate::support::number::{FLOATS, Number};
use crate::support::shape::{self, Dims};
use crate::support::wide::{self, with_float};
use crate::support::{known_shape, onnx};

const SIZES: ListSource = ListSource::Input(2);

pub(super) fn operator() -> Operator {
    let doc = "Puts elements back where `MaxPool` found them, among zeros.";
    let sizes = "The shape of the output. Without it, the least that the pool could have had.";
    let example = Example::new()
        .attr("kernel_shape", [2])
        .input(Array::new([1, 1, 1], [7.0_f32]))
        .input(Array::new([1, 1, 1], [1_i64]))
        .output(Array::new([1, 1, 2], [0.0_f32, 7.0]));
    window::declare_distances(onnx("MaxUnpool", doc), false)
        .opsets(9..)
        .input(Port::new("X").doc("A batch, channels and spatial axes.").types(FLOATS))
        .input(Port::new("I").doc("The offset in the output of each element.").types(&[DType::I64]))
        .input(list_port("output_shape", sizes).rank(1).optional())
        .output(Port::new("output").doc("The result, with the same rank.").types(FLOATS))
        .attr(Attr::new::<Vec<i64>>("kernel_shape").doc("The taps on each spatial axis."))
        .example(example)
        .infer(|node| {
            let shapes = known_shape(node, 0).zip(known_shape(node, 1));
            let shape = shapes.map(|(x, at)| unpooled(&read(node)?, x, at, &SIZES.infer(node)?));
            node.infer_output(0, node.input(0)?.dtype(), shape.transpose()?.as_deref())
        })
        .cpu(|node| {
            let window = read(node)?;
            Ok(move |call: &Call<'_>| with_float!(call.dtype(0)?, T => run::<T>(call, &window)))
        })
}

fn read(node: &Node<'_>) -> Result<Window> {
    Window::explicit(node, window::sizes(node, "kernel_shape", 1)?, false)
}

fn unpooled(window: &Window, x: &[Dim], offsets: &[Dim], sizes: &List) -> Result<Dims> {
    let spatial = window.spatial(x)?;
    ensure!(shape::agree(x, offsets), "`I` is {offsets:?}, not {x:?}");
    if !matches!(sizes, List::Omitted) {
        let shape = sizes.shape()?.map_or_else(|| shape::unknown(x.len()), Ok)?;
        ensure!(shape.len() == x.len(), "`output_shape` is {shape:?}, for the input {x:?}");
        return Ok(shape);
    }
    let mut shape = Dims::from_slice(&x[..2]);
    for (axis, (dim, &taps)) in spatial.iter().zip(window.kernel.iter().flatten()).enumerate() {
        let slide = window.stated(axis, taps)?;
        let size = dim.size().map(|size| {
            let full = (size as i128 - 1) * slide.stride as i128 + taps as i128;
            let size = full - (slide.pads[0] + slide.pads[1]) as i128;
            let refuse =
                |_| Error::invalid(format!("spatial axis {axis} would have the size {size}"));
            usize::try_from(size).map_err(refuse).and_then(shape::dim)
        });
        shape.push(size.transpose()?.unwrap_or(Dim::UNKNOWN));
    }
    shape::count(&shape).map(|_| shape)
}

fn run<T: Number>(call: &Call<'_>, window: &Window) -> Result<()> {
    let (x, offsets) = (shape::dims(call.shape(0)?), shape::dims(call.shape(1)?));
    let shape = shape::sizes(&unpooled(window, &x, &offsets, &SIZES.read(call)?)?)?;
    let (x, offsets) = (wide::input::<T>(call, 0)?, call.input(1)?.data::<i64>()?);
    let len = shape.iter().product::<usize>() as i64;
    if let Some(offset) = offsets.iter().find(|offset| !(0..len).contains(offset)) {
        return Err(Error::invalid(format!("index {offset} is out of range for {len} elements")));
    }
    wide::output(call, &shape, |out| {
        out.fill(T::default());
        offsets.iter().zip(x).for_each(|(&offset, &x)| out[offset as usize] = x);
        Ok(())
    })
}
