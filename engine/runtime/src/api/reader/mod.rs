//! Readers: a source of records, and the stages that they pass on their way to a predictor.
//!
//! Each stage owns the one before it and pulls from it. Once a stage has failed or ended, nothing
//! asks it for more until it has been restarted.

mod batch;
mod buffers;
mod prefetch;
mod shuffle;
mod sources;
mod stages;

use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[cfg(feature = "tensor-files")]
pub(crate) use self::batch::stack;
use self::buffers::Buffers;
use crate::api::{Engine, Predictor};
use crate::base::{Error, ErrorKind, Result};
use crate::tensor::Tensors;
use crate::tensor::memory::Pool;

/// A source or a stage.
pub(crate) trait Stage: Send {
    /// The next item, or `None` at the end of the pass.
    fn next(&mut self, feed: Feed<'_>) -> Result<Option<Tensors>>;

    /// Goes back to the start. `pass` tells passes apart, for stages that vary between them.
    fn restart(&mut self, pass: u64) -> Result<()>;
}

/// What a stage is lent while it makes an item.
#[derive(Clone, Copy)]
pub(crate) struct Feed<'a> {
    /// The engine's host memory.
    pub(crate) pool: &'a Arc<Pool>,
    /// The cache of the prefetcher that the item is for.
    buffers: Option<&'a Buffers>,
    /// Set when that prefetcher no longer wants the item.
    is_unwanted: Option<&'a AtomicBool>,
}

impl<'a> Feed<'a> {
    pub(crate) fn of(engine: &'a Engine) -> Self {
        Self { pool: &engine.0.resources.host, buffers: None, is_unwanted: None }
    }

    /// The next item of `stage`, for one that may take many before it gives one.
    fn pull(self, stage: &mut dyn Stage) -> Result<Option<Tensors>> {
        if self.is_unwanted.is_some_and(|flag| flag.load(Relaxed)) {
            return Err(Error::new(ErrorKind::Cancelled, "the pass was abandoned"));
        }
        stage.next(Self { buffers: None, ..self })
    }
}

/// An iterator over records or batches, made once and [reset](Self::reset) for each pass.
///
/// ```
/// use opweave::{Config, Engine, Reader, Tensor, Tensors};
///
/// let engine = Engine::new(Config::from_env()?)?;
/// let records = || (0..10_i64).map(|id| Ok(Tensors::from([("id", Tensor::scalar(id))])));
/// let mut reader = Reader::from_fn(&engine, records).shuffle(100, 7).batch(4).prefetch();
/// for _epoch in 0..2 {
///     let sizes = reader.by_ref().map(|batch| Ok(batch?["id"].len()));
///     assert_eq!(sizes.collect::<opweave::Result<Vec<_>>>()?, [4, 4, 2]);
///     reader.reset()?;
/// }
/// # Ok::<(), opweave::Error>(())
/// ```
///
/// An error, or a panic in a source or a stage, comes after every whole batch before it. It is then
/// given again and again until a reset, so that it is never mistaken for the end.
#[must_use = "a reader does nothing unless it is iterated"]
pub struct Reader {
    last: Box<dyn Stage>,
    /// How this pass ended.
    end: Option<Result<()>>,
    resets: u64,
    engine: Engine,
}

impl Reader {
    /// Reads from an iterator, for one pass.
    pub fn new<I>(engine: &Engine, records: I) -> Self
    where
        I: IntoIterator<Item = Result<Tensors>, IntoIter: Send + 'static>,
    {
        Self::over(engine, Box::new(sources::Once::new(records.into_iter())))
    }

