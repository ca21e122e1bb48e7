//! The GPU's streams in traces and benchmarks.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use opweave::{BenchOptions, Config, Engine, Node};
use opweave_tests::trace::{Trace, end, start};

use crate::operators::{register_kernel, slow_graph, square};
use crate::{GPU, driver, everywhere, graph, run, single};

/// The trace that dropping an engine leaves after some work.
fn trace_of(work: impl FnOnce(&Engine)) -> Trace {
    let (folder, mut config) = (tempfile::tempdir().unwrap(), Config::default());
    let file = folder.path().join("trace.json");
    (config.device, config.profile) = (GPU, Some(file.clone()));
    work(&Engine::new(config).unwrap());
    Trace::read(&file)
}

/// The names of the slices on each stream, in order. None may overlap the next.
fn by_stream(trace: &Trace) -> BTreeMap<&str, Vec<&str>> {
    let (mut names, mut ends) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
    for slice in trace.find("X", "") {
        let Some(stream) = trace.thread(slice).strip_prefix("cuda:0 ") else { continue };
        let before = ends.insert(stream, end(slice)).unwrap_or(0.0);
        assert!(before < start(slice) + 0.0005, "{slice} overlaps the slice before it");
        names.entry(stream).or_default().push(slice["name"].as_str().unwrap());
    }
    names
}

#[test]
fn kernels_and_copies_are_on_the_tracks_of_their_streams() {
    trace_of(|engine| {
        let graph = slow_graph().node(Node::new("flip", "Neg").inputs(["slow"]));
        let predictor = engine.predictor(graph.output("y", "flip")).unwrap();
        predictor.run(square(0)).unwrap();
        engine.write_profile().unwrap();
        let trace = Trace::read(engine.config().profile.as_ref().unwrap());
        let expected = [
            ("compute 0", vec!["slow (MatMul)", "flip (Neg)"]),
            ("download 0", vec!["copy"]),
            ("upload", vec!["copy"]),
        ];
        assert_eq!(by_stream(&trace), expected.into());
        let [on_host, on_gpu] = trace.find("X", "MatMul")[..] else { panic!() };
        assert!(!trace.thread(on_host).contains("cuda") && end(on_host) < end(on_gpu));
    });
}

#[test]
fn a_nested_call_cuts_its_callers_slice_in_two() {
    let trace = trace_of(|engine| {
        register_kernel(engine, "Outer", |call| {
            call.set_output(0, &call.invoke("Neg").input(&call.value(0)?).start()?.wait()?[0])
        });
        assert_eq!(run(engine, single("test.Outer", |node| node), &[2.0]).unwrap(), [-2.0]);
    });
    assert_eq!(by_stream(&trace)["compute 0"], ["n (test.Outer)", "n (Neg)", "n (test.Outer)"]);
}

#[test]
fn runs_that_share_a_stream_do_not_overlap_there() {
    let trace = trace_of(|engine| {
        let predictor = &engine.predictor(slow_graph().output("y", "slow")).unwrap();
        let client = || (0..20).for_each(|seed| drop(predictor.run(square(seed)).unwrap()));
        thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(client))));
    });
    let streams = by_stream(&trace);
    assert!(streams["upload"].len() >= 160);
    assert!((0..3).all(|number| streams[&*format!("compute {number}")].len() >= 160 / 3));
}

/// The simulator does no work until something waits, so there a wait would leave nothing to drop.
#[test]
fn timing_waits_for_no_device_that_falls_behind_and_counts_what_it_leaves_out() {
    const NODES: usize = 4200;
    let trace = trace_of(|engine| {
        register_kernel(engine, "Pass", |call| call.forward(0, 0));
        let name = |at| if at == 0 { "x".into() } else { format!("n{at}") };
        let nodes = (1..=NODES).map(|at| Node::new(&name(at), "test.Pass").inputs([name(at - 1)]));
        assert_eq!(run(engine, graph(nodes, &name(NODES)), &[1.0]).unwrap(), [1.0]);
    });
    let note = trace.find("i", "dropped").pop();
    let dropped = note.map_or(0, |note| note["args"]["dropped"].as_u64().unwrap() as usize);
    assert_eq!(by_stream(&trace)["compute 0"].len() + dropped, NODES);
    assert!(dropped > 0 || !driver::is_simulated());
}

#[test]
fn a_benchmark_gives_a_kernel_its_time_on_the_stream_and_needs_no_trace() {
    fn time(engine: &Engine) -> Duration {
        let predictor = engine.predictor(slow_graph().output("y", "slow")).unwrap();
        let mut options = BenchOptions::default();
        options.duration = Duration::ZERO;
        let report = predictor.bench(&[square(0).into()], &options).unwrap();
        let [product] = &report.operators[..] else { panic!("{report:?}") };
        assert_eq!((&*product.name, product.calls), ("MatMul", 1.0));
        product.time
    }

    everywhere(|engine| _ = time(engine));
    let mut reported = Duration::ZERO;
    let trace = trace_of(|engine| reported = time(engine));
    let [.., on_host, on_gpu] = trace.find("X", "MatMul")[..] else { panic!() };
    let longer = (end(on_host) - start(on_host)).max(end(on_gpu) - start(on_gpu));
    assert!((reported.as_secs_f64() * 1e6 - longer).abs() < 0.01, "{reported:?} and {longer} µs");
}
