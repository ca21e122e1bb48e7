//! Further workers beside the main one, for a plugin of which one process can keep only one core busy.
//!
//! One starts when a call finds every worker busy, and that call does not wait for it. One that ends
//! is not started again until the same happens.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::process::{Process, Worker};

/// How long after one has failed to load that no other starts.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Helpers(Mutex<Vec<Worker>>);

/// A worker that has been chosen for a call. It counts as busy until this is dropped.
pub(super) struct Claim {
    pub(super) process: Arc<Process>,
    _count: Option<Arc<()>>,
}

impl Helpers {
    /// The worker whose number is `home`, or for 0 the least busy.
    pub(super) fn choose(&self, main: Arc<Process>, home: u64) -> Claim {
        let launch = &main.launch;
        if launch.most_workers == 1 {
            return Claim { process: main, _count: None };
        }
        let mut helpers = self.0.lock();
        let is_gone = |helper: &mut Worker| {
            helper
                .process
                .ended_at()
                .is_some_and(|at| helper.process.is_loaded() || at.elapsed() > PAUSE)
        };
        let gone: Vec<_> = helpers.extract_if(.., is_gone).collect();
        let load = |process: &&Arc<Process>| Arc::strong_count(&process.claims) - 1;
        let ready = helpers.iter().map(|helper| &helper.process).filter(|it| it.is_loaded());
        let all = [&main].into_iter().chain(ready.clone());
        let chosen = all.filter(|it| [0, it.id].contains(&home)).min_by_key(load).unwrap_or(&main);
        let is_short = home == 0 && load(&chosen) > 0 && ready.count() == helpers.len();
        let claim = Claim { process: chosen.clone(), _count: Some(chosen.claims.clone()) };
        if is_short && helpers.len() + 1 < launch.most_workers {
            helpers.extend(Worker::start(launch, true));
        }
        drop((helpers, gone));
        claim
    }

    pub(super) fn processes(&self) -> Vec<Arc<Process>> {
        self.0.lock().iter().map(|helper| helper.process.clone()).collect()
    }
}
