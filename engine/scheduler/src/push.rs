//! Building operations and batches, and checking what they declare.

use std::cell::{Cell, OnceCell, RefCell, UnsafeCell};
use std::ptr;
use std::sync::Arc;

use smallvec::smallvec;

use crate::admit::{self, WhenFull, admit};
use crate::inbox::Inbox;
use crate::ledger::Cause;
use crate::op::{Job, Lane, Op, OpRef};
use crate::progress::{self, Ops};
use crate::queue::{Mode, Queue};
use crate::scope::ScopeCore;
use crate::{Access, Context, Error, Group, Name, Priority, Result, Wait};

/// An operation that is not yet pushed. By default it runs on the compute pool.
#[must_use = "nothing runs until it is pushed"]
pub struct Operation<'a, A> {
    scope: &'a Arc<ScopeCore>,
    batch: Option<&'a Batch<'a>>,
    name: Name,
    access: A,
    lane: Lane,
    group: Group,
    priority: Priority,
    when_full: WhenFull,
}

impl<'a, A: Access> Operation<'a, A> {
    pub(crate) fn new(
        scope: &'a Arc<ScopeCore>,
        batch: Option<&'a Batch<'a>>,
        name: Name,
        access: A,
    ) -> Self {
        let (lane, group, priority) = (Lane::Compute, Group::default(), Priority::Normal);
        Self { scope, batch, name, access, lane, group, priority, when_full: WhenFull::Wait }
    }

    /// Runs it on the custom-op pool, where it may block, push nested work and wait for that.
    pub fn blocking(self) -> Self {
        Self { lane: Lane::Blocking, ..self }
    }

    /// Like [`blocking`](Self::blocking), with its group's share of the pool and under its limit.
    #[doc(hidden)]
    pub fn blocking_in(self, group: Group) -> Self {
        Self { group, ..self.blocking() }
    }

    /// Sets its priority among ready operations.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Makes the push fail as overloaded, in place of waiting, when too much is pending.
    pub fn or_refuse(self) -> Self {
        Self { when_full: WhenFull::Refuse, ..self }
    }

    /// Pushes a body that borrows its variables. The error is that of the push; the body's own
    /// surfaces at a wait.
    #[inline]
    pub fn push<F>(self, body: F) -> Result<()>
    where
        F: for<'b> FnOnce(&'b Context<'b>, A::Borrowed<'b>) -> Result<()> + Send + 'static,
    {
        // SAFETY: `Closure` calls this at most once, while the uses are granted.
        self.submit(|context, access| body(context, unsafe { access.borrow() }))
    }

    /// Pushes a body that owns guards of its variables, to lend to nested work or to keep until
    /// it [finishes later](Context::finish_later).
    pub fn push_owned<F>(self, body: F) -> Result<()>
    where
        F: for<'b> FnOnce(&'b Context<'b>, A::Guards) -> Result<()> + Send + 'static,
    {
        // SAFETY: as in `push`.
        self.submit(|context, access| body(context, unsafe { access.guard(context) }))
    }

    #[inline]
    fn submit<F>(self, body: F) -> Result<()>
    where
        F: for<'b> FnOnce(&'b Context<'b>, &'b A) -> Result<()> + Send + 'static,
    {
        let scope = self.scope;
        if let Err(error) = check_uses(scope, &self.access) {
            let error = error.arising_in(&self.name);
            self.batch.inspect(|batch| _ = batch.refusal.set(error.clone()));
            return Err(error);
        }
        let job = Closure { access: self.access, body: UnsafeCell::new(Some(body)) };
        let is_plain = self.lane == Lane::Compute && self.priority == Priority::Normal;
        if is_plain
            && self.batch.is_none()
            && scope.home().has_inbox()
            && Inbox::fits::<Closure<A, F>>()
        {
            return admit::defer(scope, (self.name, job), self.when_full);
        }
        let group = scope.group.map_or(self.group, |outer| self.group.within(outer));
        let op = Op::create(scope, self.name, (self.lane, group), self.priority, job);
        let Some(batch) = self.batch else {
            let ready = admit(self.scope, smallvec![op], self.when_full)?;
            progress::dispatch(ready, progress::keep_none);
            return Ok(());
        };
        batch.ops.borrow_mut().push(op);
        if self.when_full == WhenFull::Refuse {
            batch.when_full.set(WhenFull::Refuse);
        }
        Ok(())
    }
}

struct Closure<A, F> {
    access: A,
    body: UnsafeCell<Option<F>>,
}

