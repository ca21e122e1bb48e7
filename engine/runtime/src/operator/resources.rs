//! What belongs to an engine.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use super::{OperatorInfo, Registry};
use crate::base::{Config, EngineType, Reaper, Result};
use crate::device::Gpus;
use crate::tensor::memory::{Limit, Pool};
use crate::trace::Profile;

/// What a running operator can reach of its engine. It does not keep the scheduler alive.
#[derive(Clone)]
pub(crate) struct Resources {
    pub(crate) registry: Arc<Registry>,
    pub(crate) host: Arc<Pool>,
    pub(crate) gpus: Arc<Gpus>,
    pub(crate) reaper: Reaper,
    /// The size of the compute pool.
    pub(crate) pool_threads: usize,
    pub(crate) max_pending: usize,
    pub(crate) is_naive: bool,
    /// Whether repeated work on a GPU is recorded and replayed.
    pub(crate) replays: bool,
    /// `CUSTOM_OP_TIMEOUT_MS` and `CUSTOM_OP_LIMITS`.
    pub(crate) call_timeout: Option<Duration>,
    pub(crate) limits: Arc<[(String, usize)]>,
    pub(crate) worker_restarts: Arc<AtomicU64>,
    /// Whether a plugin's outputs are checked against its inference. `opweave check` does that itself.
    pub(crate) checks_inference: bool,
    /// Last, so that it is written when all else has ended.
    pub(crate) profile: Option<Arc<Profile>>,
}

impl Resources {
    /// With no operators yet.
    pub(crate) fn new(config: &Config) -> Result<Self> {
        let profile = config.profile.as_deref().map(Profile::create).transpose()?;
        let limit = Limit::new(config.memory_limit);
        let is_naive = config.engine_type == EngineType::Naive;
        let tracer = profile.as_deref().map(Profile::meter);
        let gpus = Arc::new(Gpus::new((limit.clone(), config.gpu_memory_limit), is_naive, tracer));
        gpus.get(config.device)?;
        // Naive mode starts no thread.
        let reaper =
            if is_naive { Reaper::default() } else { Reaper::new(config.custom_op_idle_timeout) };
        Ok(Self {
            registry: Arc::default(),
            host: Pool::on_host(limit, reaper.clone()),
            gpus,
            reaper,
            pool_threads: config.cpu_threads,
            max_pending: config.max_pending,
            is_naive,
            replays: !is_naive
                && !config.skip_passes.iter().any(|it| it == "replay" || it == "all"),
            call_timeout: Some(config.custom_op_timeout).filter(|timeout| !timeout.is_zero()),
            limits: config.custom_op_limits.clone().into(),
            worker_restarts: Arc::default(),
            checks_inference: true,
            profile,
        })
    }

    /// The position of a plugin's operator's own limit, or else of its domain's.
    pub(crate) fn limit_of(&self, operator: &OperatorInfo) -> Option<usize> {
        operator.plugin.as_ref().filter(|_| !self.limits.is_empty())?;
        let find = |name: &str| self.limits.iter().position(|it| it.0.eq_ignore_ascii_case(name));
        find(&operator.to_string()).or_else(|| find(&operator.domain))
    }
}
