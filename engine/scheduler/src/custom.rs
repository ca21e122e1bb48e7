//! The custom-op pool: threads that may block, started on demand up to a cap.
//!
//! One lock guards everything. A thread is *busy* (in a body), *free* (it will look at the queue
//! before it sleeps) or asleep.
//!
//! 1. Whenever queued operations outnumber free threads, a sleeper is woken or, if there is none, a
//!    thread is started. So below the cap nothing waits behind a blocked body.
//! 2. A thread is free from the moment that it is woken or started, and again from the moment that
//!    its body returns, before it releases any successor. So a chain uses one thread.
//! 3. A thread retires only while it is listed as asleep, when rule 1 cannot be counting on it.
//!    The latest sleeper is woken first, so that the others do get to retire.
//! 4. A retired thread may take a while to exit, so it keeps its place under the cap. Whoever needs
//!    that place joins it, and then applies rule 1 again.
//! 5. A retired thread can push from a thread-local's destructor. It may itself be being joined, so
//!    it joins nobody, and counts only the threads that have not retired.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::activity::Runner;
use crate::context::Role;
use crate::fair::FairQueue;
use crate::observer::Observed;
use crate::op::OpRef;
use crate::progress::Ops;
use crate::sync::{self, AtomicBool, Line, Mutex, MutexGuard, thread};
use crate::{Error, Stats, progress, ready};

/// How long one free thread looks out for work before it sleeps: about what waking it would cost.
const PATIENCE: Duration = Duration::from_micros(20);

/// Why a pool has no thread, and the operations that therefore cannot run.
pub(crate) type Stranded = (Error, Vec<OpRef>);

pub(crate) struct CustomPool {
    cap: usize,
    idle_timeout: Duration,
    observer: Observed,
    state: Mutex<State>,
    /// Set while a free thread looks out for work, and cleared to tell it of some. It decides only speed.
    has_lookout: Line<AtomicBool>,
}

#[derive(Default)]
struct State {
    queue: FairQueue,
    free: usize,
    /// Thread numbers, with the latest last.
    asleep: Vec<usize>,
    threads: BTreeMap<usize, thread::JoinHandle<()>>,
    /// Threads that have retired, the earliest first, and more of those that are being joined.
    retired: VecDeque<thread::JoinHandle<()>>,
    joining: Vec<thread::ThreadId>,
    peak: usize,
    waited_for_cap: Duration,
    /// Since when the cap has held back as many operations as it does now, if it does.
    held_back_since: Option<Instant>,
    stopped: bool,
}

impl State {
    fn queued(&self) -> usize {
        self.queue.len()
    }

    /// How many places retired threads keep from the calling thread, by rules 4 and 5.
    fn lingering(&self) -> usize {
        let retired = self.retired.iter().map(|retired| retired.thread().id());
        match retired.chain(self.joining.iter().copied()).any(|id| id == thread::current().id()) {
            true => 0,
            false => self.retired.len() + self.joining.len(),
        }
    }

    fn held_back(&self, cap: usize) -> usize {
        if self.threads.len() < cap { 0 } else { self.queued().saturating_sub(self.free) }
    }
}

/// The state under its lock. Taking and releasing it keeps `waited_for_cap` up to date.
struct Locked<'a> {
    state: MutexGuard<'a, State>,
    cap: usize,
    now: Option<Instant>,
}

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let holds_back = self.state.held_back(self.cap) > 0;
        self.state.held_back_since = holds_back.then(|| self.now.unwrap_or_else(sync::now));
    }
}

impl CustomPool {
    pub(crate) fn new(cap: usize, idle_timeout: Duration, observer: Observed) -> Arc<Self> {
        Arc::new(Self {
            cap,
            idle_timeout,
            observer,
            state: Mutex::default(),
            has_lookout: Line::default(),
        })
    }

    /// Fills in this pool's counters.
    pub(crate) fn count(&self, stats: &mut Stats) {
        let state = self.lock();
        (stats.custom_op_threads, stats.peak_custom_op_threads) = (state.threads.len(), state.peak);
        (stats.queued_custom_op, stats.waited_for_cap) = (state.queued(), state.waited_for_cap);
    }

    /// How many operations the cap holds back, and up to `most` of those in the queue.
    pub(crate) fn held_back(&self, most: usize) -> (usize, Vec<OpRef>) {
        let state = self.lock();
        let first = state.queue.iter().skip(state.free).take(most);
        (state.held_back(self.cap), first.cloned().collect())
    }

    /// Whether some queued operation has no thread coming for it.
    pub(crate) fn is_full(&self) -> bool {
        let state = self.lock();
        state.queued() > state.free
    }

