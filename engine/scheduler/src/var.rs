//! Typed variables.

use std::cell::UnsafeCell;
use std::fmt;
use std::sync::Arc;

use crate::lease::Owner;
use crate::ledger::Cause;
use crate::op::{Job, Lane, Op};
use crate::queue::{Mode, Queue};
use crate::scope::ScopeCore;
use crate::wait::Signal;
use crate::{Context, Group, Priority, Read, Result, Wait, Write, admit, error};

/// A value that operations read and write in push order. Clones are the same variable, and it
/// lives until its last operation has ended.
pub struct Var<T>(pub(crate) Owner<Cell<T>>);

pub(crate) struct Cell<T> {
    pub(crate) queue: Queue,
    /// Shared with the child variables that it is lent to.
    pub(crate) value: Arc<Value<T>>,
}

pub(crate) struct Value<T>(pub(crate) UnsafeCell<T>);

// SAFETY: the queue's rule 2 shares the value as a read-write lock does.
unsafe impl<T: Send + Sync> Sync for Value<T> {}

impl<T: Send + Sync + 'static> Var<T> {
    pub(crate) fn new(queue: Queue, value: Arc<Value<T>>) -> Self {
        Self(Owner::new(Cell { queue, value }))
    }

    /// Declares that a body receives `&T`. Readers overlap.
    pub fn read(&self) -> Read<T> {
        Read(self.0.lease())
    }

    /// Declares that a body receives `&mut T`. If the operation fails it marks the variable, and
    /// later ones that use it are skipped with the same root cause.
    pub fn write(&self) -> Write<T> {
        Write(self.0.lease(), Mode::Write)
    }

    /// Like [`write`](Self::write), for a body that replaces or repairs the value: it runs in spite
    /// of a failure mark, and clears the mark if it succeeds.
    pub fn overwrite(&self) -> Write<T> {
        Write(self.0.lease(), Mode::Overwrite)
    }

    /// A copy of the value after every operation pushed so far, or the root cause of its mark.
    pub fn get(&self) -> Wait<T>
    where
        T: Clone,
    {
        self.look(Mode::Read, T::clone)
    }

    /// How many writes have succeeded so far.
    pub fn version(&self) -> u64 {
        self.0.queue.version()
    }

    pub(crate) fn home(&self) -> &Arc<ScopeCore> {
        &self.0.queue.home
    }

    /// Pushes a probe that waits for its turn as a use in `mode`, and copies something out.
    pub(crate) fn look<R: Send + 'static>(&self, mode: Mode, copy: fn(&T) -> R) -> Wait<R> {
        let signal = Signal::new();
        let probe = Probe { var: self.clone(), mode, copy, signal: signal.clone() };
        let lane = (Lane::Probe, Group::default());
        let op = Op::create(self.home(), "get".into(), lane, Priority::Normal, probe);
        match admit::probe(op) {
            Ok(()) => Wait::for_value(self.home(), signal, mode == Mode::Read),
            Err(error) => Wait::failed(self.home(), error),
        }
    }
}

impl<T> Clone for Var<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for Var<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Var").field("version", &self.0.queue.version()).finish_non_exhaustive()
    }
}

struct Probe<T, R> {
    var: Var<T>,
    mode: Mode,
    copy: fn(&T) -> R,
    signal: Arc<Signal<Result<R, Arc<Cause>>>>,
}

impl<T: Send + Sync, R: Send> Job for Probe<T, R> {
    fn each_use(&self, visit: &mut dyn FnMut(&Queue, Mode)) {
        visit(&self.var.0.queue, self.mode);
    }

    unsafe fn run(&self, _: &Context<'_>) -> Result<()> {
        // SAFETY: the use is granted, so nothing writes meanwhile.
        let copy = error::catch(|| Ok((self.copy)(unsafe { &*self.var.0.value.0.get() })));
        self.signal.set(copy.map_err(|error| Cause::new(0, error)));
        Ok(())
    }

    unsafe fn skip(&self, cause: &Arc<Cause>) {
        self.signal.set(Err(cause.clone()));
    }
}
