//! What a body can do, and which body a thread is in.

use std::cell::{Cell, OnceCell};
use std::ptr::NonNull;
use std::sync::Arc;

use crate::op::{Hold, Lane, OpRef};
use crate::scope::ScopeCore;
use crate::{Error, Result, Scope, parallel, sync};

/// What a thread is doing, which decides where it may push and what it may wait for.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// The user's own code.
    Outside,
    /// A blocking body. The pointer is valid while this is the thread's role.
    Blocking(NonNull<Context<'static>>),
    /// A compute body, a parallel-for chunk or the scheduler's own work. None of them may block.
    Compute,
}

sync::thread_local! {
    static ROLE: Cell<Role> = const { Cell::new(Role::Outside) };
}

impl Role {
    #[inline]
    pub(crate) fn current() -> Self {
        ROLE.get()
    }

    pub(crate) fn leave() {
        ROLE.set(Self::Outside);
    }

    /// Runs `work` in this role.
    #[inline]
    pub(crate) fn run<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(Role);

        impl Drop for Restore {
            #[inline]
            fn drop(&mut self) {
                ROLE.set(self.0);
            }
        }

        let _restore = Restore(ROLE.replace(self));
        work()
    }

    /// The child scope of the blocking body that this thread is in.
    pub(crate) fn current_scope() -> Option<Scope> {
        let Self::Blocking(context) = Self::current() else { return None };
        // SAFETY: it is the current role, so the body is further up this thread's stack.
        Some(unsafe { context.as_ref() }.scope().clone())
    }

    /// Checks that this thread may `act` on `scope`: from outside on a top-level one, and from a
    /// blocking body on its own child scope. Returns whether it is in a body.
    #[inline]
    pub(crate) fn check(scope: &Arc<ScopeCore>, act: &str) -> Result<bool> {
        scope.shared.process.check()?;
        let why = match Self::current() {
            Self::Outside if scope.depth == 0 => return Ok(false),
            Self::Outside => "nested work belongs to its body's thread",
            Self::Compute => "a compute body or parallel-for chunk never blocks or nests",
            Self::Blocking(context) => {
                // SAFETY: as in `current_scope`.
                let child = unsafe { context.as_ref() }.child.get();
                if child.is_some_and(|child| Arc::ptr_eq(&child.0, scope)) {
                    return Ok(true);
                }
                "a body can reach only its own nested work, or it could deadlock the pool"
            }
        };
        Err(Error::misuse(&format!("cannot {act} here: {why}")))
    }
}

/// A running body's link to the scheduler.
pub struct Context<'a> {
    pub(crate) op: &'a OpRef,
    child: OnceCell<Scope>,
}

impl<'a> Context<'a> {
    /// Runs `body` as the body of `op`.
    #[inline]
    pub(crate) fn enter<T>(op: &'a OpRef, body: impl FnOnce(&Self) -> T) -> T {
        let context = Self { op, child: OnceCell::new() };
        let role = match op.lane {
            Lane::Blocking => Role::Blocking(NonNull::from(&context).cast()),
            Lane::Compute | Lane::Probe => Role::Compute,
        };
        role.run(|| body(&context))
    }

    /// The body's child scope, the only one that it may push into and wait for. The operation ends
    /// when everything there has, and takes on any failure there that no wait has reported.
    /// Only a blocking body may nest.
    pub fn scope(&self) -> &Scope {
        self.child.get_or_init(|| {
            let child = ScopeCore::nested(self.op);
            self.op.with_extra(|extra| extra.child = Some(child.clone()));
            let (scope, weak) = (Scope(child.clone()), Arc::downgrade(&child));
            self.on_cancel(move || weak.upgrade().iter().for_each(|child| child.cancel()));
            scope
        })
    }

    /// Keeps the operation open, without a thread, until the token is finished.
    pub fn finish_later(&self) -> Token {
        Token(Some(Hold::new(self.op)))
    }

    /// Whether the operation's scope, or one around it, has been cancelled.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.op.scope.is_cancelled()
    }

    /// Calls `notify`, on any thread, if the scope is cancelled before the operation ends.
    /// It must not block.
    pub fn on_cancel(&self, notify: impl FnOnce() + Send + 'static) {
        self.op.with_extra(|_| ()); // an operation with extras removes its listeners as it ends
        self.op.scope.listen(self.op.seq(), Box::new(notify));
    }

    /// Calls `chunk` with each index below `count`, on this thread and on at most `threads - 1`
    /// idle compute threads. A chunk must not block. After a failure further indices are skipped,
    /// and the error of the lowest one is returned.
    pub fn parallel_for(
        &self,
        count: usize,
        threads: usize,
        chunk: impl Fn(usize) -> Result<()> + Sync,
    ) -> Result<()> {
        parallel::run(&self.op.scope.shared, count, threads, &chunk)
    }
}

/// Ends an operation after its body has returned. Dropping it unfinished fails the operation.
#[must_use = "dropping it fails the operation"]
pub struct Token(Option<Hold>);

impl Token {
    /// Gives the operation's result. It ends once its guards are dropped too.
    pub fn finish(mut self, result: Result<()>) {
        if let (Some(hold), Err(error)) = (&self.0.take(), result) {
            hold.0.fail(error, false);
        }
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        if let Some(hold) = &self.0 {
            hold.0.fail(Error::misuse("its completion token was dropped unfinished"), false);
        }
    }
}