    /// Reads from the iterator that `open` makes for each pass.
    pub fn from_fn<I>(engine: &Engine, open: impl FnMut() -> I + Send + 'static) -> Self
    where
        I: IntoIterator<Item = Result<Tensors>, IntoIter: Send + 'static> + 'static,
    {
        Self::over(engine, Box::new(sources::Reopened::new(open)))
    }

    /// Reads from a plugin. Each record is the outputs of one run of a graph without inputs, until
    /// an operator with ordered state signals the end of its data. Each pass has a state of its own.
    pub fn from_predictor(predictor: &Predictor) -> Result<Self> {
        Ok(Self::over(predictor.engine(), Box::new(sources::Runs::new(predictor)?)))
    }

    pub(crate) fn over(engine: &Engine, source: Box<dyn Stage>) -> Self {
        Self { last: source, end: None, resets: 0, engine: engine.clone() }
    }

    /// Shuffles by drawing from the next `window` items, so fully if there are no more than that.
    /// Each pass has another order, which depends only on `seed` and on the number of resets.
    pub fn shuffle(self, window: usize, seed: u64) -> Self {
        self.then(("shuffle's window", window), |before| {
            shuffle::Shuffle::new(before, window, seed)
        })
    }

    /// Stacks `size` items along a new first axis. The last batch may be short.
    ///
    /// Sequences are joined end to end. A map or none stays as it is, and so needs a `size` of 1.
    pub fn batch(self, size: usize) -> Self {
        self.then(("batch's size", size), |before| batch::Batch::new(before, size, true))
    }

    /// Like [`batch`](Self::batch), but drops a short last batch.
    pub fn batch_exact(self, size: usize) -> Self {
        self.then(("batch's size", size), |before| batch::Batch::new(before, size, false))
    }

    /// Changes each item. Before a [prefetch](Self::prefetch), it does so on that one's thread.
    pub fn map(self, change: impl FnMut(Tensors) -> Result<Tensors> + Send + 'static) -> Self {
        Self { last: Box::new(stages::Map { before: self.last, change }), ..self }
    }

    /// Makes one pass out of `times`, which is in effect endless for `usize::MAX`.
    pub fn repeat(self, times: usize) -> Self {
        Self { last: Box::new(stages::Repeat::new(self.last, times)), ..self }
    }

    /// Reads two items ahead, on a thread of its own, from the first that is asked for.
    pub fn prefetch(self) -> Self {
        self.prefetch_by(2)
    }

    /// Reads `depth` items ahead. Batches are stacked in a cache of `depth + 2` buffers, to which
    /// each returns when its tensors are dropped. Holding more costs memory, never data.
    ///
    /// If the engine's device is a GPU, the buffers are pinned, and each item is uploaded ahead too,
    /// on a stream of its own. Its tensors stay readable, and a predictor uses their copies.
    ///
    /// Naive mode does not read ahead. Taking an item inside an operator is an error in both modes.
    pub fn prefetch_by(self, depth: usize) -> Self {
        let engine = self.engine.clone();
        self.then(("prefetch's depth", depth), |before| {
            prefetch::Prefetch::new(before, depth, engine)
        })
    }

    /// Starts the next pass, also from the middle of one or after an error. It waits for the record
    /// that a prefetcher is reading.
    pub fn reset(&mut self) -> Result<()> {
        self.resets += 1;
        let restarted = guard(|| self.last.restart(self.resets));
        self.end = restarted.clone().err().map(Err);
        restarted
    }

    /// Adds a stage, or one that fails if the stage's `count` is 0.
    fn then<S: Stage + 'static>(
        self,
        (what, count): (&str, usize),
        stage: impl FnOnce(Box<dyn Stage>) -> S,
    ) -> Self {
        let last: Box<dyn Stage> = match count {
            0 => Box::new(stages::Refusal(Error::invalid(format!("a {what} must be at least 1")))),
            _ => Box::new(stage(self.last)),
        };
        Self { last, ..self }
    }
}

impl Iterator for Reader {
    type Item = Result<Tensors>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.end.is_none() {
            let feed = Feed::of(&self.engine);
            match guard(|| self.last.next(feed)) {
                Ok(Some(item)) => return Some(Ok(item)),
                end => self.end = Some(end.map(drop)),
            }
        }
        self.end.clone()?.err().map(Err)
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").field("end", &self.end).finish_non_exhaustive()
    }
}

/// Turns a panic of the user's iterator or closure into an error.
fn guard<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref().copied()).unwrap_or("with no message");
        Err(Error::new(ErrorKind::Panic, format_args!("a reader panicked: {text}")))
    })
}
