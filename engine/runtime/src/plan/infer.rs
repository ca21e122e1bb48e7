//! Learns what can be known before a run, computes what is constant, and drops what is unused.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use opweave_abi as abi;

use super::folding::Folder;
use super::sizes::Sizes;
use super::{Expectation, Flat, FlatNode, ValueId};
use crate::base::{Result, ensure};
use crate::graph::Dim;
use crate::operator::host::{
    Caller, Kernel, Known, NodeSpec, Outputs, PredictorSettings, RunSettings,
};
use crate::tensor::DType;

/// The state of one pass over a graph and its subgraphs.
pub(super) struct Inference<'a> {
    pub(super) flat: &'a mut Flat,
    pub(super) settings: &'a Arc<PredictorSettings>,
    folder: Option<Folder>,
    sizes: Sizes,
    follows_sizes: bool,
    last_symbol: i64,
}

pub(super) fn infer_and_fold(
    flat: &mut Flat,
    settings: &Arc<PredictorSettings>,
    [folds, follows_sizes]: [bool; 2],
) -> Result<()> {
    let sizes = flat.values.iter().filter_map(|known| known.shape.as_ref()).flatten();
    let mut last_symbol = sizes.copied().fold(-1, i64::min);
    flat.values.iter_mut().for_each(|known| name_sizes(known, &mut last_symbol));
    let (folder, sizes) = (folds.then(|| Folder::new(flat, settings)), Sizes::default());
    let (nodes, expectations) = (mem::take(&mut flat.nodes), mem::take(&mut flat.expectations));
    let mut kept = Vec::new();
    let mut inference = Inference { flat, settings, folder, sizes, follows_sizes, last_symbol };
    let result = inference.nodes(nodes, expectations, &mut kept);
    if follows_sizes {
        inference.sizes.merge(&mut kept, &inference.flat.values, &mut HashMap::new());
    }
    flat.nodes = kept;
    result
}

/// Gives each unknown size a name, so that operators can tell where it recurs.
fn name_sizes(known: &mut Known, last_symbol: &mut i64) {
    for size in known.shape.iter_mut().flatten().filter(|size| **size == -1) {
        *last_symbol -= 1;
        *size = *last_symbol;
    }
}

impl Inference<'_> {
    /// Visits nodes in their order, and adds those that must still run to `kept`.
    pub(super) fn nodes(
        &mut self,
        nodes: Vec<FlatNode>,
        expectations: Vec<Expectation>,
        kept: &mut Vec<FlatNode>,
    ) -> Result<()> {
        let mut expectations = expectations.into_iter().peekable();
        for (position, mut node) in nodes.into_iter().enumerate() {
            while let Some(expectation) = expectations.next_if(|next| next.before == position) {
                check(&expectation, &self.flat.values[expectation.value])?;
            }
            self.sizes.forget(&node.outputs);
            match node.control.take() {
                Some(control) => self.control(node, control, kept)?,
                None => kept.extend(self.operator(node)?),
            }
        }
        expectations.try_for_each(|it| check(&it, &self.flat.values[it.value]))
    }

    /// Returns the node unless constants replace it.
    fn operator(&mut self, mut node: FlatNode) -> Result<Option<FlatNode>> {
        self.sizes.settle_reshape(&mut node, self.flat);
        let inputs = self.flat.known_inputs(&node);
        let visited = visit(&node, &inputs, self.settings, self.folder.as_mut());
        let (mut outputs, mut is_folded) = visited.map_err(|error| node.spec.blame(error))?;
        if self.follows_sizes
            && !is_folded
            && let Some(constant) = self.sizes.follow(&node, self.flat, self.settings)
        {
            (outputs, is_folded) = (vec![Known::constant(constant)], true);
        }
        if let [output] = &mut outputs[..] {
            self.sizes.refine(&node, self.flat, output);
        }
        self.record(&node.outputs, outputs);
        Ok((!is_folded).then_some(node))
    }

    pub(super) fn record(&mut self, values: &[ValueId], known: Vec<Known>) {
        for (mut known, &value) in known.into_iter().zip(values) {
            name_sizes(&mut known, &mut self.last_symbol);
            self.flat.values[value] = known;
        }
    }

    pub(super) fn folds(&self) -> bool {
        self.folder.is_some()
    }
}

