//! How long the host waits for a worker before it cancels a call, and before it kills the worker.

use std::time::{Duration, Instant};

use opweave_scheduler::Name;

use super::launch::SETUP_TIME;
use super::process::Process;
use super::wire::Order;
use crate::base::{Error, ErrorKind};

/// How long a call may go on once it has timed out.
const GRACE: Duration = Duration::from_millis(250);
/// How long once its run was cancelled. A kill fails other calls too, and cancelling is routine.
const GRACE_IF_CANCELLED: Duration = Duration::from_secs(5);

/// Follows one attempt at a request.
#[derive(Clone)]
pub(super) struct Patience {
    node: Name,
    /// The call's number, or 0 for a request that the plugin cannot be asked to give up.
    call: u64,
    since: Instant,
    timeout: Option<Duration>,
    cancelled_at: Option<Instant>,
    timed_out_at: Option<Instant>,
    /// Why it has had the worker killed.
    pub(super) verdict: Option<Error>,
}

impl Patience {
    pub(super) fn new(node: &Name, call: u64, timeout: Option<Duration>) -> Self {
        let (cancelled_at, timed_out_at, verdict) = Default::default();
        let (node, since) = (node.clone(), Instant::now());
        Self { node, call, since, timeout, cancelled_at, timed_out_at, verdict }
    }

    /// How long a call has, given its run's deadline.
    pub(super) fn time_left(&self, deadline: Option<Instant>) -> Option<Duration> {
        let of_run = deadline.map(|deadline| deadline.saturating_duration_since(self.since));
        of_run.into_iter().chain(self.timeout).min()
    }

    /// How long to sleep before the next [`check`](Self::check).
    pub(super) fn slice(&self) -> Duration {
        (self.since.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(20))
    }

    /// The error of a call that has taken too long, however it has ended.
    pub(super) fn lateness(&self, process: &Process) -> Option<Error> {
        let (due, timeout) = self.due()?;
        (process.ended_at().unwrap_or_else(Instant::now) >= due).then(|| Error::timed_out(timeout))
    }

    /// When the time-out passes, and how long that is.
    pub(super) fn due(&self) -> Option<(Instant, Duration)> {
        Some((self.since.checked_add(self.timeout?)?, self.timeout?))
    }

    /// Starts the graces anew, after the worker has had to wait for the host.
    pub(super) fn excuse(&mut self) {
        (self.cancelled_at, self.timed_out_at) = (None, None);
    }

    pub(super) fn check(&mut self, process: &Process, is_cancelled: bool) {
        self.judge(process, is_cancelled).map(|why| process.kill(why));
    }

    /// Cancels the call if it is time to, and returns a reason if the worker must be killed.
    pub(super) fn judge(&mut self, process: &Process, is_cancelled: bool) -> Option<Error> {
        let (now, lateness) = (Instant::now(), self.lateness(process));
        if !is_cancelled && lateness.is_none() || process.end().is_some() {
            return None;
        }
        process.order(&Order::Cancel(self.call), None);
        let has_passed = |since: &mut Option<_>, grace| now - *since.get_or_insert(now) >= grace;
        let if_cancelled = if self.call == 0 { SETUP_TIME } else { GRACE_IF_CANCELLED };
        let (own, what) = match lateness {
            Some(late) if has_passed(&mut self.timed_out_at, GRACE) => (late, "its time-out"),
            _ if is_cancelled && has_passed(&mut self.cancelled_at, if_cancelled) => {
                (Error::cancelled(), "a cancellation")
            }
            _ => return None,
        };
        let (killed, node) = ("the plugin's worker process was killed", &self.node);
        self.verdict = Some(Error::new(own.kind(), format_args!("{own}, so {killed}")));
        let others = format_args!("{killed}, since a call of node `{node}` ignored {what}");
        Some(Error::new(ErrorKind::Crashed, others))
    }
}
