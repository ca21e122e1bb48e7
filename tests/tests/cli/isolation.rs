//! `--isolate`, time-outs and limits.

use std::fs;

use opweave::{OutputFile, Tensor};
use opweave_tests::{built, plugin};

/// Runs a line that has `PROBE` and `ROGUE` for those plugins, on a graph `g.toml` of these nodes.
fn on(nodes: &str, line: &str) -> (i32, String, String) {
    let folder = tempfile::tempdir().unwrap();
    let graph = format!(
        "version = 1\noutputs.y = 'y'\ninputs.x = {{ type = 'f32', shape = [1] }}\n{nodes}"
    );
    fs::write(folder.path().join("g.toml"), graph).unwrap();
    for (name, x) in [("good.npz", 1_f32), ("bad.npz", -1.0)] {
        let file = OutputFile::create(folder.path().join(name)).unwrap();
        file.write([("x", &Tensor::from(vec![x]))]).unwrap();
    }
    let line = line.replace("PROBE", plugin("probe").to_str().unwrap());
    crate::opweave(folder.path(), &line.replace("ROGUE", built("librogue.so").to_str().unwrap()))
}

fn node(operator: &str) -> String {
    format!("nodes.y = {{ op = '{operator}', inputs = ['x'] }}")
}

#[test]
fn a_crash_or_a_hang_is_an_error_of_the_run() {
    for (operator, line, words) in [
        ("Crash", "run g.toml --plugin ROGUE --plugin PROBE --isolate", "signal 11 (SIGSEGV)"),
        ("Crash", "CUSTOM_OP_ISOLATION=process run g.toml --plugin PROBE", "signal 11 (SIGSEGV)"),
        ("Hang", "CUSTOM_OP_TIMEOUT_MS=50 run g.toml --plugin PROBE --isolate", "was killed"),
        (
            "Hang",
            "CUSTOM_OP_TIMEOUT_MS=50 run g.toml --plugin PROBE",
            "CUSTOM_OP_TIMEOUT_MS (50 ms)",
        ),
    ] {
        let (status, _, errors) =
            on(&node(&format!("probe.{operator}")), &format!("{line} --input x=bad.npz"));
        let error = errors.lines().last().unwrap();
        assert!(
            status == 1 && error.contains("from plugin `probe`") && error.contains(words),
            "{errors}"
        );
    }
}

#[test]
fn the_flag_follows_its_plugin_whose_log_and_calls_are_still_seen() {
    let (status, _, errors) = on(&node("rogue.Log"), "run g.toml --isolate --plugin ROGUE");
    assert!(status == 2 && errors.contains("--isolate must come after the --plugin"), "{errors}");
    let (status, _, errors) =
        on(&node("rogue.Log"), "run g.toml --plugin ROGUE --isolate --input x=good.npz");
    assert!(status == 0 && errors.contains("warning: rogue: hello from afar"), "{errors}");
    let [here, there] =
        ["", " --isolate"].map(|flag| on("", &format!("ops --json --plugin PROBE{flag}")));
    assert_eq!(here, there);
}

#[test]
fn a_benchmark_reports_the_waits_for_a_limit_and_a_misspelt_one_is_named() {
    let sleep = "nodes.y = { op = 'probe.Sleep', inputs = ['x'], attrs.ms = 5 }";
    let line = "bench g.toml --plugin PROBE --isolate --input x=good.npz --clones 4 --duration 0.2";
    let (_, json, errors) =
        on(sleep, &format!("CUSTOM_OP_LIMITS=probe.Sleep=1,prob=2 {line} --json"));
    assert!(errors.contains("CUSTOM_OP_LIMITS names `prob`"), "{errors}");
    let report: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert!(report["limit_wait_ms_per_run"].as_f64().unwrap() > 0.0, "{report}");
    assert_eq!(report["worker_restarts"], 0);
    let (_, text, _) = on(sleep, &format!("CUSTOM_OP_LIMITS=probe=1 {line}"));
    assert!(text.contains("waits for limits") && text.contains("CUSTOM_OP_LIMITS"), "{text}");
}

#[test]
fn a_memory_limit_that_cannot_work_is_not_passed_over() {
    let line = "run g.toml --input x=good.npz --plugin PROBE";
    let with = |limit, flag| {
        on(&node("probe.Crash"), &format!("CUSTOM_OP_MEMORY_LIMIT={limit} {line}{flag}"))
    };
    assert!(with("1GiB", "").2.contains("has no effect, since no plugin is isolated"));
    assert!(with("1GiB", " --isolate").2.starts_with("ran in"));
    let (status, _, errors) = with("512", " --isolate");
    assert!(status == 2 && errors.contains("at least 16MiB"), "{errors}");
}
