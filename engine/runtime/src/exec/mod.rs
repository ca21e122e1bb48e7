//! One run of a plan: its values, and the operations that compute them.
//!
//! Each segment is one operation, which writes a variable of its own and reads those of the segments
//! before it. The many segments of a bundle share one operation for each thread instead.
//!
//! The variables carry only order. Tensors travel through slots, and the last reader takes
//! a tensor out of its slot, so that it can be changed in place or freed.
//!
//! A failure leaves its step's slots empty, and a step that finds one empty is skipped. So exactly what
//! depends on a failure is skipped, however the steps were grouped.

mod control;
mod ending;
mod ordered;
mod pending;
mod push;
mod replay;
mod segment;
mod shares;

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::ThreadId;

use opweave_scheduler::{Context, Scheduler};
use parking_lot::Mutex;

use self::ending::Ending;
pub(crate) use self::ordered::OrderedStates;
pub use self::pending::{Canceller, PendingRun};
use crate::base::{Error, ErrorKind, Result, Timer, log_safely};
use crate::operator::host::{PredictorSettings, RunSettings, Stopper};
use crate::plan::{Plan, Source, ValueId};
use crate::tensor::{Tensor, Tensors};

const NOT_RUNNING: usize = usize::MAX;

/// What runs need of an engine.
#[derive(Clone, Copy)]
pub(crate) struct Executor<'a> {
    pub(crate) scheduler: &'a Scheduler,
    /// Stops async and nested runs at their deadlines.
    pub(crate) timer: &'a Timer,
}

/// The engine, which a pending run keeps alive.
pub(crate) trait Owner: Send + Sync {
    fn executor(&self) -> Executor<'_>;
}

#[derive(Default)]
struct Slot {
    tensor: Option<Tensor>,
    reads_left: u32,
}

pub(crate) struct Run {
    plan: Arc<Plan>,
    states: Arc<OrderedStates>,
    predictor: Arc<PredictorSettings>,
    settings: RunSettings,
    /// The first of its compute streams on each GPU.
    first_stream: usize,
    slots: Box<[Mutex<Slot>]>,
    /// Whether it fails in place of waiting for room.
    refuses: bool,
    /// Whether it ends too soon for a deadline to need a thread that only watches.
    is_brief: bool,
    ending: Ending,
    /// How a call that times out stops it, or the run that it is a trip of.
    stopper: OnceLock<Arc<Stopper>>,
    /// For a run with a deadline: the step that each segment is at, or [`NOT_RUNNING`].
    running: Box<[AtomicUsize]>,
    /// What has become of its [turns](ordered) at ordered state.
    turns: AtomicU8,
    /// The thread that only waits for it, with no deadline, and so may wait for a GPU itself.
    caller: OnceLock<ThreadId>,
}

impl Run {
    pub(crate) fn new(
        plan: Arc<Plan>,
        states: Arc<OrderedStates>,
        predictor: Arc<PredictorSettings>,
        settings: RunSettings,
        refuses: bool,
        inputs: Vec<Tensor>,
    ) -> Arc<Self> {
        let slots = plan.reads.iter().map(|_| Mutex::default()).collect();
        let (first_stream, ending) =
            (predictor.resources.gpus.take_streams(plan.streams), Ending::default());
        let watched = if settings.deadline.is_some() { plan.segments.len() } else { 0 };
        let (running, turns) = ((0..watched).map(|_| NOT_RUNNING.into()).collect(), 0.into());
        let is_brief = watched > 0 && plan.is_brief_for(&inputs);
        let run = Self {
            is_brief,
            plan,
            states,
            predictor,
            settings,
            first_stream,
            slots,
            refuses,
            ending,
            stopper: OnceLock::new(),
            running,
            turns,
            caller: OnceLock::new(),
        };
        inputs.into_iter().enumerate().for_each(|(slot, tensor)| run.store(slot, tensor));
        Arc::new(run)
    }

    /// The graph's outputs, once every segment has succeeded.
    fn outputs(&self) -> Result<Tensors> {
        let output = |(name, source): &(Arc<str>, _)| {
            // A view of the caller's buffer would change when the caller refills that.
            Ok((name.clone(), self.output(source)?.unlent(&self.predictor.resources.host)?))
        };
        Ok(Tensors {
            entries: self.plan.outputs.iter().map(output).collect::<Result<_>>()?,
            span: None,
        })
    }

    #[inline]
    fn output(&self, source: &Source) -> Result<Tensor> {
        self.load(source).ok_or_else(|| Error::misuse("an output was not computed"))
    }

    #[cold]
    fn fail(&self, at: usize, error: Error) {
        if error.kind() == ErrorKind::Cancelled || error.is_late() {
            self.cut_short(at);
        }
        // A kernel is told of a deadline as of any other cancellation.
        let is_late = error.kind() == ErrorKind::Cancelled && self.settings.is_late();
        let mut error = if is_late { self.late_in(Some(at)) } else { error };
        if error.kind() == ErrorKind::InvalidInput && self.plan.steps[at].has_channels_last {
            error = error.context("with the channels moved to the last axis (NHWC)");
        }
        if self.predictor.resources.is_naive && !error.is_end_of_data() {
            log_safely(|| tracing::warn!("{error}"));
        }
        self.ending.fail(at, error);
    }

    /// Notes the step that a segment is at, for the error of a missed deadline.
    #[inline]
    fn note_running(&self, segment: usize, step: usize) {
        self.running.get(segment).inspect(|running| running.store(step, Relaxed));
    }

    /// The error of a missed deadline, which names the first node that was running.
    #[cold]
    fn late(&self) -> Error {
        self.late_in(self.running.iter().map(|running| running.load(Relaxed)).min())
    }

    fn late_in(&self, step: Option<usize>) -> Error {
        match step.and_then(|at| self.plan.steps.get(at)?.origin()) {
            Some(origin) => Error::late().arising_in(|| origin),
            None => Error::late(),
        }
    }

    #[inline]
    fn check_is_wanted(&self, context: &Context<'_>) -> Result<()> {
        if self.settings.is_late() {
            return Err(self.late());
        }
        if context.is_cancelled() {
            return Err(Error::cancelled());
        }
        Ok(())
    }

    #[inline]
    fn load(&self, source: &Source) -> Option<Tensor> {
        match source {
            Source::Omitted => None,
            Source::Constant(tensor) => Some(tensor.clone()),
            Source::Slot(slot) => {
                let mut slot = self.slots[*slot].lock();
                slot.reads_left = slot.reads_left.saturating_sub(1);
                if slot.reads_left == 0 { slot.tensor.take() } else { slot.tensor.clone() }
            }
        }
    }

    #[inline]
    fn store(&self, slot: ValueId, tensor: Tensor) {
        self.store_for(self.plan.reads[slot], slot, tensor);
    }

    #[inline]
    fn store_for(&self, reads_left: u32, slot: ValueId, tensor: Tensor) {
        if reads_left > 0 {
            *self.slots[slot].lock() = Slot { tensor: Some(tensor), reads_left };
        }
    }
}
