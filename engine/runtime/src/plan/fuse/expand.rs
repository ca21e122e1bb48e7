//! On a GPU, spells out the operators that ONNX Runtime's optimiser writes into encoders. Later
//! passes fuse the parts into the operators that have CUDA kernels.

use super::quantised::MICROSOFT;
use super::rewriter::Rewriter;
use super::{Fused, PRIVATE};
use crate::base::Device;
use crate::plan::{FlatNode, ValueId};
use crate::tensor::Tensor;

/// ONNX's numbers for two types.
const INT32: i64 = 6;
const INT64: i64 = 7;

/// What stands for each output of a node, if anything does.
type Results = Vec<Option<ValueId>>;

pub(super) fn spell_out(graph: Rewriter<'_>, _: &dyn Fn(&str) -> bool) {
    let (is_read, mut paddings) = (graph.read_values(), Vec::new());
    graph.each_node_on(
        |device| device != Device::Cpu,
        |graph, node| {
            let info = &node.spec.operator.info;
            (node.is_plain() && info.domain == MICROSOFT).then_some(())?;
            let mut inputs = node.inputs.iter().flatten();
            inputs.all(|&input| graph.known(input).rank().is_some()).then_some(())?;
            let mut parts = Parts { graph, node };
            let results = match info.name.as_str() {
                "Gelu" | "BiasGelu" => parts.gelu("none"),
                "FastGelu" => parts.gelu("tanh"),
                "SkipLayerNormalization" => parts.skip(true),
                "SkipSimplifiedLayerNormalization" => parts.skip(false),
                "EmbedLayerNormalization" => parts.embed(),
                "Attention" => parts.attention(&mut paddings),
                _ => None,
            }?;
            let read = node.outputs.iter().enumerate().filter(|&(_, &output)| is_read[output]);
            let pairs = read.map(|(at, &output)| Some((output, (*results.get(at)?)?)));
            graph.alias_all(node, &pairs.collect::<Option<Vec<_>>>()?)
        },
    );
}

/// What a mask adds to the scores, which all layers share.
struct Padding {
    mask: ValueId,
    filter: f64,
    /// The sizes of the batch and of a sample that it was made for.
    tokens: [i64; 2],
    added: ValueId,
}

struct Parts<'a, 'g> {
    graph: &'a mut Rewriter<'g>,
    node: &'a FlatNode,
}

impl Parts<'_, '_> {
    fn part(&self, operator: (&'static str, &'static str), inputs: &[ValueId]) -> Fused {
        Fused::new(self.node, operator, &inputs.iter().copied().map(Some).collect::<Vec<_>>())
    }

    fn emit(&mut self, part: Fused) -> Option<ValueId> {
        self.graph.compute(self.node, part)
    }

    fn apply(&mut self, name: &'static str, inputs: &[ValueId]) -> Option<ValueId> {
        self.emit(self.part(("", name), inputs))
    }

    fn list(&mut self, integers: &[i64]) -> ValueId {
        self.graph.constant(integers.to_vec())
    }

    fn number(&mut self, integer: i64) -> Option<ValueId> {
        Some(self.graph.constant(Tensor::from(vec![integer]).reshape(&[]).ok()?))
    }

    fn plus(&mut self, sum: ValueId, term: Option<ValueId>) -> Option<ValueId> {
        term.map_or(Some(sum), |term| self.apply("Add", &[sum, term]))
    }

    fn gelu(&mut self, approximate: &str) -> Option<Results> {
        let sum = self.plus(self.node.input(0)?, self.node.input(1))?;
        Some(vec![self.emit(self.part(("", "Gelu"), &[sum]).attr("approximate", approximate))])
    }

    /// The inputs are the rows, the factors and perhaps the biases.
    fn normalise(&mut self, name: &'static str, inputs: &[Option<ValueId>]) -> Option<ValueId> {
        let epsilon = self.node.float("epsilon")?;
        self.emit(Fused::new(self.node, ("", name), inputs).attr("epsilon", epsilon))
    }

    fn skip(&mut self, is_centred: bool) -> Option<Results> {
        let [x, skip, gamma, fourth, fifth] = [0, 1, 2, 3, 4].map(|at| self.node.input(at));
        let biased = self.plus(x?, if is_centred { fifth } else { fourth })?;
        let sum = self.plus(biased, skip);
        let y = match is_centred {
            true => self.normalise("LayerNormalization", &[sum, gamma, fourth]),
            false => self.normalise("RMSNormalization", &[sum, gamma]),
        };
        Some(vec![y, None, None, sum])
    }

    fn rows(&mut self, name: &str, table: ValueId, ids: ValueId) -> Option<ValueId> {
        let check = self.part((PRIVATE, "CheckIndices"), &[table, ids]).attr("table", name);
        let checked = self.emit(check)?;
        self.emit(self.part((PRIVATE, "Take"), &[table, checked]))
    }

