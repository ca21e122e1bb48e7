//! The gates that `com.microsoft` puts around `LinearAttention`: `LinearAttentionGate`,
//! `GatedRMSNorm` and `GatedAdd`.

use opweave_plugin::{
    Attr, Call, DType, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use crate::fused::function;
use crate::support::cpu::Cpu;
use crate::support::inputs::{ANY, Inputs, refuse_if, sample};
use crate::support::staged::{SINGLES, Staged, add};
use crate::support::{choice, infer_like_input, microsoft, shape, wide};
use crate::transformer::normalise::Norm;

pub(super) fn operators() -> [Operator; 3] {
    let port = |name, doc| Port::new(name).doc(doc).types(SINGLES);
    let heads = |name, doc| Port::new(name).doc(doc).types(&[DType::F32]).rank(1);
    let example =
        |shapes: [&[usize]; 3]| shapes.map(sample).into_iter().fold(Example::new(), Example::input);
    let activation = "`sigmoid`, or `silu` or `swish`, which are the same.";
    [
        microsoft("LinearAttentionGate", "Computes the `decay` and `beta` of `LinearAttention`.")
            .input(port("a", "A batch, tokens and heads."))
            .input(heads("dt_bias", "What to add to each head."))
            .input(heads("decay_scale", "A factor for each head."))
            .input(port("b", "The same as `a`, for `beta`.").optional())
            .output(port("decay", "`decay_scale` · softplus(`a` + `dt_bias`)."))
            .output(port("beta", "The logistic function of `b`.").optional())
            .example(example([&[1, 2, 3], &[3], &[3]]))
            .infer(|node| {
                check_rates(Inputs::Node(node), node.num_outputs())?;
                let a = node.input(0)?;
                (0..node.num_outputs())
                    .try_for_each(|index| node.infer_output(index, a.dtype(), a.shape()))
            })
            .cpu(rates),
        microsoft(
            "GatedRMSNorm",
            "Divides each head by its root mean square, scales, and multiplies by a gate.",
        )
        .input(port("X", "A tensor whose last axis has one or more heads."))
        .input(port("scale", "A factor for each element of a head.").rank(1))
        .input(port("gate", "What to activate, in the same shape."))
        .output(port("Y", "The result, in the same type and shape."))
        .attr(Attr::new::<String>("activation").doc(activation).default("silu"))
        .attr(Attr::new::<f64>("epsilon").doc("What is added under the root.").default(1e-5_f32))
        .example(example([&[2, 4], &[2], &[2, 4]]))
        .infer(|node| check_norm(Inputs::Node(node)).and_then(|()| infer_like_input(node)))
        .cpu(gated_norm),
        microsoft("GatedAdd", "Computes X + Y · `gate`.")
            .input(port("X", "Rows along the last axis."))
            .input(port("Y", "The same shape."))
            .input(port("gate", "A factor for each row, with a last axis of size 1."))
            .input(port("gate_weight", "Not supported.").optional())
            .output(port("output", "The result, in the same type and shape."))
            .example(example([&[2, 3], &[2, 3], &[2, 1]]))
            .infer(|node| check_sum(Inputs::Node(node)).and_then(|()| infer_like_input(node)))
            .cpu(|_| Ok(gated_sum)),
    ]
}

/// Checks that an input has the first one's type and shape, with `last` as its last axis if given.
fn check_like(inputs: Inputs<'_>, index: usize, name: &str, last: Option<usize>) -> Result<()> {
    inputs.dtype(&[0, index])?;
    let Some(mut expected) = inputs.shape(0) else { return Ok(()) };
    ensure!(!expected.is_empty(), "the first input must not have rank 0");
    expected.last_mut().into_iter().zip(last).for_each(|(dim, last)| *dim = last.into());
    let found = inputs.shape(index).unwrap_or_else(|| expected.clone());
    ensure!(shape::agree(&found, &expected), "`{name}` is {found:?}, but must be {expected:?}");
    Ok(())
}

fn columns(inputs: Inputs<'_>) -> Dim {
    inputs.shape(0).and_then(|shape| shape.last().copied()).unwrap_or(ANY)
}

fn check_rates(inputs: Inputs<'_>, outputs: usize) -> Result<()> {
    ensure!(outputs < 2 || inputs.has(3), "`beta` needs `b`");
    inputs.fit(2, "decay_scale", inputs.fit(1, "dt_bias", [columns(inputs)])?)?;
    check_like(inputs, 3, "b", None)
}

fn rates(_: &Node<'_>) -> Result<impl Kernel + use<>> {
    let (softplus, sigmoid) = (function::named("Softplus", &[])?, function::named("Sigmoid", &[])?);
    Ok(move |call: &Call<'_>| {
        check_rates(Inputs::Call(call), call.num_outputs())?;
        let (level, shape) = (Cpu::of(call).level, call.shape(0)?);
        if call.num_outputs() > 1 {
            let beta = Staged::new(call, 1, call.dtype(0)?, &shape::dims(shape))?;
            sigmoid(level, Some(wide::input(call, 3)?), beta.data);
            beta.finish(call)?;
        }
        wide::output::<f32>(call, shape, |out| {
            let (bias, factors) = (wide::input(call, 1)?, wide::input::<f32>(call, 2)?);
            out.copy_from_slice(wide::input(call, 0)?);
            out.chunks_exact_mut(bias.len()).for_each(|row| add(row, bias));
            softplus(level, None, out);
            out.iter_mut().zip(factors.iter().cycle()).for_each(|(x, factor)| *x *= factor);
            Ok(())
        })
    })
}

