//! Follows the arithmetic that exporters write to compute a shape from other shapes.
//!
//! A size that is unknown but has a name is written as a *placeholder*, a number that nothing else uses.
//! Operators that only copy elements then carry placeholders around when they are simply run. A result
//! without placeholders is a constant, and a `Reshape` whose placeholders are its input's own sizes needs no
//! shape at run time. Two results with the same placeholders are equal, so only the first is computed.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use opweave_abi as abi;

use super::infer::evaluate;
use super::{Flat, FlatNode, ValueId};
use crate::graph::Attr;
use crate::operator::host::{Known, PredictorSettings};
use crate::tensor::{DType, Tensor};

/// The name `n`, which is below -1, is the placeholder `PLACEHOLDERS.end + n`.
const PLACEHOLDERS: Range<i64> = -(1 << 61) - (1 << 40)..-(1 << 61);
/// The most elements of a tensor that is followed.
const LONGEST: usize = 64;

/// The values that are tensors with placeholders.
#[derive(Default)]
pub(super) struct Sizes(HashMap<ValueId, Tensor>);

impl Sizes {
    /// Forgets what an earlier visit of a loop's body has found of these values.
    pub(super) fn forget(&mut self, values: &[ValueId]) {
        values.iter().for_each(|value| _ = self.0.remove(value));
    }

    /// Works out a node's output if it is made of sizes, and returns it if that is a constant.
    pub(super) fn follow(
        &mut self,
        node: &FlatNode,
        flat: &Flat,
        settings: &Arc<PredictorSettings>,
    ) -> Option<Tensor> {
        let output = match node.built_in() {
            Some("Shape") => shape_of(node, &flat.values[node.input(0)?])?,
            Some("Equal") => return self.compare(node, flat, settings),
            _ => self.carry(node, flat, settings)?,
        };
        if !has_placeholders(output.data().ok()?) {
            return Some(output);
        }
        self.0.insert(*node.outputs.first()?, output);
        None
    }

    /// No size is negative. PyTorch's export of `expand` asks whether one is -1.
    fn compare(
        &self,
        node: &FlatNode,
        flat: &Flat,
        settings: &Arc<PredictorSettings>,
    ) -> Option<Tensor> {
        let (sizes, other) =
            (Known::constant(self.0.get(&node.input(0)?)?.clone()), &flat.values[node.input(1)?]);
        let numbers = other.constant.as_ref()?.data::<i64>().ok()?;
        (numbers.len() <= LONGEST
            && numbers.iter().all(|number| (PLACEHOLDERS.end..0).contains(number)))
        .then_some(())?;
        evaluate(&node.spec, &[Some(&sizes), Some(other)], settings).ok()?.pop()
    }

    fn carry(
        &self,
        node: &FlatNode,
        flat: &Flat,
        settings: &Arc<PredictorSettings>,
    ) -> Option<Tensor> {
        let operator = &node.spec.operator;
        node.inputs.iter().flatten().find(|value| self.0.contains_key(value))?;
        (operator.is_foldable() && node.outputs.len() == 1 && node.spec.num_outputs == 1)
            .then_some(())?;
        let input = |(at, input): (usize, &Option<ValueId>)| {
            let (Some(value), is_data) =
                (*input, operator.input(at).hints & abi::PORT_HINT_COPIED != 0)
            else {
                return Some(None);
            };
            let constant = flat.values[value].constant.as_ref().filter(|constant| {
                constant.len() <= LONGEST
                    && !(is_data && has_placeholders(constant.data().unwrap_or_default()))
            });
            let tensor = self.0.get(&value).filter(|_| is_data).or(constant)?;
            Some(Some(Known::constant(tensor.clone())))
        };
        let inputs = node.inputs.iter().enumerate().map(input).collect::<Option<Vec<_>>>()?;
        let inputs: Vec<_> = inputs.iter().map(Option::as_ref).collect();
        // If it fails, so will each run, with a message that has the real sizes.
        evaluate(&node.spec, &inputs, settings).ok()?.pop().filter(|output| output.len() <= LONGEST)
    }

