//! `CUSTOM_OP_TIMEOUT_MS` for a plugin in this process. Its thread cannot be taken back, so the run is
//! stopped as at a deadline.

use std::sync::Arc;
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
        let Some(at) = Instant::now().checked_add(timeout) else { return Ok(()) };
        let set = |stopper: &Arc<Stopper>| {
            let (own, operator, node) =
                (stopper.clone(), self.kernel.operator.clone(), self.kernel.name.clone());
            stopper.timer.set(at, move || {
                (own.stop)(Error::timed_out(timeout).arising_in(|| operator.origin(node.as_str())));
            })
        };
        let alarm = self.stopper.as_ref().map(set).transpose()?;
        self.due = Some(Box::new(Due { at, timeout, alarm }));
        Ok(())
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
