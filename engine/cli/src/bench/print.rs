//! A benchmark's results as text or JSON.

use std::time::Duration;

use opweave::{BenchReport, OperatorTime};
use serde_json::{Value, json};

use super::{By, Measured};
use crate::Failure;
use crate::summary::{printable, table};

const PERCENTILES: [(&str, f64); 4] = [("p50", 50.0), ("p90", 90.0), ("p99", 99.0), ("max", 100.0)];
const BAR_WIDTH: f64 = 24.0;

/// A value of the swept setting, and what came of it.
type Row<'a> = (&'a str, Result<Measured, Failure>);

/// A percentile of the latency, unless too few runs make it just the slowest one.
fn percentile(report: &BenchReport, at: f64) -> Option<String> {
    (at == 100.0 || report.runs as f64 * (100.0 - at) >= 100.0).then(|| time(report.latency(at)))
}

impl Measured {
    fn per_second(&self, count: u64) -> f64 {
        count as f64 / self.report.elapsed.as_secs_f64()
    }

    /// In records if there are any, and else in runs.
    fn throughput(&self) -> f64 {
        self.per_second(self.records.unwrap_or(self.report.runs))
    }

    fn json(&self) -> Value {
        let (report, ms) = (&self.report, |time: Duration| time.as_nanos() as f64 / 1e6);
        let operator = |OperatorTime { name, calls, time, .. }: &OperatorTime| json!({ "name": name, "calls_per_run": calls, "ms_per_run": ms(*time) });
        let latencies = PERCENTILES.map(|(name, at)| (name, ms(report.latency(at))));
        json!({
            "runs": report.runs,
            "seconds": report.elapsed.as_secs_f64(),
            "latency_ms": Value::from_iter(latencies),
            "runs_per_second": self.per_second(report.runs),
            "records_per_second": self.records.map(|records| self.per_second(records)),
            "busy_cores": report.busy_cores,
            "peak_custom_op_threads": report.peak_custom_op_threads,
            "thread_wait_ms_per_run": ms(report.waited_for_cap),
            "limit_wait_ms_per_run": ms(report.waited_for_limits),
            "worker_restarts": report.worker_restarts,
            "operators": report.operators.iter().map(operator).collect::<Value>(),
            "nodes": report.nodes.iter().map(operator).collect::<Value>(),
            "models": report.models.iter().map(operator).collect::<Value>(),
            "advice": report.advice,
        })
    }
}

pub(super) fn one(measured: &Measured, by: By, as_json: bool) -> String {
    if as_json {
        return format!("{:#}\n", measured.json());
    }
    let Measured { report, records, cap } = measured;
    let shown = |&(name, at): &(&str, f64)| Some(format!("{name} {}", percentile(report, at)?));
    let latencies: Vec<_> = match report.runs {
        1 => vec![format!("{} (one run)", time(report.latency(100.0)))],
        _ => PERCENTILES.iter().filter_map(shown).collect(),
    };
    let rate = |count, unit| format!("{} {unit}/s", number(measured.per_second(count)));
    let records = records.map_or(String::new(), |count| rate(count, "records") + ", ");
    let (runs, elapsed) = (report.runs, time(report.elapsed));
    let mut facts = vec![
        ["latency".into(), latencies.join(", ")],
        ["throughput".into(), format!("{records}{} ({runs} in {elapsed})", rate(runs, "runs"))],
        ["busy cores".into(), format!("{:.2}", report.busy_cores)],
        [
            "custom-op threads".into(),
            format!("{} of {cap} at the peak", report.peak_custom_op_threads),
        ],
    ];
    for (what, waited) in [("threads", report.waited_for_cap), ("limits", report.waited_for_limits)]
    {
        if !waited.is_zero() {
            facts.push([format!("waits for {what}"), format!("{} a run", time(waited))]);
        }
    }
    if report.worker_restarts > 0 {
        facts.push(["worker restarts".into(), report.worker_restarts.to_string()]);
    }
    let facts: Vec<_> = facts.into_iter().map(Vec::from).collect();
    let advice = report.advice.as_ref().map_or(String::new(), |advice| format!("\n{advice}\n"));
    let times = match by {
        By::Operator => times("OPERATOR", &report.operators),
        By::Node => times("NODE", &report.nodes),
        By::Model => times("MODEL OR NODE", &report.models),
    };
    format!("{}\n{times}{advice}", table(&facts))
}

