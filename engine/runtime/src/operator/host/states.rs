//! A kernel's mutable states.

use std::sync::Arc;
use std::{mem, ptr};

use opweave_abi as abi;
use parking_lot::Mutex;

use super::kernel::{Kernel, Opaque};
use super::to_result;
use crate::base::{Reaper, Result, Shrink};

/// A kernel's states that no call is using. Calls that come one by one all get the same.
pub(crate) struct States {
    kernel: Arc<Kernel>,
    idle: Mutex<Idle>,
    reaper: Reaper,
}

#[derive(Default)]
struct Idle {
    /// The last is used first.
    states: Vec<Opaque>,
    /// How many of them, from the first, no call has used since the last [`Shrink::shrink`].
    unused: usize,
    is_watched: bool,
}

impl Kernel {
    /// An empty set of states, if the kernel has any, for calls that come one by one.
    pub(crate) fn new_states(self: &Arc<Self>) -> Option<Arc<States>> {
        (self.raw.state != abi::STATE_NONE).then(|| States::new(self, Reaper::default()))
    }

    /// An empty set of states, if the kernel has pooled ones.
    pub(crate) fn new_pooled_states(self: &Arc<Self>, reaper: &Reaper) -> Option<Arc<States>> {
        (self.raw.state == abi::STATE_POOLED).then(|| States::new(self, reaper.clone()))
    }
}

impl States {
    fn new(kernel: &Arc<Kernel>, reaper: Reaper) -> Arc<Self> {
        Arc::new(Self { kernel: kernel.clone(), idle: Mutex::default(), reaper })
    }

    pub(super) fn take(self: &Arc<Self>) -> Result<BorrowedState> {
        let mut idle = self.idle.lock();
        let (found, Kernel { raw, instance, .. }) = (idle.states.pop(), &*self.kernel);
        idle.unused = idle.unused.min(idle.states.len());
        drop(idle);
        let mut state = found.unwrap_or(Opaque(ptr::null_mut()));
        if let Some(state_new) = raw.state_new.filter(|_| found.is_none()) {
            // SAFETY: the kernel's own context and instance.
            unsafe { to_result(state_new(raw.context, instance.0, &mut state.0))? };
        }
        Ok(BorrowedState { states: self.clone(), state, is_spoilt: false })
    }

    fn put_back(self: &Arc<Self>, state: Opaque) {
        let mut idle = self.idle.lock();
        idle.states.push(state);
        if idle.states.len() > 1 && !mem::replace(&mut idle.is_watched, true) {
            drop(idle);
            self.reaper.watch(Arc::downgrade(self) as _);
        }
    }

    fn free(&self, state: Opaque) {
        let Kernel { raw, instance, .. } = &*self.kernel;
        if let Some(state_free) = raw.state_free {
            // SAFETY: each caller has taken the state out of circulation.
            self.kernel.clean_up(|| unsafe { state_free(raw.context, instance.0, state.0) });
        }
    }
}

/// One state stays, so that a rare call still finds its connection.
impl Shrink for States {
    fn shrink(&self) -> bool {
        let mut idle = self.idle.lock();
        let excess = idle.unused.min(idle.states.len().saturating_sub(1));
        let unused: Vec<_> = idle.states.drain(..excess).collect();
        (idle.unused, idle.is_watched) = (idle.states.len(), idle.states.len() > 1);
        let is_watched = idle.is_watched;
        drop(idle);
        unused.into_iter().for_each(|state| self.free(state));
        is_watched
    }
}

impl Drop for States {
    fn drop(&mut self) {
        mem::take(&mut self.idle.get_mut().states).into_iter().for_each(|state| self.free(state));
    }
}

/// A state that one call is using.
pub(super) struct BorrowedState {
    states: Arc<States>,
    pub(super) state: Opaque,
    /// Set after a panic, so that the next call gets a new state.
    pub(super) is_spoilt: bool,
}

impl Drop for BorrowedState {
    fn drop(&mut self) {
        if self.is_spoilt { self.states.free(self.state) } else { self.states.put_back(self.state) }
    }
}
