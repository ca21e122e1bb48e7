//! Counting requests, and the page for Prometheus.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::time::{Duration, Instant, SystemTime};

use opweave::BatchStats;
use parking_lot::Mutex;

use crate::service::Service;

/// The upper bounds of the histogram, in seconds.
const BUCKETS: [f64; 16] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    10.0, 60.0,
];
/// The usual status in logs for a client that has left.
const CLIENT_LEFT: u16 = 499;

#[derive(Default)]
pub(crate) struct Counters(Mutex<Totals>);

#[derive(Clone, Default)]
pub(crate) struct Totals {
    /// For each status: how many requests have ended so, and their time together.
    pub(crate) by_status: BTreeMap<u16, (u64, Duration)>,
    /// Of those that have succeeded.
    buckets: [u64; BUCKETS.len()],
    pub(crate) latest: Option<SystemTime>,
}

/// A request that is counted when this is dropped.
pub(crate) struct Tally<'c> {
    counters: &'c Counters,
    since: Instant,
    pub(crate) status: u16,
}

impl Counters {
    pub(crate) fn begin(&self) -> Tally<'_> {
        Tally { counters: self, since: Instant::now(), status: CLIENT_LEFT }
    }

    pub(crate) fn read(&self) -> Totals {
        self.0.lock().clone()
    }
}

impl Drop for Tally<'_> {
    fn drop(&mut self) {
        let (time, totals) = (self.since.elapsed(), &mut *self.counters.0.lock());
        let (count, sum) = totals.by_status.entry(self.status).or_default();
        (*count, *sum, totals.latest) = (*count + 1, *sum + time, Some(SystemTime::now()));
        let bucket = BUCKETS.iter().position(|&bound| time.as_secs_f64() <= bound);
        bucket.filter(|_| self.status == 200).inspect(|&at| totals.buckets[at] += 1);
    }
}

impl Totals {
    pub(crate) fn successes(&self) -> (u64, Duration) {
        self.by_status.get(&200).copied().unwrap_or_default()
    }
}

struct Page {
    text: String,
    family: &'static str,
}

impl Page {
    /// Begins a family. Its name tells its kind.
    fn family(&mut self, name: &'static str, help: &str) {
        let kind = match name {
            "request_seconds" => "histogram",
            _ if name.ends_with("_total") => "counter",
            _ => "gauge",
        };
        self.family = name;
        _ = writeln!(self.text, "# HELP opweave_{name} {help}\n# TYPE opweave_{name} {kind}");
    }

    fn sample(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        let label = |&(name, text): &(&str, &str)| {
            let text = text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
            format!(r#"{name}="{text}""#)
        };
        let labels: Vec<_> = labels.iter().map(label).collect();
        let labels =
            if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        _ = writeln!(self.text, "opweave_{}{suffix}{labels} {value}", self.family);
    }
}

pub(crate) fn page(service: &Service) -> String {
    let (deployment, mut page) = (service.deployment(), Page { text: String::new(), family: "" });
    let models = deployment.models.iter();
    let models: Vec<_> =
        models.map(|it| (&*it.name, it.counters.read(), it.batcher.stats())).collect();

    page.family("requests_total", "Requests for inference, by their HTTP status or its gRPC twin.");
    for (name, totals, _) in &models {
        page.sample("", &[("model", name), ("code", "200")], totals.successes().0);
        for (code, (count, _)) in totals.by_status.iter().filter(|it| *it.0 != 200) {
            page.sample("", &[("model", name), ("code", &code.to_string())], count);
        }
    }
    page.family("request_seconds", "The time of requests that succeed, from body to body.");
    for (name, totals, _) in &models {
        let ((count, sum), mut below) = (totals.successes(), 0);
        for (bound, count) in BUCKETS.iter().zip(totals.buckets) {
            below += count;
            page.sample("_bucket", &[("model", name), ("le", &bound.to_string())], below);
        }
        page.sample("_bucket", &[("model", name), ("le", "+Inf")], count);
        page.sample("_sum", &[("model", name)], sum.as_secs_f64());
        page.sample("_count", &[("model", name)], count);
    }
    let mut each = |name, help, value: fn(&BatchStats) -> f64| {
        page.family(name, help);
        models
            .iter()
            .for_each(|(model, _, stats)| page.sample("", &[("model", model)], value(stats)));
    };
    each("queued_requests", "Requests that wait for a batch.", |it| it.queued as f64);
    each("running_batches", "Batches that are running.", |it| it.running as f64);
    each("batches_total", "Batches that have succeeded.", |it| it.batches as f64);
    each("batch_rows_total", "The rows in those batches.", |it| it.rows as f64);
    each("queue_seconds_total", "How long their requests have waited.", |it| {
        it.waited.as_secs_f64()
    });

    let (pools, config) = (deployment.engine.scheduler().stats(), deployment.engine.config());
    let mut one = |name, help, value: &dyn Display| {
        page.family(name, help);
        page.sample("", &[], value);
    };
    one("request_bytes", "The memory of the requests in flight.", &service.budget.used());
    one("cpu_threads", "Threads in the compute pool.", &pools.cpu_threads);
    one("cpu_queued", "Ready operations that wait for one of those.", &pools.queued_cpu);
    one("custom_op_threads", "Threads in the custom-op pool.", &pools.custom_op_threads);
    one("custom_op_threads_cap", "The most that it may have.", &config.custom_op_threads);
    one("custom_op_queued", "Ready calls that wait for one of those.", &pools.queued_custom_op);
    one(
        "custom_op_cap_seconds_total",
        "How long calls have waited at the cap.",
        &pools.waited_for_cap.as_secs_f64(),
    );
    one(
        "custom_op_limit_seconds_total",
        "How long calls have waited for limits.",
        &pools.waited_for_limits.as_secs_f64(),
    );
    one("pending_operations", "Operations that have not ended.", &pools.pending);
    one("worker_restarts_total", "Crashes and kills of plugins' workers.", &pools.worker_restarts);
    page.text
}
