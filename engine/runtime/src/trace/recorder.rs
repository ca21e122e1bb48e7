//! The events of a trace, in bounded memory.

use std::ops::Range;
use std::thread::{self, Thread};
use std::time::Instant;

use opweave_scheduler::{Name, Observer};
use parking_lot::Mutex;

use crate::base::log_safely;

pub(super) struct Recorder(Mutex<Log>);

#[derive(Clone)]
pub(super) struct Log {
    pub(super) origin: Instant,
    pub(super) events: Vec<Event>,
    room: usize,
    /// How many there was no room for.
    pub(super) dropped: usize,
    has_warned: bool,
}

#[derive(Clone)]
pub(super) enum Event {
    Slice { track: Track, name: Name, operator: Option<Name>, time: Range<Instant> },
    CustomThreads(usize, Instant),
}

/// Where a slice goes.
#[derive(Clone)]
pub(super) enum Track {
    Thread(Thread),
    Named(Name),
    /// Among the calls that finish later, which may overlap.
    Later,
    /// Among the operations in a pool's queue, which may too.
    Queue {
        is_blocking: bool,
    },
}

impl Track {
    pub(super) fn this_thread() -> Self {
        Self::Thread(thread::current())
    }
}

impl Recorder {
    pub(super) fn new(room: usize) -> Self {
        Self(Mutex::new(Log {
            origin: Instant::now(),
            events: vec![],
            room,
            dropped: 0,
            has_warned: false,
        }))
    }

    /// A copy, so that operators go on while it is written.
    pub(super) fn log(&self) -> Log {
        self.0.lock().clone()
    }

    /// For an event that there was no room for elsewhere.
    pub(super) fn count_dropped(&self) {
        self.0.lock().dropped += 1;
    }

    pub(super) fn slice(
        &self,
        track: Track,
        name: Name,
        operator: Option<Name>,
        time: Range<Instant>,
    ) {
        let mut log = self.0.lock();
        log.add(Event::Slice { track, name, operator, time });
        if log.events.len() == log.room && !std::mem::replace(&mut log.has_warned, true) {
            let room = log.room;
            drop(log);
            log_safely(|| {
                tracing::warn!("the profile is full at {room} events, and drops later ones");
            });
        }
    }
}

impl Log {
    fn add(&mut self, event: Event) {
        if self.events.len() < self.room { self.events.push(event) } else { self.dropped += 1 }
    }
}

impl Observer for Recorder {
    fn left_queue(&self, name: &Name, is_blocking: bool, since: Instant) {
        self.slice(Track::Queue { is_blocking }, name.clone(), None, since..Instant::now());
    }

    fn waited_for_nested(&self, since: Instant) {
        let (name, time) = ("waiting for nested work".into(), since..Instant::now());
        self.slice(Track::this_thread(), name, None, time);
    }

    fn custom_op_threads(&self, count: usize) {
        self.0.lock().add(Event::CustomThreads(count, Instant::now()));
    }
}
