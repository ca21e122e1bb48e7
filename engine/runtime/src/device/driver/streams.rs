//! The streams of one GPU, and the order between them.
//!
//! Work is numbered, so that events are needed only where one stream waits for another.
//!
//! 1. Once some work has been enqueued, it takes its stream's next *ticket*, and notes that in the
//!    [`Uses`] of all the memory that it touches, before it lets go of that memory.
//! 2. A *checkpoint* is an event and a clock: for each stream, a ticket that the event is known to follow.
//!    The clock is read before the event is recorded, so by rule 1 it never claims too much.
//! 3. Before work touches memory, its stream follows the last write, and before a write every use.
//!    It waits for the first checkpoint that covers the ticket, unless it already follows that ticket.
//! 4. What the host learns of one checkpoint, it learns of the whole clock.
//!
//! Only work that is already enqueued is ever waited for, so the waits cannot form a cycle.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::{array, fmt, mem, ptr};

use parking_lot::Mutex;

use super::api;
use super::context::{Context, Handle};
use super::event::Event;
use super::foreign::Returns;
use crate::base::Result;
use crate::device::{Access, COMPUTE_STREAMS};

/// The driver has eight queues by default. Further streams would share them, and wait for each other.
pub(super) const STREAMS: usize = 2 * COMPUTE_STREAMS + 2;
/// How many checkpoints a stream keeps. Waiting for a later one than need be is only slower.
const CHECKPOINTS: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct StreamId(pub(super) usize);

impl StreamId {
    pub(super) const UPLOAD: Self = Self(STREAMS - 2);
    pub(super) const PREFETCH: Self = Self(STREAMS - 1);

    pub(super) fn compute(number: usize) -> Self {
        Self(number % COMPUTE_STREAMS)
    }

    /// Each compute stream has its own, so that a quick run's result never queues behind a slow one's.
    pub(super) fn download(number: usize) -> Self {
        Self(COMPUTE_STREAMS + number % COMPUTE_STREAMS)
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::UPLOAD => f.write_str("upload"),
            Self::PREFETCH => f.write_str("prefetch"),
            Self(number @ ..COMPUTE_STREAMS) => write!(f, "compute {number}"),
            Self(number) => write!(f, "download {}", number - COMPUTE_STREAMS),
        }
    }
}

/// A ticket for each stream, which only grows. Tickets start at 1.
#[derive(Default)]
struct Clock([AtomicU64; STREAMS]);

impl Clock {
    fn read(&self) -> [u64; STREAMS] {
        array::from_fn(|stream| self.0[stream].load(Acquire))
    }

    fn has_reached(&self, (stream, ticket): (StreamId, u64)) -> bool {
        self.0[stream.0].load(Acquire) >= ticket
    }

    fn advance(&self, stream: StreamId, ticket: u64) {
        self.0[stream.0].fetch_max(ticket, AcqRel);
    }

    fn advance_to(&self, checkpoint: &Checkpoint) {
        (0..STREAMS).for_each(|stream| self.advance(StreamId(stream), checkpoint.clock[stream]));
    }
}

/// The work that has touched a block of memory.
pub(crate) struct Uses {
    /// Whose tickets these are.
    pub(super) streams: Arc<Streams>,
    last: Clock,
    /// The last write's ticket times [`STREAMS`], plus its stream. A writer is the only holder.
    written: AtomicU64,
}

impl Uses {
    /// The work that must come before an access.
    fn before(&self, access: Access) -> impl Iterator<Item = (StreamId, u64)> {
        let (written, streams) = (self.written.load(Relaxed), STREAMS as u64);
        let write = (StreamId((written % streams) as usize), written / streams);
        let all = (0..STREAMS).filter(move |_| access == Access::Write);
        all.map(|stream| (StreamId(stream), self.last.0[stream].load(Acquire))).chain([write])
    }
}

pub(super) struct Checkpoint {
    event: Event,
    clock: [u64; STREAMS],
}

struct Stream {
    raw: Handle<api::CUstream>,
    /// What new work on it follows. Its own entry is its last ticket.
    follows: Clock,
    /// The oldest first.
    checkpoints: Mutex<VecDeque<Arc<Checkpoint>>>,
}

pub(super) struct Streams {
    pub(super) context: Arc<Context>,
    streams: Vec<Stream>,
    /// What the host knows to have ended.
    ended: Clock,
    pub(super) returns: Returns,
}

impl Streams {
    pub(super) fn new(context: Context) -> Result<Self> {
        let (streams, ended, returns) = Default::default();
        let mut new = Self { context: context.into(), streams, ended, returns };
        let _entered = new.context.enter()?;
        for _ in 0..STREAMS {
            // Without this flag, an embedder's work on the null stream would stop ours.
            let (mut raw, flags) = (ptr::null_mut(), api::CUstream_flags::CU_STREAM_NON_BLOCKING);
            // SAFETY: a valid place.
            new.context.check(unsafe { api::cuStreamCreate(&mut raw, flags as u32) })?;
            let (follows, checkpoints) = Default::default();
            new.streams.push(Stream { raw: Handle(raw), follows, checkpoints });
        }
        Ok(new)
    }

    pub(super) fn raw(&self, stream: StreamId) -> api::CUstream {
        self.streams[stream.0].raw.0
    }

    pub(super) fn new_uses(self: &Arc<Self>) -> Uses {
        Uses { streams: self.clone(), last: Clock::default(), written: AtomicU64::new(0) }
    }

    pub(super) fn owns(&self, uses: &Uses) -> bool {
        ptr::eq(self, &*uses.streams)
    }

