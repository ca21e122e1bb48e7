//! `GlobalAveragePool`, `GlobalMaxPool` and `GlobalLpPool`, which reduce the spatial axes.

use opweave_plugin::{Call, Dim, Operator, Port, Result, ensure};

use super::fold::{Fold, Groups};
use super::folds::{Max, Mean};
use super::norm::Norm;
use super::reduction::{launch, reduce};
use crate::support::cpu::Cpu;
use crate::support::number::{FLOATS, Number};
use crate::support::shape::{self, AxisSet, Dims, Sizes};
use crate::support::wide::{self, with_float};
use crate::support::{gpu, onnx};

pub(super) fn operators() -> [Operator; 3] {
    [
        declare::<Mean>("GlobalAveragePool", "ReduceMean", "Takes the mean of each channel."),
        declare::<Max>(
            "GlobalMaxPool",
            "ReduceMax",
            "Takes the greatest element of each channel. NaN wins.",
        ),
        ports("GlobalLpPool", "Takes the p-norm of each channel.").opsets(2..).attr(Norm::attr()).cpu(|node| {
            let norm = Norm::new(node)?;
            Ok(move |call: &Call<'_>| with_float!(call.dtype(0)?, T => measure::<T>(call, norm)))
        }),
    ]
}

fn ports(name: &str, doc: &str) -> Operator {
    onnx(name, doc)
        .input(Port::new("X").doc("A batch, channels and spatial axes.").types(FLOATS))
        .output(Port::new("Y").doc("The result, whose spatial axes have size 1.").types(FLOATS))
        .infer(|node| {
            let x = node.input(0)?;
            node.infer_output(0, x.dtype(), x.shape().map(pooled).transpose()?.as_deref())
        })
}

fn declare<F: Fold>(name: &str, reduction: &'static str, doc: &str) -> Operator {
    ports(name, doc).cpu(|_| Ok(run::<F>)).cuda(move |node| {
        gpu::require_floats(node, 1)?;
        Ok(move |call: &Call<'_>| {
            let (shape, groups) = plan(call)?;
            launch(call, reduction, &shape, &groups)
        })
    })
}

fn pooled(x: &[Dim]) -> Result<Dims> {
    ensure!(x.len() >= 2, "{x:?} is not a batch, channels and spatial axes");
    Ok(x.iter().enumerate().map(|(axis, &dim)| if axis < 2 { dim } else { 1.into() }).collect())
}

fn plan(call: &Call<'_>) -> Result<(Sizes, Groups)> {
    let x = call.shape(0)?;
    Ok((shape::sizes(&pooled(&shape::dims(x))?)?, Groups::new(x, AxisSet::starting_at(2))))
}

fn run<F: Fold>(call: &Call<'_>) -> Result<()> {
    let (shape, groups) = plan(call)?;
    reduce::<F>(call, &shape, &groups)
}

fn measure<T: Number>(call: &Call<'_>, norm: Norm) -> Result<()> {
    let (x, (shape, groups)) = (wide::input::<T>(call, 0)?, plan(call)?);
    let len = groups.reduced.len();
    wide::output(call, &shape, |out| {
        Cpu::of(call).split(out, 1, len.saturating_mul(16), &|start, out| {
            for (channel, out) in (start..).zip(out) {
                let powers = x[channel * len..][..len].iter().map(|x| norm.power(x.cast::<f64>()));
                *out = T::from_f64(norm.root(powers.fold(0.0, |sum, power| sum + power)));
            }
            Ok(())
        })
    })
}
