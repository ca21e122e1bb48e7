//! `Pad`.

use opweave_plugin::{
    Attr, Call, Dim, Error, Example, Kernel, Node, Operator, Port, Result, ensure,
};
use smallvec::smallvec;

use super::remap::{Filler, remap};
use crate::support::list::{INDICES, List, ListSource, list_port};
use crate::support::shape::{self, Dims, PerAxis};
use crate::support::{agree, check_scalar, choice, microsoft, onnx};

const INPUTS_SINCE: i64 = 11;
const AXES_SINCE: i64 = 18;
const AXES: ListSource = ListSource::Input(3);

pub(super) fn operators() -> [Operator; 4] {
    let pads = "How much to add before each axis, and then after each. Below 0, it removes.";
    let value = "What to add in the mode `constant`. Without it, zero or an empty string.";
    let axes = "The axes that `pads` speaks of. Without it, all.";
    let operator = |start: fn(&str, &str) -> Operator, has_inputs: bool| {
        let mode = "What to add: `constant`, `edge`, `reflect` or `wrap`.";
        start("Pad", "Adds or removes elements at the ends of each axis.")
            .input(Port::new("data").doc("A tensor of any type."))
            .output(Port::new("output").doc("The result, with the same rank."))
            .attr(Attr::new::<String>("mode").doc(mode).default("constant"))
            .infer(move |node| infer(node, &Pad::new(node, has_inputs)?))
            .cpu(move |node| Pad::new(node, has_inputs))
    };
    // ONNX Runtime takes a matrix of one row for `pads` too.
    let with_inputs = |start| {
        (operator(start, true).input(list_port("pads", pads).rank(1).rank(2)))
            .input(Port::new("constant_value").doc(value).optional())
            .example(Example::new().input([7, 8]).input([1_i64, 2]).output([0, 7, 8, 0, 0]))
    };
    [
        (operator(onnx, false).opsets(2..INPUTS_SINCE))
            .attr(Attr::new::<Vec<i64>>("pads").doc(pads))
            .attr(Attr::new::<f64>("value").doc(value).default(0.0)),
        with_inputs(onnx).opsets(INPUTS_SINCE..AXES_SINCE),
        (with_inputs(onnx).opsets(AXES_SINCE..))
            .input(list_port("axes", axes).types(INDICES).optional()),
        with_inputs(microsoft),
    ]
}

fn infer(node: &Node<'_>, pad: &Pad) -> Result<()> {
    let data = node.input(0)?;
    let dtype = agree([0, 2].into_iter().filter_map(|index| node.input(index).ok()?.dtype()))?;
    check_scalar(node, 2, "constant_value")?;
    let (pads, axes) = (pad.pads.infer(node)?, AXES.infer(node)?);
    let shape = data.shape().map(|data| match margins(data.len(), &pads, &axes)? {
        Some(margins) => pad.shape(data, &margins),
        None => shape::unknown(data.len()),
    });
    node.infer_output(0, dtype, shape.transpose()?.as_deref())
}

/// What is added before and after each axis, if that is known.
fn margins(rank: usize, pads: &List, axes: &List) -> Result<Option<PerAxis<[i64; 2]>>> {
    let Some((pads, axes)) = pads.items().zip(axes.axes(rank)?) else { return Ok(None) };
    ensure!(pads.len() == 2 * axes.len(), "`pads` is {pads:?}, for {} axes", axes.len());
    let mut margins: PerAxis<_> = smallvec![[0; 2]; rank];
    for (index, &axis) in axes.iter().enumerate() {
        margins[axis] = [pads[index], pads[axes.len() + index]];
    }
    Ok(Some(margins))
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Constant,
    Edge,
    Reflect,
    Wrap,
}

struct Pad {
    mode: Mode,
    pads: ListSource,
    value: f64,
}

impl Pad {
    fn new(node: &Node<'_>, has_inputs: bool) -> Result<Self> {
        use Mode::*;
        let modes = [("constant", Constant), ("edge", Edge), ("reflect", Reflect), ("wrap", Wrap)];
        let (pads, value) = match has_inputs {
            true => (ListSource::Input(1), 0.0),
            false => (ListSource::Fixed(List::attribute(node, "pads")?), node.attr("value")?),
        };
        Ok(Self { mode: choice(node, "mode", &modes)?, pads, value })
    }

    fn shape(&self, data: &[Dim], margins: &[[i64; 2]]) -> Result<Dims> {
        let padded = |(&dim, &margins): (&Dim, &[i64; 2])| {
            let Some(size) = dim.size() else {
                return Ok(if margins == [0; 2] { dim } else { Dim::UNKNOWN });
            };
            let refuse = |why| Error::invalid(format!("cannot pad {size} by {margins:?}: {why}"));
            let padded = size as i128 + i128::from(margins[0]) + i128::from(margins[1]);
            if padded > 0 && kept(size, margins) <= 0 && self.mode != Mode::Constant {
                return Err(refuse("there is no element to repeat"));
            }
            let padded = isize::try_from(padded).ok().and_then(|size| usize::try_from(size).ok());
            padded.map(Dim::from).ok_or_else(|| refuse("that is no size"))
        };
        let shape = data.iter().zip(margins).map(padded).collect::<Result<Dims>>()?;
        shape::count(&shape).map(|_| shape)
    }

    /// The index in the input for one in the output. Removing comes before adding.
    fn source(&self, size: usize, margins @ [before, _]: [i64; 2], index: usize) -> Option<usize> {
        let (len, index) = (kept(size, margins), index as i128 - i128::from(before.max(0)));
        let index = match self.mode {
            _ if (0..len).contains(&index) => index,
            Mode::Constant => return None,
            Mode::Edge => index.clamp(0, len - 1),
            Mode::Reflect => len - 1 - (index.rem_euclid((2 * len - 2).max(1)) - (len - 1)).abs(),
            Mode::Wrap => index.rem_euclid(len),
        };
        Some((index - i128::from(before.min(0))) as usize)
    }
}

/// The size that negative margins leave.
fn kept(size: usize, [before, after]: [i64; 2]) -> i128 {
    size as i128 + i128::from(before.min(0)) + i128::from(after.min(0))
}

impl Kernel for Pad {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (data, pads, axes) = (call.shape(0)?, self.pads.read(call)?, AXES.read(call)?);
        let margins = margins(data.len(), &pads, &axes)?.unwrap_or_default();
        let shape = shape::sizes(&self.shape(&shape::dims(data), &margins)?)?;
        let filler = match call.has_input(2) {
            true => shape::check_single(&shape::dims(call.shape(2)?), "constant_value")
                .map(|()| Filler::Input(2))?,
            false => Filler::Number(self.value),
        };
        remap(call, &shape, filler, &|axis, index| self.source(data[axis], margins[axis], index))
    }
}
