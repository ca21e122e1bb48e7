//! Predictors: planned graphs that can be run and cloned from any thread.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::inputs::{self, OptionalInputs};
use super::stream::Stream;
use crate::api::Engine;
use crate::base::config::MOST_THREADS;
use crate::base::{Device, Error, Result, ensure, list};
use crate::exec::{OrderedStates, Owner, PendingRun, Run};
use crate::graph::{Graph, Input, Origin, ValueInfo};
use crate::operator::host::{Kernel, PredictorSettings, RunSettings, derive_seed};
use crate::plan::{Plan, PlanOptions};
use crate::tensor::{Tensor, Tensors};
use crate::trace::Meter;
use opweave_scheduler::Priority;

/// How long a health check waits for a worker process to start again.
const RESTART_TIME: Duration = Duration::from_secs(1);

/// How a predictor is made.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PredictorOptions {
    /// How many threads one operator may keep busy, in place of the engine's setting. OpenMP and MKL
    /// in a plugin get this many too, or 1 if neither this nor the setting is given.
    pub math_threads: Option<usize>,
    /// Where its nodes run, in place of the engine's setting.
    pub device: Option<Device>,
    /// The outputs that [stay on that device](Tensor::device), to be inputs of a later run say. A name
    /// that ends in `*` stands for all that start so. Other outputs are in host memory.
    pub device_outputs: Vec<String>,
    /// What the seeds that operators see are derived from.
    pub seed: u64,
    /// Keeps what [`Predictor::after_fork`] needs: the attributes and constants of plugins' nodes.
    #[doc(hidden)]
    pub survives_fork: bool,
}

/// How one run is made.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RunOptions {
    /// When the run is cancelled and fails. Operators see the time left.
    pub deadline: Option<Instant>,
    /// Its priority among the engine's ready work.
    pub priority: Priority,
    /// Fails as overloaded, in place of waiting, while `OPWEAVE_MAX_PENDING` operations are pending.
    pub or_refuse: bool,
}

/// A planned graph. Many threads may run it at once.
///
/// Clones share the plan and the weights. Each has its own ordered operator state, which starts anew,
/// and its own seeds.
pub struct Predictor {
    pub(super) plan: Arc<Plan>,
    pub(super) optional: Option<Arc<OptionalInputs>>,
    states: Arc<OrderedStates>,
    pub(super) settings: Arc<PredictorSettings>,
    pub(super) math_threads: Option<usize>,
    pub(super) origin: Arc<Origin>,
    seed: u64,
    /// How many of each it has had, for their seeds.
    runs: AtomicU64,
    clones: AtomicU64,
    /// Last, so that kernels are destroyed while the engine lives.
    engine: Engine,
}

impl Predictor {
    pub(crate) fn new(engine: &Engine, graph: Graph, options: &PredictorOptions) -> Result<Self> {
        if engine.scheduler().is_inherited() {
            return Err(Error::misuse("this engine was inherited through a fork: make a new one"));
        }
        let &PredictorOptions { math_threads, device, ref device_outputs, seed, survives_fork } =
            options;
        let settings = engine.predictor_settings(math_threads)?;
        let device = device.unwrap_or(settings.device);
        settings.resources.gpus.get(device)?;
        let device_outputs = device_outputs.as_slice().into();
        let settings = Arc::new(PredictorSettings { device, device_outputs, ..settings });
        let options = PlanOptions { survives_fork, ..plan_options(engine) };
        let (optional, origin) = (OptionalInputs::of(&graph), Origin::of(&graph));
        let mut plan = Arc::new(Plan::new(graph, &settings, options)?);
        // Two plans would split the ordered state between them.
        if let Some(optional) = optional.as_ref().filter(|_| !plan.ordered_steps.is_empty()) {
            drop(plan);
            plan = optional.plan(&settings, options)?;
        }
        let mut predictor = Self::over(engine, plan, settings, seed);
        (predictor.optional, predictor.math_threads) = (optional, math_threads);
        predictor.origin = origin.into();
        Ok(predictor)
    }

