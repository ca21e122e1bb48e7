//! `CenterCropPad`, and `Crop`, which ONNX has withdrawn and ONNX Runtime still runs.

use opweave_plugin::{
    Array, Attr, Call, Dim, Error, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use super::remap::{Filler, remap};
use crate::support::list::{INDICES, List, ListSource, list_port};
use crate::support::shape::{self, Dims};
use crate::support::{known_shape, onnx};

const SIZES: ListSource = ListSource::Input(1);

pub(super) fn operators() -> [Operator; 2] {
    let centre =
        "Crops axes or pads them with zeros around their centre, which leans to the start.";
    let axes = "The axes that `shape` speaks of. Without it, all.";
    let border = "How much to remove at the left, the top, the right and the bottom.";
    let scale = "The rows and the columns to keep, in place of the last two borders.";
    let image = Array::new([1, 1, 2, 2], [1, 2, 3, 4]);
    [
        onnx("CenterCropPad", centre)
            .opsets(18..)
            .input(Port::new("input_data").doc("A tensor of any type."))
            .input(list_port("shape", "The new sizes.").types(INDICES).rank(1))
            .output(Port::new("output_data").doc("The result, with the same rank."))
            .attr(Attr::new::<Option<Vec<i64>>>("axes").doc(axes))
            .example(Example::new().input([1, 2]).input([5]).output([0, 1, 2, 0, 0]))
            .infer(|node| {
                let (axes, sizes) = (List::attribute(node, "axes")?, SIZES.infer(node)?);
                let shape = known_shape(node, 0).map(|input| resized(input, &axes, &sizes));
                node.infer_output(0, node.input(0)?.dtype(), shape.transpose()?.as_deref())
            })
            .cpu(|node| {
                let axes = List::attribute(node, "axes")?;
                Ok(move |call: &Call<'_>| centre_on(call, &axes))
            }),
        onnx("Crop", "Removes the borders of images.")
            .opsets(..10)
            .input(Port::new("input").doc("A batch, channels, rows and columns.").rank(4))
            .output(Port::new("output").doc("What is left.").rank(4))
            .attr(Attr::new::<Vec<i64>>("border").doc(border))
            .attr(Attr::new::<Option<Vec<i64>>>("scale").doc(scale))
            .example(Example::new().attr("border", [1, 0, 0, 0]).input(image))
            .infer(|node| {
                let input = known_shape(node, 0).unwrap_or(&[Dim::UNKNOWN; 4]);
                node.infer_output(0, node.input(0)?.dtype(), Some(&Crop::new(node)?.shape(input)?))
            })
            .cpu(Crop::new),
    ]
}

fn resized(input: &[Dim], axes: &List, sizes: &List) -> Result<Dims> {
    let axes = axes.axes(input.len())?.unwrap_or_default();
    let sizes = sizes.shape()?.map_or_else(|| shape::unknown(axes.len()), Ok)?;
    ensure!(sizes.len() == axes.len(), "`shape` is {sizes:?}, for {} axes", axes.len());
    let mut shape = Dims::from_slice(input);
    axes.into_iter().zip(sizes).for_each(|(axis, size)| shape[axis] = size);
    Ok(shape)
}

fn centre_on(call: &Call<'_>, axes: &List) -> Result<()> {
    let input = call.shape(0)?;
    let shape = shape::sizes(&resized(&shape::dims(input), axes, &SIZES.read(call)?)?)?;
    remap(call, &shape, Filler::Number(0.0), &|axis, index| {
        let shift = (input[axis] as isize - shape[axis] as isize) / 2;
        index.checked_add_signed(shift).filter(|&index| index < input[axis])
    })
}

struct Crop {
    /// For the rows and for the columns, what to remove before and after.
    borders: [[usize; 2]; 2],
    kept: Option<[usize; 2]>,
}

impl Crop {
    fn new(node: &Node<'_>) -> Result<Self> {
        let [left, top, right, bottom] = node.attr("border")?;
        Ok(Self { borders: [[top, bottom], [left, right]], kept: node.attr("scale")? })
    }

    fn shape(&self, input: &[Dim]) -> Result<Dims> {
        let refuse = || Error::invalid(format!("{input:?} is too small for the crop"));
        ensure!(input.len() == 4, "{input:?} is not a batch, channels, rows and columns");
        let mut shape = Dims::from_slice(input);
        for (axis, [before, after]) in self.borders.into_iter().enumerate() {
            let kept = self.kept.map(|kept| kept[axis]);
            let removed = before + kept.unwrap_or(after);
            let rest =
                input[2 + axis].size().map(|size| size.checked_sub(removed).ok_or_else(refuse));
            shape[2 + axis] = kept.or(rest.transpose()?).map_or(Dim::UNKNOWN, Dim::from);
        }
        Ok(shape)
    }
}

impl Kernel for Crop {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let shape = shape::sizes(&self.shape(&shape::dims(call.shape(0)?))?)?;
        let firsts = [0, 0, self.borders[0][0], self.borders[1][0]];
        remap(call, &shape, Filler::Number(0.0), &|axis, index| Some(firsts[axis] + index))
    }
}
