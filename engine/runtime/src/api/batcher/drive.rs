//! Starting batches, and handing out their results.
//!
//! No thread is set aside to wait for a batch, so that a lone caller is woken only once.
//!
//! 1. Whoever submits or polls a request *drives*: it ends the batches whose runs have signalled, and
//!    starts new ones in the free places.
//! 2. A run's signal comes on a thread of the engine, which must not drive. It wakes the batch's callers.
//! 3. Callers may never poll again. So if any request is waiting, or no caller was woken, the signal
//!    also has the thread `opweave-batcher` drive. A signal sets its flag before it reads the number
//!    that wait, and a request is counted before its caller looks at the flags, so one sees the other.
//! 4. Nothing is run, woken or freed under the lock of the state.

use std::pin::Pin;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use opweave_scheduler::Priority;
use parking_lot::Mutex;

use super::queue::{Members, Queue};
use super::request::Request;
use super::rows::Rows;
use super::{BatchOptions, BatchStats};
use crate::api::{Predictor, RunOptions};
use crate::base::{Alarm, Error, ErrorKind, Result, Timer, log_safely};
use crate::exec::{Canceller, Owner, PendingRun};
use crate::tensor::{Tensor, Tensors};

/// How many batches a caller starts before it leaves the rest to the thread.
const TURNS: usize = 2;
/// A caller computes a batch itself only if one as large has taken less than this.
const BRIEF: Duration = Duration::from_millis(1);
/// Stopping a run can spoil ordered state, so such a run may go on for this long after its deadline.
const ORDERED_GRACE: Duration = Duration::from_secs(5);
/// A run's own deadline gets this much of a start over its caller's, since its error names a node.
const HEAD_START: Duration = Duration::from_millis(1);
/// The default for operators that hold no thread while they wait.
const ASYNC_CONCURRENCY: usize = 256;

pub(super) struct Shared {
    options: BatchOptions,
    concurrency: usize,
    rows: Option<Rows>,
    state: Mutex<State>,
    helper: Arc<Helper>,
    /// Batches with fewer elements than this are expected to be brief.
    brief_below: AtomicUsize,
    /// The error that has told of lost ordered state.
    lost_state: OnceLock<Error>,
    /// Last, since dropping an engine waits for its work.
    pub(super) predictor: Predictor,
}

#[derive(Default)]
struct State {
    queue: Queue,
    /// In the order in which they began.
    running: Vec<Arc<Batch>>,
    totals: BatchStats,
}

/// The thread of rule 3.
struct Helper {
    timer: Timer,
    waiting: AtomicUsize,
    is_asked: AtomicBool,
    shared: Weak<Shared>,
}

struct Batch {
    signal: Arc<Signal>,
    began: Instant,
    run: Mutex<Option<PendingRun>>,
    canceller: OnceLock<Canceller>,
}

/// It holds nothing of the engine, which its own threads must not drop.
struct Signal {
    members: Members,
    is_set: AtomicBool,
    helper: Arc<Helper>,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.is_set.store(true, SeqCst);
        let woken = self.members.iter().filter(|member| member.wake()).count();
        if woken == 0 || self.helper.waiting.load(SeqCst) > 0 {
            self.helper.ask();
        }
    }
}

impl Helper {
    fn ask(self: &Arc<Self>) {
        if self.is_asked.swap(true, SeqCst) {
            return;
        }
        let helper = self.clone();
        let drive = move || {
            helper.is_asked.store(false, SeqCst);
            helper.shared.upgrade().inspect(|shared| shared.drive(usize::MAX));
        };
        // Without the thread, callers still drive as they come.
        _ = self
            .timer
            .schedule(Instant::now(), drive)
            .map_err(|_| self.is_asked.store(false, SeqCst));
    }
}

fn default_concurrency(predictor: &Predictor, is_batching: bool) -> usize {
    let (config, steps) = (predictor.engine().config(), predictor.plan.all_steps());
    let mut kernels = steps.iter().filter_map(|step| step.kernel());
    if is_batching {
        // Few, so that batches grow. A second one fills the gaps in the first.
        (config.cpu_threads / 4).max(2)
    } else if kernels.clone().any(|kernel| kernel.operator.finishes_later) {
        ASYNC_CONCURRENCY
    } else if kernels.any(|kernel| kernel.may_block()) {
        config.cpu_threads + config.custom_op_threads
    } else {
        2 * config.cpu_threads
    }
}

