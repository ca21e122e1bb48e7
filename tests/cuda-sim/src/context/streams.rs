//! The queues of deferred work on all devices, and the order between them.
//!
//! An item gets its clock when it is enqueued. That covers the earlier items of its stream, the
//! events that the stream has waited for, the null stream's implicit synchronisation, and all that
//! the host has waited for so far. A clock only names work that is already enqueued, so there are
//! no cycles.

use std::collections::VecDeque;

use super::Work;
use super::table::{new_handle, stale};
use crate::clock::{Clock, StreamId};
use crate::limits::DEVICES;
use crate::status::Result;

/// `CU_STREAM_LEGACY`, another name for the null stream.
const LEGACY: usize = 1;

pub(super) struct Item {
    pub(super) stream: StreamId,
    /// Covers the item itself.
    pub(super) clock: Clock,
    pub(super) work: Work,
}

#[derive(Default)]
pub(crate) struct Stream {
    pub(crate) handle: usize,
    pub(crate) device: usize,
    pub(crate) non_blocking: bool,
    pub(crate) priority: i32,
    destroyed: bool,
    queue: VecDeque<Item>,
    /// That of the last item enqueued.
    clock: Clock,
    finished: usize,
    /// How many items a query has asked about.
    asked: usize,
}

pub(crate) struct Streams {
    /// The null stream of each device comes first.
    all: Vec<Stream>,
    /// What any host thread has waited for. How the threads order each other cannot be seen.
    pub(super) host: Clock,
}

impl Streams {
    pub(super) fn new() -> Streams {
        let all = (0..DEVICES).map(|device| Stream { device, ..Stream::default() }).collect();
        Streams { all, host: Clock::default() }
    }

    fn null(device: usize) -> StreamId {
        StreamId(device)
    }

    fn ids(&self) -> impl Iterator<Item = StreamId> + use<> {
        (0..self.all.len()).map(StreamId)
    }

    pub(crate) fn get(&self, id: StreamId) -> &Stream {
        &self.all[id.0]
    }

    /// A new stream follows all the work of a destroyed one that the host has waited for. So it
    /// can go on counting in that one's place, which keeps clocks short.
    pub(crate) fn create(&mut self, device: usize, non_blocking: bool, priority: i32) -> usize {
        let spent = |&id: &StreamId| {
            self.get(id).destroyed && self.host.get(id) == self.get(id).clock.get(id)
        };
        let id = self.ids().find(spent).unwrap_or_else(|| {
            self.all.push(Stream::default());
            StreamId(self.all.len() - 1)
        });
        let (handle, stream) = (new_handle(), &mut self.all[id.0]);
        let old = std::mem::take(stream);
        *stream = Stream { handle, device, non_blocking, priority, destroyed: false, ..old };
        handle
    }

    /// A stream that only the simulator knows.
    pub(super) fn create_hidden(&mut self, device: usize) -> StreamId {
        let handle = self.create(device, true, 0);
        self.find(handle, device).expect("it has just been made")
    }

    /// `current` is the device whose null stream is meant.
    pub(super) fn find(&self, handle: usize, current: usize) -> Result<StreamId> {
        if handle == 0 || handle == LEGACY {
            return Ok(Streams::null(current));
        }
        let named = |&id: &StreamId| self.get(id).handle == handle && !self.get(id).destroyed;
        self.ids().find(named).ok_or_else(|| stale(handle))
    }

    pub(crate) fn destroy(&mut self, id: StreamId) -> Result {
        let stream = &mut self.all[id.0];
        if stream.handle == 0 {
            return Err(stale(0));
        }
        stream.destroyed = true;
        Ok(())
    }

    /// Ends a device's streams. Their work must have been abandoned.
    pub(super) fn destroy_all(&mut self, device: usize) {
        for (index, stream) in self.all.iter_mut().enumerate() {
            if stream.device == device {
                stream.destroyed = stream.handle != 0;
                self.host.raise(StreamId(index), stream.finished);
            }
        }
    }

    /// Takes away a device's pending work, which counts as finished from now on.
    pub(super) fn abandon(&mut self, device: usize) -> Vec<Item> {
        let mut items = Vec::new();
        for (index, stream) in self.all.iter_mut().enumerate() {
            if stream.device == device {
                stream.finished = stream.clock.get(StreamId(index));
                items.extend(stream.queue.drain(..));
            }
        }
        items
    }

    /// All the work of the `chosen` streams of a device.
    pub(crate) fn work_of(&self, device: usize, chosen: impl Fn(&Stream) -> bool) -> Clock {
        let mut clock = Clock::default();
        let streams = self.all.iter().filter(|stream| stream.device == device && chosen(stream));
        streams.for_each(|stream| clock.join(&stream.clock));
        clock
    }

    /// What a wait for `id` covers: its own work, and for the null stream that of blocking ones.
    pub(crate) fn outstanding(&self, id: StreamId) -> Clock {
        match self.get(id) {
            Stream { handle: 0, device, .. } => self.work_of(*device, |other| !other.non_blocking),
            stream => stream.clock.clone(),
        }
    }

    /// Returns the new item's clock.
    pub(crate) fn enqueue(&mut self, id: StreamId, work: Work, also_after: &Clock) -> Clock {
        let mut clock = self.outstanding(id);
        if !self.get(id).non_blocking {
            clock.join(&self.get(Streams::null(self.get(id).device)).clock);
        }
        clock.join(also_after);
        clock.join(&self.host);
        clock.raise(id, clock.get(id) + 1);
        let stream = &mut self.all[id.0];
        stream.clock = clock.clone();
        stream.queue.push_back(Item { stream: id, clock: clock.clone(), work });
        clock
    }

    /// The streams that have yet to finish their part of `goal`.
    fn behind(&self, goal: &Clock) -> impl Iterator<Item = StreamId> {
        goal.iter().filter(|&(id, count)| self.get(id).finished < count).map(|(id, _)| id)
    }

    pub(super) fn reached(&self, goal: &Clock) -> bool {
        self.behind(goal).next().is_none()
    }

    /// Whether `goal` has unfinished work that has never been asked about before.
    pub(super) fn note_query(&mut self, goal: &Clock) -> bool {
        let mut fresh = false;
        for (stream, (_, count)) in self.all.iter_mut().zip(goal.iter()) {
            fresh |= count > stream.finished.max(stream.asked);
            stream.asked = stream.asked.max(count);
        }
        fresh
    }

    /// Takes an item that `goal` needs and that is free to run. No other may be running.
    pub(super) fn take_next(&mut self, goal: &Clock) -> Option<Item> {
        let mut id = self.behind(goal).next()?;
        // Each step leads to an item that was enqueued earlier.
        while let Some(other) = self.behind(&self.get(id).queue[0].clock).find(|&it| it != id) {
            id = other;
        }
        self.all[id.0].queue.pop_front()
    }

    /// Counts an item that was taken as finished. False if it has been abandoned meanwhile.
    pub(super) fn finish(&mut self, item: &Item) -> bool {
        let finished = &mut self.all[item.stream.0].finished;
        let wanted = *finished < item.clock.get(item.stream);
        *finished += usize::from(wanted);
        wanted
    }
}