    pub(crate) fn submit(self: &Arc<Self>, op: OpRef) -> Result<(), Stranded> {
        let mut state = self.lock();
        if state.stopped {
            // A waiter has already run it, or the pool would not have stopped.
            return Ok(());
        }
        state.queue.push_back(op);
        if self.has_lookout.load(Relaxed) {
            self.has_lookout.store(false, Relaxed);
        }
        while state.queued() > state.free && !state.stopped {
            if let Some(number) = state.asleep.pop() {
                state.free += 1;
                let sleeper = state.threads[&number].thread().clone();
                let is_enough = state.queued() <= state.free;
                drop(state);
                sleeper.unpark();
                if is_enough {
                    return Ok(());
                }
                state = self.lock();
            } else if state.threads.len() >= self.cap {
                break;
            } else if state.threads.len() + state.lingering() >= self.cap {
                let Some(retired) = state.retired.pop_front() else { break };
                let id = retired.thread().id();
                state.joining.push(id);
                drop(state);
                drop(retired.join());
                state = self.lock();
                state.joining.retain(|&other| other != id);
            } else {
                match self.start_thread(&mut state) {
                    Ok(()) => {}
                    Err(error) if state.threads.is_empty() && state.joining.is_empty() => {
                        return Err((error, state.queue.extract(|_| true).into_vec()));
                    }
                    Err(_) => break, // the threads that exist go on
                }
            }
        }
        Ok(())
    }

    fn start_thread(self: &Arc<Self>, state: &mut State) -> Result<(), Error> {
        let number = state.threads.keys().zip(0..).take_while(|&(&taken, at)| taken == at).count();
        let pool = self.clone();
        let work = move || Role::Compute.run(|| pool.work(number));
        state.threads.insert(number, sync::spawn(format!("opweave-op-{number}"), work)?);
        state.free += 1;
        state.peak = state.peak.max(state.threads.len());
        self.show_size(state);
        Ok(())
    }

    /// Removes an operation that a waiting body has taken, so that it calls for no thread.
    pub(crate) fn withdraw(&self, op: &OpRef) {
        self.lock().queue.remove(op);
    }

    /// Removes the operations that are to be skipped, which need no thread.
    pub(crate) fn take_cancelled(&self) -> Ops {
        self.lock().queue.extract(|op| op.scope.is_cancelled())
    }

    pub(crate) fn stop(&self) {
        let mut state = self.lock();
        state.stopped = true;
        state.threads.values().for_each(|thread| thread.thread().unpark());
    }

    /// Waits for the threads of a stopped pool to exit.
    pub(crate) fn join(&self) {
        let mut state = self.lock();
        let threads = std::mem::take(&mut state.threads)
            .into_values()
            .chain(std::mem::take(&mut state.retired));
        drop(state);
        threads.for_each(|thread| drop(thread.join()));
    }

    fn show_size(&self, state: &State) {
        self.observer.iter().for_each(|observer| observer.custom_op_threads(state.threads.len()));
    }

    fn lock(&self) -> Locked<'_> {
        let mut state = self.state.lock();
        let now = state.held_back_since.map(|since| {
            let (now, count) =
                (sync::now(), state.held_back(self.cap).try_into().unwrap_or(u32::MAX));
            state.waited_for_cap =
                state.waited_for_cap.saturating_add((now - since).saturating_mul(count));
            now
        });
        Locked { state, cap: self.cap, now }
    }

    fn work(&self, number: usize) {
        let mut runner = Runner::default();
        while let Some(op) = self.next(number) {
            let group = op.group;
            let set_free = || {
                let mut state = self.lock();
                state.free += 1;
                state.queue.leave(group);
            };
            if ready::claim(&op) {
                progress::execute(op, &mut runner, set_free, progress::keep_none);
            } else {
                set_free();
                progress::discard(op);
            }
        }
    }

    /// Makes a free thread busy, or returns `None` when it should exit.
    fn next(&self, number: usize) -> Option<OpRef> {
        let mut state = self.lock();
        if state.queued() == 0 && !self.has_lookout.swap(true, Relaxed) {
            drop(state);
            sync::spin(PATIENCE, || (!self.has_lookout.load(Relaxed)).then_some(()));
            state = self.lock();
            self.has_lookout.store(false, Relaxed);
        }
        loop {
            state.free -= 1;
            if let Some(op) = state.queue.pop() {
                state.queue.enter(op.group);
                return Some(op);
            }
            state.asleep.push(number);
            let since = sync::now();
            while let Some(place) = state.asleep.iter().rposition(|&other| other == number) {
                if state.stopped {
                    return None;
                }
                let Some(left) = self.idle_timeout.checked_sub(sync::now() - since) else {
                    state.asleep.remove(place);
                    let this = state.threads.remove(&number);
                    self.show_size(&state);
                    state.retired.extend(this);
                    return None;
                };
                drop(state);
                thread::park_timeout(left);
                state = self.lock();
            }
        }
    }
}
