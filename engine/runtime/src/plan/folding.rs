//! Folding constants, within a budget.
//!
//! A few bytes of a file can ask for a huge tensor, or for hours of arithmetic. What is beyond the
//! budget is left to the runs, which have the memory limit and can have a deadline.

use std::collections::HashMap;
use std::sync::Arc;

use opweave_abi as abi;

use super::{Flat, fuse, infer};
use crate::base::{Device, ErrorKind, Result};
use crate::operator::Resources;
use crate::operator::host::{Known, NodeSpec, Outputs, PredictorSettings};
use crate::tensor::memory::{Allocation, Limit, Pool};
use crate::tensor::{Identity, Tensor};

/// Every graph gets this many bytes and steps, and more for each byte of its constants.
const BYTES: usize = 128 << 20;
const STEPS: usize = 1 << 28;
const FOR_EACH_BYTE: usize = 16;
/// A result is remembered if it comes from a constant of this many elements.
const WORTH_SHARING: usize = 1024;

pub(super) struct Folder {
    /// By their inputs, so that a weight which many nodes transpose or cast stays one weight.
    results: HashMap<Vec<Option<Identity>>, (NodeSpec, Outputs)>,
    /// With a pool that gives out no more than the budget.
    settings: Arc<PredictorSettings>,
    steps: usize,
}

impl Folder {
    pub(super) fn new(flat: &Flat, settings: &PredictorSettings) -> Self {
        let constants = flat.values.iter().filter_map(|known| known.constant.as_ref());
        let more = FOR_EACH_BYTE * Tensor::distinct_bytes(constants);
        let engine_pool = settings.resources.host.clone();
        let allocate = move |bytes| {
            let block = engine_pool.block(bytes)?;
            Ok(Allocation::new(block.allocation.address, block))
        };
        let host = Pool::without_cache(Limit::new(BYTES + more), Box::new(allocate));
        let resources = Arc::new(Resources { host, ..Resources::clone(&settings.resources) });
        let settings = Arc::new(PredictorSettings { resources, ..settings.clone() });
        Self { results: HashMap::new(), settings, steps: STEPS + more }
    }

    /// Computes a node's outputs, unless that costs more than is left, or dequantises weights.
    pub(super) fn evaluate(
        &mut self,
        spec: &NodeSpec,
        inputs: &[Option<&Known>],
        outputs: &[Known],
    ) -> Result<Option<Outputs>> {
        // A GPU has no integer convolution, and a float one is fast only with constant weights.
        let is_wanted = |it: &Known| self.settings.device != Device::Cpu && it.rank() > Some(2);
        if matches!(outputs, [it] if fuse::dequantises_weights(inputs, it) && !is_wanted(it)) {
            return Ok(None);
        }
        let constants = inputs.iter().map(|input| input.and_then(|it| it.constant.as_ref()));
        let is_large = constants.clone().flatten().any(|it| it.len() >= WORTH_SHARING);
        let key = is_large.then(|| constants.map(|it| it.map(Tensor::identity)).collect());
        if let Some((earlier, outputs)) = key.as_ref().and_then(|key| self.results.get(key))
            && earlier.computes_as(spec)
        {
            return Ok(Some(outputs.clone()));
        }
        let Some(left) = self.steps.checked_sub(steps(spec, inputs, outputs)) else {
            return Ok(None);
        };
        self.steps = left;
        match infer::evaluate(spec, inputs, &self.settings) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
            Err(error) => Err(error),
            Ok(outputs) => {
                self.results.extend(key.map(|key| (key, (spec.clone(), outputs.clone()))));
                Ok(Some(outputs))
            }
        }
    }
}

/// Roughly the most steps that a node can take. Writing its outputs is paid for in bytes.
fn steps(spec: &NodeSpec, inputs: &[Option<&Known>], outputs: &[Known]) -> usize {
    let read = inputs.iter().flatten().map(|known| elements(known));
    if !spec.operator.declares(abi::OPERATOR_HINT_COSTLY) {
        return read.fold(0, usize::saturating_add);
    }
    let all_pairs = read.clone().fold(1, usize::saturating_mul);
    let written = outputs.iter().map(elements).max().unwrap_or(1);
    all_pairs.max(written.saturating_mul(read.max().unwrap_or(1)))
}

/// A size of 0 counts as 1, since a kernel may still walk the other axes.
fn elements(known: &Known) -> usize {
    let sizes = known.shape.iter().flatten();
    sizes.map(|&size| size.max(1) as usize).fold(1, usize::saturating_mul)
}
