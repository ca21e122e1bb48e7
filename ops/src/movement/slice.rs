//! `Slice`, and `DynamicSlice`, which was the first version with inputs for its lists.

use opweave_plugin::{Attr, Call, Dim, Kernel, Node, Operator, Port, Result, ensure};

use super::strided::{Deliver, Strided};
use super::{Movement, cuda};
use crate::support::list::{INDICES, List, ListSource, list_port};
use crate::support::onnx;
use crate::support::shape::{self, AxisSet, Dims, PerAxis};
use crate::support::walk::{Axis, Walk};

const INPUTS_SINCE: i64 = 10;

pub(super) fn operators() -> [Operator; 3] {
    let starts = "The first index on each axis. A negative one counts from the end.";
    let ends = "The index before which to stop on each axis. It may lie outside the axis.";
    let axes = "The axes to cut. Without it, they are the first ones.";
    let steps = "The step on each axis, which may be negative. Without it, each is 1.";
    let operator = |name, has_inputs: bool| {
        let new = move |node: &Node<'_>| Slice::new(node, has_inputs);
        onnx(name, "Takes evenly spaced indices along some axes.")
            .input(Port::new("data").doc("A tensor of any type.").copied())
            .output(Port::new("output").doc("The chosen elements, with the same rank."))
            .infer(move |node| infer(node, &new(node)?))
            .cpu(move |node| {
                Ok(new(node)?.kernel(|source, call, _, shape| source.apply(call, 1, shape)))
            })
            .cuda(move |node| Ok(new(node)?.kernel(cuda::deliver(node)?)))
    };
    let port = |name, doc| list_port(name, doc).types(INDICES).rank(1);
    let with_inputs = |name| {
        operator(name, true)
            .input(port("starts", starts))
            .input(port("ends", ends))
            .input(port("axes", axes).optional())
    };
    [
        (operator("Slice", false).opsets(..INPUTS_SINCE))
            .attr(Attr::new::<Vec<i64>>("starts").doc(starts))
            .attr(Attr::new::<Vec<i64>>("ends").doc(ends))
            .attr(Attr::new::<Option<Vec<i64>>>("axes").doc(axes)),
        with_inputs("Slice").opsets(INPUTS_SINCE..).input(port("steps", steps).optional()),
        with_inputs("DynamicSlice").opsets(..INPUTS_SINCE),
    ]
}

fn infer(node: &Node<'_>, slice: &Slice) -> Result<()> {
    let data = node.input(0)?;
    let lists = slice.lists(|source| source.infer(node))?;
    let shape = data.shape().map(|shape| lists.cuts(shape)).transpose()?;
    let shape: Option<Dims> = shape.map(|cuts| cuts.iter().map(|cut| cut.len).collect());
    node.infer_output(0, data.dtype(), shape.as_deref())
}

/// The sources of `starts`, `ends`, `axes` and `steps`.
struct Slice([ListSource; 4]);

impl Slice {
    fn new(node: &Node<'_>, has_inputs: bool) -> Result<Self> {
        let source = |name, index| match has_inputs {
            true => Ok(ListSource::Input(index)),
            false => List::attribute(node, name).map(ListSource::Fixed),
        };
        Ok(Self([
            source("starts", 1)?,
            source("ends", 2)?,
            source("axes", 3)?,
            ListSource::Input(4),
        ]))
    }

    fn lists(&self, get: impl Fn(&ListSource) -> Result<List>) -> Result<Lists> {
        let [starts, ends, axes, steps] = self.0.each_ref().map(get);
        Ok(Lists { starts: starts?, ends: ends?, axes: axes?, steps: steps? })
    }

    fn kernel(self, deliver: Deliver) -> impl Kernel {
        move |call: &Call<'_>| self.run(call, deliver)
    }

    fn run(&self, call: &Call<'_>, deliver: Deliver) -> Result<()> {
        let input = call.shape(0)?;
        let cuts = self.lists(|source| source.read(call))?.cuts(&shape::dims(input))?;
        let shape = shape::sizes(&cuts.iter().map(|cut| cut.len).collect::<Dims>())?;
        let (mut first, mut axes) = (0_usize, PerAxis::new());
        for ((cut, &size), stride) in cuts.iter().zip(&shape).zip(shape::strides(input)) {
            first = first.wrapping_add(stride.wrapping_mul(cut.first));
            axes.push(Axis { size, steps: [stride.wrapping_mul(cut.step as usize)] });
        }
        deliver(&Strided { first, walk: Walk::new(axes) }, call, 0, &shape)
    }
}

struct Lists {
    starts: List,
    ends: List,
    axes: List,
    steps: List,
}

impl Lists {
    /// What is taken of each axis.
    fn cuts(&self, shape: &[Dim]) -> Result<PerAxis<Cut>> {
        let Self { starts, ends, axes, steps } = self;
        let mut count = starts.len();
        for (name, list) in [("ends", ends), ("axes", axes), ("steps", steps)] {
            if let (Some(len), false) = (list.len(), matches!(list, List::Omitted)) {
                let count = *count.get_or_insert(len);
                ensure!(len == count, "`{name}` has length {len}, but `starts` has {count}");
            }
        }
        let axes: PerAxis<i64> = match (axes, count) {
            (List::Known(axes), _) => axes.clone(),
            (List::Omitted, Some(count)) => (0..count.min(shape.len() + 1) as i64).collect(),
            _ => return Ok(shape.iter().map(|_| Cut::whole(Dim::UNKNOWN)).collect()),
        };
        AxisSet::new(&axes, shape.len())?;

        let mut cuts: PerAxis<_> = shape.iter().copied().map(Cut::whole).collect();
        for (i, &axis) in axes.iter().enumerate() {
            let axis = shape::axis(axis, shape.len())?;
            let item = |list: &List| list.items().map(|items| items[i]);
            let step = if let List::Omitted = steps { Some(1) } else { item(steps) };
            ensure!(step != Some(0), "the step for axis {axis} is 0");
            cuts[axis] = match (shape[axis].size(), item(starts), item(ends), step) {
                (_, Some(0), Some(i64::MAX), Some(1)) => continue,
                (Some(size), Some(start), Some(end), Some(step)) => {
                    Cut::new(size, start, end, step)
                }
                _ => Cut::whole(Dim::UNKNOWN),
            };
        }
        Ok(cuts)
    }
}

/// The indices taken of one axis.
struct Cut {
    first: usize,
    step: i64,
    len: Dim,
}

impl Cut {
    fn whole(len: Dim) -> Self {
        Self { first: 0, step: 1, len }
    }

    fn new(size: usize, start: i64, end: i64, step: i64) -> Self {
        if size == 0 {
            return Self::whole(0.into());
        }
        let size = size as i64;
        // To ONNX Runtime, and so to exporters, these mean the far end in either direction.
        let is_open = step < 0 && (end == i64::MAX || end == i32::MAX.into());
        let end = if is_open { -size - 1 } else { end };
        let [start, end] = [start, end].map(|index| if index < 0 { index + size } else { index });
        let (first, distance) = if step > 0 {
            let first = start.clamp(0, size);
            (first, end.clamp(0, size) - first)
        } else {
            let first = start.clamp(0, size - 1);
            (first, first - end.clamp(-1, size - 1))
        };
        let len = distance.max(0).unsigned_abs().div_ceil(step.unsigned_abs());
        Self { first: first as usize, step, len: (len as usize).into() }
    }
}
