//! `--profile` and `OPWEAVE_PROFILE`.

use std::fs;
use std::path::Path;

use opweave_tests::trace::{Trace, end, start};
use serde_json::json;

use crate::opweave;
use crate::run::folder;

/// Writes `graph.toml`, whose nodes can read the constant `x` and end in `y`.
pub(crate) fn write_graph(folder: &Path, nodes: &str) {
    let head = "version = 1\noutputs.y = 'y'\nconstants.x = { type = 'f32', value = [1.0] }";
    fs::write(folder.join("graph.toml"), format!("{head}\n[nodes]\n{nodes}")).unwrap();
}

/// Independent nodes of one probe operator, one for each delay, and a sum of them.
pub(crate) fn side_by_side(operator: &str, delays: &[u32]) -> String {
    let node = |(at, ms)| {
        format!("n{at} = {{ op = 'probe.{operator}', inputs = ['x'], attrs.ms = {ms} }}\n")
    };
    let names: Vec<_> = (0..delays.len()).map(|at| format!("n{at}")).collect();
    let nodes: String = delays.iter().enumerate().map(node).collect();
    format!("{nodes}y = {{ op = 'Sum', inputs = {names:?} }}")
}

/// Runs nodes with some settings, each followed by a space.
fn trace_of(settings: &str, nodes: &str, status: i32) -> Trace {
    let folder = folder();
    write_graph(folder.path(), nodes);
    let line = format!("{settings}run graph.toml --plugin probe.so --profile trace.json");
    let (found, _, stderr) = opweave(folder.path(), &line);
    assert_eq!(found, status, "{stderr}");
    Trace::read(&folder.path().join("trace.json"))
}

#[test]
fn each_node_of_a_chain_is_a_slice_under_its_own_name() {
    let nodes = r#"a = { op = 'probe.Sleep', inputs = ['x'], attrs.ms = 2 }
        "\"}\u001b\\é" = { op = 'probe.Identity', inputs = ['a'] }
        y = { op = 'probe.Identity', inputs = ["\"}\u001b\\é"] }"#;
    for (settings, thread) in [("", "opweave-op-0"), ("OPWEAVE_ENGINE_TYPE=naive ", "main")] {
        let trace = trace_of(settings, nodes, 0);
        let slices = trace.find("X", "");
        let names: Vec<_> = slices.iter().map(|slice| &slice["name"]).collect();
        assert_eq!(names, ["a (probe.Sleep)", "\"}\x1b\\é (probe.Identity)", "y (probe.Identity)"]);
        assert!(end(slices[0]) - start(slices[0]) >= 2000.0 && end(slices[0]) <= start(slices[1]));
        assert!(slices.iter().all(|slice| trace.thread(slice) == thread));
    }
}

#[test]
fn nested_calls_lie_in_the_waits_of_their_callers() {
    let nodes = "y = { op = 'probe.Nest', inputs = ['x'], attrs.depth = 2 }";
    let trace = trace_of("CUSTOM_OP_NUM_THREADS=1 ", nodes, 0);
    let (slices, call, wait) = (trace.find("X", ""), "y (probe.Nest)", "waiting for nested work");
    let names: Vec<_> = slices.iter().map(|slice| &slice["name"]).collect();
    assert_eq!(names, [call, wait, call, wait, call]);
    for pair in slices.windows(2) {
        assert!(end(pair[0]) > end(pair[1]) && pair[0]["tid"] == pair[1]["tid"]);
    }
}

#[test]
fn the_cap_shows_as_waits_and_as_the_size_of_the_pool() {
    let trace = trace_of("CUSTOM_OP_NUM_THREADS=2 ", &side_by_side("Sleep", &[200; 3]), 0);
    let sizes = trace.find("C", "custom-op pool");
    let sizes: Vec<_> = sizes.iter().map(|size| &size["args"]["threads"]).collect();
    assert_eq!(sizes, [0, 1, 2]);
    let waits = trace.find("b", "waiting for a custom-op thread");
    assert_eq!((waits.len(), &waits[2]["args"]), (3, &json!({ "node": "n2" })));
    let first_to_end =
        end(trace.find("X", "Sleep").into_iter().min_by_key(|s| end(s) as u64).unwrap());
    assert!(start(waits[2]) + trace.length(waits[2]) >= first_to_end);
}

#[test]
fn calls_that_finish_later_last_until_then() {
    let trace = trace_of("", &side_by_side("SleepAsync", &[20, 20]), 0);
    let calls = trace.find("b", "(probe.SleepAsync)");
    assert_eq!((calls.len(), trace.find("X", "(probe.SleepAsync)").len()), (2, 2));
    assert!(calls.iter().all(|call| trace.length(call) >= 20_000.0));
}

#[test]
fn a_run_that_fails_leaves_a_whole_trace() {
    for operator in ["probe.Fail", "probe.Panic"] {
        let trace = trace_of("", &format!("y = {{ op = '{operator}', inputs = ['x'] }}"), 1);
        assert_eq!(trace.find("X", operator).len(), 1);
    }
}

#[test]
fn only_a_run_writes_the_file_that_the_environment_names() {
    let folder = folder();
    for command in ["run Identity.toml --input x=two.npz", "ops", "show Identity.toml"] {
        let line = format!("OPWEAVE_PROFILE=t.json {command} --plugin probe.so");
        assert_eq!(opweave(folder.path(), &line).0, 0);
        assert_eq!(Trace::read(&folder.path().join("t.json")).find("X", "Identity").len(), 1);
    }
}

#[test]
fn a_trace_is_replaced_only_by_a_run_that_starts() {
    let folder = folder();
    let run = |nodes: &str| {
        write_graph(folder.path(), nodes);
        let status = opweave(folder.path(), "run graph.toml --plugin probe.so --profile trace").0;
        (status, Trace::read(&folder.path().join("trace")).find("X", "Sleep").len())
    };
    assert_eq!(run(&side_by_side("Sleep", &[1, 1])), (0, 2));
    assert_eq!(run(&side_by_side("Absent", &[1])), (2, 2));
    assert_eq!(run(&side_by_side("Sleep", &[1])), (0, 1));
}

#[test]
fn a_bad_place_is_refused_before_the_run() {
    let folder = folder();
    let graph = fs::read(folder.path().join("Fail.toml")).unwrap();
    fs::write(folder.path().join("weights.bin"), "precious").unwrap();
    fs::write(folder.path().join("tokenizer.json"), "{}").unwrap();
    for (file, cause) in [
        ("absent/t.json", "cannot write the profile absent/t.json: No such file"),
        (".", "cannot write the profile .: it is not a regular file"),
        ("Fail.toml", "Fail.toml is read by this run, so the profile cannot go there"),
        ("two.npz", "two.npz is read by this run"),
        ("weights.bin", "weights.bin: it exists, and is not a trace"),
        ("tokenizer.json", "tokenizer.json: it exists, and is not a trace"),
        ("./y.npz --output y.npz", "cannot be the same file"),
    ] {
        let line = format!("run Fail.toml --plugin probe.so --input x=two.npz --profile {file}");
        let (status, _, stderr) = opweave(folder.path(), &line);
        assert!(status == 2 && stderr.contains(cause), "{file}: {stderr}");
    }
    assert_eq!(fs::read(folder.path().join("Fail.toml")).unwrap(), graph);
    assert_eq!(fs::read(folder.path().join("weights.bin")).unwrap(), b"precious");
}