fn check_norm(inputs: Inputs<'_>) -> Result<()> {
    let (all, [len]) = (columns(inputs), inputs.fit(1, "scale", [ANY])?);
    let divides =
        all.size().zip(len.size()).is_none_or(|(all, len)| all.checked_rem(len) == Some(0));
    ensure!(divides, "the input's {all:?} columns do not divide into heads of {len:?}");
    check_like(inputs, 2, "gate", None)
}

fn gated_norm(node: &Node<'_>) -> Result<impl Kernel + use<>> {
    let name = choice(
        node,
        "activation",
        &[("silu", "Swish"), ("swish", "Swish"), ("sigmoid", "Sigmoid")],
    )?;
    let (activation, epsilon) = (function::named(name, &[])?, node.attr("epsilon")?);
    Ok(move |call: &Call<'_>| {
        check_norm(Inputs::Call(call))?;
        wide::output::<f32>(call, call.shape(0)?, |out| {
            let (cpu, x, scale) = (Cpu::of(call), wide::input(call, 0)?, wide::input(call, 1)?);
            let norm = Norm { len: scale.len(), epsilon, is_centred: false };
            norm.apply(
                cpu,
                norm.measure(cpu, x.len() / norm.len, x)?,
                Some(x),
                (scale, None),
                out,
            )?;
            let gates = call.scratch(x.len())?;
            activation(cpu.level, Some(wide::input(call, 2)?), gates);
            out.iter_mut().zip(gates).for_each(|(x, gate)| *x *= *gate);
            Ok(())
        })
    })
}

fn check_sum(inputs: Inputs<'_>) -> Result<()> {
    refuse_if(inputs.has(3), "`gate_weight`")?;
    check_like(inputs, 1, "Y", None).and_then(|()| check_like(inputs, 2, "gate", Some(1)))
}

fn gated_sum(call: &Call<'_>) -> Result<()> {
    check_sum(Inputs::Call(call))?;
    wide::output::<f32>(call, call.shape(0)?, |out| {
        let (y, gates) = (wide::input::<f32>(call, 1)?, wide::input::<f32>(call, 2)?);
        let len = out.len() / gates.len();
        out.copy_from_slice(wide::input(call, 0)?);
        for ((row, y), gate) in out.chunks_exact_mut(len).zip(y.chunks_exact(len)).zip(gates) {
            row.iter_mut().zip(y).for_each(|(x, y)| *x += y * gate);
        }
        Ok(())
    })
}