    /// Rule 1.
    pub(super) fn note<'u>(&self, stream: StreamId, all: impl Iterator<Item = (&'u Uses, Access)>) {
        let ticket = self.streams[stream.0].follows.0[stream.0].fetch_add(1, AcqRel) + 1;
        for (uses, access) in all {
            uses.last.advance(stream, ticket);
            if access == Access::Write {
                uses.written.store(ticket * STREAMS as u64 + stream.0 as u64, Relaxed);
            }
        }
    }

    /// Whether a stream, or for `None` the host, can overwrite memory with no wait.
    pub(super) fn is_free_for(&self, stream: Option<StreamId>, uses: &Uses) -> bool {
        uses.before(Access::Write).all(|work| self.is_after(stream, work))
    }

    /// Rule 3.
    pub(super) fn follow(&self, stream: StreamId, uses: &Uses, access: Access) -> Result<()> {
        for work in uses.before(access).filter(|&work| !self.is_after(Some(stream), work)) {
            let checkpoint = self.mark_after(work)?;
            self.follow_foreign(stream, &checkpoint)?;
            self.streams[stream.0].follows.advance_to(&checkpoint);
        }
        Ok(())
    }

    /// Makes a stream wait for a checkpoint, which may be another GPU's.
    pub(super) fn follow_foreign(&self, stream: StreamId, checkpoint: &Checkpoint) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: a live stream and a recorded event, which may be recorded anew after this call.
        self.context
            .check(unsafe { api::cuStreamWaitEvent(self.raw(stream), checkpoint.event.raw(), 0) })
    }

    /// A checkpoint after all the work that has taken a ticket on this stream.
    pub(super) fn checkpoint(&self, stream: StreamId) -> Result<Arc<Checkpoint>> {
        self.mark_after((stream, self.streams[stream.0].follows.0[stream.0].load(Acquire)))
    }

    /// Blocks until a checkpoint has been reached. The context must be current.
    pub(super) fn wait(&self, checkpoint: &Checkpoint) -> Result<()> {
        checkpoint.event.wait().map(|()| self.ended.advance_to(checkpoint))
    }

    /// Blocks until the host can overwrite memory.
    pub(super) fn wait_for(&self, uses: &Uses) -> Result<()> {
        let mut pending = uses.before(Access::Write).filter(|&work| !self.is_after(None, work));
        pending.try_for_each(|work| {
            let _entered = self.context.enter()?;
            self.wait(&*self.mark_after(work)?)
        })
    }

    /// Makes a stream that is not ours wait until it may read memory.
    ///
    /// # Safety
    /// The stream must be one of this context.
    pub(super) unsafe fn lead(&self, stream: api::CUstream, uses: &Uses) -> Result<()> {
        for work in uses.before(Access::Read).filter(|&work| !self.is_after(None, work)) {
            let (_entered, checkpoint) = (self.context.enter()?, self.mark_after(work)?);
            // SAFETY: the caller's promise, and a recorded event.
            let waits = unsafe { api::cuStreamWaitEvent(stream, checkpoint.event.raw(), 0) };
            self.context.check(waits)?;
        }
        Ok(())
    }

    /// Blocks until all that is on a stream has ended, with a ticket or without.
    pub(super) fn drain(&self, stream: StreamId) -> Result<()> {
        self.ask(stream, api::cuStreamSynchronize)
    }

    pub(super) fn drain_all(&self) -> Result<()> {
        (0..self.streams.len()).try_for_each(|stream| self.drain(StreamId(stream)))
    }

    /// Learns which streams have become idle, and whether the device has failed, without blocking.
    pub(super) fn poll(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        (0..STREAMS).try_for_each(|stream| self.ask(StreamId(stream), api::cuStreamQuery))
    }

    fn ask(&self, stream: StreamId, is_idle: unsafe fn(api::CUstream) -> api::Code) -> Result<()> {
        let (_entered, clock) = (self.context.enter()?, self.streams[stream.0].follows.read());
        // SAFETY: a live stream.
        let result = unsafe { is_idle(self.raw(stream)) };
        if result != api::NOT_READY {
            self.context.check(result)?;
            self.ended.advance(stream, clock[stream.0]);
        }
        Ok(())
    }

    fn is_after(&self, stream: Option<StreamId>, work: (StreamId, u64)) -> bool {
        stream.is_some_and(|stream| self.streams[stream.0].follows.has_reached(work))
            || self.ended.has_reached(work)
    }

    /// The first checkpoint that covers some work, or a new one (rule 2).
    fn mark_after(&self, (id, ticket): (StreamId, u64)) -> Result<Arc<Checkpoint>> {
        let stream = &self.streams[id.0];
        let mut checkpoints = stream.checkpoints.lock();
        if let Some(checkpoint) = checkpoints
            .get(checkpoints.partition_point(|checkpoint| checkpoint.clock[id.0] < ticket))
        {
            return Ok(checkpoint.clone());
        }
        let has_ended = |it: &Arc<Checkpoint>| self.ended.has_reached((id, it.clock[id.0]));
        let is_spare =
            checkpoints.len() >= CHECKPOINTS || checkpoints.front().is_some_and(has_ended);
        let oldest = is_spare.then(|| checkpoints.pop_front()).flatten();
        let event = match oldest.and_then(Arc::into_inner) {
            Some(unused) => unused.event,
            None => Event::new(&self.context)?,
        };
        let clock = stream.follows.read();
        event.record(stream.raw.0)?;
        let checkpoint = Arc::new(Checkpoint { event, clock });
        checkpoints.push_back(checkpoint.clone());
        Ok(checkpoint)
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        if self.context.is_inherited() {
            return mem::forget(mem::take(&mut self.streams));
        }
        let _entered = self.context.enter_to_clean_up();
        for stream in self.streams.drain(..) {
            // SAFETY: a live stream, which nothing else can reach any more.
            _ = unsafe { api::cuStreamDestroy_v2(stream.raw.0) };
        }
    }
}
