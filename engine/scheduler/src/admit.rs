//! Admitting operations under the push lock: counting them, and queueing them at their variables.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use smallvec::smallvec;

use crate::activity::Runner;
use crate::context::Role;
use crate::ledger::Ledger;
use crate::op::{Job, OpRef};
use crate::progress::{self, Ops};
use crate::scope::ScopeCore;
use crate::sync::{MutexGuard, thread};
use crate::wait::Signal;
use crate::{Error, ErrorKind, Name, Result};

/// How many bodies a push may be nested in.
const MAX_DEPTH: usize = 256;
/// With at least this many operations pending, a held-back pusher naps before it asks to be woken,
/// so that it comes back to room for many and not for one.
const WORTH_A_NAP: usize = 4096;
const NAP: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WhenFull {
    Wait,
    Refuse,
}

/// A scope's ledger under its lock. Releasing it dispatches what was made ready meanwhile.
pub(crate) struct Locked<'a> {
    scope: &'a Arc<ScopeCore>,
    ledger: MutexGuard<'a, Ledger>,
    /// After the guard, so that it is dropped after it.
    ready: Dispatch,
}

struct Dispatch(Ops);

impl Drop for Dispatch {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            progress::dispatch(std::mem::take(&mut self.0), progress::keep_none);
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Ledger;

    fn deref(&self) -> &Ledger {
        &self.ledger
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Ledger {
        &mut self.ledger
    }
}

impl<'a> Locked<'a> {
    /// Counts what is in the inbox, and leaves `reserved` places out of its room.
    pub(crate) fn new(scope: &'a Arc<ScopeCore>, reserved: usize) -> Self {
        let mut ledger = scope.ledger.lock();
        if scope.has_inbox() {
            collect(scope, &mut ledger, reserved);
        }
        Self { scope, ledger, ready: Dispatch(Ops::new()) }
    }

    /// Registers the whole backlog.
    pub(crate) fn caught_up(mut self) -> Self {
        while let Some((op, is_ready)) = register_next(self.scope, &mut self.ledger) {
            self.ready.0.extend(is_ready.then_some(op));
        }
        self
    }

