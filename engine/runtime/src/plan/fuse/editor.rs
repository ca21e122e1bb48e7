//! A graph that rules can look back through, and that drops whatever a replacement leaves unused.

use opweave_abi as abi;

use super::{Fused, Operand, Roots, Rule};
use crate::base::Device;
use crate::operator::host::{Known, PredictorSettings};
use crate::plan::{Flat, FlatNode, ValueId};
use crate::tensor::{DType, Element, Tensor, bf16, f16};

/// How many products deep [`Editor::factors`] looks.
const DEEPEST_PRODUCT: usize = 3;

pub(in crate::plan) struct Editor<'a> {
    flat: &'a mut Flat,
    settings: &'a PredictorSettings,
    nodes: Vec<Option<FlatNode>>,
    facts: Vec<Facts>,
    /// That of the node which a rule is looking back from. It sees no node on another.
    device: Option<Device>,
}

/// What is known of a value's place in the graph.
#[derive(Clone, Copy, Default)]
struct Facts {
    producer: Option<usize>,
    uses: usize,
    /// The last node that may block among those that it depends on.
    last_blocking: Option<usize>,
}

impl<'a> Editor<'a> {
    pub(super) fn new(flat: &'a mut Flat, settings: &'a PredictorSettings) -> Self {
        let mut facts = vec![Facts::default(); flat.values.len()];
        flat.outputs.iter().for_each(|&(_, value)| facts[value].uses += 1);
        for (at, node) in flat.nodes.iter().enumerate() {
            let mut last_blocking = Some(at).filter(|_| !node.spec.operator.info.never_blocks);
            for &input in node.inputs.iter().flatten() {
                facts[input].uses += 1;
                last_blocking = last_blocking.max(facts[input].last_blocking);
            }
            for &output in &node.outputs {
                (facts[output].producer, facts[output].last_blocking) = (Some(at), last_blocking);
            }
        }
        let nodes = flat.nodes.drain(..).map(Some).collect();
        Self { flat, settings, nodes, facts, device: None }
    }

    pub(super) fn apply(&mut self, rule: Rule, roots: Roots, order: impl Iterator<Item = usize>) {
        for at in order {
            self.device = self.nodes[at].as_ref().and_then(|root| root.device);
            let root = self.nodes[at].as_ref().filter(|root| match (&root.outputs[..], roots) {
                ([_], Roots::Any) => true,
                (&[output], _) => self.is_float(output) && self.shape(output).is_some(),
                _ => false,
            });
            if let Some((fused, root)) = root.and_then(|root| Some((rule(self, root)?, root))) {
                self.replace(at, root.outputs[0], fused);
            }
        }
    }

    pub(super) fn finish(self) {
        self.flat.nodes = self.nodes.into_iter().flatten().collect();
    }

    /// Declines if the new node could not run on the device, or would give another type or rank.
    fn replace(&mut self, at: usize, output: ValueId, fused: Fused) -> Option<()> {
        let (spec, settings) = (fused.spec(self.settings)?, self.settings);
        if !self.is_on_cpu() {
            spec.operator.kernel(abi::DEVICE_CUDA)?;
        }
        let mut inputs: Vec<_> =
            fused.inputs.into_iter().map(|operand| self.value_of(operand)).collect();
        inputs.truncate(inputs.iter().rposition(Option::is_some)? + 1);
        let (outputs, is_kept, control) = (vec![output], false, None);
        let node =
            FlatNode { spec, is_kept, inputs, outputs, control, ..*self.nodes[at].as_ref()? };
        let inferred = node.spec.infer(&settings.resources, &self.flat.known_inputs(&node)).ok()?;
        let (new, old) = (&inferred[0], &self.flat.values[output]);
        (new.dtype == old.dtype && new.rank() == old.rank()).then_some(())?;

        node.inputs.iter().flatten().for_each(|&input| self.facts[input].uses += 1);
        let mut dropped = vec![self.nodes[at].replace(node)?];
        while let Some(node) = dropped.pop() {
            for &input in node.inputs.iter().flatten() {
                self.facts[input].uses -= 1;
                if let Facts { uses: 0, producer: Some(producer), .. } = self.facts[input] {
                    dropped.extend(self.nodes[producer].take_if(|node| is_plain(node)));
                }
            }
        }
        Some(())
    }

    /// Whether the node that a rule is looking back from runs on the CPU.
    pub(super) fn is_on_cpu(&self) -> bool {
        self.device.unwrap_or(self.settings.device) == Device::Cpu
    }

    /// Whether an operator takes these attributes, with this many inputs of which nothing is known.
    pub(super) fn accepts(&self, fused: &Fused) -> bool {
        let unknown = Known::default();
        let inputs = vec![Some(&unknown); fused.inputs.len()];
        fused
            .spec(self.settings)
            .is_some_and(|spec| spec.infer(&self.settings.resources, &inputs).is_ok())
    }

    fn value_of(&mut self, operand: Operand) -> Option<ValueId> {
        match operand {
            Operand::Omitted => None,
            Operand::Value(value) => Some(value),
            Operand::Constant(tensor) => {
                self.flat.values.push(Known::constant(tensor));
                self.facts.push(Facts::default());
                Some(self.facts.len() - 1)
            }
        }
    }

    /// The built-in node with one output that makes a value which is used `uses` times.
    pub(super) fn producer(&self, value: ValueId, uses: usize) -> Option<&FlatNode> {
        self.source(value).filter(|_| self.facts[value].uses == uses)
    }

