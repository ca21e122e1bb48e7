//! What belongs to an engine.

use std::sync::Arc;

use super::Registry;
use crate::base::Reaper;
use crate::device::Gpus;
use crate::tensor::memory::Pool;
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
    /// Whether a plugin's outputs are checked against its inference. `opweave check` does that itself.
    pub(crate) checks_inference: bool,
    /// Last, so that it is written when all else has ended.
    pub(crate) profile: Option<Arc<Profile>>,
}
