//! From a graph to a plan, in passes: names to numbers, inference and folding, removal of unused
//! nodes, fusions, kernels and copies, and last the GPU's streams and the segments that the
//! scheduler runs.

mod bind;
mod bundle;
pub(crate) mod control;
mod describe;
mod folding;
mod fork;
mod fuse;
mod home;
mod infer;
mod lower;
mod node;
mod place;
mod segment;
mod sizes;
mod span;
mod streams;
mod stretch;
mod usage;

use std::collections::HashSet;
use std::sync::Arc;

use opweave_abi as abi;
use opweave_scheduler::{Group, Name};

use self::bundle::Bundle;
use self::control::Flow;
pub use self::describe::GraphInfo;
pub(crate) use self::describe::describe;
use self::fork::Recipe;
pub(crate) use self::home::Home;
use self::node::FlatNode;
use self::place::Weights;
pub(crate) use self::span::{Choice, Replay, Span};
pub(crate) use self::stretch::Stretch;
use crate::base::{Origin, Result};
use crate::device::Gpu;
use crate::graph::{Graph, Input, ValueInfo};
use crate::operator::host::{Kernel, Known, PredictorSettings, States};
use crate::tensor::memory::Reservation;
use crate::tensor::{DType, Tensor};

/// The most steps of a [brief](Plan::is_brief) run, and the most elements of its inputs and constants.
const BRIEF_STEPS: usize = 64;
const BRIEF_ELEMENTS: usize = 4096;

/// A value's number: first in the flat graph, then as a slot of a run.
pub(crate) type ValueId = usize;

/// A graph without names or models, whose nodes come after those that they read.
#[derive(Clone, Default)]
struct Flat {
    /// The graph's inputs come first.
    values: Vec<Known>,
    nodes: Vec<FlatNode>,
    expectations: Vec<Expectation>,
    outputs: Vec<(Arc<str>, ValueId)>,
}

/// What a model that is used as a node declares of one of its inputs.
#[derive(Clone)]
struct Expectation {
    /// The position of the model's first node.
    before: usize,
    model: String,
    input: Input,
    value: ValueId,
}

impl Flat {
    /// Visits it, and its subgraphs at any depth.
    fn each_graph(&mut self, visit: &mut impl FnMut(&mut Self)) {
        self.nodes.iter_mut().flat_map(FlatNode::subgraphs).for_each(|it| it.each_graph(visit));
        visit(self);
    }

    fn known_inputs(&self, node: &FlatNode) -> Vec<Option<&Known>> {
        node.inputs.iter().map(|input| input.map(|value| &self.values[value])).collect()
    }
}

/// What all clones of a predictor share, or the same for a subgraph.
#[derive(Default)]
pub(crate) struct Plan {
    /// Input `n` goes into slot `n`.
    pub(crate) inputs: Vec<Input>,
    /// Where each input may be.
    pub(crate) homes: Vec<Home>,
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
    /// Each comes after those that it waits for.
    pub(crate) segments: Vec<Segment>,
    /// The same, in push order.
    pub(crate) bundles: Vec<Bundle>,
    /// How many compute streams a run uses.
    pub(crate) streams: usize,
    /// Whether any step [waits](Step::waits), and whether any [may block](Step::may_block).
    waits: bool,
    may_block: bool,
    /// Whether it is a few predictable built-in steps on small constants, so that small inputs rarely take long.
    is_brief: bool,
    /// Whether any call in it has a time-out that its run must watch.
    pub(crate) has_timed_calls: bool,
    /// Counts the weights, its subgraphs' too, against the memory limit.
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
    /// As [its node](FlatNode::has_channels_last) has.
    pub(crate) has_channels_last: bool,
    recipe: Option<Arc<Recipe>>,
    /// For work on a GPU: its compute stream among the run's, and whether another waits for it.
    pub(crate) stream: usize,
    pub(crate) signals: bool,
    /// If it may block: whose share of the custom-op pool it takes, and under which limit.
    pub(crate) group: Group,
    /// Whether nothing is gained by running it beside others: it is tiny, or only enqueues work.
    is_light: bool,
    /// Whether it keeps the whole compute pool busy by itself.
    fills_the_pool: bool,
    host_work: Option<HostWork>,
}

/// What the host computes for the kernels of a GPU, as it enqueues them.
#[derive(Clone, Copy, PartialEq)]
enum HostWork {
    /// It is the same whenever the shapes are.
    Shapes,
    Indices,
}