impl Shared {
    pub(super) fn new(predictor: Predictor, options: &BatchOptions) -> Result<Arc<Self>> {
        let rows = (options.max_batch > 1).then(|| Rows::of(&predictor)).transpose();
        let rows = rows.map_err(|error| error.context("the graph cannot be batched"))?;
        if rows.is_some() && predictor.plan.has_had_effects(None) {
            let why =
                "an operator of the graph is not pure, so one bad run can fail its whole batch";
            log_safely(|| tracing::warn!("{why}"));
        }
        let concurrency = match options.concurrency {
            // Each run ends on its caller's stack, so none needs the thread.
            _ if predictor.settings.resources.is_naive => usize::MAX,
            // Two callers could start theirs out of order.
            _ if predictor.ordered_node().is_some() => 1,
            given => given.unwrap_or_else(|| default_concurrency(&predictor, rows.is_some())),
        };
        Ok(Arc::new_cyclic(|shared| {
            let (state, brief_below, lost_state, waiting, is_asked) = Default::default();
            let (timer, shared) = (Timer::new("opweave-batcher"), shared.clone());
            let (helper, options) =
                (Arc::new(Helper { timer, waiting, is_asked, shared }), options.clone());
            Self { options, concurrency, rows, state, helper, brief_below, lost_state, predictor }
        }))
    }

    /// It is false after a fork too.
    pub(super) fn is_outside_operators(&self) -> bool {
        let scheduler = self.predictor.engine().scheduler();
        !scheduler.is_inherited() && matches!(scheduler.enclosing_scope(), Ok(None))
    }