    /// Waits, or not, until `count` more operations may be admitted.
    fn with_room(home: &'a Arc<ScopeCore>, count: usize, when_full: WhenFull) -> Result<Self> {
        let (limit, mut has_napped) = (home.limit(), false);
        loop {
            let mut ledger = Self::new(home, count);
            if ledger.closed {
                return Err(Error::new(ErrorKind::Unavailable, "the scheduler has been shut down"));
            } else if ledger.pending < limit {
                return Ok(ledger);
            } else if when_full == WhenFull::Refuse {
                let message = format!("the limit of {limit} pending operations is reached");
                return Err(Error::new(ErrorKind::Overloaded, message));
            }
            let naps = limit >= WORTH_A_NAP && !std::mem::replace(&mut has_napped, true);
            let room = if naps { None } else { ledger.throttle(limit) };
            drop(ledger);
            room.map_or_else(|| thread::park_timeout(NAP), |room| room.block());
        }
    }
}

/// Moves the inbox to the backlog, counts its operations, and returns their number.
pub(crate) fn collect(root: &ScopeCore, ledger: &mut Ledger, reserved: usize) -> usize {
    let room = if ledger.closed { 0 } else { root.limit().saturating_sub(ledger.pending) };
    let count = root.shared.compute.inbox.collect(
        &mut ledger.backlog,
        ledger.next_seq,
        room.saturating_sub(reserved),
    );
    ledger.admit(ledger.next_seq, count);
    count
}

/// Registers the first operation of the backlog, and returns it with whether it is ready.
#[inline]
pub(crate) fn register_next(root: &Arc<ScopeCore>, ledger: &mut Ledger) -> Option<(OpRef, bool)> {
    let seq = ledger.next_seq - ledger.backlog.len() as u64;
    let op = root.shared.compute.inbox.next(&mut ledger.backlog, root, seq)?;
    op.register(seq);
    let is_ready = op.unblock();
    Some((op, is_ready))
}

/// Pushes through the inbox.
#[inline(always)]
pub(crate) fn defer(
    scope: &Arc<ScopeCore>,
    mut parts: (Name, impl Job + 'static),
    when_full: WhenFull,
) -> Result<()> {
    Role::check(scope, "push")?;
    let (root, pool) = (scope.home(), &scope.shared.compute);
    loop {
        match pool.inbox.add(scope, parts) {
            Ok(is_first) => {
                if is_first && pool.notify(1).is_err() {
                    Locked::new(root, 0).caught_up(); // fails them, as there is no thread
                }
                return Ok(());
            }
            Err(refused) => parts = refused,
        }
        Locked::with_room(root, 0, when_full)?;
    }
}

/// Registers operations as one push, and returns those that are ready.
pub(crate) fn admit(scope: &Arc<ScopeCore>, mut ops: Ops, when_full: WhenFull) -> Result<Ops> {
    Role::check(scope, "push")?;
    if scope.depth > MAX_DEPTH {
        let message = format!("operations are nested more than {MAX_DEPTH} deep");
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    if scope.depth > 0 {
        // A lent variable can have been taken back while an operation on it sat in a batch.
        ops.iter().try_for_each(|op| check_vars(op).map_err(|error| error.arising_in(&op.name)))?;
    }
    let turns: Vec<_> =
        if scope.shared.naive { ops.iter().map(Turn::new).collect() } else { vec![] };

    let mut ledger = Locked::with_room(scope.home(), ops.len(), when_full)?.caught_up();
    let first = ledger.next_seq;
    ledger.admit(first, ops.len());
    if !scope.is_home() {
        scope.ledger.lock().admit(first, ops.len());
    }
    ops.iter().zip(first..).for_each(|(op, seq)| register(op, seq));
    drop(ledger);

    let mut ready = Ops::new();
    for op in ops.drain(..) {
        if op.unblock() { ready.push(op) } else { progress::discard(op) }
    }
    if turns.is_empty() {
        return Ok(ready);
    }
    progress::dispatch(ready, progress::keep_none);
    turns.into_iter().for_each(Turn::take);
    Ok(ops)
}

/// Pushes the scheduler's own look at a variable, which no ledger counts and nothing throttles.
pub(crate) fn probe(op: OpRef) -> Result<()> {
    Role::check(&op.scope, "wait for this variable")?;
    check_vars(&op)?;
    let ledger = Locked::new(&op.scope, 0).caught_up();
    register(&op, ledger.next_seq);
    drop(ledger);
    if op.unblock() {
        progress::dispatch(smallvec![op], progress::keep_none);
    }
    Ok(())
}

fn register(op: &OpRef, seq: u64) {
    if op.scope.depth > 0
        && let Some(owner) = &*op.scope.owner.lock()
    {
        owner.hold(); // the owner's body is running, on this thread
    }
    op.register(seq);
}

fn check_vars(op: &OpRef) -> Result<()> {
    let mut objection = None;
    op.job.each_use(&mut |queue, mode| {
        objection = objection.or(queue.objection(op.scope.home(), mode))
    });
    objection.map_or(Ok(()), |why| Err(Error::misuse(why)))
}

/// In naive mode, an operation that its pusher runs. It can have to wait for other threads' pushes.
struct Turn {
    op: OpRef,
    ready: Arc<Signal<()>>,
    ended: Arc<Signal<()>>,
}

impl Turn {
    fn new(op: &OpRef) -> Self {
        let (ready, ended) = (Signal::new(), Signal::new());
        op.with_extra(|extra| {
            (extra.ready, extra.ended) = (Some(ready.clone()), Some(ended.clone()))
        });
        Self { op: op.clone(), ready, ended }
    }

    fn take(self) {
        self.ready.block();
        progress::execute(self.op, &mut Runner::default(), || (), progress::keep_none);
        self.ended.block();
    }
}
