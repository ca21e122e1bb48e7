//! `opweave bench`.

use std::fs;
use std::path::Path;

use opweave_tests::trace::Trace;
use serde_json::{Value, json};

use crate::opweave;
use crate::profile::{side_by_side, write_graph};
use crate::run::folder;

const SEARCH: &str = "pipeline.toml --plugin search.so --input lines=lines.txt";

/// The JSON of a short benchmark, with settings that are each followed by a space.
fn measure(folder: &Path, settings: &str, arguments: &str) -> Value {
    let line = format!("{settings}bench {arguments} --duration 0.001 --json");
    let (status, stdout, stderr) = opweave(folder, &line);
    assert_eq!(status, 0, "{stderr}");
    serde_json::from_str(&stdout).unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn the_report_has_latency_throughput_operators_and_the_peak() {
    let folder = folder();
    write_graph(folder.path(), &side_by_side("Sleep", &[30]));
    let report = measure(folder.path(), "", "graph.toml --plugin probe.so --profile trace.json");
    let latencies = ["p50", "p90", "p99", "max"].map(|name| number(&report["latency_ms"][name]));
    assert!(latencies[0] >= 30.0 && latencies.is_sorted(), "{report}");
    assert_eq!(
        number(&report["runs_per_second"]).round(),
        number(&report["seconds"]).recip().round()
    );
    let operators = report["operators"].as_array().unwrap();
    let sleep = operators.iter().find(|operator| operator["name"] == "probe.Sleep").unwrap();
    assert!(number(&sleep["ms_per_run"]) >= 30.0 && sleep["calls_per_run"] == 1.0, "{report}");
    let rest =
        ["runs", "peak_custom_op_threads", "records_per_second", "advice"].map(|at| &report[at]);
    assert_eq!(json!(rest), json!([1, 1, null, null]));
    assert_eq!(Trace::read(&folder.path().join("trace.json")).find("X", "Sleep").len(), 3);

    let text = opweave(folder.path(), "bench graph.toml --plugin probe.so --duration 0.001").1;
    for part in ["(one run)", " runs/s (1 in ", "1 of 16 at the peak", "\nprobe.Sleep  1 ", "█"] {
        assert!(text.contains(part), "{part}: {text}");
    }
    assert!(!text.contains("p99"), "one run has no percentiles: {text}");
}

#[test]
fn a_sweep_gives_each_value_an_engine_and_its_own_advice() {
    let folder = folder();
    write_graph(folder.path(), &side_by_side("Sleep", &[20; 8]));
    let arguments = "graph.toml --plugin probe.so --sweep CUSTOM_OP_NUM_THREADS=1,,8";
    let rows = measure(folder.path(), "CUSTOM_OP_NUM_THREADS=9 ", arguments);
    let [one, as_is, eight] = &rows.as_array().unwrap()[..] else { panic!("{rows}") };
    let described = ["setting", "value", "peak_custom_op_threads"].map(|name| &one[name]);
    assert_eq!(json!(described), json!(["CUSTOM_OP_NUM_THREADS", "1", 1]));
    assert!(number(&one["latency_ms"]["p50"]) >= 160.0);
    assert!(one["advice"].as_str().unwrap().ends_with("a thread: raise CUSTOM_OP_NUM_THREADS"));
    assert_eq!([&as_is["advice"], &eight["advice"]], [&Value::Null; 2]);
}

#[test]
fn runs_that_wait_for_room_name_that_limit() {
    let folder = folder();
    write_graph(folder.path(), &side_by_side("Sleep", &[20]));
    let arguments = "graph.toml --plugin probe.so --clones 12";
    let report = measure(folder.path(), "OPWEAVE_MAX_PENDING=1 ", arguments);
    assert_eq!([&report["runs"], &report["peak_custom_op_threads"]], [12, 1]);
    assert!(report["advice"].as_str().unwrap().ends_with("for room: raise OPWEAVE_MAX_PENDING"));
}

#[test]
fn a_value_that_fails_costs_only_its_row() {
    let line = format!(
        "bench {SEARCH} --input query=query.txt --duration 0.001 --sweep OPWEAVE_MEMORY_LIMIT=1G,1"
    );
    let (status, stdout, stderr) = opweave(folder().path(), &line);
    let lines: Vec<_> = stdout.lines().collect();
    assert!(lines[0].starts_with("OPWEAVE_MEMORY_LIMIT  P50") && lines[0].ends_with("RUNS/S"));
    assert!(lines[1].starts_with("1G ") && lines[1].ends_with(&"█".repeat(24)), "{stdout}");
    assert!(lines[2].ends_with(" failed") && lines[4].starts_with("1: "), "{stdout}");
    assert!(status != 0 && stderr.contains("error: OPWEAVE_MEMORY_LIMIT=1: "), "{stderr}");
}

#[test]
fn the_first_value_may_fail_while_the_data_is_read_and_so_may_all() {
    let folder = folder();
    let graph = "version = 1\noutputs.y = 'y'\ninputs.x = { type = 'f32', shape = ['n'] }";
    let graph = format!("{graph}\nnodes.y = {{ op = 'Neg', inputs = ['x'] }}");
    fs::write(folder.path().join("graph.toml"), graph).unwrap();
    fs::write(folder.path().join("x.csv"), "x\n1\n2\n").unwrap();
    let have_failed = |limits: &str| {
        let job = "bench graph.toml --data x.csv --output y.jsonl --duration 0.001 --json";
        let line = format!("{job} --sweep OPWEAVE_MEMORY_LIMIT={limits}");
        let rows: Vec<Value> = serde_json::from_str(&opweave(folder.path(), &line).1).unwrap();
        rows.iter().map(|row| row["error"].is_string()).collect::<Vec<_>>()
    };
    let output = || fs::read_to_string(folder.path().join("y.jsonl")).ok();
    assert_eq!((have_failed("1,2"), output()), (vec![true, true], None));
    assert_eq!(have_failed("1,1G"), [true, false]);
    assert_eq!(output().unwrap().lines().count(), 2);
}

#[test]
fn records_are_counted_and_the_output_is_that_of_a_run() {
    let folder = folder();
    let read = |file| fs::read_to_string(folder.path().join(file)).unwrap();
    let lines: String = (0..200).map(|at| format!("password {at}\n")).collect();
    fs::write(folder.path().join("queries.txt"), lines).unwrap();
    let arguments = format!("{SEARCH} --data queries.txt --batch 2 --clones 2 --output");
    let report = measure(folder.path(), "", &format!("{arguments} bench.jsonl"));
    let records = number(&report["records_per_second"]) / number(&report["runs_per_second"]);
    assert!((records - 2.0).abs() < 1e-9, "{report}");
    assert_eq!(opweave(folder.path(), &format!("run {arguments} run.jsonl")).0, 0);
    assert!(read("bench.jsonl") == read("run.jsonl") && read("run.jsonl").lines().count() == 200);
}

#[test]
fn wrong_calls_and_failed_runs_say_why() {
    let folder = folder();
    fs::write(folder.path().join("empty.txt"), "").unwrap();
    let (fail, empty) = ("Fail.toml --plugin probe.so", format!("{SEARCH} --data empty.txt"));
    for (graph, rest, status, cause) in [
        (fail, "--input x=two.npz", 1, "oh no"),
        (fail, "--json", 2, "input `x` (f32 [2]) is missing"),
        (fail, "--duration 0", 2, "0.001 to 86400 seconds"),
        (fail, "--clones 5000", 2, "clones must be 1 to 4096"),
        (fail, "--sweep OPWEAVE_LOG", 2, "expected a setting"),
        (fail, "--sweep OPWEAVE_SIMD=scalar,auto", 2, "once for each value"),
        (fail, "--sweep CUSTOM_OP_THREADS=,", 2, "did you mean CUSTOM_OP_NUM_THREADS?"),
        (fail, "--sweep CUSTOM_OP_NUM_THREADS=1,0", 2, "is \"0\", but must be"),
        (fail, "--sweep OPWEAVE_CPU_THREADS=1,2 --profile t.json", 2, "one profile"),
        (fail, "--sweep OPWEAVE_PROFILE=t.json,./t.json", 2, "one profile"),
        (fail, "--sweep OPWEAVE_PROFILE=,Fail.toml", 2, "Fail.toml is read by this run"),
        (&empty, "--json", 2, "no records"),
    ] {
        let (found, stdout, stderr) = opweave(folder.path(), &format!("bench {graph} {rest}"));
        assert!(found == status && stdout.is_empty() && stderr.contains(cause), "{rest}: {stderr}");
    }
}

#[test]
fn time_is_told_by_node_and_by_model_and_the_batch_and_the_clones_can_be_swept() {
    let folder = folder();
    let head = "version = 1\noutputs.y = 'y'\ninputs.x = { type = 'f32', shape = ['batch'] }\n";
    let sleep = |name, input| {
        format!("nodes.{name} = {{ op = 'probe.Sleep', inputs = ['{input}'], attrs.ms = 1 }}\n")
    };
    let model = "nodes.inner = { model = 'inner.toml', inputs.x = 'x' }\n";
    for (name, text) in [
        ("inner.toml", [head, &sleep("a", "x"), &sleep("y", "a")].concat()),
        ("outer.toml", [head, model, &sleep("y", "inner.y")].concat()),
        ("x.csv", "x\n1\n2\n3\n4\n".into()),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let job = "outer.toml --plugin probe.so --data x.csv";
    let report = measure(folder.path(), "", job);
    let calls = |key: &str| {
        let rows = report[key].as_array().unwrap().iter();
        rows.map(|it| (it["name"].as_str().unwrap(), it["calls_per_run"].clone()))
            .collect::<Value>()
    };
    assert_eq!(calls("nodes"), json!({ "inner/a": 1.0, "inner/y": 1.0, "y": 1.0 }));
    assert_eq!(calls("models"), json!({ "inner": 2.0, "y": 1.0 }));
    let (_, text, _) = opweave(folder.path(), &format!("bench {job} --duration 0.001 --by node"));
    assert!(text.contains("NODE") && text.contains("inner/a"), "{text}");

    let rows = measure(folder.path(), "", &format!("{job} --sweep batch=1,4"));
    let size = |row: &Value| {
        (number(&row["records_per_second"]) / number(&row["runs_per_second"])).round()
    };
    assert_eq!([size(&rows[0]), size(&rows[1])], [1.0, 4.0]);
    let rows = measure(folder.path(), "", &format!("{job} --sweep clones=1,5"));
    assert!(number(&rows[0]["runs"]) < 5.0 && number(&rows[1]["runs"]) >= 5.0, "{rows}");
}
