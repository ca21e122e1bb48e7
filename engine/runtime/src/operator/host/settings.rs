//! What travels with each call: the settings of its predictor, and those of its run. The engine's
//! are its [`Resources`].

use std::sync::Arc;
use std::time::Instant;

use opweave_scheduler::Priority;

use super::callees::Callee;
use crate::base::config::MOST_THREADS;
use crate::base::{Config, Device, Result, ensure};
use crate::operator::{CallCache, Catalog, Resources};
use crate::trace::{Meter, Profile};

/// What all clones of a predictor share, beside the plan.
#[derive(Clone)]
pub(crate) struct PredictorSettings {
    /// The kernels of nested calls. First, so that they are destroyed while the device is open.
    pub(crate) callees: Arc<CallCache<Callee>>,
    /// The operators as they were when the predictor was made, whatever has been replaced since.
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) resources: Arc<Resources>,
    /// Where nodes go that do not name a device.
    pub(crate) device: Device,
    /// The outputs that stay there. A name that ends in `*` stands for all that start so.
    pub(crate) device_outputs: Arc<[String]>,
    /// The budget of parallel-for, and that of the math libraries in plugins.
    pub(crate) threads: usize,
    pub(crate) library_threads: usize,
    pub(crate) meter: Option<Arc<Meter>>,
}

impl PredictorSettings {
    /// The engine's defaults, with another budget of threads if one is given.
    pub(crate) fn new(
        resources: &Arc<Resources>,
        config: &Config,
        math_threads: Option<usize>,
    ) -> Result<Self> {
        let explicit = math_threads.or(config.math_threads);
        let is_valid = explicit.is_none_or(|threads| (1..=MOST_THREADS).contains(&threads));
        ensure!(is_valid, "math_threads must be 1 to {MOST_THREADS}");
        let explicit = if resources.is_naive { Some(1) } else { explicit };
        Ok(Self {
            callees: CallCache::new(resources.reaper.clone()),
            catalog: resources.registry.catalog(),
            resources: resources.clone(),
            device: config.device,
            device_outputs: Arc::default(),
            threads: explicit.unwrap_or(config.cpu_threads),
            library_threads: explicit.unwrap_or(1),
            meter: resources.profile.as_deref().map(Profile::meter),
        })
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct RunSettings {
    pub(crate) priority: Priority,
    pub(crate) deadline: Option<Instant>,
    pub(crate) seed: u64,
}

impl RunSettings {
    #[inline]
    pub(crate) fn is_late(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }
}
