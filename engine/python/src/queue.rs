//! What threads without the GIL have for Python: log records, and inputs to release.
//!
//! Posting never waits. One Python thread empties the queue, and is joined before the interpreter
//! exits. A forked child leaves its parent's queue alone, since it may be locked.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicUsize};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Mutex, PoisonError};
use std::{process, ptr};

use log::{Level, LevelFilter, Log, Metadata};
use opweave::LogLevel;
use pyo3::prelude::*;

/// Past this many uncollected records, new ones are only counted.
const MOST_RECORDS: usize = 10_000;

/// The levels of `logging`, which has none for tracing.
const TRACE: u8 = 5;
const DEBUG: u8 = 10;
const INFO: u8 = 20;
const WARNING: u8 = 30;
const ERROR: u8 = 40;

static NEWEST: AtomicPtr<Queue> = AtomicPtr::new(ptr::null_mut());

/// The level, the target and the message.
type Record = (u8, String, String);

enum Item {
    Log(Record),
    Release(Py<PyAny>),
    Close,
}

pub(crate) struct Queue {
    process: u32,
    sender: Sender<Item>,
    receiver: Mutex<Receiver<Item>>,
    least_level: AtomicU8,
    records: AtomicUsize,
    lost_records: AtomicUsize,
}

/// This process's queue, which is made if there is none. Threads must not call this at once.
pub(crate) fn open() -> &'static Queue {
    Queue::current().unwrap_or_else(|| {
        let (sender, receiver) = mpsc::channel();
        let queue: &Queue = Box::leak(Box::new(Queue {
            process: process::id(),
            sender,
            receiver: receiver.into(),
            least_level: WARNING.into(),
            records: 0.into(),
            lost_records: 0.into(),
        }));
        NEWEST.store(ptr::from_ref(queue).cast_mut(), Release);
        // A forked child has it already.
        _ = log::set_logger(&Logger);
        log::set_max_level(LevelFilter::Trace);
        queue
    })
}

impl Queue {
    fn newest() -> Option<&'static Self> {
        // SAFETY: it is null or from `open`, and a queue is never freed.
        unsafe { NEWEST.load(Acquire).as_ref() }
    }

    fn current() -> Option<&'static Self> {
        Self::newest().filter(|queue| queue.process == process::id())
    }

    pub(crate) fn set_level(&self, level: LogLevel) {
        let least = match level {
            LogLevel::Off => u8::MAX,
            LogLevel::Error => ERROR,
            LogLevel::Warn => WARNING,
            LogLevel::Info => INFO,
            LogLevel::Debug => DEBUG,
            _ => TRACE,
        };
        self.least_level.store(least, Relaxed);
    }

    fn wants(&self, level: u8) -> bool {
        level >= self.least_level.load(Relaxed)
    }

    fn post(&self, record: Record) {
        let add = |records| (records < MOST_RECORDS).then_some(records + 1);
        match self.records.fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => _ = self.sender.send(Item::Log(record)),
            Err(_) => _ = self.lost_records.fetch_add(1, Relaxed),
        }
    }

    fn collect(&self) -> Option<Item> {
        let item = match self.lost_records.swap(0, Relaxed) {
            0 => self.receiver.lock().unwrap_or_else(PoisonError::into_inner).recv().ok()?,
            lost => {
                let message = format!("{lost} log records were dropped, since logging fell behind");
                return Some(Item::Log((WARNING, "opweave".into(), message)));
            }
        };
        self.records.fetch_sub(matches!(item, Item::Log(_)).into(), Relaxed);
        Some(item)
    }
}

/// Has an object released soon, from any thread.
pub(crate) fn release(object: Py<PyAny>) {
    // Without a queue, pyo3 puts it off until the module is next called.
    Queue::current().map(|queue| queue.sender.send(Item::Release(object)));
}

/// Waits for a log record, and releases inputs meanwhile. `None` comes after `close_log`.
#[pyfunction]
pub(crate) fn next_record(py: Python<'_>) -> Option<Record> {
    let queue = Queue::current()?;
    loop {
        match py.detach(|| queue.collect())? {
            // Reading the settings logs before their level is known.
            Item::Log((level, ..)) if !queue.wants(level) => {}
            Item::Log(record) => return Some(record),
            Item::Release(object) => drop(object),
            Item::Close => return None,
        }
    }
}

/// Makes `next_record` return `None` after the records that are waiting.
#[pyfunction]
pub(crate) fn close_log() {
    Queue::current().map(|queue| queue.sender.send(Item::Close));
}

fn level(metadata: &Metadata<'_>) -> u8 {
    match metadata.level() {
        Level::Error => ERROR,
        Level::Warn => WARNING,
        Level::Info => INFO,
        Level::Debug => DEBUG,
        Level::Trace => TRACE,
    }
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("opweave")
            && Queue::newest().is_some_and(|it| it.wants(level(metadata)))
    }

    fn log(&self, record: &log::Record<'_>) {
        if let Some(queue) = Queue::current().filter(|_| self.enabled(record.metadata())) {
            queue.post((
                level(record.metadata()),
                record.target().into(),
                record.args().to_string(),
            ));
        }
    }

    fn flush(&self) {}
}
