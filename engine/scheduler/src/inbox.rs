//! The fast path of a push: compute operations that are accepted, but not yet registered.
//!
//! Registering an operation touches its variables, the ledger and the allocator, all of which workers
//! touch when it ends. So a pusher only appends the operation's parts to the *inbox*. Under the push
//! lock, they are counted and moved to the *backlog*. A worker registers them from there one by one,
//! just before it runs them, so that most find their variables free and all is in its own cache.
//!
//! Nobody can tell, because:
//!
//! 1. Whoever takes the push lock to wait or to count first empties the inbox, and whoever takes it to
//!    register anything else first registers the whole backlog. So the order is that of the pushes.
//! 2. The inbox has room only for what could be admitted without waiting, and none once it is closed.
//! 3. Only operations that need a compute thread at normal priority come here, and the compute pool
//!    counts them as a task. While that pool is busy only a waiter could have run them, and that
//!    takes them from the backlog too, or registers it all before it sleeps.
//! 4. A wait for another top-level scope first empties the inbox as well, if that scope has used it.

use std::collections::VecDeque;
use std::mem::{self, MaybeUninit};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::op::{Job, Lane, Op, OpRef};
use crate::scope::ScopeCore;
use crate::sync::{AtomicBool, Line, Mutex};
use crate::{Group, Name, Priority};

/// The most operations in the inbox, and in one chunk of the backlog.
const CHUNK: usize = 256;
/// How far ahead entries are fetched from the other side's cache.
const AHEAD: usize = 4;
/// How many empty chunks are kept for reuse.
const SPARE_CHUNKS: usize = 16;

/// Room for a name, five uses and a body of three words.
type Parts = MaybeUninit<[usize; 15]>;

/// An operation's name and job, of a type that only `build` knows. Dropping it leaks them.
#[repr(C, align(64))]
struct Entry {
    build: unsafe fn(&Parts, &Arc<ScopeCore>) -> OpRef,
    parts: Parts,
}

#[derive(Default)]
pub(crate) struct Inbox {
    state: Line<Mutex<State>>,
    /// Whether the inbox and the backlog hold anything. They are apart from the rest, so that
    /// searching threads can poll them without disturbing the pusher.
    holds: Line<[AtomicBool; 2]>,
}

#[derive(Default)]
struct State {
    entries: Vec<Entry>,
    /// The entries of other scopes than the scheduler's own.
    scoped: Vec<Scoped>,
    room: usize,
}

/// Consecutive operations of one scope.
struct Scoped {
    /// In the inbox their positions, and in the backlog their places in the push order.
    places: Range<u64>,
    scope: Arc<ScopeCore>,
}

/// Operations that the ledger has counted. It is part of the ledger, under the push lock.
#[derive(Default)]
pub(crate) struct Backlog {
    /// None is empty, and the first `taken` entries of the first have been built.
    chunks: VecDeque<Vec<Entry>>,
    taken: usize,
    scoped: VecDeque<Scoped>,
    len: usize,
    spare: Vec<Vec<Entry>>,
}

impl State {
    #[inline]
    fn note(&mut self, scope: &Arc<ScopeCore>, position: u64) {
        match self.scoped.last_mut() {
            Some(last) if last.places.end == position && Arc::ptr_eq(&last.scope, scope) => {
                last.places.end += 1;
            }
            _ => {
                scope.used_inbox.store(true, Relaxed);
                self.scoped.push(Scoped { places: position..position + 1, scope: scope.clone() });
            }
        }
    }
}

impl Inbox {
    /// Whether an operation with this job can come here at all.
    pub(crate) const fn fits<J>() -> bool {
        size_of::<(Name, J)>() <= size_of::<Parts>()
            && align_of::<(Name, J)>() <= align_of::<Parts>()
    }

