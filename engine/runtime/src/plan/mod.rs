//! From a graph to a plan, in passes: names to numbers, inference and folding, removal of unused
//! nodes, fusions, kernels and copies, and last the GPU's streams and the segments that the
//! scheduler runs.

mod describe;
mod folding;
mod fork;
mod fuse;
mod infer;
mod lower;
mod node;
mod place;
mod segment;
mod sizes;
mod streams;
mod usage;

use std::sync::Arc;

use opweave_scheduler::Name;

pub use self::describe::GraphInfo;
pub(crate) use self::describe::describe;
use self::fork::Recipe;
use self::node::FlatNode;
use crate::base::Result;
use crate::device::Gpu;
use crate::graph::{Graph, Input, ValueInfo};
use crate::operator::host::{Kernel, Known, PredictorSettings, States};
use crate::tensor::Tensor;
use crate::tensor::memory::Reservation;

/// A value's number: first in the flat graph, then as a slot of a run.
pub(crate) type ValueId = usize;

/// A graph without names or models, whose nodes come after those that they read.
#[derive(Default)]
struct Flat {
    /// The graph's inputs come first.
    values: Vec<Known>,
    nodes: Vec<FlatNode>,
    expectations: Vec<Expectation>,
    outputs: Vec<(Arc<str>, ValueId)>,
}

/// What a model that is used as a node declares of one of its inputs.
struct Expectation {
    /// The position of the model's first node.
    before: usize,
    model: String,
    input: Input,
    value: ValueId,
}

impl Flat {
    fn known_inputs(&self, node: &FlatNode) -> Vec<Option<&Known>> {
        node.inputs.iter().map(|input| input.map(|value| &self.values[value])).collect()
    }
}

/// What all clones of a predictor share.
pub(crate) struct Plan {
    /// Input `n` goes into slot `n`.
    pub(crate) inputs: Vec<Input>,
    /// Whether a run must check that its inputs' sizes of one name are equal.
    pub(crate) ties_named_sizes: bool,
    pub(crate) outputs: Vec<(Arc<str>, Source)>,
    /// What inference found of the outputs.
    pub(crate) inferred: Vec<ValueInfo>,
    /// How often each slot is read.
    pub(crate) reads: Vec<u32>,
    pub(crate) steps: Vec<Step>,
    /// The steps that have ordered state.
    pub(crate) ordered_steps: Vec<usize>,
    /// In push order.
    pub(crate) segments: Vec<Segment>,
    /// How many compute streams a run uses.
    pub(crate) streams: usize,
    /// Counts the weights against the memory limit.
    _weights: Vec<Reservation>,
}

/// How a graph is planned.
#[derive(Clone, Copy, Default)]
pub(crate) struct PlanOptions<'a> {
    pub(crate) skipped_passes: &'a [String],
    /// Whether the optional inputs are inputs, after the others, or are the constants that they default to.
    pub(crate) feeds_optional_inputs: bool,
    /// Whether to keep what [`Plan::after_fork`] needs.
    pub(crate) survives_fork: bool,
}

/// Where a step finds an input.
#[derive(Clone)]
pub(crate) enum Source {
    Omitted,
    Constant(Tensor),
    Slot(ValueId),
}

#[derive(Clone)]
pub(crate) struct Step {
    pub(crate) name: Name,
    pub(crate) action: Action,
    pub(crate) inputs: Vec<Source>,
    pub(crate) outputs: Vec<ValueId>,
    /// Its node's [number](FlatNode::number), for its seed.
    pub(crate) number: u64,
    recipe: Option<Arc<Recipe>>,
    /// For work on a GPU: its compute stream among the run's, and whether another waits for it.
    pub(crate) stream: usize,
    pub(crate) signals: bool,
    /// Whether nothing is gained by running it beside others: it is tiny, or only enqueues work.
    is_light: bool,
    /// Whether it keeps the whole compute pool busy by itself.
    fills_the_pool: bool,
}

#[derive(Clone)]
pub(crate) enum Action {
    /// With its pooled states, if it has any.
    Call(Arc<Kernel>, Option<Arc<States>>),
    Upload(Arc<Gpu>),
    Download(Arc<Gpu>),
    /// From the first GPU to the second.
    Transfer(Arc<Gpu>, Arc<Gpu>),
}

