//! `GroupNormalization`.

use opweave_plugin::{Attr, Call, Dim, Example, Kernel, Node, Operator, Port, Result, ensure};

use super::batch::{channels, epsilon};
use super::standardise::{self, Affine};
use crate::simd::dispatch;
use crate::support::cpu::Cpu;
use crate::support::number::{FLOATS, Number};
use crate::support::wide::{self, with_float};
use crate::support::{infer_like_input, known_shape, onnx, run_dims, shape};

const PER_CHANNEL_SINCE: i64 = 21;

pub(super) fn operators() -> [Operator; 2] {
    let operator = |part: &str| {
        let doc = "Standardises each group of channels of each item, then scales and shifts it.";
        let port = |name, doc: &str| Port::new(name).doc(doc).types(FLOATS);
        let groups = "Into how many groups the channels are divided.";
        let example = Example::new().attr("num_groups", 1).input([[1.0_f32], [2.0]]);
        onnx("GroupNormalization", doc)
            .input(port("X", "A batch, channels and any further axes."))
            .input(port("scale", &format!("A factor for each {part}.")).rank(1))
            .input(port("bias", &format!("A bias for each {part}.")).rank(1))
            .output(port("Y", "The result, in the same type and shape.").reuses_input())
            .attr(epsilon())
            .attr(Attr::new::<i64>("num_groups").doc(groups))
            .example(example.input([2.0_f32]).input([3.0_f32]).output([[3.0_f32], [3.0]]))
            .infer(infer)
            .cpu(GroupNorm::new)
    };
    let stash_type = "Makes no difference: statistics are at least as precise as f32.";
    [
        operator("group").opsets(18..PER_CHANNEL_SINCE),
        (operator("channel").opsets(PER_CHANNEL_SINCE..))
            .attr(Attr::new::<i64>("stash_type").doc(stash_type).default(1)),
    ]
}

fn infer(node: &Node<'_>) -> Result<()> {
    if let Some(x) = known_shape(node, 0) {
        GroupNorm::new(node)?.check(x, [known_shape(node, 1), known_shape(node, 2)])?;
    }
    infer_like_input(node)
}

struct GroupNorm {
    groups: usize,
    epsilon: f64,
    is_per_channel: bool,
}

impl GroupNorm {
    fn new(node: &Node<'_>) -> Result<Self> {
        let groups: i64 = node.attr("num_groups")?;
        ensure!(groups > 0, "`num_groups` must be positive, not {groups}");
        let is_per_channel = node.opset() >= PER_CHANNEL_SINCE;
        Ok(Self { groups: groups as usize, epsilon: node.attr("epsilon")?, is_per_channel })
    }

    fn check(&self, x: &[Dim], parameters: [Option<&[Dim]>; 2]) -> Result<()> {
        let groups = self.groups;
        let divides = x.get(1).is_some_and(|channels| channels.size().unwrap_or(0) % groups == 0);
        ensure!(divides, "the channels of {x:?} do not divide into {groups} groups");
        let needed = [if self.is_per_channel { x[1] } else { groups.into() }];
        for found in parameters.into_iter().flatten() {
            ensure!(shape::agree(found, &needed), "a parameter is {found:?}, not {needed:?}");
        }
        Ok(())
    }

    fn normalise<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, (channels, len)) = (Cpu::of(call), channels(call.shape(0)?));
        let (scale, bias) = (wide::input::<T>(call, 1)?, wide::input::<T>(call, 2)?);
        let (level, members) = (cpu.level, channels / self.groups);
        wide::update(call, |input, out| {
            let (x, size) = (input.unwrap_or(out), members * len);
            let moments = call.scratch::<f64>(x.len() / size * 2)?.as_chunks_mut().0;
            cpu.split(moments, 1, size.saturating_mul(2), &|start, moments| {
                for (to, group) in moments.iter_mut().zip(x[start * size..].chunks_exact(size)) {
                    *to = dispatch!(level, _ => standardise::moments(std::iter::once(group)));
                }
                Ok(())
            })?;
            standardise::each_row(cpu, input, out, len, &|row, _| {
                let at = row % channels / if self.is_per_channel { 1 } else { members };
                Affine::new(moments[row / members], self.epsilon, scale[at], bias[at])
            })
        })
    }
}

impl Kernel for GroupNorm {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let parameters = [run_dims(call, 1), run_dims(call, 2)];
        self.check(&shape::dims(call.shape(0)?), parameters.each_ref().map(Option::as_deref))?;
        with_float!(call.dtype(0)?, T => self.normalise::<T>(call))
    }
}
