//! Waiting, and what a thread does meanwhile.
//!
//! A waiting body runs its own ready descendants, of both pools, and nothing else. A thread outside
//! any body that waits for a scope without a deadline runs that scope's compute operations.

use std::cell::RefCell;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{self, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use smallvec::smallvec;

use crate::activity::Runner;
use crate::admit::Locked;
use crate::context::Role;
use crate::ledger::{Cause, Failures};
use crate::op::{Lane, OpRef};
use crate::progress::{self, Ops};
use crate::pull::{Puller, pull};
use crate::scope::ScopeCore;
use crate::sync::{self, AtomicBool, Mutex, thread};
use crate::{Error, ErrorKind, Result, error};

/// How long a waiter polls before it sleeps: about what sleeping and being woken would cost.
const PATIENCE: Duration = Duration::from_micros(20);

/// A value that is set once, for one waiter.
pub(crate) struct Signal<T> {
    is_set: AtomicBool,
    state: Mutex<(Option<T>, Option<Waker>)>,
}

impl<T> Signal<T> {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { is_set: AtomicBool::new(false), state: Mutex::new((None, None)) })
    }

    pub(crate) fn set(&self, value: T) {
        self.store(value).into_iter().for_each(wake);
    }

    /// Sets the value, and leaves waking to a caller who holds a lock.
    #[must_use]
    pub(crate) fn store(&self, value: T) -> Option<Waker> {
        let mut state = self.state.lock();
        state.0 = Some(value);
        self.is_set.store(true, Release);
        state.1.take()
    }

    pub(crate) fn take(&self) -> Option<T> {
        self.state.lock().0.take()
    }

    /// Sleeps until it is set, and runs nothing meanwhile.
    pub(crate) fn block(&self) {
        while !self.is_set() && !self.is_set_or_wake(&this_thread()) {
            thread::park();
        }
    }
}

/// A signal of any type.
trait Event: Send + Sync {
    fn is_set(&self) -> bool;
    fn is_set_or_wake(&self, waker: &Waker) -> bool;
}

impl<T> Signal<T> {
    fn is_set(&self) -> bool {
        self.is_set.load(Acquire)
    }

    fn is_set_or_wake(&self, waker: &Waker) -> bool {
        let mut waker = Some(waker.clone());
        let mut state = self.state.lock();
        std::mem::swap(&mut state.1, &mut waker);
        self.is_set()
    }
}

impl<T: Send> Event for Signal<T> {
    fn is_set(&self) -> bool {
        self.is_set()
    }

    fn is_set_or_wake(&self, waker: &Waker) -> bool {
        self.is_set_or_wake(waker)
    }
}

pub(crate) fn wake(waker: Waker) {
    error::contain("a waker", || waker.wake());
}