    pub(super) fn over(
        engine: &Engine,
        plan: Arc<Plan>,
        settings: Arc<PredictorSettings>,
        seed: u64,
    ) -> Self {
        let (states, engine) = (OrderedStates::new(&plan, engine.scheduler()), engine.clone());
        let (optional, math_threads, origin, runs, clones) = Default::default();
        Self { plan, optional, states, settings, math_threads, origin, seed, runs, clones, engine }
    }

    /// The inputs that a run must be given.
    pub fn inputs(&self) -> &[Input] {
        let inputs = &self.plan.inputs;
        &inputs[..self.optional.as_ref().map_or(inputs.len(), |optional| optional.required())]
    }

    /// The outputs that a run returns, with as much of their types and shapes as can be inferred.
    pub fn outputs(&self) -> &[ValueInfo] {
        &self.plan.inferred
    }

    /// The input of this name, or an error that lists those there are. It may be an ONNX input that
    /// has an initializer, which a run need not be given.
    pub fn input(&self, name: &str) -> Result<&Input> {
        let position = self.position(name)?;
        let optional = || &self.optional_inputs()[position - self.inputs().len()];
        Ok(self.inputs().get(position).unwrap_or_else(optional))
    }

    /// The name of each node that a run executes, and its device.
    pub fn placement(&self) -> impl Iterator<Item = (&str, Device)> {
        let kernels = self.plan.all_steps().into_iter().filter_map(|step| step.kernel());
        kernels.map(|kernel| (kernel.name.as_str(), kernel.device()))
    }

    /// Whether a run only computes: no operator may block, finishes later or is isolated.
    #[doc(hidden)]
    pub fn never_waits(&self) -> bool {
        self.plan.all_steps().iter().all(|step| {
            let computes =
                |it: &Arc<Kernel>| !it.operator.finishes_later && !it.operator.is_isolated();
            !step.may_block() && step.kernel().is_none_or(computes)
        })
    }

    /// Runs the graph on named inputs, and waits for its outputs.
    pub fn run<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Result<Tensors> {
        self.run_with(inputs, &RunOptions::default())
    }

