//! Limits on how many blocking operations of a kind run at once.
//!
//! A ready operation under a limit needs a permit. Until there is one it is *parked* here, and holds
//! no thread. One lock guards everything.
//!
//! 1. A free permit is *granted* to a parked operation, which then goes to the pool. The operation
//!    *holds* it from its start to its end, or until its body returns with nested work pending.
//! 2. A grant is not binding, since the pool may have no thread for it. While that is so, a waiting
//!    body may start a parked descendant on a permit that nobody holds. A nested operation that then
//!    finds no permit left is parked again, at the front. A top-level one could be passed over like
//!    that for ever, so it waits on its thread for the next permit, which nothing else may take.
//! 3. Every limited operation lends one permit, good for any limit, to the work nested in it. A
//!    waiting body starts a parked descendant on that loan when it has nothing else to run.
//! 4. Such threads sleep as *watchers*, and are woken by whatever may enable rule 2 or 3.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::fair::FairQueue;
use crate::op::OpRef;
use crate::progress::{self, Ops};
use crate::sync::{self, Mutex, thread};

/// What a limited operation has of a permit.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Permit {
    #[default]
    None,
    Granted,
    Held,
    Borrowed,
}

pub(crate) struct Limits {
    names: Vec<String>,
    state: Mutex<State>,
}

struct State {
    limits: Vec<Limit>,
    watchers: Vec<thread::Thread>,
    /// How long operations have been parked in all, up to the instant.
    waited: (Duration, Instant),
}

#[derive(Default)]
struct Limit {
    most: usize,
    held: usize,
    granted: usize,
    /// How many of the grantees are waiting on their threads.
    insisting: usize,
    parked: FairQueue,
}

impl State {
    fn parked(&self) -> usize {
        self.limits.iter().map(|limit| limit.parked.len()).sum()
    }

    /// Comes before each change to the number of parked operations.
    fn count_waiting(&mut self) {
        let (now, count) = (sync::now(), self.parked().try_into().unwrap_or(u32::MAX));
        let (so_far, since) = self.waited;
        self.waited = (so_far.saturating_add((now - since).saturating_mul(count)), now);
    }

    fn limit_of(&mut self, op: &OpRef) -> Option<&mut Limit> {
        self.limits.get_mut(op.group.limit()?)
    }

    fn stop_watching(&mut self) {
        let this = thread::current().id();
        self.watchers.retain(|watcher| watcher.id() != this);
    }

    fn wake_watchers(&self) {
        self.watchers.iter().for_each(thread::Thread::unpark);
    }
}

fn permit(op: &OpRef) -> Permit {
    op.with_extra(|extra| extra.permit)
}

fn set_permit(op: &OpRef, permit: Permit) {
    op.with_extra(|extra| extra.permit = permit);
}

