//! `If`, `Loop`, `Scan` and `SequenceMap`, whose subgraphs become plans of their own.
//!
//! Until inference is done, a subgraph's nodes use the values of the outermost graph, so that types,
//! sizes and constants flow into it. Then it is [extracted](extract), and what it uses of the graphs
//! around it becomes further inputs, its *captures*.

mod extract;
mod infer;
mod kind;

use std::ops::Range;
use std::sync::Arc;

pub(super) use self::extract::extract;
pub(crate) use self::kind::{Kind, Lane};
use super::{Flat, Plan, ValueId};
use crate::base::{Error, Origin, Result};
use crate::graph::{Dim, Graph, ValueInfo};
use crate::operator::host::Known;
use crate::tensor::{DType, Tensor};

/// The part of a flat node that is control flow.
#[derive(Clone)]
pub(super) struct Control {
    pub(super) kind: Kind,
    pub(super) subgraphs: Vec<Subgraph>,
}

#[derive(Clone)]
pub(super) struct Subgraph {
    /// It has values of its own once it has been extracted.
    pub(super) flat: Flat,
    inputs: Vec<ValueId>,
    /// The rank that each input is declared with, and what is declared of the outputs.
    ranks: Vec<Option<usize>>,
    declared: Vec<ValueInfo>,
    /// Its captures' positions among the node's inputs.
    captures: Range<usize>,
    /// Why a branch cannot run, which matters only if it is taken.
    pub(super) failure: Option<Error>,
}

/// A step that is control flow.
pub(crate) struct Flow {
    pub(crate) kind: Kind,
    pub(crate) origin: Origin,
    pub(crate) bodies: Vec<Body>,
}

/// A planned subgraph. Its plan's first slots are its inputs, and then its captures.
#[derive(Clone)]
pub(crate) struct Body {
    pub(crate) plan: Result<Arc<Plan>>,
    pub(crate) captures: Range<usize>,
    /// Whether its segments may simply run one after another, on the thread of the step.
    pub(crate) runs_in_line: bool,
    /// The types that its plan relies on for its inputs.
    pub(crate) input_types: Vec<Option<DType>>,
    /// Whether each input is declared as a vector, as a `Loop`'s trip number may be.
    pub(crate) are_vectors: Vec<bool>,
    /// The type and shape to give each output when there is no trip to tell.
    pub(crate) absent_outputs: Vec<(DType, Vec<usize>)>,
}

impl Subgraph {
    pub(super) fn new(graph: &Graph, flat: Flat, inputs: Vec<ValueId>) -> Self {
        let ranks = graph.inputs.iter().map(|input| input.shape().map(<[_]>::len)).collect();
        let declared = graph.declared.clone();
        Self { flat, inputs, ranks, declared, captures: 0..0, failure: None }
    }

    /// Plans one that has been extracted.
    pub(super) fn plan(self, plan: impl FnOnce(Flat) -> Result<Plan>) -> Result<Body> {
        let Self { flat, inputs, ranks, declared, captures, failure } = self;
        let input_types = flat.values[..inputs.len()].iter().map(|known| known.dtype).collect();
        let absent = |(at, &(_, value)): (usize, &(_, ValueId))| {
            absent(&flat.values[value], declared.get(at))
        };
        let absent_outputs = flat.outputs.iter().enumerate().map(absent).collect();
        let plan = match failure {
            Some(error) => Err(error),
            None => Ok(Arc::new(plan(flat)?)),
        };
        let runs_in_line = plan.iter().all(|plan| plan.can_run_in_line());
        let are_vectors = ranks.iter().map(|&rank| rank == Some(1)).collect();
        Ok(Body { plan, captures, runs_in_line, input_types, are_vectors, absent_outputs })
    }
}

/// What is inferred, or else declared, with 0 for an unknown size.
fn absent(known: &Known, declared: Option<&ValueInfo>) -> (DType, Vec<usize>) {
    let dtype = known.dtype.or(declared.and_then(|it| it.dtype)).unwrap_or(DType::F32);
    let declared = declared.and_then(|it| it.shape.as_deref()).unwrap_or_default();
    let stated =
        |axis: usize| if let Some(&Dim::Fixed(size)) = declared.get(axis) { size } else { 0 };
    let size = |axis: usize| {
        let inferred = known.shape.as_ref().and_then(|shape| shape[axis].try_into().ok());
        inferred.unwrap_or_else(|| stated(axis))
    };
    (dtype, (0..known.rank().unwrap_or(declared.len())).map(size).collect())
}

impl Flow {
    pub(crate) fn plans(&self) -> impl Iterator<Item = &Arc<Plan>> {
        self.bodies.iter().flat_map(|body| &body.plan)
    }

    /// Whether it waits for more than its own arithmetic.
    pub(super) fn waits(&self) -> bool {
        self.bodies.iter().any(|body| !body.runs_in_line) || self.plans().any(|plan| plan.waits)
    }

    /// A `Loop` may never end, so it must not hold a thread of the compute pool.
    pub(super) fn may_block(&self) -> bool {
        matches!(self.kind, Kind::Loop { .. })
            || self.waits()
            || self.plans().any(|plan| plan.may_block)
    }
}

/// Reads the condition of an `If` or a `Loop`.
pub(crate) fn condition(tensor: &Tensor) -> Result<bool> {
    match tensor.data() {
        Ok(&[condition]) => Ok(condition),
        _ => Err(Error::invalid(format_args!("the condition must be one bool, not {tensor}"))),
    }
}
