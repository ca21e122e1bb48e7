//! A pushed operation and its two counters.
//!
//! 1. `blockers` counts the variables that it still waits for, plus one while it is being
//!    registered. Whoever takes that to zero owns the ready operation and must dispatch it.
//! 2. `holds` counts its body, its guards and tokens, and the operations in its child scope.
//!    Whoever takes that to zero must end it. A hold is only ever added by someone who has one.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::time::Instant;

use crate::ledger::Cause;
use crate::limit::Permit;
use crate::progress::Ops;
use crate::queue::{Mode, Queue};
use crate::scope::ScopeCore;
use crate::sync::{AtomicBool, AtomicU32, AtomicU64, Mutex};
use crate::wait::Signal;
use crate::{Context, Error, Group, Name, Result, progress};

/// Which ready operation goes first. A lower level is never passed over without bound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Priority {
    /// After the others.
    Low,
    /// The default.
    #[default]
    Normal,
    /// Before the others.
    High,
}

impl Priority {
    pub(crate) const LEVELS: usize = 3;

    /// The order in which a pool looks at its queues on its `turn`th pick. Each lower level comes
    /// first once in 16 picks.
    pub(crate) fn order(turn: u32) -> [Self; Self::LEVELS] {
        match turn % 16 {
            7 => [Self::Normal, Self::High, Self::Low],
            15 => [Self::Low, Self::High, Self::Normal],
            _ => [Self::High, Self::Normal, Self::Low],
        }
    }
}

/// Who runs an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    Compute,
    Blocking,
    /// The scheduler's own look at a variable, run by whoever makes it ready. No wait covers it.
    Probe,
}

/// A body and the variables that it declared.
pub(crate) trait Job: Send + Sync {
    fn each_use(&self, visit: &mut dyn FnMut(&Queue, Mode));

    /// Asks for every use. This and `release` are apart from `each_use` only for speed.
    fn request(&self, op: &OpRef) {
        self.each_use(&mut |queue, mode| queue.request(op, mode));
    }

    /// Ends every use.
    fn release(&self, failure: Option<&Arc<Cause>>, ready: &mut Ops) {
        self.each_use(&mut |queue, mode| queue.release(mode, failure, ready));
    }

    /// # Safety
    /// The caller must own the ready operation (rule 1), which is the context's and has this job.
    unsafe fn run(&self, context: &Context<'_>) -> Result<()>;

    /// Drops the body unrun.
    ///
    /// # Safety
    /// The caller must own the ready operation.
    unsafe fn skip(&self, cause: &Arc<Cause>);
}

pub(crate) type OpRef = Arc<Op<dyn Job>>;

pub(crate) struct Op<J: ?Sized> {
    pub(crate) scope: Arc<ScopeCore>,
    pub(crate) name: Name,
    pub(crate) lane: Lane,
    pub(crate) priority: Priority,
    pub(crate) group: Group,
    seq: AtomicU64,
    blockers: AtomicU32,
    holds: AtomicU32,
    /// Whether it has been put in its scope's tree of ready operations. The pool's queue orders this.
    pub(crate) is_listed: AtomicBool,
    /// Set before `extra` is. Whoever reads it has seen the counter change that followed that.
    has_extra: AtomicBool,
    extra: Mutex<Option<Box<Extra>>>,
    pub(crate) job: J,
}

/// What most operations never need.
#[derive(Default)]
pub(crate) struct Extra {
    pub(crate) failure: Option<Arc<Cause>>,
    pub(crate) child: Option<Arc<ScopeCore>>,
    /// Whether it is listed as open after its body.
    pub(crate) is_open: bool,
    pub(crate) permit: Permit,
    /// For an observer: when it entered its pool's queue.
    pub(crate) queued_since: Option<Instant>,
    /// In naive mode: how the pusher learns that it is ready, and that it has ended.
    pub(crate) ready: Option<Arc<Signal<()>>>,
    pub(crate) ended: Option<Arc<Signal<()>>>,
}

impl<J: Job + 'static> Op<J> {
    pub(crate) fn create(
        scope: &Arc<ScopeCore>,
        name: Name,
        (lane, group): (Lane, Group),
        priority: Priority,
        job: J,
    ) -> OpRef {
        let (seq, blockers, holds) = (AtomicU64::new(0), AtomicU32::new(1), AtomicU32::new(1));
        let (scope, extra) = (scope.clone(), Mutex::new(None));
        Arc::new(Self {
            scope,
            name,
            lane,
            priority,
            group,
            seq,
            blockers,
            holds,
            is_listed: AtomicBool::new(false),
            has_extra: AtomicBool::new(false),
            extra,
            job,
        })
    }
}

