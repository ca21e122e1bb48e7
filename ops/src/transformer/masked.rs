//! The masks and attributes that `com.microsoft`'s attention operators for padded batches share.

use opweave_plugin::{Attr, Call, DType, Dim, Node, Operator, Port, Result, ensure};

use super::attend::{Extents, Job, Stage};
use super::heads::{Bias, Heads};
use crate::support::cpu::Cpu;
use crate::support::inputs::{Inputs, positive, refuse_if};
use crate::support::shape;
use crate::support::staged::Staged;

pub(super) fn declare(operator: Operator) -> Operator {
    let filter = "What to add to the scores of the keys that the mask hides.";
    operator
        .costly()
        .attr(Attr::new::<i64>("num_heads").doc("The number of heads."))
        .attr(Attr::new::<f32>("mask_filter_value").doc(filter).default(-10_000.0))
        .attr(super::scale())
}

pub(super) fn unidirectional() -> Attr {
    Attr::new::<bool>("unidirectional").doc("Whether to hide later keys.").default(false)
}

pub(super) fn mask_port(name: &str) -> Port {
    let doc = "Each sample's end, perhaps followed by each one's start; or 0 for each hidden key \
               of each sample, or of each query.";
    Port::new(name).doc(doc).types(&[DType::I32]).optional()
}

pub(super) fn bias_port() -> Port {
    super::port("attention_bias", "What to add to the scores, with which it broadcasts.")
        .rank(4)
        .optional()
}

pub(super) struct Masked {
    pub(super) heads: usize,
    scale: Option<f32>,
    filter: f32,
    is_unidirectional: bool,
    /// The positions of inputs.
    mask: usize,
    bias: usize,
}

impl Masked {
    pub(super) fn new(
        node: &Node<'_>,
        is_unidirectional: bool,
        [mask, bias]: [usize; 2],
    ) -> Result<Self> {
        let (heads, filter) = (positive(node, "num_heads")?, node.attr("mask_filter_value")?);
        Ok(Self { heads, scale: super::given_scale(node)?, filter, is_unidirectional, mask, bias })
    }

    pub(super) fn check(&self, inputs: Inputs<'_>, extents: &Extents<Dim>) -> Result<()> {
        let scores @ [batch, _, queries, keys] = extents.scores();
        if let Some(bias) = inputs.shape(self.bias) {
            ensure!(
                shape::stretches(&bias, &scores),
                "`attention_bias` is {bias:?}, but the scores are {scores:?}"
            );
        }
        let Some(mask) = inputs.shape(self.mask) else { return Ok(()) };
        refuse_if(mask.len() == 4, "a mask of rank 4")?;
        let fits = match mask[..] {
            [len] => len.size().zip(batch.size()).is_none_or(|(len, batch)| {
                [batch, 2 * batch, batch.saturating_mul(3).saturating_add(2)].contains(&len)
            }),
            [_, _] => {
                shape::agree(&mask, &[batch, keys]) || shape::stretches(&mask, &[batch, 1.into()])
            }
            _ => shape::agree(&mask, &[batch, queries, keys]),
        };
        ensure!(fits, "the mask is {mask:?}, but the scores are {scores:?}");
        Ok(())
    }

    /// What the mask adds to the scores.
    fn padding<'c>(
        &self,
        call: &'c Call<'_>,
        [batch, keys]: [usize; 2],
    ) -> Result<Option<Bias<'c>>> {
        // Exporters write one column where they mean no mask.
        if !call.has_input(self.mask) || matches!(call.shape(self.mask)?, [_, 1]) {
            return Ok(None);
        }
        let (shape, mask) = (call.shape(self.mask)?, call.input(self.mask)?.data::<i32>()?);
        let added = |is_kept| if is_kept { 0.0 } else { self.filter };
        let rows = if let &[_, rows, _] = shape { rows } else { 1 };
        let data = call.scratch(batch * rows * keys)?;
        if shape.len() > 1 {
            data.iter_mut().zip(mask).for_each(|(to, &flag)| *to = added(flag > 0));
        } else {
            for (sample, row) in data.chunks_exact_mut(keys.max(1)).enumerate() {
                let start = if mask.len() == 2 * batch { mask[batch + sample] } else { 0 };
                let kept = i64::from(start)..mask[sample].into();
                (0..).zip(row).for_each(|(key, to)| *to = added(kept.contains(&key)));
            }
        }
        Ok(Some(Bias::new(data, &[batch, 1, rows, keys])))
    }

    /// Fills `y`, which has the heads inside, and the scores before the softmax.
    pub(super) fn attend(
        &self,
        call: &Call<'_>,
        (extents, past): (Extents<usize>, usize),
        operands: [Heads<'_>; 3],
        y: Staged<'_>,
        mut scores: Option<Staged<'_>>,
    ) -> Result<()> {
        let Extents { batch, queries, keys, .. } = extents;
        let biases = [self.padding(call, [batch, keys])?, Bias::input(call, self.bias)?];
        let is_causal = self.is_unidirectional && queries > 1;
        let job = Job {
            extents,
            operands,
            scale: self.scale,
            softcap: 0.0,
            visible: &|_, query| 0..if is_causal { keys.min(past + query + 1) } else { keys },
            bias: &|at, first, scores| {
                biases.iter().flatten().for_each(|it| it.add(at, first, scores))
            },
            sinks: None,
            heads_inside: true,
        };
        let report = scores.as_mut().map(|scores| (Stage::Masked(f32::MIN), &mut *scores.data));
        job.attend(Cpu::of(call), y.data, report)?;
        [y].into_iter().chain(scores).try_for_each(|output| output.finish(call))
    }
}
