//! A call that spans two processes. In the worker, its frame turns to a [`Remote`] for what only the
//! host has. In the host, a stand-in kernel works on its frame through the methods here.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use opweave_abi as abi;

use super::frame::CallTensor;
use super::{Frame, Later, Outputs, Request, RunSettings};
use crate::base::{Error, Result};
use crate::operator::Resources;
use crate::tensor::Tensor;
use crate::tensor::memory::Storage;

/// The host's side of a call, as the worker sees it.
pub(crate) trait Remote: Send + Sync {
    fn is_cancelled(&self) -> bool;

    fn on_cancel(&self, notify: Box<dyn FnOnce() + Send>);

    /// Memory for an output that the host can read in place, if there is any for this thread.
    fn output_storage(&self, bytes: usize) -> Result<Option<Storage>>;

    /// Starts a nested call, and returns its ticket. Only on the kernel's own thread.
    fn start(&self, request: &Request) -> Result<u64>;

    /// Waits for one. Only on that thread.
    fn wait(&self, ticket: u64) -> Result<Outputs>;
}

impl Frame<'_> {
    /// The settings of its run, and its own seed.
    pub(crate) fn settings(&self) -> (RunSettings, u64) {
        (self.run, self.seed)
    }

    pub(crate) fn is_in_worker(&self) -> bool {
        self.remote.is_some()
    }

    pub(crate) fn resources(&self) -> &Resources {
        &self.predictor.resources
    }

    /// For an operator that finishes later: what keeps the call open until it is dropped.
    pub(crate) fn keep_open(&self) -> Option<Arc<Later>> {
        self.later.as_ref()?.0.upgrade()
    }

    pub(crate) fn has_started_calls(&self) -> bool {
        self.calls_started.load(Relaxed) > 0
    }

    pub(crate) fn has_ticket(&self, ticket: u64) -> bool {
        self.state.lock().tickets.contains_key(&ticket)
    }

    /// Lets the nested calls end, so that the next attempt gets the same tickets and seeds.
    pub(crate) fn start_over(&self) {
        let mut state = self.state.lock();
        let tickets = std::mem::take(&mut state.tickets);
        state.deferrable.clear();
        state.failure = None;
        drop(state);
        tickets.into_values().for_each(|ticket| drop(ticket.wait()));
        self.calls_started.store(0, Relaxed);
    }

    /// Takes a result that was made elsewhere, such as by the same call in a worker.
    pub(crate) fn adopt(&self, result: Result<Outputs>) {
        if let Err(error) = result.and_then(|outputs| self.adopt_outputs(outputs)) {
            let mut state = self.state.lock();
            match error.is_end_of_data() {
                true => state.at_end_of_data = true,
                false => state.failure = Some(error),
            }
        }
    }

    fn adopt_outputs(&self, outputs: Outputs) -> Result<()> {
        let (mut outputs, mut state) = (outputs.into_iter(), self.state.lock());
        for (index, tensor) in (0..self.kernel.num_outputs as u64).zip(&mut outputs) {
            self.set_value(&mut state, index, CallTensor { tensor, room: None })?;
        }
        for (position, input) in self.inputs.iter().enumerate() {
            let is_mutated = self.kernel.operator.input(position).has(abi::PORT_MUTATED);
            if let Some(input) = input.as_ref().filter(|_| is_mutated) {
                let missing = || Error::misuse("a mutated input did not come back");
                // SAFETY: `begin` has made it this call's alone, and no kernel here points at it.
                unsafe { overwrite(input, &outputs.next().ok_or_else(missing)?)? };
            }
        }
        Ok(())
    }
}

/// Copies the elements of one host tensor over those of another.
///
/// # Safety
/// Nothing else may be using those of `old`.
pub(super) unsafe fn overwrite(old: &Tensor, new: &Tensor) -> Result<()> {
    let (room, bytes) = (old.raw()?.len(), new.raw()?);
    if (old.dtype(), old.shape()) != (new.dtype(), new.shape()) || bytes.len() > room {
        return Err(Error::misuse(format_args!("{new} cannot be written into {old}")));
    }
    // SAFETY: the caller's promise, and there is room.
    unsafe { old.address().copy_from(bytes.as_ptr(), bytes.len()) };
    Ok(())
}
