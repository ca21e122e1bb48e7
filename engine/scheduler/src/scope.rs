//! Scopes: groups of operations that are waited for and cancelled together.
//!
//! The scheduler's own scope and each body's child scope are *homes*: they own variables, and their
//! ledger's lock is the push lock. Every other scope is top-level and has the scheduler's as its home.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::activity::discard_all;
use crate::admit::Locked;
use crate::context::Role;
use crate::ledger::{Cause, Ledger};
use crate::op::OpRef;
use crate::progress::{self, Ops};
use crate::queue::Queue;
use crate::ready::{self, Path, ReadyTree};
use crate::scheduler::Shared;
use crate::sync::{AtomicBool, Line, Mutex};
use crate::var::Value;
use crate::{Access, Batch, Error, ErrorKind, Group, Name, Operation, Var, Wait, error};

/// A group of operations. Clones are the same scope.
#[derive(Clone)]
pub struct Scope(pub(crate) Arc<ScopeCore>);

impl Scope {
    /// Makes a variable. A top-level scope's variables serve every top-level scope of the
    /// scheduler; a child scope's serve only that scope.
    pub fn var<T: Send + Sync + 'static>(&self, value: T) -> Var<T> {
        Var::new(Queue::new(self.0.home().clone(), false), Arc::new(Value(UnsafeCell::new(value))))
    }

    /// Begins an operation that uses the given variables.
    pub fn op<A: Access>(&self, name: impl Into<Name>, access: A) -> Operation<'_, A> {
        Operation::new(&self.0, None, name.into(), access)
    }

    /// Begins a group of operations that is admitted and ordered as one push.
    pub fn batch(&self) -> Batch<'_> {
        Batch::new(&self.0)
    }

    /// Completes when everything pushed so far has ended. It fails with the
    /// [root causes](Error::causes) of the operations that no earlier wait has reported.
    ///
    /// The scheduler's own scope also waits for its other scopes, but leaves their failures to them.
    pub fn idle(&self) -> Wait<()> {
        Wait::for_scope(&self.0)
    }

    /// Completes when a push would not have to wait for other operations to end.
    pub fn room(&self) -> Wait<()> {
        if let Err(error) = self.0.shared.process.check() {
            return Wait::failed(&self.0, error);
        }
        let signal = Locked::new(self.0.home(), 0).throttle(self.0.limit());
        Wait::for_room(&self.0, signal)
    }

    /// Skips every operation, pushed now or later, that has not started, and tells running bodies.
    /// Cancelling the scheduler's own scope cancels its other scopes too.
    pub fn cancel(&self) {
        if !self.0.shared.process.is_parent() {
            self.0.cancel();
        }
    }
}

type Listener = Box<dyn FnOnce() + Send>;

pub(crate) struct ScopeCore {
    pub(crate) shared: Arc<Shared>,
    /// `None` if it is its own home.
    home: Option<Arc<ScopeCore>>,
    /// The operation whose child scope it is, until that ends.
    pub(crate) owner: Mutex<Option<OpRef>>,
    /// How many bodies it is nested in.
    pub(crate) depth: usize,
    /// Where waiters find its ready operations. The scheduler's own scope needs no such place,
    /// since a waiter there may run anything in the compute pool's queues.
    pub(crate) tree: Option<(Arc<ReadyTree>, Path)>,
    /// The group of the operation whose child scope it is.
    pub(crate) group: Option<Group>,
    /// Whether the permit that the nearest limited operation around it lends is taken.
    pub(crate) loan: Option<Arc<AtomicBool>>,
    pub(crate) ledger: Line<Mutex<Ledger>>,
    /// Whether it is not the scheduler's own, and has pushed through the inbox.
    pub(crate) used_inbox: AtomicBool,
    cancelled: AtomicBool,
    cancellation: Mutex<Option<Arc<Cause>>>,
    /// In a home: by their operation's place in the push order, with the address of its scope.
    listeners: Mutex<BTreeMap<u64, (usize, Vec<Listener>)>>,
}

