//! `ScatterND`, and the changes that it shares with `ScatterElements`.

use opweave_plugin::{Attr, Call, Dim, Node, Operator, Port, Result, ensure};

use super::Movement;
use super::gather::Picks;
use super::gather_nd::{slices, slices_shape, tuples_port};
use super::strided::Item;
use crate::support::cpu::Cpu;
use crate::support::number::Number;
use crate::support::wide::{self, with_wide};
use crate::support::{agree, choice, known_shape, onnx, shape};

pub(super) const REDUCTION_SINCE: i64 = 16;

pub(super) fn operators() -> [Operator; 2] {
    let operator = || {
        onnx("ScatterND", "Changes the slices that tuples of indices name, in their order.")
            .input(Port::new("data").doc("A tensor of any type."))
            .input(tuples_port())
            .input(Port::new("updates").doc("A slice for each tuple."))
            .output(Port::new("output").doc("The changed `data`.").reuses_input())
            .infer(infer)
            .cpu(|node| {
                let reduction = Reduction::of(node)?;
                Ok(move |call: &Call<'_>| run(call, reduction))
            })
    };
    [
        operator().opsets(11..REDUCTION_SINCE),
        operator().opsets(REDUCTION_SINCE..).attr(Reduction::attr()),
    ]
}

fn check([data, indices, updates]: [&[Dim]; 3]) -> Result<()> {
    let Some(slices) = slices_shape(data, indices, 0)? else { return Ok(()) };
    ensure!(shape::agree(&slices, updates), "`updates` is {updates:?}, not {slices:?}");
    Ok(())
}

fn infer(node: &Node<'_>) -> Result<()> {
    if let [Some(data), Some(indices), Some(updates)] = [0, 1, 2].map(|i| known_shape(node, i)) {
        check([data, indices, updates])?;
    }
    let dtype = agree([node.input(0)?.dtype(), node.input(2)?.dtype()].into_iter().flatten())?;
    node.infer_output(0, dtype, known_shape(node, 0))
}

#[derive(Clone, Copy)]
pub(super) enum Reduction {
    Add,
    Mul,
    Max,
    Min,
}

impl Reduction {
    pub(super) fn attr() -> Attr {
        let doc = "`none` replaces what is there. `add`, `mul`, `max` and `min` combine it.";
        Attr::new::<String>("reduction").doc(doc).default("none")
    }

    pub(super) fn of(node: &Node<'_>) -> Result<Option<Self>> {
        let [add, mul, max, min] = [Self::Add, Self::Mul, Self::Max, Self::Min].map(Some);
        let options = [("none", None), ("add", add), ("mul", mul), ("max", max), ("min", min)];
        match node.opset() {
            ..REDUCTION_SINCE => Ok(None),
            _ => choice(node, "reduction", &options),
        }
    }
}

fn run(call: &Call<'_>, reduction: Option<Reduction>) -> Result<()> {
    let shapes = [call.shape(0)?, call.shape(1)?, call.shape(2)?];
    check(shapes.map(shape::dims).each_ref().map(|shape| &shape[..]))?;
    scatter(call, slices(call, 0)?, reduction)
}

/// Sets the output to the first input, with these of its slices changed by those of the third.
pub(super) fn scatter(
    call: &Call<'_>,
    slices: Picks<'_, i64>,
    reduction: Option<Reduction>,
) -> Result<()> {
    agree([call.dtype(0)?, call.dtype(2)?].into_iter())?;
    let scatter = Scatter(slices);
    match reduction {
        None => scatter.set(call, &[0, 2], 0, call.shape(0)?),
        Some(reduction) => with_wide!(call.dtype(0)?, T => scatter.reduce::<T>(call, reduction)),
    }
}

struct Scatter<'a>(Picks<'a, i64>);

impl Scatter<'_> {
    /// Calls `change` with each named slice of `out`, which is not empty, and its update.
    fn each<T>(&self, updates: &[T], out: &mut [T], change: impl Fn(&mut [T], &[T])) {
        let Picks { indices, width, .. } = self.0;
        for (&slice, update) in indices.iter().zip(updates.chunks_exact(width)) {
            change(&mut out[slice as usize * width..][..width], update);
        }
    }

    fn reduce<T: Number>(&self, call: &Call<'_>, reduction: Reduction) -> Result<()> {
        let combine = match reduction {
            Reduction::Add => T::add,
            Reduction::Mul => T::mul,
            Reduction::Max => T::greater,
            Reduction::Min => T::lesser,
        };
        wide::update(call, |data, out| {
            data.inspect(|data| out.copy_from_slice(data));
            self.each(wide::input(call, 2)?, out, |slice, update| {
                slice.iter_mut().zip(update).for_each(|(x, &update)| *x = combine(*x, update));
            });
            Ok(())
        })
    }
}

impl Movement for Scatter<'_> {
    fn fill<T: Item>(&self, _: Cpu<'_>, inputs: &[&[T]], out: &mut [T]) -> Result<()> {
        out.copy_from_slice(inputs[0]);
        self.each(inputs[1], out, <[T]>::copy_from_slice);
        Ok(())
    }
}