#[derive(Clone)]
pub(crate) enum Action {
    /// With its pooled states, if it has any.
    Call(Arc<Kernel>, Option<Arc<States>>),
    Control(Arc<Flow>),
    Upload(Arc<Gpu>),
    Download(Arc<Gpu>),
    /// From the first GPU to the second.
    Transfer(Arc<Gpu>, Arc<Gpu>),
}

impl Step {
    fn new(name: Name, action: Action, inputs: Vec<Source>, outputs: Vec<ValueId>) -> Self {
        let (number, recipe, stream, signals, is_light, fills_the_pool) = Default::default();
        let group = match &action {
            Action::Call(kernel, _) if kernel.may_block() => kernel.group,
            Action::Control(flow) => {
                let mut groups = flow.plans().flat_map(|plan| &plan.steps).map(|step| step.group);
                groups.find(|&group| group != Group::default()).unwrap_or_default().limited_by(None)
            }
            _ => Group::default(),
        };
        Self {
            name,
            action,
            inputs,
            outputs,
            number,
            has_channels_last: false,
            recipe,
            stream,
            signals,
            group,
            is_light,
            fills_the_pool,
            host_work: None,
        }
    }

    fn reads_only_the_shape(&self, input: usize) -> bool {
        self.kernel().is_some_and(|it| it.operator.input(input).has(abi::PORT_SHAPE_ONLY))
    }

    pub(crate) fn kernel(&self) -> Option<&Arc<Kernel>> {
        match &self.action {
            Action::Call(kernel, _) => Some(kernel),
            _ => None,
        }
    }

    pub(crate) fn flow(&self) -> Option<&Arc<Flow>> {
        if let Action::Control(flow) = &self.action { Some(flow) } else { None }
    }

    /// Its node, unless it is a copy between devices.
    pub(crate) fn origin(&self) -> Option<Origin> {
        let of_kernel = self.kernel().map(|kernel| kernel.operator.origin(kernel.name.as_str()));
        of_kernel.or_else(|| Some(self.flow()?.origin.clone()))
    }

    /// Whether it runs on the custom-op pool.
    pub(crate) fn may_block(&self) -> bool {
        self.flow().map_or_else(|| self.waits(), |flow| flow.may_block())
    }

    /// Whether it may wait for something else than its own arithmetic.
    fn waits(&self) -> bool {
        self.kernel().is_some_and(|kernel| kernel.may_block())
            || self.flow().is_some_and(|flow| flow.waits())
    }

    /// Whether it has ordered state, or a step in its subgraphs has.
    fn has_ordered_state(&self) -> bool {
        self.kernel().is_some_and(|kernel| kernel.has_ordered_state())
            || self.flow().is_some_and(|flow| flow.plans().any(|it| !it.ordered_steps.is_empty()))
    }

    fn only_computes(&self) -> bool {
        self.kernel().is_some_and(|kernel| {
            kernel.operator.is_predictable()
                && kernel.gpu().is_none()
                && !kernel.has_ordered_state()
                && !kernel.is_limited()
        })
    }

    /// Whether it must be an operation of its own: it may end late, or waits for earlier runs or a permit.
    fn stands_alone(&self) -> bool {
        match &self.action {
            Action::Call(kernel, _) => {
                kernel.operator.finishes_later || kernel.has_ordered_state() || kernel.is_limited()
            }
            action => matches!(action, Action::Download(_)) || self.has_ordered_state(),
        }
    }
}