// SAFETY: only the owner of the ready operation touches the body, so it is sent and not shared.
unsafe impl<A: Sync, F: Send> Sync for Closure<A, F> {}

impl<A, F> Job for Closure<A, F>
where
    A: Access,
    F: for<'b> FnOnce(&'b Context<'b>, &'b A) -> Result<()> + Send,
{
    fn each_use(&self, visit: &mut dyn FnMut(&Queue, Mode)) {
        self.access.each_use(visit);
    }

    fn request(&self, op: &OpRef) {
        self.access.each_use(&mut |queue, mode| queue.request(op, mode));
    }

    fn release(&self, failure: Option<&Arc<Cause>>, ready: &mut Ops) {
        self.access.each_use(&mut |queue, mode| queue.release(mode, failure, ready));
    }

    unsafe fn run(&self, context: &Context<'_>) -> Result<()> {
        // SAFETY: the caller owns the ready operation.
        let body = unsafe { (*self.body.get()).take() };
        body.map_or(Ok(()), |body| body(context, &self.access))
    }

    unsafe fn skip(&self, _: &Arc<Cause>) {
        // SAFETY: as in `run`.
        drop(unsafe { (*self.body.get()).take() });
    }
}

/// Operations that are admitted together, with no other push between them.
#[must_use = "nothing runs until the batch is pushed"]
pub struct Batch<'a> {
    scope: &'a Arc<ScopeCore>,
    ops: RefCell<Ops>,
    when_full: Cell<WhenFull>,
    /// Why an operation could not be added, which fails the whole batch.
    refusal: OnceCell<Error>,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(scope: &'a Arc<ScopeCore>) -> Self {
        Self {
            scope,
            ops: RefCell::default(),
            when_full: WhenFull::Wait.into(),
            refusal: OnceCell::new(),
        }
    }

    /// Begins an operation whose push only adds it to the batch. If that fails, so will the batch,
    /// and its `or_refuse` holds for the batch.
    pub fn op<A: Access>(&self, name: impl Into<Name>, access: A) -> Operation<'_, A> {
        Operation::new(self.scope, Some(self), name.into(), access)
    }

    /// Makes the push fail as overloaded, in place of waiting, when too much is pending.
    pub fn or_refuse(self) -> Self {
        self.when_full.set(WhenFull::Refuse);
        self
    }

    /// Pushes all of the operations, or none.
    pub fn push(self) -> Result<()> {
        progress::dispatch(self.admit()?, progress::keep_none);
        Ok(())
    }

    /// Pushes the operations and waits until the scope is [idle](crate::Scope::idle). This thread
    /// starts on them itself, so a chain of compute operations wakes no other.
    pub fn run(self) -> Result<()> {
        let (scope, ready) = (self.scope, self.admit()?);
        Wait::for_scope(scope).wait_after(ready)
    }

    fn admit(self) -> Result<Ops> {
        self.refusal.into_inner().map_or(Ok(()), Err)?;
        admit(self.scope, self.ops.into_inner(), self.when_full.get())
    }
}

#[inline]
fn check_uses(scope: &Arc<ScopeCore>, access: &impl Access) -> Result<()> {
    /// Up to this many uses are compared in pairs, and more are sorted.
    const FEW: usize = 8;

    let (mut few, mut count) = ([(ptr::null(), Mode::Read); FEW], 0);
    let (mut is_allowed, mut is_twice) = (true, false);
    access.each_use(&mut |queue, mode| {
        is_allowed &= queue.objection(scope.home(), mode).is_none();
        for &(other, other_mode) in few.iter().take(count) {
            is_twice |= ptr::eq(other, queue) & (mode.max(other_mode) != Mode::Read);
        }
        few[count % FEW] = (queue, mode);
        count += 1;
    });
    if is_allowed && !is_twice && count <= FEW { Ok(()) } else { check_uses_slowly(scope, access) }
}

#[inline(never)]
fn check_uses_slowly(scope: &Arc<ScopeCore>, access: &impl Access) -> Result<()> {
    let (mut uses, mut objection) = (Vec::new(), None);
    access.each_use(&mut |queue, mode| {
        uses.push((ptr::from_ref(queue), mode));
        objection = objection.or(queue.objection(scope.home(), mode));
    });
    uses.sort_unstable();
    let is_twice = uses.windows(2).any(|pair| pair[0].0 == pair[1].0 && pair[1].1 != Mode::Read);
    let objection = objection.or(is_twice.then_some("a variable that it writes is listed twice"));
    objection.map_or(Ok(()), |why| Err(Error::misuse(why)))
}