impl Limits {
    pub(crate) fn new(limits: &[(String, usize)]) -> Self {
        let (names, limits) = limits
            .iter()
            .map(|(name, most)| (name.clone(), Limit { most: *most.max(&1), ..Limit::default() }))
            .unzip();
        let waited = (Duration::ZERO, sync::now());
        Self { names, state: Mutex::new(State { limits, watchers: vec![], waited }) }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    /// Returns whether a ready operation may go on its way, and otherwise parks it.
    #[inline(never)]
    pub(crate) fn admit(&self, op: &OpRef) -> bool {
        let mut state = self.state.lock();
        // In naive mode nested calls come one by one, so the loan is always free.
        let borrows = op.scope.shared.naive && op.scope.loan.is_some();
        if permit(op) != Permit::None || borrows || op.scope.is_cancelled() {
            return true;
        }
        state.count_waiting();
        let Some(limit) = state.limit_of(op) else { return true };
        if limit.held + limit.granted < limit.most {
            limit.granted += 1;
            set_permit(op, Permit::Granted);
            return true;
        }
        limit.parked.push_back(op.clone());
        if op.scope.depth > 0 {
            state.wake_watchers();
        }
        false
    }

    /// Follows the handing of a limited operation to the pool, which may have no thread for it.
    #[inline(never)]
    pub(crate) fn submitted(&self) {
        self.state.lock().wake_watchers();
    }

    /// Returns whether an operation may run now, and otherwise parks it again.
    #[inline(never)]
    pub(crate) fn start(&self, op: &OpRef) -> bool {
        let mut state = self.state.lock();
        if permit(op) != Permit::Granted {
            return true;
        }
        while op.scope.depth == 0
            && !op.scope.is_cancelled()
            && let Some(limit) = state.limit_of(op).filter(|limit| limit.held >= limit.most)
        {
            limit.insisting += 1;
            state.watchers.push(thread::current());
            drop(state);
            thread::park();
            state = self.state.lock();
            state.stop_watching();
            state.limit_of(op).into_iter().for_each(|limit| limit.insisting -= 1);
        }
        if op.scope.is_cancelled() {
            return true;
        }
        state.count_waiting();
        let Some(limit) = state.limit_of(op) else { return true };
        limit.granted -= 1;
        if limit.held + if op.scope.depth == 0 { 0 } else { limit.insisting } < limit.most {
            limit.held += 1;
            set_permit(op, Permit::Held);
            return true;
        }
        set_permit(op, Permit::None);
        limit.parked.push_front(op.clone());
        state.wake_watchers();
        false
    }

    /// Follows the return of a limited body, whose nested work may need a thread of the pool.
    #[inline(never)]
    pub(crate) fn returned(&self, op: &OpRef) {
        let child = op.with_extra(|extra| extra.child.clone());
        if child.is_some_and(|child| child.ledger.lock().pending > 0) {
            let mut ready = Ops::new();
            self.release(op, op.with_extra(|extra| std::mem::take(&mut extra.permit)), &mut ready);
            progress::dispatch(ready, progress::keep_none);
        }
    }

    /// Takes back what an operation had, and adds those that get a grant to `ready`.
    #[inline(never)]
    pub(crate) fn release(&self, op: &OpRef, permit: Permit, ready: &mut Ops) {
        let mut state = self.state.lock();
        state.count_waiting();
        let Some(limit) = state.limit_of(op) else { return };
        match permit {
            Permit::None => return,
            Permit::Granted => limit.granted -= 1,
            Permit::Held => limit.held -= 1,
            Permit::Borrowed => op.scope.loan.iter().for_each(|lent| lent.store(false, Relaxed)),
        }
        while limit.held + limit.granted < limit.most
            && let Some(next) = limit.parked.pop()
        {
            limit.granted += 1;
            set_permit(&next, Permit::Granted);
            ready.push(next);
        }
        state.wake_watchers();
    }

    /// For a waiting body: returns a parked descendant that it must run at once, or calls `sleep`.
    pub(crate) fn watch(
        &self,
        is_descendant: impl Fn(&OpRef) -> bool,
        pool_is_full: impl FnOnce() -> bool,
        sleep: impl FnOnce(),
    ) -> Option<OpRef> {
        self.state.lock().watchers.push(thread::current());
        let taken = self.take(is_descendant, pool_is_full());
        if taken.is_none() {
            sleep();
        }
        self.state.lock().stop_watching();
        taken
    }

    fn take(&self, is_descendant: impl Fn(&OpRef) -> bool, pool_is_full: bool) -> Option<OpRef> {
        let mut state = self.state.lock();
        state.count_waiting();
        state.limits.iter_mut().find_map(|limit| {
            let is_unheld = pool_is_full && limit.held + limit.insisting < limit.most;
            let can_borrow = |op: &OpRef| op.scope.loan.iter().any(|lent| !lent.load(Relaxed));
            let can_start = |op: &&OpRef| (is_unheld || can_borrow(op)) && is_descendant(op);
            let op = limit.parked.iter().find(can_start)?.clone();
            limit.parked.remove(&op);
            match op.scope.loan.as_ref().filter(|_| !is_unheld) {
                Some(lent) => lent.store(true, Relaxed),
                None => limit.held += 1,
            }
            set_permit(&op, if is_unheld { Permit::Held } else { Permit::Borrowed });
            Some(op)
        })
    }

    /// Removes the operations that are to be skipped, which need no permit.
    pub(crate) fn take_cancelled(&self) -> Ops {
        if self.is_empty() {
            return Ops::new();
        }
        let mut state = self.state.lock();
        state.count_waiting();
        state.wake_watchers();
        let limits = state.limits.iter_mut();
        limits.flat_map(|limit| limit.parked.extract(|op| op.scope.is_cancelled())).collect()
    }

    /// How many operations are parked, and how long all have been so far.
    pub(crate) fn count(&self) -> (usize, Duration) {
        let mut state = self.state.lock();
        state.count_waiting();
        (state.parked(), state.waited.0)
    }

    /// Up to `most` parked operations, with the names of their limits.
    pub(crate) fn parked(&self, most: usize) -> Vec<(OpRef, &str)> {
        let state = self.state.lock();
        let limits = state.limits.iter().zip(&self.names);
        let all = limits.flat_map(|(it, name)| it.parked.iter().map(|op| (op.clone(), &**name)));
        all.take(most).collect()
    }
}