fn this_thread() -> Waker {
    struct Unpark(thread::Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    Arc::new(Unpark(thread::current())).into()
}

/// Something that will be known later. Block on it, with or without a deadline, or `.await` it on
/// any async runtime.
///
/// Inside a body, it fails at once unless it is a blocking wait for that body's own nested work.
#[must_use = "it does nothing unless it is waited for"]
pub struct Wait<T> {
    scope: Arc<ScopeCore>,
    event: Arc<dyn Event>,
    /// Gives the result once the event is set.
    outcome: Option<Box<dyn FnOnce() -> Result<T> + Send>>,
    /// For a scope's wait: whose failures go back to the scope if it never reports them.
    epoch: Option<Arc<Signal<Failures>>>,
}

impl Wait<()> {
    pub(crate) fn for_scope(scope: &Arc<ScopeCore>) -> Self {
        if let Err(error) = Role::check(scope, "wait for this scope") {
            return Self::failed(scope, error);
        }
        if scope.used_inbox.load(Relaxed) {
            let home = Locked::new(scope.home(), 0);
            // What is to be skipped needs no thread, and what this one may run must be listed.
            if scope.shared.compute.is_fully_busy() {
                home.caught_up();
            }
        }
        let signal = Signal::new();
        let after = Locked::new(scope, 0).begin_wait(signal.clone());
        after.run();
        let mut wait = Self::new(scope, signal.clone(), Failures::into_result);
        wait.epoch = Some(signal);
        wait
    }

    pub(crate) fn for_room(scope: &Arc<ScopeCore>, signal: Option<Arc<Signal<()>>>) -> Self {
        Self::new(scope, signal.unwrap_or_else(|| preset(())), Ok)
    }
}

fn preset<S>(value: S) -> Arc<Signal<S>> {
    let signal = Signal::new();
    signal.set(value);
    signal
}

impl<T: Send + 'static> Wait<T> {
    /// If `handles`, a body that receives the failure counts as having handled it.
    pub(crate) fn for_value(
        scope: &Arc<ScopeCore>,
        signal: Arc<Signal<Result<T, Arc<Cause>>>>,
        handles: bool,
    ) -> Self {
        let handles = handles && scope.depth > 0;
        Self::new(scope, signal, move |value| {
            value.map_err(|cause| {
                if handles {
                    cause.set_handled();
                }
                cause.error.clone()
            })
        })
    }

    pub(crate) fn failed(scope: &Arc<ScopeCore>, error: Error) -> Self {
        Self::new(scope, preset(error), Err)
    }

    fn new<S: Send + 'static>(
        scope: &Arc<ScopeCore>,
        signal: Arc<Signal<S>>,
        convert: impl FnOnce(S) -> Result<T> + Send + 'static,
    ) -> Self {
        let event = signal.clone();
        let outcome = Box::new(move || signal.take().map_or_else(|| Err(finished()), convert));
        Self { scope: scope.clone(), event, outcome: Some(outcome), epoch: None }
    }
}

fn finished() -> Error {
    Error::misuse("the wait has already given its result")
}

impl<T> Wait<T> {
    /// Blocks until the result is known.
    pub fn wait(self) -> Result<T> {
        self.wait_after(Ops::new())
    }

    /// Blocks until the result is known, or fails once `deadline` has passed; it can then be waited
    /// for again. In a body it may overrun, since it runs nested work meanwhile.
    pub fn wait_until(&mut self, deadline: Instant) -> Result<T> {
        self.block(Ops::new(), Some(deadline))
    }

    /// Dispatches `ready`, of which this thread may keep one, and waits.
    pub(crate) fn wait_after(mut self, ready: Ops) -> Result<T> {
        self.block(ready, None)
    }

    fn block(&mut self, ready: Ops, deadline: Option<Instant>) -> Result<T> {
        let is_in_body = Role::check(&self.scope, "wait for this")?;
        let observer = self.scope.shared.observer.as_ref();
        let observed = observer.filter(|_| is_in_body).map(|observer| (observer, Instant::now()));
        let lanes: &[Lane] = match is_in_body {
            true => &[Lane::Blocking, Lane::Compute],
            false if deadline.is_none() && self.epoch.is_some() => &[Lane::Compute],
            false => &[],
        };
        let thread_id = std::ptr::from_ref(self).addr();
        let helper = Helper {
            scope: &self.scope,
            lanes,
            puller: RefCell::new(Some(Puller::new(thread_id))),
        };
        let mut kept = progress::dispatch(ready, |op| helper.may_run(op));
        let mut runner = Runner::default();
        let is_late = || deadline.is_some_and(|deadline| sync::now() >= deadline);
        while !self.event.is_set() && !is_late() {
            let poll = || if self.event.is_set() { Some(None) } else { helper.take().map(Some) };
            match kept.take().map(Some).or_else(|| sync::spin(PATIENCE, poll)) {
                Some(Some(op)) => {
                    kept = progress::execute(op, &mut runner, || (), |op| helper.may_run(op))
                }
                Some(None) => {}
                None if self.event.is_set_or_wake(&this_thread()) => {}
                None => {
                    kept = helper.sleep_or_take_parked(deadline).and_then(|op| {
                        progress::execute(op, &mut runner, || (), |op| helper.may_run(op))
                    });
                }
            }
        }
        if let Some(op) = kept {
            progress::dispatch(smallvec![op], progress::keep_none);
        }
        if let Some((observer, since)) = observed {
            observer.waited_for_nested(since);
        }
        if !self.event.is_set() {
            return Err(Error::new(ErrorKind::Deadline, "the deadline passed during a wait"));
        }
        self.outcome()
    }