fn times(heading: &str, operators: &[OperatorTime]) -> String {
    let total: Duration = operators.iter().map(|operator| operator.time).sum();
    let row = |operator: &OperatorTime| {
        let (share, calls) = (operator.time.div_duration_f64(total), operator.calls);
        let calls = if calls.fract() == 0.0 { calls.to_string() } else { number(calls) };
        let percent = format!("{:>4.0}%", share * 100.0);
        vec![operator.name.clone(), calls, time(operator.time), percent, bar(share)]
    };
    let head = [heading, "CALLS/RUN", "TIME/RUN", "SHARE"].map(String::from).into();
    table(&[head].into_iter().chain(operators.iter().map(row)).collect::<Vec<_>>())
}

pub(super) fn sweep(setting: &str, rows: &[Row<'_>], as_json: bool) -> String {
    if as_json {
        let row = |(value, result): &Row<'_>| {
            let failed = |Failure(why, _): &Failure| json!({ "error": why });
            let mut row = result.as_ref().map_or_else(failed, Measured::json);
            (row["setting"], row["value"]) = (json!(setting), json!(value));
            row
        };
        return format!("{:#}\n", rows.iter().map(row).collect::<Value>());
    }
    let measured = || rows.iter().filter_map(|(_, result)| result.as_ref().ok());
    let best = measured().map(Measured::throughput).fold(0.0, f64::max);
    let unit = if measured().any(|row| row.records.is_some()) { "RECORDS/S" } else { "RUNS/S" };
    let head = [setting, "P50", "P99", "CORES", "THREADS", unit].map(String::from).into();
    let (mut lines, mut notes) = (vec![head], String::new());
    for (value, result) in rows {
        let value = if value.trim().is_empty() { "(as is)" } else { value };
        let (cells, note) = match result {
            Err(Failure(why, _)) => (vec!["failed".into()], Some(why)),
            Ok(row @ Measured { report, .. }) => {
                let cells = vec![
                    time(report.latency(50.0)),
                    percentile(report, 99.0).unwrap_or_else(|| "-".into()),
                    format!("{:.2}", report.busy_cores),
                    report.peak_custom_op_threads.to_string(),
                    number(row.throughput()),
                    bar(row.throughput() / best),
                ];
                (cells, report.advice.as_ref())
            }
        };
        lines.push([vec![value.into()], cells].concat());
        notes.extend(note.map(|note| printable(&format!("{value}: {note}")) + "\n"));
    }
    format!("{}{}{notes}", table(&lines), if notes.is_empty() { "" } else { "\n" })
}

/// To three significant digits, or to a whole number.
fn number(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$}")
}

fn time(time: Duration) -> String {
    let (seconds, units) = (time.as_secs_f64(), [("s", 1.0), ("ms", 1e3)]);
    let fitting = units.into_iter().find(|(_, scale)| seconds * scale >= 1.0);
    let (unit, scale) = fitting.unwrap_or(("µs", 1e6));
    format!("{} {unit}", number(seconds * scale))
}

/// For a share from 0 to 1, in eighths of a character.
fn bar(share: f64) -> String {
    let eighths = (share * BAR_WIDTH * 8.0).round() as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_have_three_digits_and_bars_eighths() {
        let times = [450, 12_340, 999_000, 1_500_000, 1_234_000_000_000].map(Duration::from_nanos);
        assert_eq!(times.map(time), ["0.450 µs", "12.3 µs", "999 µs", "1.50 ms", "1234 s"]);
        assert_eq!([0.0, 0.0625, f64::NAN].map(bar), ["", "█▌", ""]);
        assert_eq!(bar(1.0).chars().count(), 24);
    }
}
