//! The engine: a scheduler, memory, a device and the operators that it knows.

use std::path::Path;
use std::sync::{Arc, Once};

use opweave_abi as abi;
use opweave_plugin::Plugin;
use opweave_scheduler::{Options, Scheduler};

use super::call::Calls;
use crate::api::{Predictor, PredictorOptions};
use crate::base::{Config, Device, EngineType, Result, Timer, list};
use crate::exec::{Executor, Owner};
use crate::graph::Graph;
use crate::operator::host::PredictorSettings;
use crate::operator::{LoadOptions, OperatorInfo, Resources, loader};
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
    checked_limits: Once,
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
        let resources = Resources::new(&config)?;
        resources.registry.add_in_process(None, opweave_ops::register)?;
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
        options.limits = resources.limits.to_vec();
        options.worker_restarts = resources.worker_restarts.clone();
        let observer = resources.profile.as_deref().map(Profile::observer);
        let (scheduler, timer) =
            (Scheduler::observed(options, observer), Timer::new("opweave-timer"));
        let calls = Calls::new(resources.reaper.clone());
        let (checked_limits, resources) = (Once::new(), Arc::new(resources));
        Self(Arc::new(Inner { scheduler, config, timer, calls, checked_limits, resources }))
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
        unsafe { self.load_plugin_as(path, &with_options(options)) }
    }

    /// Loads a plugin in any way, such as isolated in a worker process.
    ///
    /// ```no_run
    /// # let engine = opweave::Engine::new(opweave::Config::default())?;
    /// let mut how = opweave::LoadOptions::default();
    /// how.isolated = Some(true);
    /// // SAFETY: we trust this library.
    /// unsafe { engine.load_plugin_as("libdecoder.so", &how)? };
    /// # Ok::<(), opweave::Error>(())
    /// ```
    ///
    /// # Safety
    /// As for [`load_plugin`](Self::load_plugin). Isolation contains a plugin's faults, but is no
    /// sandbox for hostile code.
    pub unsafe fn load_plugin_as(&self, path: impl AsRef<Path>, how: &LoadOptions) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.load_plugin_and_list_secrets(path.as_ref(), how) }.map(drop)
    }

    /// The same, and returns the options whose values must not be stored.
    ///
    /// # Safety
    /// As for [`load_plugin`](Self::load_plugin).
    #[doc(hidden)]
    pub unsafe fn load_plugin_and_list_secrets(
        &self,
        path: &Path,
        how: &LoadOptions,
    ) -> Result<Vec<String>> {
        // SAFETY: the caller's promise.
        let secrets = unsafe { loader::load(&self.0.resources, &self.0.config, path, how)? };
        if how.replaceable {
            self.0.calls.plans.clear();
        }
        Ok(secrets)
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
        let how = LoadOptions { replaceable: true, ..with_options(options) };
        // SAFETY: the caller's promise.
        unsafe { self.load_plugin_as(path, &how) }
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
        let predictor = Predictor::new(self, graph, options)?;
        self.0.checked_limits.call_once(|| self.warn_of_idle_limits());
        Ok(predictor)
    }

    fn warn_of_idle_limits(&self) {
        if self.config().custom_op_memory_limit > 0 && !self.0.resources.registry.has_isolated() {
            tracing::warn!("CUSTOM_OP_MEMORY_LIMIT has no effect, since no plugin is isolated");
        }
        let limits = &self.0.resources.limits;
        let mut operators = if limits.is_empty() { vec![] } else { self.operators() };
        operators.retain(|operator| operator.plugin.is_some());
        for (name, _) in limits.iter() {
            let mut names = operators.iter().flat_map(|it| [it.to_string(), it.domain.clone()]);
            if !names.any(|known| known.eq_ignore_ascii_case(name)) {
                let known = list(&operators);
                tracing::warn!(
                    "CUSTOM_OP_LIMITS names `{name}`, but no loaded plugin has such an operator or \
                     domain; they have {known}"
                );
            }
        }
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

fn with_options(options: &[(&str, &str)]) -> LoadOptions {
    let options = options.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    LoadOptions { options, ..LoadOptions::default() }
}
