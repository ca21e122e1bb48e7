//! The prefetch stage: a thread behind a bounded channel.
//!
//! During a pass the thread owns the stage before this one. It stops at the first end or error, or
//! when the channel is closed, and then hands that stage back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{Buffers, Feed, Stage, guard};
use crate::api::Engine;
use crate::base::{EngineType, Error, ErrorKind, Result, ensure};
use crate::tensor::Tensors;
use crate::tensor::memory::Pool;

const MOST_AHEAD: usize = 1 << 16;
/// How long dropping waits for the thread. A source may be blocked for good, even on whoever drops
/// the reader, so the thread is then left to end by itself.
const PATIENCE: Duration = Duration::from_secs(1);

type Item = Result<Option<Tensors>>;

pub(super) struct Prefetch {
    /// `None` while the thread has it.
    before: Option<Box<dyn Stage>>,
    pass: Option<Pass>,
    depth: usize,
    buffers: Arc<Buffers>,
    engine: Engine,
}

struct Pass {
    items: Receiver<Item>,
    is_unwanted: Arc<AtomicBool>,
    /// Closed when the thread has stopped reading.
    is_reading: Receiver<()>,
    thread: JoinHandle<Option<Box<dyn Stage>>>,
}

impl Prefetch {
    pub(super) fn new(before: Box<dyn Stage>, depth: usize, engine: Engine) -> Self {
        let buffers = Arc::new(Buffers::new(&engine, depth.saturating_add(2)));
        Self { before: Some(before), pass: None, depth, buffers, engine }
    }

    /// The thread may be waiting for the pool, so the pool must not wait for it.
    fn check_may_wait(&self) -> Result<()> {
        let (scheduler, why) = (self.engine.scheduler(), "it could deadlock the pool");
        match scheduler.enclosing_scope() {
            Ok(None) => Ok(()),
            Err(error) if scheduler.is_inherited() => Err(error.into()),
            _ => Err(Error::misuse(format!("an operator cannot wait for a prefetcher: {why}"))),
        }
    }

    fn begin(&mut self, pool: Arc<Pool>) -> Result<Pass> {
        let (sender, items) = mpsc::sync_channel(self.depth);
        let ((reading, is_reading), (lend, borrow)) = (mpsc::channel(), mpsc::channel());
        let (buffers, is_unwanted) = (self.buffers.clone(), Arc::new(AtomicBool::new(false)));
        let flag = is_unwanted.clone();
        // The source gets as much stack as it would have on a main thread.
        let thread = thread::Builder::new().name("opweave-reader".into()).stack_size(8 << 20);
        let thread = thread.spawn(move || {
            let (_reading, mut before): (_, Box<dyn Stage>) = (reading, borrow.recv().ok()??);
            let feed = Feed { pool: &pool, buffers: None, is_unwanted: Some(&flag) };
            read_ahead(&mut *before, feed, &buffers, &sender);
            Some(before)
        });
        let thread = thread.map_err(|error| {
            Error::new(ErrorKind::Unavailable, format_args!("cannot start a prefetcher: {error}"))
        })?;
        // Only now, so that a refused thread does not take the stage with it.
        _ = lend.send(self.before.take());
        Ok(Pass { items, is_unwanted, is_reading, thread })
    }
}

/// The next item, in the prefetcher's own buffers where it can be.
fn fetch(before: &mut dyn Stage, feed: Feed<'_>, buffers: &Buffers) -> Item {
    let item = before.next(Feed { buffers: Some(buffers), ..feed })?;
    item.map(|item| buffers.upload(item)).transpose()
}

fn read_ahead(before: &mut dyn Stage, feed: Feed<'_>, buffers: &Buffers, items: &SyncSender<Item>) {
    loop {
        let item = guard(|| fetch(before, feed, buffers));
        let is_last = !matches!(item, Ok(Some(_)));
        if items.send(item).is_err() || is_last {
            return;
        }
    }
}

impl Pass {
    /// Stops the thread, and takes the stage back unless `patience` runs out.
    fn end(self, patience: Duration) -> Option<Box<dyn Stage>> {
        self.is_unwanted.store(true, Relaxed);
        drop(self.items);
        let has_stopped = self.is_reading.recv_timeout(patience) != Err(RecvTimeoutError::Timeout);
        has_stopped.then(|| self.thread.join().ok()?)?
    }
}

impl Stage for Prefetch {
    fn next(&mut self, feed: Feed<'_>) -> Result<Option<Tensors>> {
        self.check_may_wait()?;
        ensure!(self.depth <= MOST_AHEAD, "a prefetch's depth must be at most {MOST_AHEAD}");
        if self.engine.config().engine_type == EngineType::Naive {
            let before = self.before.as_mut().ok_or_else(lost)?;
            return fetch(&mut **before, feed, &self.buffers);
        }
        let pass = match self.pass.take() {
            Some(pass) => pass,
            None => self.begin(feed.pool.clone())?,
        };
        self.pass.insert(pass).items.recv().map_err(|_| lost())?
    }

    fn restart(&mut self, pass: u64) -> Result<()> {
        self.check_may_wait()?;
        if let Some(pass) = self.pass.take() {
            self.before = pass.end(Duration::MAX);
        }
        self.before.as_mut().ok_or_else(lost)?.restart(pass)
    }
}

impl Drop for Prefetch {
    fn drop(&mut self) {
        let Some(pass) = self.pass.take() else { return };
        if self.engine.scheduler().is_inherited() {
            // A fork copies neither the thread nor its part in the channel's locks.
            return std::mem::forget(pass);
        }
        pass.end(self.check_may_wait().map_or(Duration::ZERO, |()| PATIENCE));
    }
}

fn lost() -> Error {
    Error::new(ErrorKind::Panic, "the prefetcher's thread has died")
}
