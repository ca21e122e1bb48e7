//! Shrinking caches that have gone idle.
//!
//! A cache asks to be watched once it holds enough to be worth freeing. It is then visited once a
//! period, until it has nothing more to give. So an engine with small caches has no such thread, and
//! an idle one stops waking it.

use std::process;
use std::sync::Weak;
use std::time::{Duration, Instant};

use super::Timer;

/// Keeps a time-out of 0 from making a busy loop.
const SHORTEST_PERIOD: Duration = Duration::from_millis(50);

/// A cache.
pub(crate) trait Shrink: Send + Sync {
    /// Frees what has not been used since the last call. Returns whether to call again; if not, the
    /// cache asks to be watched anew when it has grown.
    fn shrink(&self) -> bool;
}

/// The default one watches nothing.
#[derive(Clone, Default)]
pub(crate) struct Reaper(Option<Visits>);

#[derive(Clone)]
struct Visits {
    /// Not the deadlines' timer, since a plugin may be slow to free its state.
    timer: Timer,
    period: Duration,
    process: u32,
}

impl Reaper {
    pub(crate) fn new(period: Duration) -> Self {
        let (timer, period) = (Timer::new("opweave-reaper"), period.max(SHORTEST_PERIOD));
        Self(Some(Visits { timer, period, process: process::id() }))
    }

    #[cold]
    pub(crate) fn watch(&self, cache: Weak<dyn Shrink>) {
        // After a fork, the timer's lock may be held by a thread that is not there.
        let Some(visits) = self.0.as_ref().filter(|it| it.process == process::id()) else { return };
        let Some(at) = Instant::now().checked_add(visits.period) else { return };
        let reaper = self.clone();
        // Without a thread, the cache only stays as large as it is.
        _ = visits.timer.schedule(at, move || {
            if cache.upgrade().is_some_and(|cache| cache.shrink()) {
                reaper.watch(cache);
            }
        });
    }

    /// As [`Timer::stop`].
    pub(crate) fn stop(&self, joins: bool) {
        self.0.iter().for_each(|visits| visits.timer.stop(joins));
    }
}