    /// Like [`run`](Self::run), with a deadline or a priority. Called from inside an operator that
    /// may block, the run nests in that operator.
    pub fn run_with<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
        options: &RunOptions,
    ) -> Result<Tensors> {
        let run = self.prepare(inputs, options)?;
        match run.watches_calls() {
            true => PendingRun::start(Ok(run), self.engine.0.clone()).wait(),
            false => run.execute(self.engine.0.executor()),
        }
    }

    /// Starts a run, and returns without blocking; in naive mode, once the run has ended.
    ///
    /// Runs use ordered state in the order of these calls. If `OPWEAVE_MAX_PENDING` is reached, the
    /// run starts once there is room and it, or a later run of this clone, is waited for. An input on a
    /// GPU that must be copied, such as another library's, is waited for before this returns.
    ///
    /// ```
    /// # use opweave::{Predictor, Result, RunOptions, Tensor};
    /// # use std::time::{Duration, Instant};
    /// async fn score(predictor: &Predictor, x: Tensor) -> Result<f32> {
    ///     let mut options = RunOptions::default();
    ///     options.deadline = Some(Instant::now() + Duration::from_millis(50));
    ///     let outputs = predictor.run_async([("x", x)], &options).await?;
    ///     Ok(outputs["score"].data()?[0])
    /// }
    /// ```
    pub fn run_async<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
        options: &RunOptions,
    ) -> PendingRun {
        PendingRun::start(self.prepare(inputs, options), self.engine.0.clone())
    }

    /// Runs each of `batches`, as many at once as `clones` clones would, and gives each with its
    /// outputs, in order. An error comes after all earlier results, and is then given again and again.
    ///
    /// Batches are read on the calling thread, so while that waits for one, no result is given.
    /// More than one clone is refused for a graph with ordered state, since each would see only a
    /// part of the data.
    pub fn stream<I: IntoIterator<Item = Result<Tensors>>>(
        &self,
        batches: I,
        clones: usize,
    ) -> Result<impl Iterator<Item = Result<(Tensors, Tensors)>>> {
        self.check_clones(clones).map(|()| Stream::new(self, batches.into_iter(), clones))
    }

    pub(crate) fn check_clones(&self, clones: usize) -> Result<()> {
        ensure!((1..=MOST_THREADS).contains(&clones), "clones must be 1 to {MOST_THREADS}");
        if let Some(node) = self.ordered_node().filter(|_| clones > 1) {
            return Err(Error::invalid(format_args!(
                "node `{node}` has ordered state and must see all the data in order, \
                 so it cannot run on {clones} clones"
            )));
        }
        Ok(())
    }

    fn prepare<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
        options: &RunOptions,
    ) -> Result<Arc<Run>> {
        let (plan, inputs) = self.arrange(inputs)?;
        Ok(self.new_run(plan, inputs, options))
    }

    /// Checks a run's inputs, and returns the plan for them with them in its order.
    #[inline]
    pub(super) fn arrange<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Result<(Arc<Plan>, Vec<Tensor>)> {
        let (required, optional) = (self.inputs().len(), self.optional_inputs().len());
        let mut given = vec![None; required + optional];
        for (name, tensor) in inputs {
            let name = name.as_ref();
            ensure!(
                given[self.position(name)?].replace(tensor).is_none(),
                "input `{name}` is given twice"
            );
        }
        let mut plan = self.plan.clone();
        if let Some(optional) = &self.optional {
            if plan.inputs.len() == required && given[required..].iter().any(Option::is_some) {
                plan = optional.plan(&self.settings, plan_options(&self.engine))?;
            }
            optional.fill_in(&mut given[required..]);
        }
        let mut inputs = inputs::check(&plan, given)?;
        if !inputs.iter().all(Tensor::is_on_host) {
            inputs::bring_home(&plan, &mut inputs, &self.settings.resources.host)?;
        }
        Ok((plan, inputs))
    }

    #[inline]
    pub(super) fn new_run(
        &self,
        plan: Arc<Plan>,
        inputs: Vec<Tensor>,
        &RunOptions { deadline, priority, or_refuse }: &RunOptions,
    ) -> Arc<Run> {
        // The first run for the seed 0 has the seed 0.
        let seed = derive_seed(self.seed, self.runs.fetch_add(1, Relaxed)) ^ derive_seed(0, 0);
        let (predictor, settings) =
            (self.settings.clone(), RunSettings { priority, deadline, seed });
        Run::new(plan, self.states.clone(), predictor, settings, or_refuse, inputs)
    }

    /// Fails if one of its GPUs has, or one of its plugins' workers does not start soon.
    pub(crate) fn check_health(&self) -> Result<()> {
        let (steps, since) = (self.plan.all_steps(), Instant::now());
        let kernels = || steps.iter().filter_map(|step| step.kernel());
        let devices: HashSet<_> = kernels().map(|kernel| kernel.device()).collect();
        devices.into_iter().try_for_each(|device| self.engine.check_device(device))?;
        let mut workers = kernels().filter_map(|it| it.operator.plugin.supervisor.as_ref());
        workers.try_for_each(|worker| worker.revive(&|| since.elapsed() > RESTART_TIME))
    }

    /// The inputs that a run may leave out, because the model has an initializer for each.
    pub fn optional_inputs(&self) -> &[Input] {
        self.optional.as_ref().map_or(&[], |optional| optional.declared())
    }

    /// A seed that neither a run nor an earlier clone has.
    pub(super) fn clone_seed(&self) -> u64 {
        derive_seed(derive_seed(!self.seed, 0), self.clones.fetch_add(1, Relaxed))
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.engine
    }

    pub(crate) fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Whether a failed run can be repeated, since no operator with effects has been called in it.
    pub(crate) fn may_run_again(&self, error: &Error) -> bool {
        !self.plan.has_had_effects(error.node())
    }

    pub(crate) fn meter(&self) -> Option<&Meter> {
        self.settings.meter.as_deref()
    }

    pub(crate) fn with_meter(mut self, meter: &Arc<Meter>) -> Self {
        Arc::make_mut(&mut self.settings).meter = Some(meter.clone());
        self
    }

    /// The name of the first node that has ordered state.
    pub(crate) fn ordered_node(&self) -> Option<&str> {
        self.plan.ordered_steps.first().map(|&at| self.plan.steps[at].name.as_str())
    }

    fn position(&self, name: &str) -> Result<usize> {
        let names = || self.inputs().iter().chain(self.optional_inputs()).map(Input::name);
        let unknown =
            || Error::invalid(format!("the graph has no input `{name}`; it has {}", list(names())));
        names().position(|known| known == name).ok_or_else(unknown)
    }
}

