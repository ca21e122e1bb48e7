//! Moving operations on: from ready to a thread, and from their last hold to their successors.
//!
//! Skips and endings spread through two work lists, never by recursion. The caller's `keep` picks
//! at most one ready operation that it will run next itself, which then passes through no queue.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::activity::Runner;
use crate::context::Role;
use crate::ledger::{Aftermath, Cause};
use crate::op::{Extra, Lane, OpRef};
use crate::{Context, error, observer, ready};

pub(crate) type Ops = SmallVec<[OpRef; 4]>;

pub(crate) fn keep_none(_: &OpRef) -> bool {
    false
}

/// Runs a ready operation on this thread. `returned` is called before any successor is released.
#[inline]
pub(crate) fn execute(
    op: OpRef,
    runner: &mut Runner,
    returned: impl FnOnce(),
    keep: impl Fn(&OpRef) -> bool,
) -> Option<OpRef> {
    if op.is_limited() && !op.scope.shared.limits.start(&op) {
        returned();
        Role::Compute.run(|| discard(op));
        return None;
    }
    runner.show(&op, || run_or_skip(&op));
    returned();
    if op.is_limited() {
        op.scope.shared.limits.returned(&op);
    }
    release(op, keep)
}

/// Gives up one hold on an operation, and ends it if that was the last.
#[inline]
pub(crate) fn release(op: OpRef, keep: impl Fn(&OpRef) -> bool) -> Option<OpRef> {
    // Destructors and wakers run in here, and must not wait for work that is in our hands.
    Role::Compute.run(|| {
        let mut work = Work::default();
        work.unhold(op);
        if work.ready.is_empty() && work.unheld.is_empty() { None } else { work.run(&keep) }
    })
}

/// Sends ready operations on their way.
#[inline]
pub(crate) fn dispatch(ready: Ops, keep: impl Fn(&OpRef) -> bool) -> Option<OpRef> {
    if ready.is_empty() {
        return None;
    }
    Role::Compute.run(|| Work { ready, unheld: Ops::new() }.run(&keep))
}

/// The caller owns the ready operation.
#[inline]
fn run_or_skip(op: &OpRef) {
    if let Some(cause) = op.reason_to_skip() {
        // SAFETY: see above.
        let skip = || unsafe { op.job.skip(&cause) };
        return Role::Compute.run(|| error::contain("dropping a body", skip));
    }
    // SAFETY: see above.
    let result = Context::enter(op, |context| error::catch(|| unsafe { op.job.run(context) }));
    if let Err(error) = result {
        op.fail(error, true);
    }
}

#[derive(Default)]
struct Work {
    /// Operations to dispatch.
    ready: Ops,
    /// Operations that each lose one hold.
    unheld: Ops,
}

impl Work {
    fn run(&mut self, keep: &dyn Fn(&OpRef) -> bool) -> Option<OpRef> {
        let mut kept = None;
        loop {
            for op in std::mem::take(&mut self.ready) {
                self.dispatch(op, &mut kept, keep);
            }
            let Some(op) = self.unheld.pop() else { return kept };
            self.unhold(op);
        }
    }

    #[inline]
    fn unhold(&mut self, op: OpRef) {
        if op.unhold() {
            match op.take_extra() {
                None if op.scope.tree.is_none() && op.lane != Lane::Probe => self.end_plainly(&op),
                extra => self.end(&op, extra),
            }
        }
        discard(op);
    }

    /// Ends an operation of the scheduler's own scope that did nothing but succeed.
    #[inline]
    fn end_plainly(&mut self, op: &OpRef) {
        op.job.release(None, &mut self.ready);
        let has_ended = op.scope.ledger.lock().end_quietly(op.seq());
        if !has_ended {
            account(op, None);
        }
    }

    fn dispatch(&mut self, op: OpRef, kept: &mut Option<OpRef>, keep: &dyn Fn(&OpRef) -> bool) {
        let scope = &op.scope;
        if op.is_limited() && op.reason_to_skip().is_none() && !scope.shared.limits.admit(&op) {
            discard(op);
        } else if scope.shared.naive && op.lane != Lane::Probe {
            op.with_extra(|extra| extra.ready.take()).inspect(|ready| ready.set(()));
        } else if op.lane == Lane::Probe || op.reason_to_skip().is_some() {
            run_or_skip(&op);
            self.unheld.push(op);
        } else if kept.is_none() && keep(&op) {
            *kept = Some(op);
        } else {
            if scope.shared.observer.is_some() {
                observer::enter_queue(&op);
            }
            if let Some((tree, path)) = &scope.tree {
                tree.insert(path, &op);
            }
            let submitted = match op.lane {
                Lane::Blocking => scope.shared.custom.submit(op.clone()),
                _ => scope.shared.compute.submit(op.clone()),
            };
            if op.is_limited() {
                scope.shared.limits.submitted();
            }
            if let Err((error, stranded)) = submitted {
                for op in stranded.into_iter().filter(ready::claim) {
                    op.fail(error.clone(), true);
                    run_or_skip(&op);
                    self.unheld.push(op);
                }
            }
            discard(op);
        }
    }

    #[inline(never)]
    fn end(&mut self, op: &OpRef, mut extra: Option<Box<Extra>>) {
        let scope = &op.scope;
        if let Some(extra) = extra.as_mut().filter(|_| op.lane != Lane::Probe) {
            error::contain("dropping a callback", || drop(scope.remove_listeners(op.seq())));
            if op.is_limited() {
                scope.shared.limits.release(op, extra.permit, &mut self.ready);
            }
            if extra.is_open {
                scope.shared.activity.close(op);
            }
            if let Some(child) = extra.child.take() {
                child.owner.lock().take();
                let unhandled = child.ledger.lock().first_unhandled();
                if let Some(error) = unhandled.filter(|_| extra.failure.is_none()) {
                    extra.failure = Some(op.cause(error));
                }
            }
        }
        let failure = extra.as_ref().and_then(|extra| extra.failure.as_ref());
        op.job.release(failure, &mut self.ready);
        if op.lane != Lane::Probe {
            account(op, failure);
        }
        if scope.depth > 0 {
            self.unheld.extend(scope.owner.lock().clone());
        }
        if let Some(ended) = extra.and_then(|extra| extra.ended) {
            ended.set(());
        }
    }
}

/// Enters an operation's end in its ledgers, and wakes whoever waits for that.
fn account(op: &OpRef, failure: Option<&Arc<Cause>>) {
    let scope = &op.scope;
    // The home first, so that whoever has waited for the scope finds its room given back.
    let mut ledger = scope.home().ledger.lock();
    let after = ledger.end(op.seq(), failure.filter(|_| scope.is_home()), scope.limit());
    let own = (!scope.is_home()).then(|| scope.ledger.lock().end(op.seq(), failure, usize::MAX));
    let is_last = ledger.closed && ledger.pending == 0;
    drop(ledger);
    [after].into_iter().chain(own).for_each(Aftermath::run);
    if is_last {
        scope.shared.stop();
    }
}

/// Drops a reference that may be the last one to a user's variables.
#[inline]
pub(crate) fn discard(op: OpRef) {
    error::contain("dropping a variable", || drop(op));
}
