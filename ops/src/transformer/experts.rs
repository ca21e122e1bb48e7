//! `MoE`.

use opweave_plugin::{Attr, Call, Dim, Example, Kernel, Node, Operator, Result, ensure};

use super::port;
use crate::fused::epilogue::Activation;
use crate::fused::function;
use crate::linalg::product::Pass;
use crate::linalg::stack::Stack;
use crate::reduce::normalise;
use crate::simd::Level;
use crate::support::cpu::Cpu;
use crate::support::inputs::{ANY, Inputs, positive, refuse_if, sample, sizes, times};
use crate::support::staged::add;
use crate::support::{choice, infer_like_input, microsoft, shape, shared_type, wide};

const ROUTER: usize = 1;
/// The weights of the two layers. Each is followed by its bias.
const LAYERS: [usize; 2] = [2, 4];
const THIRD_LAYER: usize = 6;

pub(super) fn operator() -> Operator {
    let doc = "Sends each token through the `k` experts that suit it best, \
               and adds up their weighted results.";
    let flag = |name, doc| Attr::new::<bool>(name).doc(doc).default(false);
    let number = |name, doc, default: f32| Attr::new::<f32>(name).doc(doc).default(default);
    let activation = "`relu`, `gelu`, `silu`, `identity` or `swiglu`.";
    let example =
        Example::new().input(sample(&[3, 2])).input(sample(&[3, 2])).input(sample(&[2, 3, 2]));
    microsoft("MoE", doc)
        .costly()
        .input(port("input", "Tokens, perhaps in a batch, and features.").rank(2).rank(3))
        .input(port("router_probs", "Each token's logit for each expert.").rank(2))
        .input(port("fc1_experts_weights", "Experts, units and features.").rank(3))
        .input(port("fc1_experts_bias", "Experts and units.").rank(2).optional())
        .input(port("fc2_experts_weights", "Experts, features and activated units.").rank(3))
        .input(port("fc2_experts_bias", "Experts and features.").rank(2).optional())
        .input(port("fc3_experts_weights", "Not supported.").optional())
        .input(port("fc3_experts_bias", "Not supported.").optional())
        .output(port("output", "The result, in the input's type and shape."))
        .attr(Attr::new::<i64>("k").doc("How many experts each token gets.").default(1))
        .attr(flag("normalize_routing_weights", "Whether their weights add up to 1."))
        .attr(Attr::new::<String>("activation_type").doc(activation).default("relu"))
        .attr(number("activation_alpha", "The factor inside SwiGLU's logistic function.", 1.0))
        .attr(number("activation_beta", "What SwiGLU adds to its linear part.", 0.0))
        .attr(Attr::new::<Option<f32>>("swiglu_limit").doc("What SwiGLU clips its inputs to."))
        .attr(
            Attr::new::<i64>("swiglu_fusion")
                .doc("SwiGLU needs 1: gates alternate with linear units.")
                .default(0),
        )
        .attr(flag("swiglu_limit_after_activation", "Not supported."))
        .attr(flag("use_sparse_mixer", "Not supported."))
        .example(example.omit_input().input(sample(&[2, 2, 3])))
        .infer(|node| {
            Mixture::new(node)?.check(Inputs::Node(node)).and_then(|_| infer_like_input(node))
        })
        .cpu(|node| {
            let stack = |input| Stack::new(node, input, Stack::WHOLE);
            Ok(Experts {
                mixture: Mixture::new(node)?,
                layers: [stack(LAYERS[0])?, stack(LAYERS[1])?],
            })
        })
}

/// The attributes.
struct Mixture {
    chosen: usize,
    normalises: bool,
    activation: Option<Activation>,
    /// For SwiGLU: the limit, and what is added to the linear part.
    gated: Option<[f32; 2]>,
}

impl Mixture {
    fn new(node: &Node<'_>) -> Result<Self> {
        refuse_if(node.has_input(THIRD_LAYER), "a third layer")?;
        for name in ["swiglu_limit_after_activation", "use_sparse_mixer"] {
            refuse_if(node.attr(name)?, &format!("`{name}`"))?;
        }
        let options = [
            ("relu", "Relu"),
            ("gelu", "TanhGelu"),
            ("silu", "Swish"),
            ("identity", ""),
            ("swiglu", "SwiGLU"),
        ];
        let (activation, gated) = match choice(node, "activation_type", &options)? {
            "" => (None, None),
            "SwiGLU" => {
                refuse_if(
                    node.attr::<i64>("swiglu_fusion")? != 1,
                    "a `swiglu_fusion` other than 1",
                )?;
                let limit = node.attr::<Option<f32>>("swiglu_limit")?.unwrap_or(f32::INFINITY);
                let swish = function::named("Swish", &[node.attr("activation_alpha")?])?;
                (Some(swish), Some([limit, node.attr("activation_beta")?]))
            }
            name => (Some(function::named(name, &[])?), None),
        };
        Ok(Self {
            chosen: positive(node, "k")?,
            normalises: node.attr("normalize_routing_weights")?,
            activation,
            gated,
        })
    }

