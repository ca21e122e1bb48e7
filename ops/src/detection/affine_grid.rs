//! `AffineGrid`.

use opweave_plugin::{Array, Call, Dim, Example, Node, Operator, Port, Result, ensure};

use super::grid_sample::align_corners;
use crate::support::cpu::Cpu;
use crate::support::list::{List, ListSource, list_port};
use crate::support::number::{FLOATS, Number};
use crate::support::shape::{self, Dims};
use crate::support::wide::{self, with_float};
use crate::support::{known_shape, onnx};

const SIZE: ListSource = ListSource::Input(1);

pub(super) fn operator() -> Operator {
    let theta = "For each image, a matrix of 2 by 3 or of 3 by 4.";
    let example = Example::new()
        .input(Array::new([1, 2, 3], [1.0_f32, 0.0, 0.0, 0.0, 1.0, 0.0]))
        .input([1_i64, 1, 1, 2])
        .output(Array::new([1, 1, 2, 2], [-0.5_f32, 0.0, 0.5, 0.0]));
    onnx("AffineGrid", "Makes a grid for `GridSample` by mapping the position of each pixel.")
        .opsets(20..)
        .input(Port::new("theta").doc(theta).types(FLOATS).rank(3))
        .input(list_port("size", "A batch, channels and two or three spatial sizes.").rank(1))
        .output(Port::new("grid").doc("The coordinates of each pixel.").types(FLOATS))
        .attr(align_corners())
        .example(example)
        .infer(infer)
        .cpu(|node| {
            let aligns = node.attr("align_corners")?;
            Ok(move |call: &Call<'_>| with_float!(call.dtype(0)?, T => run::<T>(call, aligns)))
        })
}

fn grid_shape(theta: Option<&[Dim]>, size: &List) -> Result<Option<Dims>> {
    let Some(size) = size.shape()? else { return Ok(None) };
    ensure!(matches!(size.len(), 4 | 5), "`size` must have 4 or 5 elements, not {}", size.len());
    let axes = size.len() - 2;
    let matrices = [size[0], axes.into(), (axes + 1).into()];
    let theta = theta.unwrap_or(&matrices);
    ensure!(shape::agree(theta, &matrices), "`theta` is {theta:?}, not {matrices:?}");
    Ok(Some([size[0]].iter().chain(&size[2..]).copied().chain([axes.into()]).collect()))
}

fn infer(node: &Node<'_>) -> Result<()> {
    let shape = grid_shape(known_shape(node, 0), &SIZE.infer(node)?)?;
    node.infer_output(0, node.input(0)?.dtype(), shape.as_deref())
}

/// Where a pixel is, from -1 to 1.
fn coordinate(index: usize, size: usize, aligns_corners: bool) -> f64 {
    match aligns_corners {
        true if size == 1 => 1.0, // as in ONNX Runtime; the standard divides by zero
        true => 2.0 * index as f64 / (size - 1) as f64 - 1.0,
        false => (2.0 * index as f64 + 1.0) / size as f64 - 1.0,
    }
}

fn run<T: Number>(call: &Call<'_>, aligns_corners: bool) -> Result<()> {
    let shape = grid_shape(Some(&shape::dims(call.shape(0)?)), &SIZE.read(call)?)?;
    let (shape, theta) = (shape::sizes(&shape.unwrap_or_default())?, wide::input::<f64>(call, 0)?);
    let axes = shape.len() - 2;
    let map = |mut rest: usize, out: &mut [T]| {
        let mut point = [1.0; 4];
        for (to, &size) in point.iter_mut().zip(shape[1..=axes].iter().rev()) {
            (*to, rest) = (coordinate(rest % size, size, aligns_corners), rest / size);
        }
        for (out, row) in out.iter_mut().zip(theta[rest * axes * (axes + 1)..].chunks(axes + 1)) {
            *out = T::from_f64(row.iter().zip(point).map(|(factor, x)| factor * x).sum());
        }
    };
    wide::output(call, &shape, |out| {
        Cpu::of(call).split(out, axes, 32, &|start, out| {
            (start / axes..).zip(out.chunks_exact_mut(axes)).for_each(|(at, out)| map(at, out));
            Ok(())
        })
    })
}
