//! A graph that is written anew, node by node, with some of its values in another form.
//!
//! A pass follows each node that it changes by one that gives the result its old form. Those that
//! nothing reads are dropped at the end, so conversions are left only at the edges of a region.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use super::{Fused, Operand};
use crate::base::Device;
use crate::operator::host::{Known, NodeSpec, PredictorSettings};
use crate::plan::{Flat, FlatNode, ValueId, infer};
use crate::tensor::Tensor;

pub(super) struct Rewriter<'a> {
    flat: &'a mut Flat,
    settings: &'a Arc<PredictorSettings>,
    /// What later nodes read in place of some values.
    aliases: HashMap<ValueId, ValueId>,
}

impl<'a> Rewriter<'a> {
    pub(super) fn new(flat: &'a mut Flat, settings: &'a Arc<PredictorSettings>) -> Self {
        Self { flat, settings, aliases: HashMap::new() }
    }

    /// Calls `rewrite` with each node on the CPU, and keeps those for which it declines.
    pub(super) fn each_node(self, rewrite: impl FnMut(&mut Self, &FlatNode) -> Option<()>) {
        self.each_node_on(|device| device == Device::Cpu, rewrite);
    }

    pub(super) fn each_node_on(
        mut self,
        is_chosen: fn(Device) -> bool,
        mut rewrite: impl FnMut(&mut Self, &FlatNode) -> Option<()>,
    ) {
        let values = self.flat.values.len();
        for mut node in mem::take(&mut self.flat.nodes) {
            node.inputs
                .iter_mut()
                .flatten()
                .for_each(|input| *input = *self.aliases.get(input).unwrap_or(input));
            let is_chosen = is_chosen(node.device.unwrap_or(self.settings.device));
            if !is_chosen || node.control.is_some() || rewrite(&mut self, &node).is_none() {
                self.flat.nodes.push(node);
            }
        }
        if self.flat.values.len() > values {
            self.remove_unread();
        }
    }

    fn remove_unread(&mut self) {
        let mut is_read = vec![false; self.flat.values.len()];
        self.flat.outputs.iter().for_each(|&(_, value)| is_read[value] = true);
        self.flat.nodes.reverse();
        self.flat.nodes.retain(|node| {
            let stays = !node.is_plain() || node.outputs.iter().any(|&value| is_read[value]);
            node.inputs.iter().flatten().for_each(|&value| is_read[value] |= stays);
            stays
        });
        self.flat.nodes.reverse();
    }

    /// For each value: whether a node reads it, or it is an output.
    pub(super) fn read_values(&self) -> Vec<bool> {
        let mut is_read = vec![false; self.flat.values.len()];
        let inputs = self.flat.nodes.iter().flat_map(|node| node.inputs.iter().flatten());
        let outputs = self.flat.outputs.iter().map(|(_, value)| value);
        inputs.chain(outputs).for_each(|&value| is_read[value] = true);
        is_read
    }

    pub(super) fn known(&self, value: ValueId) -> &Known {
        &self.flat.values[value]
    }

    pub(super) fn value(&mut self, known: Known) -> ValueId {
        self.flat.values.push(known);
        self.flat.values.len() - 1
    }

    pub(super) fn constant(&mut self, tensor: impl Into<Tensor>) -> ValueId {
        self.value(Known::constant(tensor.into()))
    }

    /// Adds a node in the place of `like`, unless it would not give what is known of `outputs`.
    pub(super) fn push(
        &mut self,
        like: &FlatNode,
        spec: NodeSpec,
        inputs: Vec<Option<ValueId>>,
        outputs: Vec<ValueId>,
    ) -> Option<()> {
        let is_kept = like.is_kept && spec.operator.info.plugin.is_some();
        let node = FlatNode { spec, is_kept, inputs, outputs, control: None, ..*like };
        let inferred =
            node.spec.infer(&self.settings.resources, &self.flat.known_inputs(&node)).ok()?;
        let fits = |(new, &output): (&Known, &ValueId)| {
            let old = self.known(output);
            new.dtype == old.dtype && new.rank().zip(old.rank()).is_none_or(|(new, old)| new == old)
        };
        inferred.iter().zip(&node.outputs).all(fits).then(|| self.flat.nodes.push(node))
    }

    /// The same for a built-in operator with one output.
    pub(super) fn add(&mut self, like: &FlatNode, fused: Fused, output: ValueId) -> Option<()> {
        let (spec, inputs) = (fused.spec(self.settings)?, self.values(fused.inputs));
        self.push(like, spec, inputs, vec![output])
    }

    fn values(&mut self, operands: Vec<Operand>) -> Vec<Option<ValueId>> {
        let value = |operand| match operand {
            Operand::Omitted => None,
            Operand::Value(value) => Some(value),
            Operand::Constant(tensor) => Some(self.constant(tensor)),
        };
        operands.into_iter().map(value).collect()
    }

    /// As [`convert`](Self::convert), for a new value of which only inference tells.
    pub(super) fn compute(&mut self, like: &FlatNode, fused: Fused) -> Option<ValueId> {
        let inputs = self.values(fused.inputs.clone());
        let known: Vec<_> = inputs.iter().map(|input| input.map(|it| self.known(it))).collect();
        let output =
            fused.spec(self.settings)?.infer(&self.settings.resources, &known).ok()?.pop()?;
        let (output, inputs) = (self.value(output), inputs.into_iter().map(Into::into).collect());
        self.convert(like, Fused { inputs, ..fused }, output)
    }

    /// Adds a node that only converts a value, with a name of its own. A constant is converted now.
    pub(super) fn convert(
        &mut self,
        like: &FlatNode,
        fused: Fused,
        output: ValueId,
    ) -> Option<ValueId> {
        let name = format!("{}/{}", like.spec.name, fused.operator.1).into();
        self.add(like, Fused { name, ..fused }, output)?;
        let node = self.flat.nodes.last()?;
        if node.inputs.iter().flatten().all(|&input| self.known(input).constant.is_some())
            && let Ok(mut outputs) =
                infer::evaluate(&node.spec, &self.flat.known_inputs(node), self.settings)
        {
            self.flat.values[output] = Known::constant(outputs.pop()?);
            self.flat.nodes.pop();
        }
        Some(output)
    }

    /// Makes the output of `node` stand for a value that is equal to it.
    pub(super) fn alias(&mut self, node: &FlatNode, value: ValueId) -> Option<()> {
        self.alias_all(node, &[(node.outputs[0], value)])
    }

    /// The same for several outputs, each with its value, or for none of them.
    pub(super) fn alias_all(
        &mut self,
        node: &FlatNode,
        pairs: &[(ValueId, ValueId)],
    ) -> Option<()> {
        let len = self.flat.nodes.len();
        for &(output, value) in pairs {
            if self.add(node, Fused::new(node, ("", "Identity"), &[Some(value)]), output).is_none()
            {
                self.flat.nodes.truncate(len);
                return None;
            }
        }
        for &(output, value) in pairs {
            let known = self.known(output).shape.clone().unwrap_or_default();
            let sizes = self.flat.values[value].shape.iter_mut().flatten().zip(known);
            sizes.filter(|(size, _)| **size == -1).for_each(|(size, known)| *size = known);
            self.aliases.insert(output, value);
        }
        Some(())
    }
}