    /// Checks the inputs, and tells the experts, the features, and the units before and after the
    /// activation.
    fn check(&self, inputs: Inputs<'_>) -> Result<[Dim; 4]> {
        let [tokens, features] = match inputs.shape(0).as_deref() {
            Some(&[ref tokens @ .., features]) => [shape::product(tokens)?, features],
            _ => [ANY; 2],
        };
        let [_, experts] = inputs.fit(ROUTER, "router_probs", [tokens, ANY])?;
        let [experts, features, active] =
            inputs.fit(LAYERS[1], "fc2_experts_weights", [experts, features, ANY])?;
        let units = times(active, 1 + usize::from(self.gated.is_some()))?;
        inputs.fit(LAYERS[0], "fc1_experts_weights", [experts, units, features])?;
        inputs.fit(LAYERS[0] + 1, "fc1_experts_bias", [experts, units])?;
        inputs.fit(LAYERS[1] + 1, "fc2_experts_bias", [experts, features])?;
        let fits = experts.size().is_none_or(|experts| self.chosen <= experts);
        ensure!(fits, "cannot choose {} of {experts:?} experts", self.chosen);
        Ok([experts, features, units, active])
    }

    /// Turns a token's logits into weights, or into -1 for the experts that it does not get.
    fn route(&self, level: Level, weights: &mut [f32], order: &mut [u64]) {
        normalise::vectorised::<false>(level, weights, weights.len(), 1);
        (0..).zip(&mut *order).for_each(|(expert, to)| *to = expert);
        let weight = |expert: &u64| weights[*expert as usize];
        order.select_nth_unstable_by(self.chosen - 1, |a, b| {
            weight(b).total_cmp(&weight(a)).then(b.cmp(a))
        });
        let (chosen, rest) = order.split_at(self.chosen);
        let total = if self.normalises { chosen.iter().map(weight).sum() } else { 1.0 };
        chosen.iter().for_each(|&expert| weights[expert as usize] /= total);
        rest.iter().for_each(|&expert| weights[expert as usize] = -1.0);
    }

    fn activate(&self, level: Level, units: &[f32], out: &mut [f32]) {
        let pairs = units.as_chunks::<2>().0;
        match self.gated {
            Some([limit, _]) => {
                out.iter_mut().zip(pairs).for_each(|(to, [gate, _])| *to = gate.min(limit))
            }
            None => out.copy_from_slice(units),
        }
        self.activation.iter().for_each(|activation| activation(level, None, out));
        if let Some([limit, beta]) = self.gated {
            out.iter_mut()
                .zip(pairs)
                .for_each(|(to, [_, x])| *to *= x.max(-limit).min(limit) + beta);
        }
    }
}

struct Experts {
    mixture: Mixture,
    layers: [Stack; 2],
}

impl Kernel for Experts {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, dims) = (Cpu::of(call), self.mixture.check(Inputs::Call(call))?);
        shared_type(call)?;
        wide::output::<f32>(call, call.shape(0)?, |out| {
            let [experts, features, units, active] = sizes(dims)?;
            let (x, tokens) = (wide::input::<f32>(call, 0)?, out.len() / features);
            let (weights, order) = (call.scratch(tokens * experts)?, call.scratch(experts)?);
            wide::read(call.input(ROUTER)?, weights)?;
            weights
                .chunks_exact_mut(experts)
                .for_each(|row| self.mixture.route(cpu.level, row, order));

            let panels = [self.layers[0].panels(call)?, self.layers[1].panels(call)?];
            let biases =
                [wide::optional(call, LAYERS[0] + 1)?, wide::optional(call, LAYERS[1] + 1)?];
            let layer = |index: usize, expert: usize, width: usize, x: &[f32], out: &mut [f32]| {
                panels[index].multiply(cpu, [expert, 0], Pass::Once, x, out)?;
                let bias = biases[index].map_or(&[][..], |all| &all[expert * width..]);
                out.chunks_exact_mut(width.max(1)).for_each(|row| add(row, bias));
                cpu.core().check()
            };
            let room = |width: usize| call.scratch::<f32>(tokens.saturating_mul(width));
            let (rows, sums, activated) = (room(features)?, room(units)?, room(active)?);
            out.fill(0.0);
            for expert in 0..experts {
                let all = weights[expert..].iter().step_by(experts).enumerate();
                let own = all.filter(|(_, weight)| **weight != -1.0);
                let count = own.clone().count();
                let (rows, sums, activated) = (
                    &mut rows[..count * features],
                    &mut sums[..count * units],
                    &mut activated[..count * active],
                );
                for ((token, _), row) in own.clone().zip(rows.chunks_exact_mut(features)) {
                    row.copy_from_slice(&x[token * features..][..features]);
                }
                layer(0, expert, units, rows, sums)?;
                self.mixture.activate(cpu.level, sums, activated);
                layer(1, expert, features, activated, rows)?;
                for ((token, weight), row) in own.zip(rows.chunks_exact(features)) {
                    out[token * features..]
                        .iter_mut()
                        .zip(row)
                        .for_each(|(to, x)| *to += weight * x);
                }
            }
            Ok(())
        })
    }
}
