//! The scheduler: its options, its pools and its end.

use std::num::NonZero;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::activity::Activity;
use crate::admit::Locked;
use crate::compute::ComputePool;
use crate::context::Role;
use crate::custom::CustomPool;
use crate::fork::Process;
use crate::limit::Limits;
use crate::observer::Observed;
use crate::scope::ScopeCore;
use crate::sync::AtomicBool;
use crate::wait::Signal;
use crate::{Error, ErrorKind, Result, Scope, Snapshot};

/// How a scheduler runs. A count of 0 is taken as 1.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Runs each body inside its push, on the pusher's stack, and starts no thread.
    pub naive: bool,
    /// The most threads in the compute pool. The default is the number of usable cores.
    pub cpu_threads: usize,
    /// The most threads in the custom-op pool. The default is 16.
    pub custom_op_threads: usize,
    /// When an idle thread of the custom-op pool retires. The default is 10 seconds.
    pub idle_timeout: Duration,
    /// How many pending operations make a push from outside wait. The default is 65,536.
    pub max_pending: usize,
    /// When an operation has run this long, a [`Snapshot`] is logged as a warning, once. The default
    /// is a minute. Naive mode has no thread to do that.
    pub stall_timeout: Option<Duration>,
    /// For the `opweave` crate: the name and the size of each limit that a group may be under.
    #[doc(hidden)]
    pub limits: Vec<(String, usize)>,
    /// For the `opweave` crate, which counts [`Stats::worker_restarts`] here.
    #[doc(hidden)]
    pub worker_restarts: Arc<AtomicU64>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            naive: false,
            cpu_threads: std::thread::available_parallelism().map_or(1, NonZero::get),
            custom_op_threads: 16,
            idle_timeout: Duration::from_secs(10),
            max_pending: 65_536,
            stall_timeout: Some(Duration::from_secs(60)),
            limits: vec![],
            worker_restarts: Arc::default(),
        }
    }
}

/// Counters of a scheduler.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Threads in the compute pool, where they never retire.
    pub cpu_threads: usize,
    /// Threads in the custom-op pool.
    pub custom_op_threads: usize,
    /// The most that the custom-op pool has had at once.
    pub peak_custom_op_threads: usize,
    /// Operations pushed from outside that have not ended.
    pub pending: usize,
    /// About how many ready operations wait for a compute thread.
    pub queued_cpu: usize,
    /// Ready operations that wait for a thread of the custom-op pool.
    pub queued_custom_op: usize,
    /// How long those have waited while that pool was at its cap, summed over all of them so far.
    pub waited_for_cap: Duration,
    /// In an engine: ready calls that `CUSTOM_OP_LIMITS` holds back.
    pub held_back_by_limits: usize,
    /// How long those have waited, summed over all of them so far.
    pub waited_for_limits: Duration,
    /// In an engine: how often the worker process of an isolated plugin has crashed or been killed.
    pub worker_restarts: u64,
}

/// What all scopes of a scheduler share.
pub(crate) struct Shared {
    pub(crate) naive: bool,
    pub(crate) max_pending: usize,
    pub(crate) compute: Arc<ComputePool>,
    pub(crate) custom: Arc<CustomPool>,
    pub(crate) limits: Limits,
    pub(crate) worker_restarts: Arc<AtomicU64>,
    pub(crate) activity: Activity,
    pub(crate) process: Process,
    pub(crate) observer: Observed,
}

impl Shared {
    /// Tells the threads to exit. Nothing is pending, and nothing more can be pushed.
    pub(crate) fn stop(&self) {
        self.compute.stop();
        self.custom.stop();
        self.activity.stop();
    }
}

/// Two pools, and the [`Scope`] that it dereferences to. Threads start when there is work for them.
///
/// Dropping it finishes what was pushed and joins the threads. Dropped from a body, it returns at
/// once, and the threads exit when the work is done.
///
/// After a fork, every push and wait on an inherited scheduler fails at once.
pub struct Scheduler {
    scope: Scope,
    /// Set when a shutdown has missed its deadline, so that dropping it does not wait either.
    is_abandoned: AtomicBool,
}

impl Scheduler {
    /// Makes a scheduler, without starting any thread.
    pub fn new(options: Options) -> Self {
        Self::observed(options, None)
    }