    fn embed(&mut self) -> Option<Results> {
        let [ids, segment_ids, words, positions, segments, gamma, beta, mask, position_ids] =
            std::array::from_fn(|at| self.node.input(at));
        let position_ids = position_ids.or_else(|| {
            let (shape, zero, one) =
                (self.apply("Shape", &[ids?])?, self.number(0)?, self.number(1)?);
            let tokens = self.apply("Gather", &[shape, one])?;
            self.apply("Range", &[zero, tokens, one])
        });
        let (word, position) = (
            self.rows("word_embedding", words?, ids?)?,
            self.rows("position_embedding", positions?, position_ids?)?,
        );
        let mut sum = self.apply("Add", &[word, position])?;
        if let Some((table, ids)) = segments.zip(segment_ids) {
            let segment = self.rows("segment_embedding", table, ids)?;
            sum = self.apply("Add", &[sum, segment])?;
        }
        let y = self.normalise("LayerNormalization", &[Some(sum), gamma, beta]);
        Some(vec![y, mask.and_then(|mask| self.count_ones(mask)), Some(sum)])
    }

    fn count_ones(&mut self, mask: ValueId) -> Option<ValueId> {
        let mask = self.emit(self.part(("", "Cast"), &[mask]).attr("to", INT64))?;
        let (one, axes) = (self.number(1)?, self.list(&[1]));
        let are_ones = self.apply("Equal", &[mask, one])?;
        let ones = self.emit(self.part(("", "Cast"), &[are_ones]).attr("to", INT32))?;
        self.emit(self.part(("", "ReduceSum"), &[ones, axes]).attr("keepdims", false))
    }

    /// Some of the last axis of a constant.
    fn columns(&mut self, of: ValueId, [start, end]: [i64; 2]) -> Option<ValueId> {
        let [starts, ends, axes] = [start, end, -1].map(|bound| self.list(&[bound]));
        self.apply("Slice", &[of, starts, ends, axes])
    }

    fn padding(&mut self, mask: ValueId, known: &mut Vec<Padding>) -> Option<ValueId> {
        let (x, filter) = (self.node.input(0)?, self.node.float("mask_filter_value")?);
        let &[batch, tokens, _] = self.graph.known(x).shape.as_deref()? else { return None };
        let tokens = [batch, tokens];
        let is_same = |it: &&Padding| (it.mask, it.filter, it.tokens) == (mask, filter, tokens);
        if let Some(padding) = known.iter().find(is_same).filter(|_| !tokens.contains(&-1)) {
            return Some(padding.added);
        }
        let part = self.part((PRIVATE, "PaddingMask"), &[mask, x]);
        let added = self.emit(part.attr("mask_filter_value", filter))?;
        known.push(Padding { mask, filter, tokens, added });
        Some(added)
    }

    fn attention(&mut self, paddings: &mut Vec<Padding>) -> Option<Results> {
        let node = self.node;
        let [x, weights, bias, mask, past, more] = std::array::from_fn(|at| node.input(at));
        (past.is_none() && more.is_none() && !node.flag("unidirectional")).then_some(())?;
        let all = *self.graph.known(weights?).constant.as_ref()?.shape().last()? as i64;
        let widths = node.ints("qkv_hidden_sizes").unwrap_or(vec![all / 3; 3]);
        let (heads, mut start, mut inputs) = (node.int("num_heads")?, 0, Vec::new());
        for &width in &widths {
            (width > 0).then_some(())?;
            let bounds = [start, start + width];
            let (weights, shape) =
                (self.columns(weights?, bounds)?, self.list(&[0, 0, heads, width / heads]));
            let mut projected = self.apply("MatMul", &[x?, weights])?;
            if let Some(bias) = bias {
                let bias = self.columns(bias, bounds)?;
                projected = self.apply("Add", &[projected, bias])?;
            }
            inputs.push(self.apply("Reshape", &[projected, shape])?);
            start += width;
        }
        if let Some(mask) = mask {
            inputs.push(self.padding(mask, paddings)?);
        }
        let given = node.float("scale").filter(|&scale| scale != 0.0);
        let attention = (self.part((PRIVATE, "Attention"), &inputs))
            .attr("scale", given.unwrap_or(1.0 / ((widths[0] / heads) as f64).sqrt()))
            .attr("q_axes", vec![0_i64, 2, 1, 3])
            .attr("k_axes", vec![0_i64, 2, 3, 1])
            .attr("v_axes", vec![0_i64, 2, 1, 3])
            .attr("heads_inside", true);
        let (y, shape) = (self.emit(attention)?, self.list(&[0, 0, widths[2]]));
        Some(vec![self.apply("Reshape", &[y, shape])])
    }
}
