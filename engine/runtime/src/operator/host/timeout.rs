//! `CUSTOM_OP_TIMEOUT_MS` for what runs in this process: a plugin's call, or those that an isolated one
//! has nested. Their threads cannot be taken back, so the run is stopped as at a deadline.

use std::time::{Duration, Instant};

use super::Frame;
use crate::base::{Alarm, Error, Result, Timer};

/// How a call stops its run.
pub(crate) struct Stopper {
    pub(crate) timer: Timer,
    pub(crate) stop: Box<dyn Fn(Error) + Send + Sync>,
}

/// When a call must have ended.
pub(super) struct Due {
    pub(super) at: Instant,
    timeout: Duration,
    alarm: Option<Alarm>,
}

impl Frame<'_> {
    #[cold]
    pub(super) fn start_clock(&mut self, timeout: Duration) -> Result<()> {
        // A stand-in times each of its attempts itself.
        let at =
            Instant::now().checked_add(timeout).filter(|_| !self.kernel.operator.is_isolated());
        if let Some(at) = at {
            let alarm = self.stop_run_at(at, timeout, || true)?;
            self.due = Some(Box::new(Due { at, timeout, alarm }));
        }
        Ok(())
    }

    /// Has the run fail with this call's time-out, if the call `is_running` at that moment.
    pub(crate) fn stop_run_at(
        &self,
        at: Instant,
        timeout: Duration,
        is_running: impl FnOnce() -> bool + Send + 'static,
    ) -> Result<Option<Alarm>> {
        let Some(stopper) = &self.stopper else { return Ok(None) };
        let (own, origin) =
            (stopper.clone(), self.kernel.operator.origin(self.kernel.name.as_str()));
        let ring = move || {
            if is_running() {
                (own.stop)(Error::timed_out(timeout).arising_in(|| origin));
            }
        };
        stopper.timer.set(at, ring).map(Some)
    }

    /// Fails the call if it has ended too late.
    #[cold]
    pub(super) fn stop_clock(&mut self) {
        let Some(Due { at, timeout, alarm }) = self.due.take().map(|due| *due) else { return };
        drop(alarm);
        if Instant::now() >= at {
            // A nested call has the same time-out, and so reaches it later.
            self.state.get_mut().failure = Some(Error::timed_out(timeout));
        }
    }
}
