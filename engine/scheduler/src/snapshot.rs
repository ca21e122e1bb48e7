//! What runs and what waits, for finding out why work has stalled.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::activity::discard_all;
use crate::op::OpRef;
use crate::scheduler::Shared;
use crate::sync;

/// The most operations of each kind that a snapshot's text shows, and the most waiting ones it lists.
const MOST_LISTED: usize = 100;

/// A scheduler's unfinished work at about one moment. Its text is the stall report.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Snapshot {
    /// The operations that have started and not ended, oldest first.
    pub running: Vec<Running>,
    /// Up to 100 operations that wait for those, directly or not, or for a thread or a limit.
    pub waiting: Vec<Waiting>,
    /// How many ready operations wait only because the custom-op pool is at its cap.
    pub held_back_by_cap: usize,
    /// In an engine: how many ready calls `CUSTOM_OP_LIMITS` holds back.
    pub held_back_by_limits: usize,
    /// In an engine: how often the worker process of an isolated plugin has crashed or been killed.
    pub worker_restarts: u64,
}

/// An operation that has started.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Running {
    /// Its name.
    pub name: String,
    /// The operation whose body pushed it.
    pub nested_in: Option<String>,
    /// Its thread; `None` if its body has returned, and a token, a guard or nested work keeps it open.
    pub thread: Option<String>,
    /// How long ago it started, to within a few milliseconds.
    pub elapsed: Duration,
}

/// An operation that has not started.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Waiting {
    /// Its name.
    pub name: String,
    /// An operation that is ahead of it at a variable, or `None` if it is ready.
    pub waits_for: Option<String>,
    /// For a ready one: the name of the limit that holds it back, or `None` if it waits for a thread.
    pub limit: Option<String>,
}

impl Snapshot {
    pub(crate) fn of(shared: &Shared) -> Self {
        shared.compute.catch_up();
        let (mut started, now) = (Vec::new(), sync::coarse_now());
        shared.activity.visit(|op, thread| {
            let label = |thread: &sync::thread::Thread| {
                thread.name().map_or(format!("{:?}", thread.id()), String::from)
            };
            started.push((op.clone(), thread.map(label)));
        });
        started.sort_by_key(|(started, _)| started.since);
        let name = |op: &OpRef| op.name.as_str().to_owned();
        let running = started.iter().map(|(started, thread)| Running {
            name: name(&started.op),
            nested_in: started.op.scope.owner.lock().as_ref().map(name),
            thread: thread.clone(),
            elapsed: Duration::from_nanos(now.saturating_sub(started.since)),
        });
        let running = running.collect();

        let (held_back_by_cap, mut queued) = shared.custom.held_back(MOST_LISTED / 2);
        let ready = |op: &OpRef, limit| Waiting { name: name(op), waits_for: None, limit };
        let mut waiting: Vec<_> = queued.iter().map(|op| ready(op, None)).collect();
        for (op, limit) in shared.limits.parked(MOST_LISTED / 4) {
            waiting.push(ready(&op, Some(limit.into())));
            queued.push(op);
        }
        let mut ops: Vec<_> =
            started.into_iter().map(|(started, _)| started.op).chain(queued).collect();
        let mut seen: HashSet<_> = ops.iter().map(|op| Arc::as_ptr(op).addr()).collect();
        // Each queue is listed once, and each operation in it waits for whatever conflicts with it last.
        let (mut queues, mut next) = (HashSet::new(), 0);
        while let Some(op) = ops.get(next).filter(|_| waiting.len() < MOST_LISTED).cloned() {
            next += 1;
            op.job.each_use(&mut |queue, _| {
                if !queues.insert(std::ptr::from_ref(queue)) {
                    return;
                }
                for (waiter, ahead) in queue.waiters(&op, MOST_LISTED - waiting.len()) {
                    if seen.insert(Arc::as_ptr(&waiter).addr()) {
                        waiting.push(Waiting {
                            name: name(&waiter),
                            waits_for: Some(ahead.as_str().into()),
                            limit: None,
                        });
                    }
                    ops.push(waiter);
                }
            });
        }
        discard_all(ops);
        let (held_back_by_limits, worker_restarts) =
            (shared.limits.count().0, shared.worker_restarts.load(Relaxed));
        Self { running, waiting, held_back_by_cap, held_back_by_limits, worker_restarts }
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Running { name, nested_in, thread, elapsed } in self.running.iter().take(MOST_LISTED) {
            let parent = nested_in
                .as_ref()
                .map(|parent| format!(", nested in {parent:?},"))
                .unwrap_or_default();
            let seconds = elapsed.as_secs_f64();
            match thread {
                Some(thread) => {
                    writeln!(f, "  {name:?}{parent} has run for {seconds:.1} s on {thread}")?
                }
                None => writeln!(
                    f,
                    "  {name:?}{parent} started {seconds:.1} s ago; a token, a guard or nested work keeps it open"
                )?,
            }
        }
        if let more @ 1.. = self.running.len().saturating_sub(MOST_LISTED) {
            writeln!(f, "  and {more} more have started")?;
        }
        for Waiting { name, waits_for, limit } in &self.waiting {
            match (waits_for, limit) {
                (Some(other), _) => writeln!(f, "  {name:?} waits for {other:?}")?,
                (None, Some(limit)) => writeln!(f, "  {name:?} waits for the limit on {limit:?}")?,
                (None, None) => writeln!(f, "  {name:?} waits for a thread")?,
            }
        }
        if let count @ 1.. = self.held_back_by_limits {
            writeln!(f, "  limits hold back {count} of the ready operations")?;
        }
        if let count @ 1.. = self.worker_restarts {
            writeln!(f, "  worker restarts so far: {count}")?;
        }
        match self.held_back_by_cap {
            0 => write!(f, "  the custom-op pool's cap holds nothing back"),
            count => {
                write!(f, "  the custom-op pool's cap holds back {count} of the ready operations")
            }
        }
    }
}