impl Step {
    fn new(name: Name, action: Action, inputs: Vec<Source>, outputs: Vec<ValueId>) -> Self {
        let (number, recipe, stream, signals, is_light, fills_the_pool) = Default::default();
        Self {
            name,
            action,
            inputs,
            outputs,
            number,
            recipe,
            stream,
            signals,
            is_light,
            fills_the_pool,
        }
    }

    pub(crate) fn kernel(&self) -> Option<&Arc<Kernel>> {
        match &self.action {
            Action::Call(kernel, _) => Some(kernel),
            _ => None,
        }
    }

    pub(crate) fn may_block(&self) -> bool {
        self.kernel().is_some_and(|kernel| !kernel.operator.info.never_blocks)
    }

    fn only_computes(&self) -> bool {
        self.kernel().is_some_and(|kernel| {
            kernel.operator.is_predictable()
                && kernel.gpu().is_none()
                && !kernel.has_ordered_state()
        })
    }

    /// Whether it must be an operation of its own: it may end late, or waits for earlier runs.
    fn stands_alone(&self) -> bool {
        match &self.action {
            Action::Call(kernel, _) => kernel.operator.finishes_later || kernel.has_ordered_state(),
            action => matches!(action, Action::Download(_)),
        }
    }
}

/// Steps that run one after another as one operation.
#[derive(Clone)]
pub(crate) struct Segment {
    pub(crate) steps: Vec<usize>,
    /// The segments that must end first.
    pub(crate) after: Vec<usize>,
}

impl Plan {
    pub(crate) fn new(
        graph: Graph,
        settings: &Arc<PredictorSettings>,
        options: PlanOptions<'_>,
    ) -> Result<Self> {
        let skipped = options.skipped_passes;
        let is_on = |pass: &str| !skipped.iter().any(|skipped| skipped == pass || skipped == "all");
        let resources = &settings.resources;
        let mut flat = lower::lower(&graph, &settings.catalog, options.feeds_optional_inputs)?;
        let has_weights = flat.values.iter().any(|known| known.constant.is_some());
        // Frees the rest, so that released weights can go.
        let Graph { mut inputs, optional_inputs, declared, names_are_hints, .. } = { graph };
        inputs.extend(optional_inputs.into_iter().filter(|_| options.feeds_optional_inputs));
        infer::keep_unproven(&mut flat);
        infer::infer_and_fold(&mut flat, settings, ["fold", "sizes"].map(is_on))?;
        infer::remove_unused(&mut flat);
        let inferred = describe::outputs(&flat, &inputs, &declared);
        fuse::fuse(&mut flat, settings, is_on);
        let placed = place::place(flat, inputs, settings, options.survives_fork)?;
        let mut plan = Self { inferred, ties_named_sizes: !names_are_hints, ..placed };
        plan.reserve_callees(settings);
        let needs = plan.needs();
        plan.streams = streams::assign(&mut plan.steps, &needs);
        plan.segments = segment::segments(&plan.steps, needs);
        if has_weights {
            resources.host.empty_cache(); // what folding and packing left behind
        }
        Ok(plan)
    }

    /// Lets each plugin's node keep a kernel for a nested call, however many nodes there are.
    fn reserve_callees(&self, settings: &PredictorSettings) {
        let kernels = self.steps.iter().filter_map(Step::kernel);
        settings.callees.reserve(kernels.filter(|it| it.operator.info.plugin.is_some()).count());
    }

    /// For each step, the earlier ones whose outputs it reads.
    fn needs(&self) -> Vec<Vec<usize>> {
        let mut producers = vec![None; self.reads.len()];
        let needs = |(at, step): (usize, &Step)| {
            let producer = |source: &Source| match *source {
                Source::Slot(value) => producers[value],
                _ => None,
            };
            let needs = step.inputs.iter().filter_map(producer).collect();
            step.outputs.iter().for_each(|&value| producers[value] = Some(at));
            needs
        };
        self.steps.iter().enumerate().map(needs).collect()
    }
}
