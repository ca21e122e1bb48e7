//! Dynamic batching: concurrent runs wait in a queue, and go through the graph together.

mod drive;
mod queue;
mod request;
mod rows;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use self::drive::Shared;
use self::request::Request;
use super::{Predictor, RunOptions};
use crate::base::config::MOST_THREADS;
use crate::base::{Alarm, Error, Result, ensure};
use crate::exec::PendingRun;
use crate::tensor::{Tensor, Tensors};

/// How a [`Batcher`] queues runs and joins them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchOptions {
    /// The most rows in a batch. A run with more goes alone. With 1, the default, runs only queue.
    pub max_batch: usize,
    /// How many batches run at once. By default that suits the graph and the engine's pools.
    pub concurrency: Option<usize>,
    /// How many runs may wait before one with [`or_refuse`](RunOptions::or_refuse) is refused.
    pub max_queue: usize,
}

impl Default for BatchOptions {
    fn default() -> Self {
        Self { max_batch: 1, concurrency: None, max_queue: 1024 }
    }
}

/// A [`Batcher`]'s counters. The totals count the batches that have succeeded.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BatchStats {
    /// Runs that are waiting now.
    pub queued: usize,
    /// Batches that are running now.
    pub running: usize,
    /// The total of batches.
    pub batches: u64,
    /// The total of runs in them.
    pub runs: u64,
    /// The total of rows in them.
    pub rows: u64,
    /// How long those runs have waited in the queue, summed over the runs.
    pub waited: Duration,
    /// How long their batches have taken, summed over the runs.
    pub computed: Duration,
}

/// Joins concurrent runs of a predictor along their first axis, and gives each caller its own rows.
///
/// Use it only for a graph whose rows are independent. It adds no delay: a batch is whatever has
/// queued while the ones before it ran. Clones share the queue.
///
/// ```
/// use opweave::{BatchOptions, Batcher, Config, DType, Engine, Graph, Node, Tensor};
///
/// let graph = Graph::new()
///     .input("x", DType::F32, ["batch"])
///     .node(Node::new("square", "Mul").inputs(["x", "x"]))
///     .output("y", "square");
/// let mut options = BatchOptions::default();
/// options.max_batch = 32;
/// let batcher = Batcher::new(Engine::new(Config::default())?.predictor(graph)?, &options)?;
/// // From any number of threads:
/// let outputs = batcher.run([("x", Tensor::from(vec![3.0_f32]))])?;
/// assert_eq!(outputs["y"].data::<f32>()?, [9.0]);
/// # Ok::<(), opweave::Error>(())
/// ```
#[derive(Clone)]
pub struct Batcher(Arc<Shared>);

impl Batcher {
    /// Fails if the graph is known to have no rows to join, or has ordered state.
    pub fn new(predictor: Predictor, options: &BatchOptions) -> Result<Self> {
        ensure!(options.max_batch > 0, "the most rows in a batch must be at least 1");
        let is_allowed = |count| (1..=MOST_THREADS).contains(&count);
        ensure!(
            options.concurrency.is_none_or(is_allowed),
            "the concurrency must be 1 to {MOST_THREADS}"
        );
        Shared::new(predictor, options).map(Self)
    }

    /// The predictor that runs the batches.
    pub fn predictor(&self) -> &Predictor {
        &self.0.predictor
    }

    /// As [`Predictor::run`].
    pub fn run<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Result<Tensors> {
        self.run_async(inputs, &RunOptions::default()).wait()
    }

    /// As [`Predictor::run_async`], except that a few built-in nodes that have proved quick are computed
    /// by the thread that starts or polls the run. Inside an operator, the run nests and joins no batch.
    ///
    /// With [`or_refuse`](RunOptions::or_refuse), it fails as overloaded at once if the queue is full,
    /// or is so long that the run would be likely to miss its deadline.
    pub fn run_async<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
        options: &RunOptions,
    ) -> PendingAnswer {
        if !self.0.is_outside_operators() {
            return PendingAnswer(Phase::Direct(self.predictor().run_async(inputs, options)));
        }
        PendingAnswer(match self.0.submit(inputs, options) {
            Ok((request, yields)) => {
                Phase::Queued { request, yields, alarm: None, shared: self.0.clone() }
            }
            Err(error) => Phase::Failed(error),
        })
    }

    /// Its counters.
    pub fn stats(&self) -> BatchStats {
        self.0.stats()
    }

    /// Fails if runs would, whatever their inputs: a GPU has faulted, a plugin's worker process cannot
    /// start, or ordered state has been lost. It restarts a worker that has ended, and waits up to a
    /// second for that.
    pub fn check_health(&self) -> Result<()> {
        self.0.check_health()
    }
}

impl fmt::Debug for Batcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Batcher").field(self.predictor()).finish()
    }
}

/// A run that a [`Batcher`] has taken. `.await` it on any async runtime, or [`wait`](Self::wait) for it.
///
/// Dropping it takes the run out of the queue. A batch is cancelled once all of its runs are dropped.
#[must_use = "dropping it cancels the run"]
pub struct PendingAnswer(Phase);

enum Phase {
    Queued { request: Arc<Request>, yields: bool, alarm: Option<Alarm>, shared: Arc<Shared> },
    Direct(PendingRun),
    Failed(Error),
}

impl PendingAnswer {
    /// Blocks until the run has its result. Inside an operator this is the only way to get it.
    pub fn wait(mut self) -> Result<Tensors> {
        match std::mem::replace(&mut self.0, Phase::Failed(Error::cancelled())) {
            Phase::Direct(run) => run.wait(),
            other => pollster::block_on(Self(other)),
        }
    }
}

impl Future for PendingAnswer {
    type Output = Result<Tensors>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let result = match &mut self.0 {
            // Other tasks that are ready get to queue their runs first.
            Phase::Queued { yields: yields @ true, .. } => {
                *yields = false;
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            Phase::Queued { request, alarm, shared, .. } => {
                match shared.poll(request, context.waker()) {
                    Poll::Ready(result) => result,
                    Poll::Pending => {
                        if alarm.is_none() {
                            *alarm = shared.alarm(request)?;
                        }
                        return Poll::Pending;
                    }
                }
            }
            Phase::Direct(run) => return Pin::new(run).poll(context),
            Phase::Failed(error) => return Poll::Ready(Err(error.clone())),
        };
        *self = Self(Phase::Failed(Error::misuse("the run has already given its result")));
        Poll::Ready(result)
    }
}

impl Drop for PendingAnswer {
    fn drop(&mut self) {
        if let Phase::Queued { request, shared, .. } = &self.0 {
            shared.leave(request);
        }
    }
}

impl fmt::Debug for PendingAnswer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingAnswer").finish_non_exhaustive()
    }
}
