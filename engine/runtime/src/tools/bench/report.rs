//! What a benchmark finds.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::trace::{Meter, Total};

/// What [`Predictor::bench`](crate::Predictor::bench) has measured.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BenchReport {
    /// How many runs were timed. They took the batches in turn, starting with the first.
    pub runs: u64,
    /// From the start of the first to the end of the last.
    pub elapsed: Duration,
    /// How many cores the process kept busy meanwhile, on average.
    pub busy_cores: f64,
    /// The most threads that the engine's custom-op pool has had at once.
    pub peak_custom_op_threads: usize,
    /// How long the operators of an average run waited for a thread of that pool at its cap, in all.
    pub waited_for_cap: Duration,
    /// The same for `CUSTOM_OP_LIMITS`.
    pub waited_for_limits: Duration,
    /// How often the worker process of an isolated plugin crashed or was killed.
    pub worker_restarts: u64,
    /// Where a run's time goes, with the longest first.
    pub operators: Vec<OperatorTime>,
    /// The same by node. A node inside a model is called `model/node`.
    pub nodes: Vec<OperatorTime>,
    /// The same, with the nodes of each model of a pipeline added up under its name.
    pub models: Vec<OperatorTime>,
    /// A sentence, if a setting is the bottleneck.
    pub advice: Option<String>,
    pub(super) latencies: Latencies,
}

/// The part of one operator, node or model in an average run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OperatorTime {
    /// An operator's has its domain.
    pub name: String,
    /// How often it is called.
    pub calls: f64,
    /// The sum over those calls, though they may overlap. It leaves out the nested calls that ran on
    /// their threads. A call that finishes later counts until then. On a GPU it is the time on the
    /// stream, unless enqueuing took longer.
    pub time: Duration,
}

impl OperatorTime {
    /// A meter's totals as means over `runs`, with the longest first. `group` names an operator's node.
    pub(super) fn means(
        meter: &Meter,
        runs: u64,
        group: impl Fn(&str, &str) -> String,
    ) -> Vec<Self> {
        let mut groups = BTreeMap::<String, (u64, Duration)>::new();
        for (operator, nodes) in meter.totals() {
            for (node, Total { calls, on_host, on_gpu }) in nodes {
                let sums = groups.entry(group(&operator, &node)).or_default();
                *sums = (sums.0 + calls, sums.1 + on_host.max(on_gpu));
            }
        }
        let mean = |(name, (calls, time)): (_, (u64, Duration))| Self {
            name,
            calls: calls as f64 / runs as f64,
            time: time.div_f64(runs as f64),
        };
        let mut operators: Vec<_> = groups.into_iter().map(mean).collect();
        operators.sort_by(|a, b| (b.time, &a.name).cmp(&(a.time, &b.name)));
        operators
    }
}

impl BenchReport {
    /// The time within which this percentage of the runs ended, to 0.2%. 100 gives the slowest.
    pub fn latency(&self, percentile: f64) -> Duration {
        self.latencies.percentile(percentile)
    }
}

/// How many runs took each time. Times are rounded, so that a long benchmark needs no more memory.
#[derive(Clone, Debug, Default)]
pub(super) struct Latencies(BTreeMap<u64, u64>);

impl Latencies {
    const SIGNIFICANT_BITS: u32 = 10;

    pub(super) fn add(&mut self, time: Duration) {
        let nanoseconds = time.as_nanos() as u64;
        let step = 1 << (nanoseconds.max(1).ilog2() + 1).saturating_sub(Self::SIGNIFICANT_BITS);
        *self.0.entry(nanoseconds.next_multiple_of(step)).or_default() += 1;
    }

    pub(super) fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(time, runs)| *self.0.entry(time).or_default() += runs);
    }

    pub(super) fn runs(&self) -> u64 {
        self.0.values().sum()
    }

    pub(super) fn sum(&self) -> Duration {
        Duration::from_nanos(self.0.iter().map(|(time, runs)| time * runs).sum())
    }

    /// By nearest rank, so that it is always the time of some run.
    fn percentile(&self, percentile: f64) -> Duration {
        let (rank, mut seen) = ((percentile.min(100.0) * self.runs() as f64 / 100.0).ceil(), 0);
        let found = self.0.iter().find(|&(_, runs)| {
            seen += runs;
            seen as f64 >= rank
        });
        Duration::from_nanos(found.map_or(0, |(&time, _)| time))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_rank_over_all_clones() {
        let mut halves = [Latencies::default(), Latencies::default()];
        (1..=200).for_each(|time| halves[time % 2].add(Duration::from_nanos(time as u64)));
        let [mut all, other] = halves;
        all.merge(other);
        let found = [-1.0, 0.0, 50.0, 99.0, 99.1, 100.0, 101.0].map(|at| all.percentile(at));
        assert_eq!(found.map(|time| time.as_nanos()), [1, 1, 100, 198, 199, 200, 200]);
        assert_eq!((all.runs(), all.sum()), (200, Duration::from_nanos(20_100)));
    }

    #[test]
    fn many_times_take_little_room_and_stay_close() {
        let mut all = Latencies::default();
        (1..=100_000).for_each(|time| all.add(Duration::from_micros(time)));
        assert!(all.0.len() < 5000, "{}", all.0.len());
        assert!((0.09..0.09018).contains(&all.percentile(90.0).as_secs_f64()));
    }
}
