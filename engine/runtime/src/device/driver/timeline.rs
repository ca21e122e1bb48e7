//! When timed work ran on each stream, for traces and benchmarks.
//!
//! An event is recorded before and after such work. Nested calls and concurrent runs share a stream,
//! so the time from one event to the next goes to the latest work that had begun and not ended.
//! Events are only asked whether they have been reached, so nothing waits for the device.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use opweave_scheduler::Name;
use parking_lot::Mutex;

use super::event::Event;
use super::streams::{STREAMS, StreamId, Streams};
use crate::base::Result;
use crate::trace::{GpuWork, Meter};

/// Events of one stream are left unread until there are this many.
const BATCH: usize = 64;
/// While the device is this many behind on a stream, new work there is not timed.
const MOST_UNREAD: usize = 8192;

#[derive(Default)]
pub(super) struct Timeline {
    tracks: [Mutex<Track>; STREAMS],
    /// For a trace: where copies go, and an event that ties the device's clock to the host's.
    trace: Option<(Arc<Meter>, Event, Instant)>,
}

#[derive(Default)]
struct Track {
    /// Work that is being enqueued, with the latest last.
    open: Vec<Arc<GpuWork>>,
    unread: VecDeque<Stamp>,
    /// The last that was read, and its time.
    last: Option<(Stamp, Instant)>,
    spare: Vec<Event>,
}

struct Stamp {
    event: Event,
    /// What the stream does from there on.
    work: Option<Arc<GpuWork>>,
}

impl Timeline {
    /// The streams must be new, so that the one wait here is for no work.
    pub(super) fn new(streams: &Streams, tracer: Option<&Arc<Meter>>) -> Result<Self> {
        let Some(meter) = tracer else { return Ok(Self::default()) };
        let (_entered, origin) = (streams.context.enter()?, Event::timed(&streams.context)?);
        origin.record(streams.raw(StreamId::UPLOAD)).and_then(|()| origin.wait())?;
        Ok(Self { trace: Some((meter.clone(), origin, Instant::now())), ..Self::default() })
    }

    /// Times a copy, if there is a trace.
    #[inline]
    pub(super) fn copy<T>(&self, streams: &Streams, id: StreamId, copy: impl FnOnce() -> T) -> T {
        match &self.trace {
            None => copy(),
            Some((meter, ..)) => self.time(streams, id, GpuWork::copy(meter), copy),
        }
    }

    /// If the driver refuses an event, the work goes on untimed.
    pub(super) fn time<T>(
        &self,
        streams: &Streams,
        id: StreamId,
        work: GpuWork,
        enqueue: impl FnOnce() -> T,
    ) -> T {
        let (work, mut track) = (Arc::new(work), self.tracks[id.0].lock());
        if track.unread.len() >= BATCH {
            self.read(streams, id, &mut track);
        }
        if track.unread.len() >= MOST_UNREAD {
            drop(track);
            work.went_untimed();
            return enqueue();
        }
        track.open.push(work.clone());
        _ = track.stamp(streams, id);
        drop(track);

        let result = enqueue();
        let mut track = self.tracks[id.0].lock();
        track.open.retain(|other| !Arc::ptr_eq(other, &work));
        _ = track.stamp(streams, id);
        result
    }

    /// Reports all the work that has ended.
    pub(super) fn report(&self, streams: &Streams) {
        for (number, track) in self.tracks.iter().enumerate() {
            self.read(streams, StreamId(number), &mut track.lock());
        }
    }

    fn read(&self, streams: &Streams, id: StreamId, track: &mut Track) {
        let name = Name::from(format!("{} {id}", streams.context.device));
        while let Some(stamp) = track.unread.pop_front() {
            let Some(end) = self.time_of(&stamp.event, track) else {
                return track.unread.push_front(stamp);
            };
            if let Some((Stamp { event, work }, start)) = track.last.replace((stamp, end)) {
                work.inspect(|work| work.ran(&name, start..end));
                track.spare.push(event);
            }
        }
    }

    /// `None` until it has been reached. The driver gives differences as `f32`, so they are taken
    /// between neighbours. Without a trace only those matter, and the first time can be any.
    fn time_of(&self, event: &Event, track: &Track) -> Option<Instant> {
        let last = track.last.as_ref().map(|(stamp, time)| (&stamp.event, *time));
        let origin = self.trace.as_ref().map(|(_, event, time)| (event, *time));
        let (earlier, time) = last.or(origin).unwrap_or_else(|| (event, Instant::now()));
        Some(time + event.since(earlier)?)
    }
}

impl Track {
    fn stamp(&mut self, streams: &Streams, id: StreamId) -> Result<()> {
        let event = self.spare.pop().map_or_else(|| Event::timed(&streams.context), Ok)?;
        event.record(streams.raw(id))?;
        self.unread.push_back(Stamp { event, work: self.open.last().cloned() });
        Ok(())
    }
}