impl Op<dyn Job> {
    /// Its place in the push order of the scopes that share its variables.
    pub(crate) fn seq(&self) -> u64 {
        self.seq.load(Relaxed)
    }

    /// Queues it at each of its variables. The caller holds the push lock, and unblocks it later.
    pub(crate) fn register(self: &Arc<Self>, seq: u64) {
        self.seq.store(seq, Relaxed);
        self.job.request(self);
    }

    #[inline]
    pub(crate) fn is_limited(&self) -> bool {
        self.group.limit().is_some()
    }

    pub(crate) fn block(&self) {
        self.blockers.fetch_add(1, Relaxed);
    }

    /// Returns whether that made it ready (rule 1).
    pub(crate) fn unblock(&self) -> bool {
        count_down(&self.blockers)
    }

    pub(crate) fn hold(&self) {
        self.holds.fetch_add(1, Relaxed);
    }

    /// For the holder of the body's own hold. The answer can only change to `false`.
    #[inline]
    pub(crate) fn is_held_by_others(&self) -> bool {
        self.holds.load(Relaxed) > 1
    }

    /// Returns whether that was the last hold (rule 2).
    pub(crate) fn unhold(&self) -> bool {
        count_down(&self.holds)
    }

    pub(crate) fn with_extra<T>(&self, change: impl FnOnce(&mut Extra) -> T) -> T {
        self.has_extra.store(true, Relaxed);
        change(self.extra.lock().get_or_insert_default())
    }

    #[inline]
    pub(crate) fn take_extra(&self) -> Option<Box<Extra>> {
        self.has_extra.load(Relaxed).then(|| self.extra.lock().take())?
    }

    /// Takes on the mark of a variable. Of several, the one pushed first wins.
    #[cold]
    pub(crate) fn inherit(&self, cause: &Arc<Cause>) {
        self.with_extra(|extra| {
            if extra.failure.as_ref().is_none_or(|known| cause.seq < known.seq) {
                extra.failure = Some(cause.clone());
            }
        });
    }

    /// Why a ready operation must not run, if there is a reason.
    #[inline]
    pub(crate) fn reason_to_skip(&self) -> Option<Arc<Cause>> {
        (self.has_extra.load(Relaxed) || self.scope.is_cancelled())
            .then(|| self.find_reason_to_skip())?
    }

    #[inline(never)]
    fn find_reason_to_skip(&self) -> Option<Arc<Cause>> {
        if let Some(cause) = self.extra.lock().as_ref().and_then(|extra| extra.failure.clone()) {
            return Some(cause);
        }
        let cause = self.scope.cancellation().filter(|_| self.lane != Lane::Probe)?;
        self.inherit(&cause);
        Some(cause)
    }

    /// Makes `error` its root cause. The body's own error wins over a token's.
    #[cold]
    pub(crate) fn fail(&self, error: Error, from_body: bool) {
        let mut cause = Some(self.cause(error));
        self.with_extra(|extra| {
            if from_body || extra.failure.is_none() {
                std::mem::swap(&mut extra.failure, &mut cause);
            }
        });
    }

    pub(crate) fn cause(&self, error: Error) -> Arc<Cause> {
        let is_new = error.operation().is_none();
        let cause = Cause::new(self.seq(), error.arising_in(&self.name));
        if is_new && self.scope.shared.naive {
            crate::error::contain("logging", || tracing::warn!("{}", cause.error));
        }
        cause
    }
}

/// Returns whether that was the last. A count of one is the caller's alone, and can be left as it is.
#[inline]
fn count_down(count: &AtomicU32) -> bool {
    count.load(Acquire) == 1 || count.fetch_sub(1, AcqRel) == 1
}

/// Keeps an operation from ending.
pub(crate) struct Hold(pub(crate) OpRef);

impl Hold {
    pub(crate) fn new(op: &OpRef) -> Self {
        op.hold();
        Self(op.clone())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if !self.0.scope.shared.process.is_parent() {
            progress::release(self.0.clone(), progress::keep_none);
        }
    }
}