    /// Whether any operation is yet to be registered. It is read in the direction that they move.
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        self.holds[0].load(Acquire) || self.holds[1].load(Relaxed)
    }

    /// Adds an operation and returns whether it is the first, or gives it back for lack of room.
    #[inline]
    pub(crate) fn add<J: Job + 'static>(
        &self,
        scope: &Arc<ScopeCore>,
        parts: (Name, J),
    ) -> Result<bool, (Name, J)> {
        /// # Safety
        /// `parts` must hold this type, and not be read again.
        unsafe fn build<J: Job + 'static>(parts: &Parts, scope: &Arc<ScopeCore>) -> OpRef {
            // SAFETY: the caller's promise.
            let (name, job) = unsafe { parts.as_ptr().cast::<(Name, J)>().read() };
            Op::create(scope, name, (Lane::Compute, Group::default()), Priority::Normal, job)
        }

        let mut state = self.state.lock();
        let count = state.entries.len();
        if count >= state.room || !Self::fits::<J>() {
            return Err(parts);
        }
        state.entries.push(Entry { build: build::<J>, parts: Parts::uninit() });
        // SAFETY: the size and alignment fit, and a `Job` may go to another thread.
        unsafe { state.entries[count].parts.as_mut_ptr().cast::<(Name, J)>().write(parts) };
        prefetch(state.entries.as_ptr().wrapping_add(count + AHEAD), true);
        if !scope.is_home() {
            state.note(scope, count as u64);
        }
        if count == 0 {
            self.holds[0].store(true, Relaxed);
        }
        Ok(count == 0)
    }

    /// Moves all operations to the backlog, from place `first` on, and returns their number. It counts
    /// them in their other scopes, and leaves room for as many of `most` as they do not use up.
    pub(crate) fn collect(&self, backlog: &mut Backlog, first: u64, most: usize) -> usize {
        let mut state = self.state.lock();
        let count = state.entries.len();
        state.room = most.saturating_sub(count).min(CHUNK);
        if count == 0 {
            return 0;
        }
        match backlog.chunks.back_mut().filter(|last| last.len() + count <= CHUNK) {
            Some(last) => last.append(&mut state.entries),
            None => {
                let empty = backlog.spare.pop().unwrap_or_else(|| Vec::with_capacity(CHUNK));
                backlog.chunks.push_back(mem::replace(&mut state.entries, empty));
            }
        }
        for Scoped { places, scope } in state.scoped.drain(..) {
            let places = first + places.start..first + places.end;
            scope.ledger.lock().admit(places.start, (places.end - places.start) as usize);
            backlog.scoped.push_back(Scoped { places, scope });
        }
        backlog.len += count;
        self.holds[1].store(true, Relaxed);
        self.holds[0].store(false, Release);
        count
    }

    /// Builds the first operation of the backlog, which has the place `seq`.
    #[inline]
    pub(crate) fn next(
        &self,
        backlog: &mut Backlog,
        root: &Arc<ScopeCore>,
        seq: u64,
    ) -> Option<OpRef> {
        let chunk = backlog.chunks.front()?;
        let (entry, chunk_len) = (&chunk[backlog.taken], chunk.len());
        prefetch(chunk.as_ptr().wrapping_add(backlog.taken + AHEAD), false);
        (backlog.taken, backlog.len) = (backlog.taken + 1, backlog.len - 1);
        let scoped = backlog.scoped.front().filter(|it| it.places.start <= seq);
        // SAFETY: `add` paired the function with its parts, and `taken` has moved past them.
        let op = unsafe { (entry.build)(&entry.parts, scoped.map_or(root, |it| &it.scope)) };
        if scoped.is_some_and(|it| it.places.end == seq + 1) {
            backlog.scoped.pop_front();
        }
        if backlog.taken == chunk_len {
            backlog.taken = 0;
            if let Some(mut chunk) =
                backlog.chunks.pop_front().filter(|_| backlog.spare.len() < SPARE_CHUNKS)
            {
                chunk.clear();
                backlog.spare.push(chunk);
            }
            if backlog.len == 0 {
                self.holds[1].store(false, Relaxed);
            }
        }
        Some(op)
    }
}

/// Starts to fetch an entry. The address need not be valid.
#[inline]
#[allow(unused_variables, reason = "on other processors it does nothing")]
fn prefetch(entry: *const Entry, to_write: bool) {
    #[cfg(target_arch = "x86_64")]
    for line in [entry, entry.wrapping_byte_add(64)] {
        use std::arch::asm;
        // SAFETY: a prefetch never faults, and changes nothing that the program can see.
        unsafe {
            match to_write {
                true => {
                    asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
                }
                false => {
                    asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
                }
            }
        }
    }
}

impl Backlog {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }
}
