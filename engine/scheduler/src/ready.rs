//! Where a waiter finds the ready operations that it may run.
//!
//! A ready operation of a nested or top-level scope is listed both here and in its pool's queue,
//! unless a thread has pulled it from the backlog.
//! Whoever removes it from here runs it. All scopes nested in one another share a tree, keyed by
//! the path to each scope, so that the descendants of a scope are one range of keys.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::op::{Lane, OpRef};
use crate::sync::{Mutex, thread};

/// The places in the push order of the operations that a scope is nested in, outermost first.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Path(Arc<[u64]>);

impl Path {
    pub(crate) fn child(&self, seq: u64) -> Self {
        Self(self.0.iter().copied().chain([seq]).collect())
    }

    pub(crate) fn contains(&self, other: &Self) -> bool {
        other.0.starts_with(&self.0)
    }
}

#[derive(Default)]
pub(crate) struct ReadyTree(Mutex<State>);

#[derive(Default)]
struct State {
    ready: BTreeMap<(Lane, Path, u64), OpRef>,
    sleepers: Vec<Sleeper>,
}

struct Sleeper {
    path: Path,
    lanes: &'static [Lane],
    thread: thread::Thread,
}

impl ReadyTree {
    /// Lists an operation of the scope at `path`, and wakes every waiter that may run it.
    pub(crate) fn insert(&self, path: &Path, op: &OpRef) {
        op.is_listed.store(true, Relaxed);
        let mut state = self.0.lock();
        state.ready.insert((op.lane, path.clone(), op.seq()), op.clone());
        for sleeper in &state.sleepers {
            if sleeper.lanes.contains(&op.lane) && sleeper.path.contains(path) {
                sleeper.thread.unpark();
            }
        }
    }

    /// Takes some ready operation at or below `path`.
    pub(crate) fn take(&self, path: &Path, lanes: &[Lane]) -> Option<OpRef> {
        let mut state = self.0.lock();
        let key = state.find(path, lanes)?;
        state.ready.remove(&key)
    }

    /// Calls `park` unless such an operation is ready. One that becomes ready unparks this thread.
    pub(crate) fn sleep(&self, path: &Path, lanes: &'static [Lane], park: impl FnOnce()) {
        let mut state = self.0.lock();
        if state.find(path, lanes).is_some() {
            return;
        }
        let thread = thread::current();
        let id = thread.id();
        state.sleepers.push(Sleeper { path: path.clone(), lanes, thread });
        drop(state);
        park();
        self.0.lock().sleepers.retain(|sleeper| sleeper.thread.id() != id);
    }
}

impl State {
    fn find(&self, path: &Path, lanes: &[Lane]) -> Option<(Lane, Path, u64)> {
        lanes.iter().find_map(|&lane| {
            let (key, _) = self.ready.range((lane, path.clone(), 0)..).next()?;
            (key.0 == lane && path.contains(&key.1)).then(|| key.clone())
        })
    }
}

/// Whether the caller, who found `op` in a pool's queue, is the one to run it.
#[inline]
pub(crate) fn claim(op: &OpRef) -> bool {
    op.scope.tree.as_ref().filter(|_| op.is_listed.load(Relaxed)).is_none_or(|(tree, path)| {
        tree.0.lock().ready.remove(&(op.lane, path.clone(), op.seq())).is_some()
    })
}
