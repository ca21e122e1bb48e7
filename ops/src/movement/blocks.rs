//! `DepthToSpace` and `SpaceToDepth`, which trade channels for square blocks of pixels.

use opweave_plugin::{
    Array, Attr, Call, Dim, Error, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use super::strided::Strided;
use crate::support::shape::{self, Dims};
use crate::support::walk::{Axis, Walk};
use crate::support::{choice, known_shape, onnx};

pub(super) fn operators() -> impl Iterator<Item = Operator> {
    let spreads = "Spreads channels over square blocks of pixels.";
    let gathers = "Gathers square blocks of pixels into channels.";
    [versions("DepthToSpace", spreads, true, 11), versions("SpaceToDepth", gathers, false, 28)]
        .into_iter()
        .flatten()
}

fn versions(name: &str, doc: &str, to_space: bool, mode_since: i64) -> [Operator; 2] {
    let new = move |node: &Node<'_>| Blocks::new(node, to_space, node.opset() >= mode_since);
    let operator = || {
        let input = Array::new(if to_space { [1, 4, 1, 1] } else { [1, 1, 2, 2] }, [1, 2, 3, 4]);
        onnx(name, doc)
            .input(Port::new("input").doc("A batch, channels, rows and columns.").rank(4))
            .output(Port::new("output").doc("The same elements, reordered.").rank(4).view())
            .attr(Attr::new::<i64>("blocksize").doc("The side of a block."))
            .example(Example::new().attr("blocksize", 2).input(input))
            .infer(move |node| {
                let shape = new(node)?.shape(known_shape(node, 0).unwrap_or(&[Dim::UNKNOWN; 4]))?;
                node.infer_output(0, node.input(0)?.dtype(), Some(&shape))
            })
            .cpu(new)
    };
    let mode = "`DCR` if the channels for one place in a block are neighbours, or `CRD` if those \
                for one block are.";
    let mode = Attr::new::<String>("mode").doc(mode).default("DCR");
    [operator().opsets(..mode_since), operator().opsets(mode_since..).attr(mode)]
}

struct Blocks {
    side: usize,
    to_space: bool,
    keeps_blocks_together: bool,
}

impl Blocks {
    fn new(node: &Node<'_>, to_space: bool, has_mode: bool) -> Result<Self> {
        let side: i64 = node.attr("blocksize")?;
        ensure!((1..1 << 31).contains(&side), "`blocksize` must be from 1 to 2³¹ - 1, not {side}");
        let keeps_blocks_together =
            has_mode && choice(node, "mode", &[("DCR", false), ("CRD", true)])?;
        Ok(Self { side: side as usize, to_space, keeps_blocks_together })
    }

    fn shape(&self, input: &[Dim]) -> Result<Dims> {
        let side = self.side;
        let refuse = || Error::invalid(format!("{input:?} does not divide into blocks of {side}"));
        let &[batch, channels, rows, columns] = input else { return Err(refuse()) };
        let change = |dim: Dim, factor: usize, grows| match dim.size() {
            _ if grows => shape::product(&[dim, factor.into()]),
            Some(size) if size % factor != 0 => Err(refuse()),
            size => Ok(size.map_or(Dim::UNKNOWN, |size| (size / factor).into())),
        };
        let [rows, columns] = [rows, columns].map(|dim| change(dim, side, self.to_space));
        Ok(Dims::from_slice(&[
            batch,
            change(channels, side * side, !self.to_space)?,
            rows?,
            columns?,
        ]))
    }
}

impl Kernel for Blocks {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let input = call.shape(0)?;
        let shape = shape::sizes(&self.shape(&shape::dims(input))?)?;
        let (deep, flat) = if self.to_space { (input, &*shape) } else { (&*shape, input) };
        // Both sides are orders of six axes: the batch, the channels, the rows of blocks and within
        // one, and the columns likewise.
        let sizes = [flat[0], flat[1], deep[2], self.side, deep[3], self.side];
        let flat = [0, 1, 2, 3, 4, 5];
        let deep = if self.keeps_blocks_together { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
        let (from, to) = if self.to_space { (deep, flat) } else { (flat, deep) };
        let mut steps = [0; 6];
        for (axis, step) in from.into_iter().zip(shape::strides(&from.map(|axis| sizes[axis]))) {
            steps[axis] = step;
        }
        let walk = Walk::new(to.map(|axis| Axis { size: sizes[axis], steps: [steps[axis]] }));
        Strided { first: 0, walk }.view_or_copy(call, 0, &shape)
    }
}
