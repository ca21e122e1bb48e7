//! A run that has been started and not yet waited for.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use opweave_scheduler::{Scope, Var, Wait};

use super::{Owner, Run};
use crate::base::{Alarm, Error, Result};
use crate::tensor::Tensors;

/// How long a wait polls before it sleeps: about what sleeping and being woken would cost.
const PATIENCE: Duration = Duration::from_micros(20);

/// A run that has been started. `.await` it on any async runtime, or [`wait`](Self::wait) for it.
/// Dropping it cancels the run.
///
/// A run that is cancelled or misses its deadline gives its error at once. Its operators are told,
/// and its inputs live until the last of them has returned. If it holds the engine's last handle,
/// ending or dropping it waits for them, as dropping an engine does.
#[must_use = "dropping it cancels the run"]
pub struct PendingRun {
    /// Or why it could not start, or that it has given its result.
    started: Result<Started>,
}

struct Started {
    run: Arc<Run>,
    phase: Phase,
    _alarm: Option<Alarm>,
    /// Last, since dropping an engine waits for its work.
    engine: Arc<dyn Owner>,
}

enum Phase {
    WaitingForRoom(Scope, Wait<()>),
    Pushed(Wait<()>),
    Nested(Var<Result<()>>),
}

/// Cancels a run from any thread. It does not keep the run alive.
#[derive(Clone, Debug)]
pub struct Canceller {
    run: Weak<Run>,
    process: u32,
}

impl Canceller {
    /// Skips what has not started, and tells the operators that are running. A run that has ended
    /// keeps its result.
    pub fn cancel(&self) {
        // After a fork, no lock may be touched.
        if let Some(run) = self.run.upgrade().filter(|_| self.process == std::process::id()) {
            run.ending.stop(Error::cancelled());
        }
    }
}

impl PendingRun {
    pub(crate) fn start(run: Result<Arc<Run>>, engine: Arc<dyn Owner>) -> Self {
        Self { started: run.and_then(|run| Started::new(run, engine)) }
    }

    /// A handle that cancels this run.
    pub fn canceller(&self) -> Canceller {
        let run = self.started.as_ref().map_or(Weak::new(), |started| Arc::downgrade(&started.run));
        Canceller { run, process: std::process::id() }
    }

    /// Blocks until the run has its result. Inside an operator this is the only way to get it.
    pub fn wait(self) -> Result<Tensors> {
        if let Ok(Started { run, phase: Phase::Nested(result), .. }) = &self.started {
            result.get().wait()??;
            return run.outputs();
        }
        let (mut this, since) = (self, Instant::now());
        while since.elapsed() < PATIENCE {
            match Pin::new(&mut this).poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(result) => return result,
                Poll::Pending => thread::yield_now(),
            }
        }
        pollster::block_on(this)
    }

    pub(crate) fn is_nested(&self) -> bool {
        matches!(self.started, Ok(Started { phase: Phase::Nested(_), .. }))
    }
}

impl Started {
    fn new(run: Arc<Run>, engine: Arc<dyn Owner>) -> Result<Self> {
        let (executor, scheduler) = (engine.executor(), engine.executor().scheduler);
        let (enclosing, _alarm) = (scheduler.enclosing_scope()?, run.set_alarm(executor)?);
        if let Some(scope) = enclosing {
            return Ok(Self { phase: Phase::Nested(run.nest(&scope)?), run, _alarm, engine });
        }
        let scope = scheduler.scope();
        run.ending.attach(&scope);
        Ok(Self { phase: Phase::enter(&run, &scope, true)?, run, _alarm, engine })
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Tensors>> {
        if self.engine.executor().scheduler.enclosing_scope()?.is_some() {
            return Poll::Ready(Err(out_of_place()));
        }
        let mut verdict = self.run.ending.verdict_or_wake(context.waker());
        let waited = loop {
            match &mut self.phase {
                Phase::Nested(_) => return Poll::Ready(Err(out_of_place())),
                Phase::Pushed(idle) => break Pin::new(idle).poll(context),
                Phase::WaitingForRoom(..) if verdict.is_some() => break Poll::Pending,
                Phase::WaitingForRoom(scope, room) => {
                    if self.run.ending.admission().is_none() {
                        ready!(Pin::new(room).poll(context))?;
                    }
                    self.phase = Phase::enter(&self.run, scope, false)?;
                    // A run that was stopped meanwhile is never pushed.
                    verdict = self.run.ending.verdict();
                }
            }
        };
        match waited {
            Poll::Ready(waited) => {
                Poll::Ready(self.run.outcome(waited).and_then(|()| self.run.outputs()))
            }
            Poll::Pending => verdict.map_or(Poll::Pending, |error| Poll::Ready(Err(error))),
        }
    }
}

impl Phase {
    fn enter(run: &Arc<Run>, scope: &Scope, is_first_try: bool) -> Result<Self> {
        Ok(match run.admit(scope, is_first_try)? {
            true => Self::Pushed(scope.idle()),
            false => Self::WaitingForRoom(scope.clone(), scope.room()),
        })
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        if self.engine.executor().scheduler.is_inherited() {
            // It may hold the last of the parent's kernels.
            return std::mem::forget(self.run.clone());
        }
        // Operations that have not ended hold the run, and a later run may be about to push it.
        if Arc::strong_count(&self.run) > 1 || matches!(self.phase, Phase::WaitingForRoom(..)) {
            self.run.ending.stop(Error::cancelled());
        }
    }
}

impl Future for PendingRun {
    type Output = Result<Tensors>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(self.started.as_mut().map_err(|error| error.clone())?.poll(context));
        self.started = Err(spent());
        Poll::Ready(result)
    }
}

impl fmt::Debug for PendingRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingRun").finish_non_exhaustive()
    }
}

fn out_of_place() -> Error {
    Error::misuse(
        "an operator can wait only for a run that it started, and only by `wait`; \
         nothing else can wait for such a run",
    )
}

fn spent() -> Error {
    Error::misuse("the run has already given its result")
}
