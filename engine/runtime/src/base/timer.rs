//! A thread that calls functions at given times. It starts with the first of them.

use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use parking_lot::Mutex;

use crate::base::{Error, ErrorKind, Result};

type Key = (Instant, u64);

#[derive(Clone)]
pub(crate) struct Timer(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    thread_name: &'static str,
    alarms: BTreeMap<Key, Box<dyn FnOnce() + Send>>,
    alarms_set: u64,
    /// When the thread will next look at the alarms without being woken.
    wakes_at: Option<Instant>,
    thread: Option<JoinHandle<()>>,
    is_stopped: bool,
}

/// Dropping it calls the alarm off.
pub(crate) struct Alarm {
    timer: Timer,
    key: Key,
    process: u32,
}

impl Timer {
    pub(crate) fn new(thread_name: &'static str) -> Self {
        Self(Arc::new(Mutex::new(State { thread_name, ..State::default() })))
    }

    pub(crate) fn set(&self, at: Instant, ring: impl FnOnce() + Send + 'static) -> Result<Alarm> {
        let key = self.schedule(at, ring)?;
        Ok(Alarm { timer: self.clone(), key, process: std::process::id() })
    }

    /// Like [`set`](Self::set), for an alarm that is never called off.
    pub(crate) fn schedule(
        &self,
        at: Instant,
        ring: impl FnOnce() + Send + 'static,
    ) -> Result<Key> {
        let mut state = self.0.lock();
        if state.is_stopped {
            return Err(Error::new(ErrorKind::Unavailable, "the engine has been dropped"));
        }
        if state.thread.is_none() {
            let (timer, thread) =
                (self.clone(), thread::Builder::new().name(state.thread_name.into()));
            state.thread = Some(thread.spawn(move || timer.serve()).map_err(|error| {
                Error::new(ErrorKind::Unavailable, format_args!("cannot start a timer: {error}"))
            })?);
        }
        state.alarms_set += 1;
        let key = (at, state.alarms_set);
        state.alarms.insert(key, Box::new(ring));
        if state.wakes_at.is_none_or(|wakes_at| at < wakes_at) {
            state.wakes_at = Some(at);
            state.thread.iter().for_each(|thread| thread.thread().unpark());
        }
        Ok(key)
    }

    fn serve(&self) {
        loop {
            let (mut state, now) = (self.0.lock(), Instant::now());
            if state.is_stopped {
                return;
            }
            if let Some(due) = state.alarms.first_entry().filter(|first| first.key().0 <= now) {
                let ring = due.remove();
                drop(state);
                // It calls a user's waker, which must not end the other alarms.
                _ = panic::catch_unwind(AssertUnwindSafe(ring));
                continue;
            }
            let next = state.alarms.first_key_value().map(|(&(at, _), _)| at);
            state.wakes_at = next;
            drop(state);
            next.map_or_else(thread::park, |at| thread::park_timeout(at - now));
        }
    }

    /// Makes the thread exit, and if `joins` waits for that, unless this is the thread.
    pub(crate) fn stop(&self, joins: bool) {
        let mut state = self.0.lock();
        state.is_stopped = true;
        let (thread, _alarms) = (state.thread.take(), std::mem::take(&mut state.alarms));
        drop(state);
        let Some(thread) = thread else { return };
        thread.thread().unpark();
        if joins && thread.thread().id() != thread::current().id() {
            _ = thread.join();
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // After a fork, the lock may be held by a thread that is not there.
        if self.process == std::process::id() {
            self.timer.0.lock().alarms.remove(&self.key);
        }
    }
}