/// What is known of a node's outputs, and whether they are constants that replace it.
fn visit(
    node: &FlatNode,
    inputs: &[Option<&Known>],
    folding: &Arc<PredictorSettings>,
    folder: Option<&mut Folder>,
) -> Result<(Vec<Known>, bool)> {
    let (spec, operator) = (&node.spec, &node.spec.operator);
    let mut outputs = spec.infer(&folding.resources, inputs)?;
    let can_fold = is_removable(node)
        && operator.is_foldable()
        && inputs.iter().flatten().all(|input| input.constant.is_some());
    if let Some(folder) = folder.filter(|_| can_fold)
        && let Some(outputs) = folder.evaluate(spec, inputs, &outputs)?
    {
        return Ok((outputs.into_iter().map(Known::constant).collect(), true));
    }
    for (position, input) in inputs.iter().enumerate() {
        if let Some(input) = input.filter(|_| operator.input(position).has(abi::PORT_MUTATED)) {
            outputs.push(Known { constant: None, ..input.clone() });
        }
    }
    Ok((outputs, false))
}

/// Runs a node that never blocks on constants.
pub(super) fn evaluate(
    spec: &NodeSpec,
    inputs: &[Option<&Known>],
    settings: &Arc<PredictorSettings>,
) -> Result<Outputs> {
    let kernel = Arc::new(Kernel::create(spec, settings, inputs, None, None)?.0);
    let tensors = inputs.iter().map(|input| input.and_then(|input| input.constant.clone()));
    let states = kernel.new_states();
    kernel.call(
        tensors.collect(),
        Caller { states: states.as_ref(), ..Caller::new(settings, RunSettings::default(), None) },
    )
}

fn is_removable(node: &FlatNode) -> bool {
    match &node.control {
        Some(control) => {
            let mut nodes = control.subgraphs.iter().flat_map(|subgraph| &subgraph.flat.nodes);
            // What was inferred holds only if no branch that cannot run is taken.
            control.subgraphs.iter().all(|subgraph| subgraph.failure.is_none())
                && nodes.all(|node| !node.is_kept && is_removable(node))
        }
        None => node.spec.operator.is_removable() && node.outputs.len() == node.spec.num_outputs,
    }
}

fn check(Expectation { model, input, .. }: &Expectation, known: &Known) -> Result<()> {
    let fits = |(dim, &size): (&Dim, &i64)| {
        size < 0 || !matches!(dim, &Dim::Fixed(fixed) if fixed != size as usize)
    };
    let shapes = input.shape.as_ref().zip(known.shape.as_ref());
    let is_fine = known.dtype.is_none_or(|dtype| dtype == input.dtype)
        && shapes.is_none_or(|(dims, sizes)| {
            dims.len() == sizes.len() && dims.iter().zip(sizes).all(fits)
        });
    let is_fine = is_fine || input.is_optional && known.dtype == Some(DType::None);
    ensure!(is_fine, "node `{model}`: input `{}` must be {input}, not {known}", input.name);
    Ok(())
}

/// Keeps each node that the graph needs as it was written, and whose inference is unproven. Passes may
/// leave only its inferred sizes in use, and then its run is all that checks them.
pub(super) fn keep_unproven(flat: &mut Flat) {
    let mut is_needed = vec![false; flat.values.len()];
    keep_unproven_of(flat, &mut is_needed);
}

fn keep_unproven_of(flat: &mut Flat, is_needed: &mut [bool]) {
    flat.outputs.iter().for_each(|&(_, value)| is_needed[value] = true);
    for node in flat.nodes.iter_mut().rev() {
        if node.is_needed(is_needed) {
            node.is_kept = node.spec.operator.has_unproven_inference();
            node.subgraphs().for_each(|subgraph| keep_unproven_of(subgraph, is_needed));
        }
    }
}

impl FlatNode {
    /// Tells whether it must run, given the values that later nodes need, and adds to those.
    fn is_needed(&self, needed: &mut [bool]) -> bool {
        let stays =
            self.is_kept || !is_removable(self) || self.outputs.iter().any(|&value| needed[value]);
        self.inputs.iter().flatten().for_each(|&value| needed[value] |= stays);
        stays
    }
}

/// Removes the pure nodes that no output and no other node needs, and likewise the optional outputs
/// of built-ins.
pub(super) fn remove_unused(flat: &mut Flat) {
    let mut is_needed = vec![false; flat.values.len()];
    remove_unused_of(flat, &mut is_needed);
}

fn remove_unused_of(flat: &mut Flat, is_needed: &mut [bool]) {
    flat.outputs.iter().for_each(|&(_, value)| is_needed[value] = true);
    flat.nodes.reverse();
    flat.nodes.retain_mut(|node| {
        while let [_, .., last] = node.outputs[..]
            && let port = node.spec.operator.output(node.outputs.len() - 1)
            && node.built_in().is_some()
            && port.optional
            && !port.variadic
            && !is_needed[last]
        {
            node.outputs.pop();
            node.spec.num_outputs -= 1;
        }
        let stays = node.is_needed(is_needed);
        node.subgraphs().filter(|_| stays).for_each(|it| remove_unused_of(it, is_needed));
        stays
    });
    flat.nodes.reverse();
}