impl ScopeCore {
    pub(crate) fn root(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            home: None,
            owner: Mutex::new(None),
            depth: 0,
            tree: None,
            group: None,
            loan: None,
            ledger: Line::default(),
            used_inbox: AtomicBool::new(false),
            cancelled: AtomicBool::new(false),
            cancellation: Mutex::default(),
            listeners: Mutex::default(),
        }
    }

    pub(crate) fn top_level(root: &Arc<Self>) -> Arc<Self> {
        let (home, tree) = (Some(root.clone()), Some(Default::default()));
        Arc::new(Self { home, tree, ..Self::root(root.shared.clone()) })
    }

    pub(crate) fn nested(owner: &OpRef) -> Arc<Self> {
        let parent = &owner.scope;
        let tree = parent.tree.as_ref().map(|(tree, path)| (tree.clone(), path.child(owner.seq())));
        Arc::new(Self {
            owner: Mutex::new(Some(owner.clone())),
            depth: parent.depth + 1,
            ledger: Line(Mutex::new(Ledger::for_child_scope())),
            tree: Some(tree.unwrap_or_default()),
            group: Some(owner.group),
            loan: if owner.is_limited() { Some(Arc::default()) } else { parent.loan.clone() },
            ..Self::root(parent.shared.clone())
        })
    }

    #[inline]
    pub(crate) fn home(self: &Arc<Self>) -> &Arc<Self> {
        self.home.as_ref().unwrap_or(self)
    }

    #[inline]
    pub(crate) fn is_home(&self) -> bool {
        self.home.is_none()
    }

    /// Whether it is the own scope of a threaded scheduler.
    #[inline]
    pub(crate) fn has_inbox(&self) -> bool {
        self.tree.is_none() && !self.shared.naive
    }

    /// How many pending operations make a push wait. A nested push never does.
    #[inline]
    pub(crate) fn limit(&self) -> usize {
        if self.depth == 0 { self.shared.max_pending } else { usize::MAX }
    }

    #[inline]
    pub(crate) fn is_cancelled(&self) -> bool {
        self.cancelled.load(Acquire)
            || self.home.as_ref().is_some_and(|home| home.cancelled.load(Acquire))
    }

    /// The cause that its skipped operations carry, once it is cancelled.
    #[inline]
    pub(crate) fn cancellation(&self) -> Option<Arc<Cause>> {
        let cause =
            || Cause::new(u64::MAX, Error::new(ErrorKind::Cancelled, "the work was cancelled"));
        self.is_cancelled().then(|| self.cancellation.lock().get_or_insert_with(cause).clone())
    }

    pub(crate) fn cancel(self: &Arc<Self>) {
        let mut listeners = self.home().listeners.lock();
        self.cancelled.store(true, Release);
        let ours = listeners
            .values_mut()
            .filter(|(scope, _)| self.is_home() || *scope == Arc::as_ptr(self).addr());
        let ours: Vec<_> = ours.flat_map(|(_, listeners)| std::mem::take(listeners)).collect();
        drop(listeners);
        ours.into_iter().for_each(notify);
        if self.used_inbox.load(Relaxed) {
            self.shared.compute.catch_up(); // so that skipping them needs no thread
        }
        let (queued, taken): (Ops, Ops) =
            self.shared.custom.take_cancelled().into_iter().partition(ready::claim);
        progress::dispatch(queued, progress::keep_none);
        discard_all(taken);
        progress::dispatch(self.shared.limits.take_cancelled(), progress::keep_none);
    }

    pub(crate) fn listen(self: &Arc<Self>, seq: u64, listener: Listener) {
        let mut listeners = self.home().listeners.lock();
        if self.is_cancelled() {
            drop(listeners);
            return notify(listener);
        }
        listeners.entry(seq).or_insert((Arc::as_ptr(self).addr(), vec![])).1.push(listener);
    }

    pub(crate) fn remove_listeners(self: &Arc<Self>, seq: u64) -> Option<Vec<Listener>> {
        self.home().listeners.lock().remove(&seq).map(|(_, listeners)| listeners)
    }
}

fn notify(listener: Listener) {
    Role::Compute.run(|| error::contain("a cancellation callback", listener));
}