    pub(crate) fn has_given_result(&self) -> bool {
        self.outcome.is_none()
    }

    fn outcome(&mut self) -> Result<T> {
        self.epoch = None;
        self.outcome.take().ok_or_else(finished)?()
    }
}

impl<T> Future for Wait<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<T>> {
        if Role::check(&self.scope, "poll a future")? {
            let why = "cannot poll a future here: a body must block, to run its nested work";
            return Poll::Ready(Err(Error::misuse(why)));
        }
        if self.event.is_set_or_wake(context.waker()) {
            return Poll::Ready(self.get_mut().outcome());
        }
        Poll::Pending
    }
}

impl<T> Drop for Wait<T> {
    fn drop(&mut self) {
        if let Some(signal) = self.epoch.as_ref().filter(|_| !self.scope.shared.process.is_parent())
        {
            let after = self.scope.ledger.lock().abandon_wait(signal);
            after.run();
        }
    }
}

/// Which operations a waiter may run: those of these lanes, in its scope or nested below it.
struct Helper<'a> {
    scope: &'a Arc<ScopeCore>,
    lanes: &'static [Lane],
    /// `None` once it leaves the backlog to the pool.
    puller: RefCell<Option<Puller>>,
}

impl Helper<'_> {
    fn may_run(&self, op: &OpRef) -> bool {
        self.lanes.contains(&op.lane)
            && match (&self.scope.tree, &op.scope.tree) {
                (None, _) => !self.scope.shared.compute.is_fully_busy(),
                (Some((ours, path)), Some((tree, below))) => {
                    Arc::ptr_eq(ours, tree) && path.contains(below)
                }
                (Some(_), None) => false,
            }
    }

    fn take(&self) -> Option<OpRef> {
        match &self.scope.tree {
            _ if self.lanes.is_empty() => None,
            // One more thread would only take turns on a core with one of the pool's.
            None if self.scope.shared.compute.is_fully_busy() => None,
            None => self.scope.shared.compute.take().or_else(|| self.pull()),
            Some((tree, path)) => {
                let Some(op) = tree.take(path, self.lanes) else { return self.pull_own() };
                if op.lane == Lane::Blocking {
                    self.scope.shared.custom.withdraw(&op);
                }
                Some(op)
            }
        }
    }

    fn pull(&self) -> Option<OpRef> {
        let mut puller = self.puller.borrow_mut();
        let active = puller.as_mut().filter(|_| self.scope.shared.compute.inbox.has_work())?;
        let op = pull(self.scope.home(), active, None::<fn(OpRef)>);
        puller.take_if(|_| op.is_none());
        op
    }

    /// For another top-level scope than the scheduler's own, whose operations may lie behind others'.
    fn pull_own(&self) -> Option<OpRef> {
        while self.scope.used_inbox.load(Relaxed) {
            let own = progress::dispatch(smallvec![self.pull()?], |op| self.may_run(op));
            if own.is_some() || self.scope.ledger.lock().pending == 0 {
                return own;
            }
        }
        None
    }

    fn sleep_or_take_parked(&self, deadline: Option<Instant>) -> Option<OpRef> {
        let shared = &self.scope.shared;
        if shared.limits.is_empty() || !self.lanes.contains(&Lane::Blocking) {
            self.sleep(deadline);
            return None;
        }
        let is_full = || shared.custom.is_full();
        shared.limits.watch(|op| self.may_run(op), is_full, || self.sleep(deadline))
    }

    fn sleep(&self, deadline: Option<Instant>) {
        let compute = &self.scope.shared.compute;
        if self.scope.used_inbox.load(Relaxed) && compute.is_fully_busy() {
            compute.catch_up();
        }
        let park = || match deadline {
            Some(at) => thread::park_timeout(at.saturating_duration_since(sync::now())),
            None => thread::park(),
        };
        match &self.scope.tree {
            Some((tree, path)) => tree.sleep(path, self.lanes, park),
            None => park(),
        }
    }
}
