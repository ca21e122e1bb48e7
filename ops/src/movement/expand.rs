//! `Expand` and `Tile`, which repeat elements by walking the input with steps of 0.

use opweave_plugin::{Call, Dim, Node, Operator, Port, Result, ensure};

use super::cuda;
use super::strided::{Deliver, Strided};
use crate::support::list::{List, ListSource, list_port};
use crate::support::shape::{self, Dims, Sizes};
use crate::support::walk::{Axis, Walk};
use crate::support::{gpu, onnx};

const LIST: ListSource = ListSource::Input(1);

/// The output's shape, from the input's and the list read as one.
type Rule = fn(&[Dim], &[Dim]) -> Result<Dims>;
/// The elements of a run's output, and its shape.
type Source = fn(&Call<'_>) -> Result<(Walk<1>, Sizes)>;
/// At most how many axes the walk over those elements has, as far as the list tells.
type Axes = fn(&List) -> usize;

pub(super) fn operators() -> [Operator; 2] {
    let operator = |name, doc, list: Port, rule: Rule, source: Source, axes: Axes| {
        let kernel = move |deliver: Deliver| {
            move |call: &Call<'_>| {
                let (walk, shape) = source(call)?;
                deliver(&Strided { first: 0, walk }, call, 0, &shape)
            }
        };
        onnx(name, doc)
            .input(Port::new("input").doc("A tensor of any type."))
            .input(list.rank(1))
            .output(Port::new("output").doc("The repeated elements.").view())
            .infer(move |node| infer(node, rule))
            .cpu(move |_| Ok(kernel(Strided::view_or_copy)))
            .cuda(move |node| {
                gpu::check_axes(axes(&LIST.infer(node)?))?;
                cuda::deliver(node).map(kernel)
            })
    };
    let shape = list_port("shape", "The other shape.").rank(0);
    let repeats = list_port("repeats", "The number of copies along each axis.");
    let (expands, tiles) =
        ("Broadcasts a tensor with a shape.", "Repeats a whole tensor along each axis.");
    [
        operator("Expand", expands, shape, shape::broadcast, expand, rank).opsets(8..),
        operator("Tile", tiles, repeats, tiled, tile, tile_axes).opsets(6..),
    ]
}

fn tiled(input: &[Dim], repeats: &[Dim]) -> Result<Dims> {
    ensure!(input.len() == repeats.len(), "`repeats` is {repeats:?}, but the input is {input:?}");
    input.iter().zip(repeats).map(|(&size, &count)| shape::product(&[size, count])).collect()
}

fn rank(list: &List) -> usize {
    list.len().unwrap_or(0)
}

/// Each axis that is repeated is walked as two.
fn tile_axes(repeats: &List) -> usize {
    let repeated = repeats.items().map(|all| all.iter().filter(|&&count| count != 1).count());
    rank(repeats) + repeated.unwrap_or(rank(repeats))
}

fn infer(node: &Node<'_>, rule: Rule) -> Result<()> {
    let (input, list) = (node.input(0)?, LIST.infer(node)?.shape()?);
    let shape = input.shape().zip(list).map(|(input, list)| rule(input, &list)).transpose()?;
    shape.as_deref().map(shape::count).transpose()?;
    node.infer_output(0, input.dtype(), shape.as_deref())
}

fn output_shape(call: &Call<'_>, list: &List, rule: Rule) -> Result<Sizes> {
    shape::sizes(&rule(&shape::dims(call.shape(0)?), &list.shape()?.unwrap_or_default())?)
}

fn expand(call: &Call<'_>) -> Result<(Walk<1>, Sizes)> {
    let shape = output_shape(call, &LIST.read(call)?, shape::broadcast)?;
    Ok((Walk::broadcast(&shape, [call.shape(0)?]), shape))
}

fn tile(call: &Call<'_>) -> Result<(Walk<1>, Sizes)> {
    let (input, repeats) = (call.shape(0)?, LIST.read(call)?);
    let (shape, repeats) = (output_shape(call, &repeats, tiled)?, repeats.items().unwrap_or(&[]));
    let axes =
        input.iter().zip(shape::strides(input)).zip(repeats).flat_map(|((&size, step), &count)| {
            [Axis { size: count as usize, steps: [0] }, Axis { size, steps: [step] }]
        });
    Ok((Walk::new(axes), shape))
}