    /// Also returns whether its start is left to its first poll. A brief run ends within the call that
    /// starts it, so tasks of one thread would otherwise never share a batch.
    pub(super) fn submit<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
        options: &RunOptions,
    ) -> Result<(Arc<Request>, bool)> {
        let (plan, mut inputs) = self.predictor.arrange(inputs)?;
        if let Some(rows) = &self.rows {
            rows.detach(&mut inputs, &self.predictor.settings.resources.host)?;
        }
        let (rows, key) = self.rows.as_ref().and_then(|rows| rows.classify(&inputs)).unzip();
        let (rows, mut options, arrived) = (rows.unwrap_or(1), options.clone(), Instant::now());
        if self.predictor.ordered_node().is_some() {
            options.priority = Priority::default(); // so that none overtakes another
        }
        let (length, reply) =
            (self.rows.as_ref().map_or(0, |it| it.length(&inputs)), Mutex::default());
        let request =
            Arc::new(Request { plan, inputs, rows, key, length, options, arrived, reply });
        self.change(|State { queue, running, .. }| {
            let must_wait = running.len() + queue.len() >= self.concurrency;
            if must_wait && request.options.or_refuse {
                let since = running.last().map_or(arrived, |newest| newest.began);
                queue.admit(&request, &self.options, (self.concurrency, since))?;
            }
            queue.push(request.clone());
            Ok::<_, Error>(())
        })?;
        let is_put_off = key.is_some()
            && !self.predictor.settings.resources.is_naive
            && request.plan.is_brief_for(&request.inputs);
        if !is_put_off {
            self.drive(TURNS);
        }
        Ok((request, is_put_off))
    }

    /// What ends a request at its deadline, wherever it is then.
    pub(super) fn alarm(&self, request: &Arc<Request>) -> Result<Option<Alarm>> {
        let deadline = request.options.deadline.and_then(|it| it.checked_add(HEAD_START));
        let late = Arc::downgrade(request);
        let ring = move || _ = late.upgrade().inspect(|it| it.answer(Err(Error::late())));
        let deadline = deadline.filter(|_| !self.predictor.settings.resources.is_naive);
        deadline.map(|at| self.predictor.engine().0.timer.set(at, ring)).transpose()
    }

    pub(super) fn poll(&self, request: &Request, waker: &Waker) -> Poll<Result<Tensors>> {
        if !self.is_outside_operators() {
            return Poll::Ready(Err(Error::misuse(
                "a run of a batcher cannot be waited for in an operator or a forked process",
            )));
        }
        // The waker comes first, for a signal that is set after the flags have been looked at.
        let result = request.take(Some(waker)).or_else(|| {
            self.drive(TURNS);
            request.take(Some(waker))
        });
        result.map_or(Poll::Pending, Poll::Ready)
    }

    /// For a caller that no longer waits.
    pub(super) fn leave(&self, request: &Arc<Request>) {
        if self.predictor.engine().scheduler().is_inherited() || !request.abandon() {
            return;
        }
        let batch = self.change(|State { queue, running, .. }| {
            queue.remove(request);
            let has_it =
                |it: &&Arc<Batch>| it.signal.members.iter().any(|it| Arc::ptr_eq(it, request));
            running.iter().find(has_it).cloned()
        });
        if let Some(batch) = batch {
            self.cancel_if_unwanted(&batch);
            // Its signal may have woken only this caller.
            if batch.signal.is_set.load(SeqCst) {
                self.helper.ask();
            }
        }
    }

    pub(super) fn stats(&self) -> BatchStats {
        let State { queue, running, totals } = &*self.state.lock();
        BatchStats { queued: queue.len(), running: running.len(), ..*totals }
    }

    pub(super) fn check_health(&self) -> Result<()> {
        self.lost_state.get().map_or_else(|| self.predictor.check_health(), |it| Err(it.clone()))
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        self.helper.waiting.store(state.queue.len(), SeqCst);
        result
    }

    /// Starts at most `turns` batches.
    fn drive(&self, mut turns: usize) {
        enum Job {
            Poll(Arc<Batch>),
            Start(Arc<Batch>),
            HandOver,
        }
        let next = |State { queue, running, .. }: &mut State, may_start: bool| {
            if let Some(batch) = running.iter().find(|it| it.signal.is_set.swap(false, SeqCst)) {
                return Some(Job::Poll(batch.clone()));
            }
            (running.len() < self.concurrency && queue.len() > 0).then_some(())?;
            if !may_start {
                return Some(Job::HandOver);
            }
            let may_join = self.rows.as_ref().is_some_and(Rows::may_join);
            let members = queue.next_batch(if may_join { self.options.max_batch } else { 1 })?;
            let helper = self.helper.clone();
            let (is_set, run, canceller) = Default::default();
            let signal = Arc::new(Signal { members, is_set, helper });
            running.push(Arc::new(Batch { signal, began: Instant::now(), run, canceller }));
            running.last().cloned().map(Job::Start)
        };
        let is_naive = self.predictor.settings.resources.is_naive;
        while let Some(job) = self.change(|state| next(state, turns > 0 || is_naive)) {
            match job {
                Job::Poll(batch) => self.advance(&batch),
                Job::Start(batch) => {
                    turns = turns.saturating_sub(1);
                    self.start(&batch).unwrap_or_else(|error| self.end(&batch, Err(error)));
                }
                Job::HandOver => return self.helper.ask(),
            }
        }
    }

    fn start(&self, batch: &Arc<Batch>) -> Result<()> {
        let (members, predictor) = (&batch.signal.members, &self.predictor);
        let deadline = members.iter().map(|it| it.options.deadline).reduce(|a, b| Some(a?.max(b?)));
        let deadline = deadline.flatten();
        if deadline.is_some_and(|deadline| deadline <= batch.began) {
            return Err(Error::late());
        } else if members.iter().any(|member| member.is_over()) {
            // A caller that has left may be using the memory of its inputs again.
            let rest: Members = members.iter().filter(|it| !it.is_over()).cloned().collect();
            self.change(|State { queue, running, .. }| {
                running.retain(|it| !Arc::ptr_eq(it, batch));
                (!rest.is_empty()).then(|| queue.retry(rest));
            });
            return Ok(());
        }
        let inputs = match self.rows.as_ref().filter(|_| members.len() > 1) {
            Some(rows) => rows.join(members, &predictor.settings.resources.host)?,
            None => members[0].inputs.clone(),
        };
        let may_be_stopped = predictor.ordered_node().is_none();
        let grace = if may_be_stopped { Duration::ZERO } else { ORDERED_GRACE };
        let deadline = deadline.and_then(|deadline| deadline.checked_add(grace));
        let options = RunOptions { deadline, or_refuse: false, ..members[0].options };
        let (plan, engine) = (&members[0].plan, &predictor.engine().0);

        if plan.is_brief_for(&inputs) && elements(members) < self.brief_below.load(Relaxed) {
            // It must not wait for room on this thread.
            let options = RunOptions { or_refuse: true, ..options };
            let run = predictor.new_run(plan.clone(), inputs.clone(), &options);
            let result = run.execute(engine.executor());
            if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Overloaded) {
                self.end(batch, result);
                return Ok(());
            }
        }
        let run = predictor.new_run(plan.clone(), inputs, &options);
        let run = PendingRun::start(Ok(run), engine.clone());
        if may_be_stopped {
            // Under this lock, so that a caller who leaves meanwhile finds it, or is seen below.
            self.change(|_| _ = batch.canceller.set(run.canceller()));
        }
        *batch.run.lock() = Some(run);
        self.cancel_if_unwanted(batch);
        self.advance(batch);
        Ok(())
    }

    fn cancel_if_unwanted(&self, batch: &Batch) {
        if batch.signal.members.iter().all(|member| member.is_over()) {
            batch.canceller.get().inspect(|canceller| canceller.cancel());
        }
    }

    fn advance(&self, batch: &Arc<Batch>) {
        let (waker, mut run) = (Waker::from(batch.signal.clone()), batch.run.lock());
        let polled = run.as_mut().map(|run| Pin::new(run).poll(&mut Context::from_waker(&waker)));
        if let Some(Poll::Ready(result)) = polled {
            *run = None;
            drop(run);
            self.end(batch, result);
        }
    }

    fn end(&self, batch: &Arc<Batch>, result: Result<Tensors>) {
        let (members, time) = (&batch.signal.members, batch.began.elapsed());
        if time > BRIEF {
            self.brief_below.fetch_min(elements(members), Relaxed);
        } else if result.is_ok() {
            self.brief_below.fetch_max(elements(members) + 1, Relaxed);
        }
        let answers = result.and_then(|outputs| match &self.rows {
            Some(rows) => rows.divide(outputs, members, &self.predictor.settings.resources.host),
            None => Ok(vec![outputs]),
        });
        let is_split = answers.as_ref().is_err_and(|it| members.len() > 1 && self.may_retry(it));
        self.change(|State { queue, running, totals }| {
            running.retain(|it| !Arc::ptr_eq(it, batch));
            // One that fails at once says nothing of the pace, but one that runs out of time does.
            if answers.as_ref().err().is_none_or(|error| error.node().is_some() && error.is_late())
            {
                queue.learn(batch.began, time, members);
            }
            if is_split {
                let halves = members.chunks(members.len().div_ceil(2));
                halves.for_each(|half| queue.retry(half.into()));
            } else if answers.is_ok() {
                totals.batches += 1;
                for member in members {
                    totals.runs += 1;
                    totals.rows += member.rows as u64;
                    totals.waited += batch.began.saturating_duration_since(member.arrived);
                    totals.computed += time;
                }
            }
        });
        match answers {
            Ok(answers) => members.iter().zip(answers).for_each(|(it, own)| it.settle(Ok(own))),
            Err(_) if is_split => {}
            Err(error) => {
                if error.has_lost_state() {
                    _ = self.lost_state.set(error.clone());
                }
                let error = if members.len() > 1 { for_all(error, members.len()) } else { error };
                members.iter().for_each(|member| member.settle(Err(error.clone())));
            }
        }
    }

    /// Whether some members of a failed batch might succeed without the others, and can safely run again.
    fn may_retry(&self, error: &Error) -> bool {
        !is_impersonal(error) && self.predictor.may_run_again(error)
    }
}

fn elements(members: &Members) -> usize {
    members.iter().flat_map(|member| &member.inputs).map(Tensor::len).sum()
}

/// Whether an error neither comes from any input nor quotes one.
fn is_impersonal(error: &Error) -> bool {
    error.is_late() || error.kind() == ErrorKind::Cancelled && error.node().is_none()
}

/// What each caller of a failed batch is told. The original may quote another's data.
fn for_all(error: Error, members: usize) -> Error {
    if is_impersonal(&error) {
        return error;
    }
    log_safely(|| tracing::warn!("a batch of {members} runs failed: {error}"));
    // The input of most of them is not at fault.
    let is_invalid = error.kind() == ErrorKind::InvalidInput;
    let told = Error::new(
        if is_invalid { ErrorKind::Unavailable } else { error.kind() },
        format_args!(
            "a batch of {members} runs failed, and is not run again since an operator that is not pure \
             may have had its effects; the log has the cause"
        ),
    );
    error.origin().into_iter().fold(told, |told, origin| told.arising_in(|| origin.clone()))
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.predictor.engine().scheduler().is_inherited() {
            return std::mem::forget(std::mem::take(self.state.get_mut()));
        }
        self.helper.timer.stop(self.is_outside_operators());
    }
}
