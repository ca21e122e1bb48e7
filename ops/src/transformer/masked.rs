//! The masks and attributes that `com.microsoft`'s attention operators for padded batches share.

use opweave_plugin::{Attr, Call, DType, Dim, Node, Operator, Port, Result, ensure};

use super::attend::{Extents, Job, Stage};
use super::heads::{Bias, Heads};
use super::padding;
use crate::support::cpu::Cpu;
use crate::support::inputs::{Inputs, positive};
use crate::support::shape;
use crate::support::staged::Staged;

pub(super) fn declare(operator: Operator) -> Operator {
    operator
        .costly()
        .attr(Attr::new::<i64>("num_heads").doc("The number of heads."))
        .attr(filter())
        .attr(super::scale())
}

pub(super) fn filter() -> Attr {
    let doc = "What to add to the scores of the keys that the mask hides.";
    Attr::new::<f32>("mask_filter_value").doc(doc).default(-10_000.0)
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
        let scores = extents.scores();
        if let Some(bias) = inputs.shape(self.bias) {
            ensure!(
                shape::stretches(&bias, &scores),
                "`attention_bias` is {bias:?}, but the scores are {scores:?}"
            );
        }
        inputs.shape(self.mask).map_or(Ok(()), |mask| padding::check(&mask, scores))
    }

    /// What the mask adds to the scores.
    fn padding<'c>(
        &self,
        call: &'c Call<'_>,
        [batch, keys]: [usize; 2],
    ) -> Result<Option<Bias<'c>>> {
        if !call.has_input(self.mask) || padding::hides_nothing(call.shape(self.mask)?) {
            return Ok(None);
        }
        let shape = [batch, 1, padding::rows(call.shape(self.mask)?), keys];
        let data = call.scratch(shape.iter().product())?;
        padding::fill(call.input(self.mask)?, self.filter, shape, data)?;
        Ok(Some(Bias::new(data, &shape)))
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