    /// For the `opweave` crate's profiler, and no part of the promised interface.
    #[doc(hidden)]
    pub fn observed(options: Options, observer: Observed) -> Self {
        let shared = Shared {
            naive: options.naive,
            max_pending: options.max_pending.max(1),
            compute: ComputePool::new(options.cpu_threads.clamp(1, MOST_COMPUTE_THREADS)),
            custom: CustomPool::new(
                options.custom_op_threads.max(1),
                options.idle_timeout,
                observer.clone(),
            ),
            limits: Limits::new(&options.limits),
            worker_restarts: options.worker_restarts,
            activity: Activity::new(
                options.stall_timeout.filter(|timeout| !options.naive && !timeout.is_zero()),
            ),
            process: Process::current(),
            observer,
        };
        let scope = Scope(Arc::new(ScopeCore::root(Arc::new(shared))));
        scope.0.shared.compute.serve(&scope.0);
        Self { scope, is_abandoned: AtomicBool::new(false) }
    }

    /// Opens a top-level scope, to wait for and cancel a group of operations on its own.
    pub fn scope(&self) -> Scope {
        Scope(ScopeCore::top_level(&self.scope.0))
    }

    /// For code that may be called from a body without being given its context: that body's child
    /// scope, or `None` outside any body. Fails in a body that cannot nest work on this scheduler.
    #[doc(hidden)]
    pub fn enclosing_scope(&self) -> Result<Option<Scope>> {
        self.scope.0.shared.process.check()?;
        match Role::current_scope() {
            Some(scope) if Arc::ptr_eq(&scope.0.shared, &self.scope.0.shared) => Ok(Some(scope)),
            Some(_) => Err(Error::misuse("a body cannot push to or wait for another scheduler")),
            None => Role::check(&self.scope.0, "push").map(|_| None),
        }
    }

    /// In a process that a body has forked: lets its thread use new schedulers, as an outsider.
    #[doc(hidden)]
    pub fn leave_body() {
        Role::leave();
    }

    /// The counters at this moment. After a fork they are all zero.
    pub fn stats(&self) -> Stats {
        let (root, mut stats) = (&self.scope.0, Stats::default());
        if !self.is_inherited() {
            root.shared.compute.catch_up();
            root.shared.custom.count(&mut stats);
            (stats.held_back_by_limits, stats.waited_for_limits) = root.shared.limits.count();
            stats.worker_restarts = root.shared.worker_restarts.load(Relaxed);
            stats.cpu_threads = root.shared.compute.threads();
            stats.queued_cpu = root.shared.compute.queued();
            stats.pending = Locked::new(root, 0).pending;
        }
        stats
    }

    /// What runs, and what waits for it.
    pub fn snapshot(&self) -> Snapshot {
        if self.is_inherited() {
            return Snapshot::default();
        }
        Snapshot::of(&self.scope.0.shared)
    }

    /// Whether it was made by a process from which this one was forked.
    #[doc(hidden)]
    pub fn is_inherited(&self) -> bool {
        self.scope.0.shared.process.is_parent()
    }

    /// Refuses further pushes, waits for what was pushed as [`idle`](Scope::idle) does, and joins the
    /// threads. If `deadline` passes first, it cancels what is left and fails; the threads then
    /// exit when their bodies return, and dropping the scheduler does not wait for that.
    pub fn shutdown(&self, deadline: Instant) -> Result<()> {
        Role::check(&self.scope.0, "shut down")?;
        self.close();
        let mut idle = self.idle();
        let result = idle.wait_until(deadline);
        let is_late = !idle.has_given_result();
        self.is_abandoned.store(is_late, Relaxed);
        if !is_late {
            self.join();
            return result;
        }
        let message = format!("the deadline passed during a shutdown\n{}", self.snapshot());
        self.cancel();
        Err(Error::new(ErrorKind::Deadline, message))
    }

    /// From now on, the pools stop as soon as nothing is pending.
    fn close(&self) {
        let mut ledger = Locked::new(&self.scope.0, usize::MAX);
        let (after, is_idle) = (ledger.close(), ledger.pending == 0);
        drop(ledger);
        after.run();
        if is_idle {
            self.scope.0.shared.stop();
        }
    }

    fn join(&self) {
        let shared = &self.scope.0.shared;
        shared.stop();
        shared.compute.join();
        shared.custom.join();
        shared.activity.join();
    }
}

/// Each possible compute thread has a slot that the others look at for work.
const MOST_COMPUTE_THREADS: usize = 4096;

impl Deref for Scheduler {
    type Target = Scope;

    fn deref(&self) -> &Scope {
        &self.scope
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        if self.is_inherited() {
            // Its threads' handles mean nothing here.
            return std::mem::forget(self.scope.clone());
        }
        self.close();
        if matches!(Role::current(), Role::Outside) && !self.is_abandoned.load(Relaxed) {
            let idle = Signal::new();
            let after = self.scope.0.ledger.lock().begin_wait(idle.clone());
            after.run();
            idle.block();
            self.join();
        }
    }
}