/// What jobs need.
#[cfg(feature = "tensor-files")]
impl Predictor {
    /// Like [`stream`](Self::stream), but goes on after a run has failed. An empty batch is not run.
    pub(crate) fn outcomes(
        &self,
        batches: impl Iterator<Item = Result<Tensors>>,
        clones: usize,
    ) -> impl Iterator<Item = (Tensors, Result<Tensors>)> {
        let mut stream = Stream::new(self, batches, clones);
        stream.goes_on = true;
        std::iter::from_fn(move || stream.next_outcome())
    }

    pub(crate) fn is_pure(&self) -> bool {
        !self.plan.has_had_effects(None)
    }

    pub(crate) fn device(&self) -> Device {
        self.settings.device
    }

    pub(crate) fn is_isolated(&self, plugin: Option<&str>) -> bool {
        let mut kernels = self.plan.all_steps().into_iter().filter_map(|step| step.kernel());
        kernels.any(|it| {
            it.operator.is_isolated() && it.operator.plugin.session.name.as_deref() == plugin
        })
    }

    /// Those of the libraries whose operators it calls, and of those that a plugin could call in turn.
    #[cfg(feature = "parquet")]
    pub(crate) fn plugin_digests(&self) -> std::collections::BTreeSet<u64> {
        let kernels = self.plan.all_steps().into_iter().filter_map(|step| step.kernel());
        let plugins = kernels.map(|it| &it.operator.plugin).filter(|it| it.session.name.is_some());
        let own: Vec<_> = plugins.map(|plugin| plugin.digest.get().copied()).collect();
        let others =
            if own.is_empty() { vec![] } else { self.settings.resources.registry.digests() };
        own.into_iter().flatten().chain(others).collect()
    }

    /// Leaves out the seeds of so many runs, which an earlier process may have used.
    #[cfg(feature = "parquet")]
    pub(crate) fn skip_seeds(&self, runs: u64) {
        self.runs.fetch_add(runs, Relaxed);
    }
}

fn plan_options(engine: &Engine) -> PlanOptions<'_> {
    PlanOptions { skipped_passes: &engine.config().skip_passes, ..PlanOptions::default() }
}

impl Clone for Predictor {
    fn clone(&self) -> Self {
        let (plan, settings) = (self.plan.clone(), self.settings.clone());
        let mut clone = Self::over(&self.engine, plan, settings, self.clone_seed());
        (clone.optional, clone.math_threads) = (self.optional.clone(), self.math_threads);
        clone.origin = self.origin.clone();
        clone
    }
}

impl Drop for Predictor {
    fn drop(&mut self) {
        if self.engine.scheduler().is_inherited() {
            // Its kernels' threads and connections are the parent's.
            std::mem::forget((self.plan.clone(), self.states.clone(), self.settings.clone()));
            std::mem::forget(self.optional.take());
        } else if Arc::strong_count(&self.plan) == 1 {
            // The last clone: what its runs have left in the cache is unlikely to suit another graph.
            self.settings.resources.host.empty_cache();
        }
    }
}

impl std::fmt::Debug for Predictor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Predictor").field("inputs", &self.inputs()).finish_non_exhaustive()
    }
}
