//! Measuring a predictor.
//!
//! A benchmark warms up, then times whole runs, and then times each call. Those are separate phases,
//! since two readings of the clock cost as much as a small operator.

mod advice;
mod report;

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use self::advice::Evidence;
use self::report::Latencies;
pub use self::report::{BenchReport, OperatorTime};
use crate::api::{Predictor, RunOptions};
use crate::base::config::MOST_THREADS;
use crate::base::{EngineType, Error, ErrorKind, Result, ensure};
use crate::tensor::Tensors;
use crate::trace::Meter;

/// How a predictor is measured.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BenchOptions {
    /// How many clones run at once, each on a thread of its own. The default is 1, as it always is in
    /// naive mode.
    pub clones: usize,
    /// For how long runs are timed; 2 seconds by default. Warming up and timing the operators each
    /// take a quarter of that more. Every clone makes at least one run in each of the three phases.
    pub duration: Duration,
}

impl Default for BenchOptions {
    fn default() -> Self {
        Self { clones: 1, duration: Duration::from_secs(2) }
    }
}

impl Predictor {
    /// Runs clones on `batches`, over and over, and stops at the first failure. Other work of the
    /// engine and the process counts into the report.
    ///
    /// ```
    /// # use opweave::{BenchOptions, Predictor, Result, Tensors};
    /// fn tune(predictor: &Predictor, batch: Tensors) -> Result<()> {
    ///     let report = predictor.bench(&[batch], &BenchOptions::default())?;
    ///     println!("p99: {:?}. {}", report.latency(99.0), report.advice.as_deref().unwrap_or(""));
    ///     Ok(())
    /// }
    /// ```
    pub fn bench(&self, batches: &[Tensors], options: &BenchOptions) -> Result<BenchReport> {
        let (scheduler, &BenchOptions { clones, duration }) = (self.engine().scheduler(), options);
        ensure!((1..=MOST_THREADS).contains(&clones), "clones must be 1 to {MOST_THREADS}");
        ensure!(!batches.is_empty(), "a benchmark needs at least one batch");
        if scheduler.enclosing_scope()?.is_some() {
            return Err(Error::misuse("an operator cannot wait for a benchmark"));
        }
        let is_naive = self.engine().config().engine_type == EngineType::Naive;
        let clones = if is_naive { 1 } else { clones };

        let (plain, at_first) = (vec![self.clone(); clones], scheduler.stats());
        Phase::run(&plain, batches, duration / 4)?;
        let processor_before = processor_time();
        let (timed, elapsed) = Phase::run(&plain, batches, duration)?;
        let busy_cores = (processor_time() - processor_before).div_duration_f64(elapsed);

        let meter = Arc::new(Meter::adding_up(self.meter()));
        let metered: Vec<_> = plain.into_iter().map(|clone| clone.with_meter(&meter)).collect();
        let before = scheduler.stats();
        let (detailed, _) = Phase::run(&metered, batches, duration / 4)?;
        let (after, runs) = (scheduler.stats(), detailed.latencies.runs());
        self.engine().0.resources.gpus.report_times();
        let operators = OperatorTime::means(&meter, runs, |operator, _| operator.into());
        let model_of = |_: &str, node: &str| {
            let holds =
                |model: &&String| node.strip_prefix(*model).is_some_and(|it| it.starts_with('/'));
            self.origin().models.iter().find(holds).map_or(node, String::as_str).into()
        };

        let evidence = Evidence {
            is_naive,
            in_runs: detailed.latencies.sum(),
            waited_for_room: detailed.waited_for_room,
            in_operators: operators.iter().map(|operator| operator.time.mul_f64(runs as f64)).sum(),
            waited_for_cap: after.waited_for_cap - before.waited_for_cap,
            waited_for_limits: after.waited_for_limits - before.waited_for_limits,
            load: busy_cores / thread::available_parallelism().map_or(1, NonZero::get) as f64,
        };
        Ok(BenchReport {
            runs: timed.latencies.runs(),
            elapsed,
            busy_cores,
            peak_custom_op_threads: after.peak_custom_op_threads,
            waited_for_cap: evidence.waited_for_cap.div_f64(runs as f64),
            waited_for_limits: evidence.waited_for_limits.div_f64(runs as f64),
            worker_restarts: after.worker_restarts - at_first.worker_restarts,
            operators,
            nodes: OperatorTime::means(&meter, runs, |_, node| node.into()),
            models: OperatorTime::means(&meter, runs, model_of),
            advice: evidence.advice(),
            latencies: timed.latencies,
        })
    }
}

/// What the threads of one phase share.
struct Phase<'a> {
    batches: &'a [Tensors],
    duration: Duration,
    /// Set when all threads are there, so that they start together.
    start: OnceLock<Instant>,
    runs_started: AtomicUsize,
    failure: OnceLock<Error>,
}

#[derive(Default)]
struct Tally {
    latencies: Latencies,
    waited_for_room: Duration,
}

impl<'a> Phase<'a> {
    /// Also returns how long it took. The first clone runs on this thread.
    fn run(
        clones: &[Predictor],
        batches: &'a [Tensors],
        duration: Duration,
    ) -> Result<(Tally, Duration)> {
        let (start, runs_started, failure) = Default::default();
        let phase = &Self { batches, duration, start, runs_started, failure };
        let measured = thread::scope(|scope| {
            let spawn = |(number, clone)| {
                let builder = thread::Builder::new().name(format!("opweave-bench-{number}"));
                let refused = |error| {
                    let why = format_args!("cannot start a thread for each clone: {error}");
                    _ = phase.failure.set(Error::new(ErrorKind::Overloaded, why));
                };
                builder.spawn_scoped(scope, move || phase.repeat(clone)).map_err(refused).ok()
            };
            let others: Vec<_> = clones.iter().enumerate().skip(1).map_while(spawn).collect();
            let start = phase.start.get_or_init(Instant::now);
            let mut tally = phase.repeat(&clones[0]);
            for other in others {
                let other = other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                tally.latencies.merge(other.latencies);
                tally.waited_for_room += other.waited_for_room;
            }
            (tally, start.elapsed())
        });
        phase.failure.get().cloned().map_or(Ok(measured), Err)
    }

    fn repeat(&self, predictor: &Predictor) -> Tally {
        let (start, mut tally) = (*self.start.wait(), Tally::default());
        while self.failure.get().is_none() {
            let batch = &self.batches[self.runs_started.fetch_add(1, Relaxed) % self.batches.len()];
            let began = Instant::now();
            let result = run_once(predictor, batch, &mut tally.waited_for_room);
            let ended = Instant::now();
            match result {
                Ok(_) => tally.latencies.add(ended - began),
                Err(error) => _ = self.failure.set(batch.blame(error)),
            }
            if ended - start >= self.duration {
                break;
            }
        }
        tally
    }
}

/// Like [`Predictor::run`], but with the wait for room in the open.
fn run_once(predictor: &Predictor, batch: &Tensors, waited: &mut Duration) -> Result<Tensors> {
    let options = RunOptions { or_refuse: true, ..RunOptions::default() };
    loop {
        let inputs = batch.iter().map(|(name, tensor)| (name, tensor.clone()));
        match predictor.run_with(inputs, &options) {
            Err(error) if error.kind() == ErrorKind::Overloaded && error.node().is_none() => {
                let since = Instant::now();
                predictor.engine().scheduler().room().wait()?;
                *waited += since.elapsed();
            }
            result => return result,
        }
    }
}

/// Of all threads of the process.
fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: a valid place.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
