//! The engine: a scheduler, memory, a device and the operators that it knows.

use std::path::Path;
use std::sync::Arc;

use opweave_abi as abi;
use opweave_plugin::Plugin;
use opweave_scheduler::{Options, Scheduler};

use super::call::Calls;
use crate::api::{Predictor, PredictorOptions};
use crate::base::{Config, Device, EngineType, Reaper, Result, Timer};
use crate::device::Gpus;
use crate::exec::{Executor, Owner};
use crate::graph::Graph;
use crate::operator::host::PredictorSettings;
use crate::operator::{OperatorInfo, Registry, Resources, loader};
use crate::tensor::memory::{Limit, Pool};
use crate::trace::Profile;

/// Runs predictors. Clones are the same engine, and each predictor keeps it alive.
///
/// When the last of them is dropped, the engine finishes its work and joins its threads.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    /// First, so that all work has ended before the rest is dropped.
    pub(crate) scheduler: Scheduler,
    pub(crate) config: Config,
    pub(crate) timer: Timer,
    pub(super) calls: Calls,
    pub(crate) resources: Arc<Resources>,
}

impl Owner for Inner {
    fn executor(&self) -> Executor<'_> {
        Executor { scheduler: &self.scheduler, timer: &self.timer }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.scheduler.is_inherited() {
            // A plugin's shutdown might join threads that a fork did not copy.
            return std::mem::forget((self.resources.clone(), self.calls.plans.clone()));
        }
        // The timer may be in a cancellation callback that waits for the body which drops this.
        let joins = matches!(self.scheduler.enclosing_scope(), Ok(None));
        self.timer.stop(joins);
        self.resources.reaper.stop(joins);
    }
}

impl Engine {
    /// Makes an engine with the built-in operators. Threads start when there is work for them.
    pub fn new(config: Config) -> Result<Self> {
        config.validate()?;
        config.limit_simd()?;
        let profile = config.profile.as_deref().map(Profile::create).transpose()?;
        let limit = Limit::new(config.memory_limit);
        let is_naive = config.engine_type == EngineType::Naive;
        let tracer = profile.as_deref().map(Profile::meter);
        let gpus = Arc::new(Gpus::new(limit.clone(), is_naive, tracer));
        gpus.get(config.device)?;
        // Naive mode starts no thread.
        let reaper =
            if is_naive { Reaper::default() } else { Reaper::new(config.custom_op_idle_timeout) };
        let host = Pool::on_host(limit, reaper.clone());
        let registry = Arc::<Registry>::default();
        registry.add_in_process(None, opweave_ops::register)?;
        let resources = Resources {
            registry,
            host,
            gpus,
            reaper,
            pool_threads: config.cpu_threads,
            max_pending: config.max_pending,
            is_naive,
            checks_inference: true,
            profile,
        };
        Ok(Self::over(config, resources))
    }

    pub(crate) fn over(config: Config, resources: Resources) -> Self {
        let mut options = Options::default();
        options.naive = config.engine_type == EngineType::Naive;
        options.cpu_threads = config.cpu_threads;
        options.custom_op_threads = config.custom_op_threads;
        options.idle_timeout = config.custom_op_idle_timeout;
        options.max_pending = config.max_pending;
        options.stall_timeout = Some(config.stall_timeout);
        let observer = resources.profile.as_deref().map(Profile::observer);
        let (scheduler, timer) =
            (Scheduler::observed(options, observer), Timer::new("opweave-timer"));
        let calls = Calls::new(resources.reaper.clone());
        Self(Arc::new(Inner { scheduler, config, timer, calls, resources: Arc::new(resources) }))
    }

    pub(crate) fn predictor_settings(
        &self,
        math_threads: Option<usize>,
    ) -> Result<PredictorSettings> {
        PredictorSettings::new(&self.0.resources, &self.0.config, math_threads)
    }