    /// The same, however often the value is used.
    pub(super) fn source(&self, value: ValueId) -> Option<&FlatNode> {
        let node = self.nodes[self.facts[value].producer?].as_ref()?;
        Some(node).filter(|node| is_plain(node) && node.device == self.device)
    }

    /// The node of this operator that makes a value which nothing else uses.
    pub(super) fn inner(&self, value: ValueId, operator: &str) -> Option<&FlatNode> {
        self.producer(value, 1).filter(|node| node.built_in() == Some(operator))
    }

    /// Whether waiting for `other` could keep a node that reads `value` from overlapping with one that blocks.
    pub(super) fn could_delay(&self, other: ValueId, value: ValueId) -> bool {
        let last = self.facts[other].last_blocking;
        last.is_some() && last != self.facts[value].last_blocking
    }

    pub(super) fn dtype(&self, value: ValueId) -> Option<DType> {
        self.flat.values[value].dtype
    }

    pub(super) fn is_f32(&self, value: ValueId) -> bool {
        self.dtype(value) == Some(DType::F32)
    }

    /// Whether fused operators take it. The CPU has widened 16-bit floats by now, and a GPU keeps them.
    pub(super) fn is_float(&self, value: ValueId) -> bool {
        let is_half = matches!(self.dtype(value), Some(DType::F16 | DType::BF16));
        self.is_f32(value) || is_half && !self.is_on_cpu()
    }

    pub(super) fn shape(&self, value: ValueId) -> Option<&[i64]> {
        self.flat.values[value].shape.as_deref()
    }

    pub(super) fn constant(&self, value: ValueId) -> Option<&Tensor> {
        self.flat.values[value].constant.as_ref()
    }

    /// The only element of a constant.
    pub(super) fn scalar(&self, value: ValueId) -> Option<f64> {
        let constant = self.constant(value).filter(|constant| constant.len() == 1)?;
        let integer = || constant.data::<i64>().map(|integers| integers[0] as f64).ok();
        floats(constant).map(|floats| floats[0].into()).or_else(integer)
    }

    /// The elements of a constant of `i64`.
    pub(super) fn integers(&self, value: ValueId) -> Option<&[i64]> {
        self.constant(value)?.data().ok()
    }

    /// Whether a value is a constant with a number for each position of the last axis of `of`.
    pub(super) fn is_row_for(&self, value: ValueId, of: ValueId) -> bool {
        let len = self.shape(of).and_then(|shape| usize::try_from(*shape.last()?).ok());
        let fits = |row: &Tensor| len == Some(row.len()) && len.as_ref() == row.shape().last();
        self.dtype(value) == self.dtype(of) && self.constant(value).is_some_and(fits)
    }

    /// A value as a number times other values, looking through products that nothing else uses.
    pub(super) fn factors(&self, value: ValueId) -> (f64, Vec<ValueId>) {
        self.factors_within(value, DEEPEST_PRODUCT)
    }

    /// The same for the output of `node`, however often that is used, if the node is a product.
    pub(super) fn factors_of(&self, node: &FlatNode) -> Option<(f64, Vec<ValueId>)> {
        self.expand(node, DEEPEST_PRODUCT)
    }

    fn factors_within(&self, value: ValueId, depth: usize) -> (f64, Vec<ValueId>) {
        let expanded = || self.expand(self.producer(value, 1)?, depth.checked_sub(1)?);
        let number = self.scalar(value).map(|number| (number, vec![]));
        number.or_else(expanded).unwrap_or((1.0, vec![value]))
    }

    fn expand(&self, node: &FlatNode, depth: usize) -> Option<(f64, Vec<ValueId>)> {
        let (name, left, right) = (node.built_in()?, node.input(0)?, node.input(1)?);
        let factors = |value| self.factors_within(value, depth);
        match (name, self.scalar(right)) {
            ("Mul", _) => {
                let [(a, left), (b, right)] = [left, right].map(factors);
                Some((a * b, [left, right].concat()))
            }
            ("Div", Some(divisor)) => Some(factors(left)).map(|(by, rest)| (by / divisor, rest)),
            ("Pow", Some(power @ (2.0 | 3.0))) => Some((1.0, vec![left; power as usize])),
            _ => None,
        }
    }
}

/// The elements of a tensor of `f32`, `f16` or `bf16`.
pub(super) fn floats(tensor: &Tensor) -> Option<Vec<f32>> {
    fn widened<T: Element + Into<f32>>(tensor: &Tensor) -> Option<Vec<f32>> {
        Some(tensor.data::<T>().ok()?.iter().map(|&x| x.into()).collect())
    }
    widened::<f32>(tensor).or_else(|| widened::<f16>(tensor)).or_else(|| widened::<bf16>(tensor))
}

/// Whether it is a built-in, and so removable, with one output.
fn is_plain(node: &FlatNode) -> bool {
    node.spec.operator.info.plugin.is_none() && node.outputs.len() == 1 && node.control.is_none()
}

/// The two inputs of a node of this operator, in both orders.
pub(super) fn either_way(
    node: &FlatNode,
    operator: &str,
) -> impl Iterator<Item = (ValueId, ValueId)> + use<> {
    let pair = node.input(0).zip(node.input(1)).filter(|_| node.built_in() == Some(operator));
    pair.into_iter().flat_map(|(left, right)| [(left, right), (right, left)])
}