    /// Adds to what is known of the output of an `Expand` or a `Reshape` whose shape has placeholders.
    pub(super) fn refine(&self, node: &FlatNode, flat: &Flat, output: &mut Known) -> Option<()> {
        let is_reshape = match node.built_in()? {
            "Reshape" => true,
            "Expand" => false,
            _ => return None,
        };
        let (old, asked) = (
            flat.values[node.input(0)?].shape.as_ref()?,
            self.0.get(&node.input(1)?)?.data::<i64>().ok()?,
        );
        let spells_all = asked.iter().all(|size| *size > 0 || PLACEHOLDERS.contains(size));
        let (rank, unknown) = (asked.len(), asked.iter().filter(|&&size| size < 0).count());
        for (from_end, (size, &asked)) in
            output.shape.as_mut()?.iter_mut().rev().zip(asked.iter().rev()).enumerate()
        {
            let name = PLACEHOLDERS.contains(&asked).then(|| asked - PLACEHOLDERS.end);
            let (asked, before) = (
                name.or(Some(asked).filter(|&size| size > 0)),
                old.iter().rev().nth(from_end).copied().unwrap_or(1),
            );
            let found = match (is_reshape, name) {
                // A size of 0 keeps an axis instead. If the input has that size too, it is empty, and
                // so must the result be, which only another unknown size could hide. Where heads are
                // joined, that takes an empty batch of no tokens, and the manual states the outcome.
                (true, Some(name)) => Some(name).filter(|name| {
                    node.flag("allowzero")
                        || old.get(rank - 1 - from_end) == Some(name)
                        || spells_all && unknown == 1 && old.contains(name)
                        || spells_all && old.len() == rank + 1 && before == *name
                }),
                (true, None) => asked,
                (false, _) if before == 1 => asked,
                (false, _) => Some(before).filter(|_| asked == Some(1) || asked == Some(before)),
            };
            *size = found.filter(|_| *size == -1).unwrap_or(*size);
        }
        Some(())
    }

    /// Has nodes read the first of equal sizes, and the input of a `Cast` that changes nothing.
    pub(super) fn merge(
        &self,
        nodes: &mut [FlatNode],
        values: &[Known],
        equals: &mut HashMap<ValueId, ValueId>,
    ) {
        // Those that depend on a plugin stand for no others, which would then wait or fail with it.
        let (mut first, mut after_plugin) = (HashMap::new(), HashSet::new());
        for node in nodes {
            node.inputs
                .iter_mut()
                .flatten()
                .for_each(|input| *input = *equals.get(input).unwrap_or(input));
            node.subgraphs().for_each(|subgraph| self.merge(&mut subgraph.nodes, values, equals));
            let is_plugin = node.spec.operator.info.plugin.is_some();
            let is_tainted = is_plugin
                || node.control.is_some()
                || node.inputs.iter().flatten().any(|it| after_plugin.contains(it));
            after_plugin.extend(node.outputs.iter().copied().filter(|_| is_tainted));
            let (&[output], Some(input), false) = (&node.outputs[..], node.input(0), is_plugin)
            else {
                continue;
            };
            let keeps_type = values[input].dtype.is_some_and(|dtype| {
                Some(dtype) == values[output].dtype && !DType::NARROW.contains(&dtype)
            });
            if node.built_in() == Some("Cast") && keeps_type {
                equals.insert(output, input);
            } else if let Some(sizes) = self.0.get(&output) {
                match first.entry((sizes.shape(), sizes.data::<i64>().ok())) {
                    Entry::Occupied(earlier) => _ = equals.insert(output, *earlier.get()),
                    Entry::Vacant(place) if !is_tainted => _ = place.insert(output),
                    Entry::Vacant(_) => {}
                }
            }
        }
    }

    /// Gives a `Reshape` a constant shape, if a 0, which keeps an axis, can stand for each placeholder.
    pub(super) fn settle_reshape(&self, node: &mut FlatNode, flat: &mut Flat) -> Option<()> {
        (node.built_in()? == "Reshape").then_some(())?;
        let (old, asked) =
            (flat.values[node.input(0)?].shape.as_ref()?, self.0.get(&node.input(1)?)?);
        let allows_zero = node.flag("allowzero");
        let settle = |(axis, &size): (usize, &i64)| match size {
            0 if allows_zero => None,
            _ if PLACEHOLDERS.contains(&size) => {
                (old.get(axis) == Some(&(size - PLACEHOLDERS.end))).then_some(0)
            }
            _ => Some(size),
        };
        let sizes = asked.data().ok()?.iter().enumerate().map(settle).collect::<Option<_>>()?;
        flat.values.push(Known::constant(Tensor::new(asked.shape(), sizes).ok()?));
        node.inputs[1] = Some(flat.values.len() - 1);
        if allows_zero {
            node.spec.attrs = vec![Some(Attr::Bool(false))];
        }
        Some(())
    }
}

fn has_placeholders(elements: &[i64]) -> bool {
    elements.iter().any(|element| PLACEHOLDERS.contains(element))
}

fn shape_of(node: &FlatNode, input: &Known) -> Option<Tensor> {
    let shape = input.shape.as_ref()?;
    let rank = shape.len() as i64;
    let [start, end] = [("start", 0), ("end", rank)].map(|(name, default)| {
        let axis = node.int(name).unwrap_or(default);
        (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize
    });
    let placeholder = |&size: &i64| match size {
        0.. => Some(size),
        -1 => None,
        name => PLACEHOLDERS
            .end
            .checked_add(name)
            .filter(|placeholder| PLACEHOLDERS.contains(placeholder)),
    };
    Some(shape[start..end.max(start)].iter().map(placeholder).collect::<Option<Vec<_>>>()?.into())
}
