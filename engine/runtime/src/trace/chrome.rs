//! Chrome's trace event format, which Perfetto opens.
//!
//! Slices of one track must nest, so those that can overlap are pairs of async events. Perfetto
//! gathers the pairs that have one name.

use std::collections::HashMap;
use std::io::{self, Write};
use std::thread::ThreadId;
use std::time::Instant;

use serde::Serialize;

use super::recorder::{Event, Log, Track};

/// What every trace starts with.
pub(super) const START: &str = r#"{"traceEvents":["#;

/// One event. Times are in microseconds.
#[derive(Clone, Copy, Default, Serialize)]
struct Entry<'a> {
    ph: char,
    name: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    cat: &'a str,
    ts: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    dur: Option<f64>,
    /// Pairs the beginning of an async slice with its end.
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<usize>,
    pid: u32,
    tid: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    args: Option<Args<'a>>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(untagged)]
enum Args<'a> {
    Name { name: &'a str },
    Node { node: &'a str },
    Count { threads: usize },
    Dropped { dropped: usize },
}

/// What tells one track from another. Threads can share a name.
#[derive(PartialEq, Eq, Hash)]
enum Owner<'a> {
    Thread(ThreadId),
    Named(&'a str),
}

struct Writer<'a, W> {
    out: W,
    origin: Instant,
    process: u32,
    tracks: HashMap<Owner<'a>, usize>,
    separator: &'static str,
    /// When the latest event ended.
    end: Instant,
}

pub(super) fn write(log: &Log, mut out: impl Write) -> io::Result<()> {
    out.write_all(START.as_bytes())?;
    let (origin, process, tracks) = (log.origin, std::process::id(), HashMap::new());
    let mut writer = Writer { out, origin, process, tracks, separator: "\n", end: origin };
    writer.label("process_name", 0, "opweave")?;
    writer.pool_size(0, origin)?;
    log.events.iter().zip(1..).try_for_each(|(event, id)| writer.event(event, id))?;
    if let dropped @ 1.. = log.dropped {
        let tid = writer.track(Owner::Named("profile"), "profile")?;
        let name = &format!("{dropped} events were dropped");
        let (ts, args) = (writer.time(writer.end), Some(Args::Dropped { dropped }));
        writer.put(Entry { ph: 'i', name, ts, tid, args, ..Entry::default() })?;
    }
    writer.out.write_all(b"\n]}\n")
}

impl<'a, W: Write> Writer<'a, W> {
    fn event(&mut self, event: &'a Event, id: usize) -> io::Result<()> {
        let (track, name, operator, time) = match event {
            Event::Slice { track, name, operator, time } => (track, name.as_str(), operator, time),
            &Event::CustomThreads(threads, at) => return self.pool_size(threads, at),
        };
        self.end = self.end.max(time.end);
        let call = operator.as_ref().map(|operator| format!("{name} ({operator})"));
        let slice = Entry {
            name: call.as_deref().unwrap_or(name),
            cat: if call.is_some() { "call" } else { "" },
            ts: self.time(time.start),
            ..Entry::default()
        };
        let tid = match track {
            Track::Thread(thread) => {
                self.track(Owner::Thread(thread.id()), thread.name().unwrap_or("unnamed thread"))?
            }
            Track::Named(name) => self.track(Owner::Named(name.as_str()), name.as_str())?,
            Track::Later => return self.pair(Entry { cat: "later", ..slice }, id, time.end),
            &Track::Queue { is_blocking } => {
                let args = Some(Args::Node { node: name });
                let name = match is_blocking {
                    true => "waiting for a custom-op thread",
                    false => "waiting for a compute thread",
                };
                return self.pair(Entry { name, cat: "queue", args, ..slice }, id, time.end);
            }
        };
        let dur = Some(microseconds(time.start.max(self.origin), time.end));
        self.put(Entry { ph: 'X', dur, tid, ..slice })
    }

    fn pool_size(&mut self, threads: usize, at: Instant) -> io::Result<()> {
        let (ts, args) = (self.time(at), Some(Args::Count { threads }));
        self.put(Entry { ph: 'C', name: "custom-op pool", ts, args, ..Entry::default() })
    }

    fn pair(&mut self, slice: Entry<'_>, id: usize, end: Instant) -> io::Result<()> {
        self.put(Entry { ph: 'b', id: Some(id), ..slice })?;
        self.put(Entry { ph: 'e', id: Some(id), ts: self.time(end), args: None, ..slice })
    }

    /// The number of a track, which is named at its first use.
    fn track(&mut self, owner: Owner<'a>, name: &str) -> io::Result<usize> {
        // Perfetto takes a thread with the number of its process for the main one.
        let next = self.process as usize + 1 + self.tracks.len();
        let tid = *self.tracks.entry(owner).or_insert(next);
        if tid == next {
            self.label("thread_name", tid, name)?;
        }
        Ok(tid)
    }

    fn label(&mut self, what: &str, tid: usize, name: &str) -> io::Result<()> {
        let args = Some(Args::Name { name });
        self.put(Entry { ph: 'M', name: what, tid, args, ..Entry::default() })
    }

    fn put(&mut self, entry: Entry<'_>) -> io::Result<()> {
        self.out.write_all(std::mem::replace(&mut self.separator, ",\n").as_bytes())?;
        let tid = entry.tid.max(self.process as usize);
        Ok(serde_json::to_writer(&mut self.out, &Entry { pid: self.process, tid, ..entry })?)
    }

    fn time(&self, at: Instant) -> f64 {
        microseconds(self.origin, at)
    }
}

fn microseconds(from: Instant, to: Instant) -> f64 {
    to.saturating_duration_since(from).as_nanos() as f64 / 1e3
}
