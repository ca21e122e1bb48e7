//! How a run ends: with a step's failure, or because it was stopped.

use std::task::Waker;

use opweave_scheduler::Scope;
use parking_lot::Mutex;

use crate::base::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Ending(Mutex<State>);

#[derive(Default)]
struct State {
    /// The earliest step that failed, and why.
    failure: Option<(usize, Error)>,
    /// What a stopped run reports. It is fixed then, since stopping causes failures of its own.
    verdict: Option<Error>,
    /// What stopping cancels, and whom it wakes.
    scope: Option<Scope>,
    waker: Option<Waker>,
    /// For a run that has queued: how its push went, which another run may have made.
    admission: Option<Result<()>>,
}

impl Ending {
    pub(super) fn fail(&self, step: usize, error: Error) {
        let failure = &mut self.0.lock().failure;
        if failure.as_ref().is_none_or(|&(earliest, _)| step < earliest) {
            *failure = Some((step, error));
        }
    }

    /// Names the scope that the run's operations are pushed into.
    pub(super) fn attach(&self, scope: &Scope) {
        let mut state = self.0.lock();
        state.scope = Some(scope.clone());
        let is_stopped = state.verdict.is_some();
        drop(state);
        if is_stopped {
            scope.cancel();
        }
    }

    /// Cancels the run. A failure that came first stays its result.
    pub(super) fn stop(&self, reason: Error) {
        let mut state = self.0.lock();
        if state.verdict.is_some() {
            return;
        }
        state.verdict = Some(state.failure.clone().map_or(reason, |(_, error)| error));
        let (scope, waker) = (state.scope.take(), state.waker.take());
        drop(state);
        scope.inspect(|scope| scope.cancel());
        waker.into_iter().for_each(Waker::wake);
    }

    pub(super) fn set_admission(&self, result: Result<()>) {
        self.0.lock().admission = Some(result);
    }

    pub(super) fn admission(&self) -> Option<Result<()>> {
        self.0.lock().admission.clone()
    }

    pub(super) fn wake(&self) {
        let waker = self.0.lock().waker.take();
        waker.into_iter().for_each(Waker::wake);
    }

    pub(super) fn verdict(&self) -> Option<Error> {
        self.0.lock().verdict.clone()
    }

    /// The verdict if the run has been stopped. Otherwise `waker` is woken when it is.
    pub(super) fn verdict_or_wake(&self, waker: &Waker) -> Option<Error> {
        let mut waker = Some(waker.clone());
        let mut state = self.0.lock();
        std::mem::swap(&mut state.waker, &mut waker);
        state.verdict.clone()
    }

    /// The run's result, given that of the wait for its operations. One that had done all its work
    /// when it was stopped has succeeded.
    pub(super) fn outcome(
        &self,
        waited: opweave_scheduler::Result<()>,
        late: impl FnOnce() -> Error,
    ) -> Result<()> {
        let mut state = self.0.lock();
        let error = match (state.failure.take(), waited) {
            (None, Ok(())) => return Ok(()),
            (Some((_, error)), _) => error,
            (None, Err(error)) if error.kind() == ErrorKind::Deadline => late(),
            (None, Err(error)) => error.into(),
        };
        Err(state.verdict.clone().unwrap_or(error))
    }
}