/// Steps that run one after another.
#[derive(Clone)]
pub(crate) struct Segment {
    pub(crate) steps: Vec<usize>,
    /// The segments that must end first.
    pub(crate) after: Vec<usize>,
    pub(crate) stretch: Option<Arc<Stretch>>,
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
        control::extract(&mut flat.nodes, &flat.values);
        flat.each_graph(&mut |flat| fuse::fuse(flat, settings, is_on));
        let mut weights = Weights::default();
        let devices = place::output_devices(&flat, settings)?;
        let placed = place::place(flat, &devices, settings, &mut weights, options.survives_fork)?;
        let (ties_named_sizes, _weights) = (!names_are_hints, weights.into_reservations());
        let plan = Self { inputs, inferred, ties_named_sizes, _weights, ..placed };
        place::report(&plan, settings.device);
        plan.reserve_callees(settings);
        if has_weights {
            resources.host.empty_cache(); // what folding and packing left behind
        }
        Ok(plan)
    }

    /// Orders steps that use this many slots.
    fn of_steps(steps: Vec<Step>, outputs: Vec<(Arc<str>, Source)>, slots: usize) -> Self {
        let mut reads = vec![0; slots];
        let sources = steps.iter().flat_map(|step| &step.inputs);
        for source in sources.chain(outputs.iter().map(|(_, source)| source)) {
            if let Source::Slot(value) = *source {
                reads[value] += 1;
            }
        }
        let (waits, may_block) = (steps.iter().any(Step::waits), steps.iter().any(Step::may_block));
        let mut plan = Self { outputs, reads, steps, waits, may_block, ..Self::default() };
        let mut needs = plan.needs();
        let stretches = stretch::gather(&mut plan.steps, &needs);
        if !stretches.is_empty() {
            needs = plan.needs();
        }
        let has_ordered_state = |&at: &usize| plan.steps[at].has_ordered_state();
        plan.ordered_steps = (0..plan.steps.len()).filter(has_ordered_state).collect();
        plan.homes = plan.find_homes();
        plan.has_timed_calls = plan.steps.iter().any(|step| {
            step.kernel().is_some_and(|kernel| kernel.timeout.is_some())
                || step.flow().is_some_and(|flow| flow.plans().any(|it| it.has_timed_calls))
        });
        plan.streams = streams::assign(&mut plan.steps, &needs);
        plan.segments = segment::segments(&plan.steps, needs, stretches);
        plan.bundles = bundle::bundles(&plan.segments, |segment| {
            let first = &plan.steps[segment.steps[0]];
            !first.may_block() && !first.stands_alone() && segment.stretch.is_none()
        });
        let is_small =
            |source: &Source| !matches!(source, Source::Constant(it) if it.len() > BRIEF_ELEMENTS);
        // Small inputs can still make large values. Built-in kernels then watch the deadline themselves.
        let is_built_in =
            |step: &Step| step.kernel().is_some_and(|it| it.operator.info.plugin.is_none());
        let is_brief = |step: &Step| {
            is_built_in(step) && step.only_computes() && step.inputs.iter().all(is_small)
        };
        plan.is_brief = plan.segments.len() == 1
            && plan.steps.len() <= BRIEF_STEPS
            && plan.steps.iter().all(is_brief);
        plan
    }

    /// Whether a run on these inputs is likely to end sooner than another thread would wake.
    pub(crate) fn is_brief_for(&self, inputs: &[Tensor]) -> bool {
        let is_small = |input: &Tensor| {
            input.len() <= BRIEF_ELEMENTS
                && input.dtype() != DType::String
                && !input.dtype().is_container()
        };
        self.is_brief && inputs.iter().all(is_small)
    }

    /// Whether an operator with effects may have been called in a run that failed in the node of this
    /// name. Only what depends on that node has surely been skipped.
    pub(crate) fn has_had_effects(&self, failed: Option<&str>) -> bool {
        let has_effects = |it: &Step| it.kernel().is_some_and(|it| !it.operator.is_removable());
        let is_failed = |it: &&Step| it.kernel().is_some_and(|it| Some(it.name.as_str()) == failed);
        let mut missing = HashSet::<ValueId>::new();
        let is_known = self.all_steps().into_iter().filter(is_failed).count() == 1;
        self.steps.iter().any(|step| {
            let is_missing = |it: &Source| matches!(it, Source::Slot(it) if missing.contains(it));
            let is_skipped = step.inputs.iter().any(is_missing);
            if is_skipped || is_known && is_failed(&step) {
                missing.extend(&step.outputs);
            }
            let mut inner = step.flow().into_iter().flat_map(|flow| flow.plans());
            !is_skipped && (has_effects(step) || inner.any(|plan| plan.has_had_effects(None)))
        })
    }

    /// Its steps, and those of its subgraphs at any depth.
    pub(crate) fn all_steps(&self) -> Vec<&Step> {
        let mut all: Vec<_> = self.steps.iter().collect();
        let flows = self.steps.iter().filter_map(Step::flow);
        flows.flat_map(|flow| flow.plans()).for_each(|plan| all.extend(plan.all_steps()));
        all
    }

    /// Whether one thread can run all its segments in turn, and loses no overlap of waits by that.
    fn can_run_in_line(&self) -> bool {
        !self.steps.iter().any(Step::stands_alone) && (self.segments.len() < 2 || !self.waits)
    }

    /// Lets each plugin's node keep a kernel for a nested call, however many nodes there are.
    fn reserve_callees(&self, settings: &PredictorSettings) {
        let kernels = self.all_steps().into_iter().filter_map(Step::kernel);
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