    /// Loads a plugin library, and registers all of its operators or none. Loading the same content
    /// again does nothing. A library is never unloaded.
    ///
    /// # Safety
    /// This runs the library's code, which must keep the rules of the plugin ABI, and the file must
    /// not be overwritten in place while the process lives.
    pub unsafe fn load_plugin(&self, path: impl AsRef<Path>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.load_plugin_with(path, &[]) }
    }

    /// Like [`load_plugin`](Self::load_plugin), with named options such as an endpoint. The value
    /// `env:NAME` stands for that of the environment variable, which is the way to give a secret.
    ///
    /// # Safety
    /// As for [`load_plugin`](Self::load_plugin).
    pub unsafe fn load_plugin_with(
        &self,
        path: impl AsRef<Path>,
        options: &[(&str, &str)],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.load_plugin_and_list_secrets(path.as_ref(), options) }.map(drop)
    }

    /// The same, and returns the options whose values must not be stored.
    ///
    /// # Safety
    /// As for [`load_plugin`](Self::load_plugin).
    #[doc(hidden)]
    pub unsafe fn load_plugin_and_list_secrets(
        &self,
        path: &Path,
        options: &[(&str, &str)],
    ) -> Result<Vec<String>> {
        // SAFETY: the caller's promise.
        unsafe { loader::load(&self.0.resources.registry, path, options, false) }
    }

    /// Loads a plugin from a hidden copy beside its file, so that the file may be overwritten.
    ///
    /// Loading the same path again, once its content or the options have changed, replaces the
    /// plugin: new predictors get the new code, and those that exist keep the old, which shuts down
    /// when they have all been dropped. If that loading fails, the old plugin stays.
    ///
    /// # Safety
    /// This runs the library's code, which must keep the rules of the plugin ABI.
    pub unsafe fn load_replaceable_plugin(
        &self,
        path: impl AsRef<Path>,
        options: &[(&str, &str)],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { loader::load(&self.0.resources.registry, path.as_ref(), options, true)? };
        self.0.calls.plans.clear();
        Ok(())
    }

    /// Loads each file of `CUSTOM_OP_PATH`, and each library in its folders.
    ///
    /// # Safety
    /// As for [`load_plugin`](Self::load_plugin), for each of them.
    pub unsafe fn load_custom_op_path(&self) -> Result<()> {
        let load = |entry: &Path| {
            // SAFETY: the caller's promise.
            loader::libraries(entry)?.iter().try_for_each(|path| unsafe { self.load_plugin(path) })
        };
        let mut entries = self.0.config.custom_op_path.iter();
        entries.try_for_each(|entry| load(entry)).map_err(|error| error.context("CUSTOM_OP_PATH"))
    }

    /// Registers operators of this program as the plugin `name`, all or none. They are written with
    /// `opweave-plugin`, and may capture values. One that captures this engine or one of its
    /// predictors must do so through a `Weak`, or the engine is never freed.
    pub fn register(
        &self,
        name: &str,
        setup: impl FnOnce(&mut Plugin<'_>) -> opweave_plugin::Result<()>,
    ) -> Result<()> {
        self.0.resources.registry.add_in_process(Some(name), setup)
    }

    /// Like [`register`](Self::register), for the C interface: `init` is a plugin's entry point.
    ///
    /// # Safety
    /// It must keep the rules of the plugin ABI.
    #[doc(hidden)]
    pub unsafe fn register_raw(
        &self,
        init: impl FnOnce(*const abi::Host, *mut abi::Loader) -> *mut abi::Status,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let added = unsafe { self.0.resources.registry.add_raw(false, init) };
        added.map_err(|error| error.context("cannot register the plugin"))
    }

    /// What each operator says of itself, ordered by domain, name and opset.
    pub fn operators(&self) -> Vec<OperatorInfo> {
        self.0.resources.registry.catalog().describe()
    }

    /// Checks and plans a graph, with the default options.
    pub fn predictor(&self, graph: Graph) -> Result<Predictor> {
        self.predictor_with(graph, &PredictorOptions::default())
    }

    /// Checks and plans a graph.
    pub fn predictor_with(&self, graph: Graph, options: &PredictorOptions) -> Result<Predictor> {
        Predictor::new(self, graph, options)
    }

    /// Fails if a GPU cannot be used. After a kernel has faulted there, that lasts until the process
    /// ends, so a service's health check should ask this. It waits for no work.
    pub fn check_device(&self, device: Device) -> Result<()> {
        self.0.resources.gpus.get(device)?.map_or(Ok(()), |gpu| gpu.check())
    }

    /// Writes all that has been recorded so far to the file of [`Config::profile`](crate::Config),
    /// as dropping the engine does. Recording goes on.
    ///
    /// It does nothing without such a file, or for an engine that was inherited through a fork.
    pub fn write_profile(&self) -> Result<()> {
        let resources = &self.0.resources;
        let profile = resources.profile.as_ref().filter(|_| !self.scheduler().is_inherited());
        profile.map_or(Ok(()), |profile| {
            resources.gpus.report_times();
            profile.write()
        })
    }

    /// The settings in effect.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// The scheduler, for its counters and snapshot, to shut it down, or to push other work.
    pub fn scheduler(&self) -> &Scheduler {
        &self.0.scheduler
    }
}
