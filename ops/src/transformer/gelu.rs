//! `com.microsoft`'s forms of GELU.

use opweave_plugin::{Attr, Call, Example, Kernel, Node, Operator, Result, ensure};

use super::port;
use crate::fused::epilogue::Activation;
use crate::fused::function;
use crate::support::cpu::Cpu;
use crate::support::inputs::{Inputs, sample};
use crate::support::staged::add;
use crate::support::{infer_like_input, microsoft, wide};

pub(super) fn operators() -> [Operator; 4] {
    let declare = |name, doc, [x, y]: [&'static str; 2]| {
        microsoft(name, doc)
            .input(port(x, "A tensor of any shape."))
            .output(port(y, "The result, in the same type and shape.").reuses_input())
            .infer(|node| check(Inputs::Node(node)).and_then(|()| infer_like_input(node)))
    };
    let bias = |name| port(name, "What to add along the last axis first.").rank(1);
    let example = || Example::new().input(sample(&[2, 3])).input(sample(&[3]));
    let kernel = |name: &'static str| move |_: &Node<'_>| function::named(name, &[]).map(Biased);
    [
        declare("Gelu", "Computes what the standard's `Gelu` does.", ["X", "Y"])
            .cpu(kernel("Gelu")),
        declare("BiasGelu", "Adds a bias, and applies `Gelu`.", ["A", "C"])
            .input(bias("B"))
            .example(example())
            .cpu(kernel("Gelu")),
        declare(
            "FastGelu",
            "Adds a bias, and applies the `tanh` approximation of `Gelu`.",
            ["X", "Y"],
        )
        .input(bias("bias").optional())
        .example(example())
        .cpu(kernel("TanhGelu")),
        declare(
            "QuickGelu",
            "Multiplies each element x by the logistic function of `alpha` · x.",
            ["X", "Y"],
        )
        .attr(Attr::new::<f32>("alpha").doc("See the formula.").default(1.702_f32))
        .cpu(|node| function::named("Swish", &[node.attr("alpha")?]).map(Biased)),
    ]
}

fn check(inputs: Inputs<'_>) -> Result<()> {
    inputs.dtype(&[0, 1])?;
    if let Some(x) = inputs.shape(0).filter(|_| inputs.has(1)) {
        ensure!(!x.is_empty(), "an input of rank 0 cannot have a bias");
        inputs.fit(1, "bias", [x[x.len() - 1]])?;
    }
    Ok(())
}

struct Biased(Activation);

impl Kernel for Biased {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        check(Inputs::Call(call))?;
        let (cpu, bias) = (Cpu::of(call), wide::optional::<f32>(call, 1)?);
        let level = cpu.level;
        wide::update::<f32>(call, |input, out| {
            cpu.split(out, bias.map_or(16, <[f32]>::len), 3, &|start, out| {
                let input = input.map(|input| &input[start..][..out.len()]);
                let Some(bias) = bias else {
                    self.0(level, input, out);
                    return Ok(());
                };
                for (index, row) in out.chunks_exact_mut(bias.len()).enumerate() {
                    input.inspect(|input| {
                        row.copy_from_slice(&input[index * bias.len()..][..bias.len()])
                    });
                    add(row, bias);
                    self.0(level, None, row);
                }
                Ok(())
            })
        })
    }
}
