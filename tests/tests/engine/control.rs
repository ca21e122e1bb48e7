//! `If`, `Loop` and `Scan`: plugins in their bodies, what is known before a run, and stopping.
//! tests/conformance/test_control.py compares their results with ONNX Runtime's.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use opweave::{DType, Dim, ErrorKind, Graph, Node, RunOptions, Tensor};
use opweave_plugin::{Call, Device, Operator, Port, Sharing, StatefulKernel};
use opweave_tests::{everywhere, threaded, with};

use crate::{graph, register, register_fn, run, unary, x};

fn node(name: &str, operator: &str, inputs: &[&str]) -> Node {
    Node::new(name, operator).inputs(inputs.iter().copied())
}

/// A loop's body, which carries `v` to the last node.
fn body(nodes: impl IntoIterator<Item = Node>, last: &str) -> Graph {
    let inputs = [("trip", DType::I64), ("go", DType::Bool), ("v", DType::F32)];
    let graph = inputs.iter().fold(Graph::new(), |it, (name, of)| it.input_of_any_shape(name, *of));
    nodes.into_iter().fold(graph, Graph::node).output("go", "go").output("v", last)
}

/// A graph that takes `x` through `body` this often, or else for ever.
fn repeat(trips: Option<i64>, body: Graph) -> Graph {
    let inputs = [if trips.is_some() { "trips" } else { "" }, "", "x"];
    graph([node("loop", "Loop", &inputs).subgraph("body", body)], "loop")
        .constant("trips", Tensor::scalar(trips.unwrap_or(0)))
        .constant("one", Tensor::scalar(1_f32))
}

fn branch(name: &str, condition: &str, then: Node, otherwise: Node) -> Node {
    let only = |node| Graph::new().node(node).output("y", "b");
    node(name, "If", &[condition])
        .subgraph("then_branch", only(then))
        .subgraph("else_branch", only(otherwise))
}

#[test]
fn plugins_that_block_nest_or_finish_later_run_in_bodies() {
    everywhere(|engine| {
        let nested = node("b", "probe.Nest", &["v"]).attr("depth", 2);
        let later = node("b", "probe.SleepAsync", &["v"]).attr("ms", 1);
        let inner =
            [node("early", "Less", &["trip", "two"]), branch("picked", "early", nested, later)];
        let inner = body(inner, "picked").constant("two", Tensor::scalar(2_i64));
        let outer = [
            node("inner", "Loop", &["trips", "", "v"]).subgraph("body", inner),
            node("next", "Add", &["inner", "one"]),
        ];
        assert_eq!(run(engine, repeat(Some(3), body(outer, "next")), &[0.0]).unwrap(), [15.0]);
    });
}

#[test]
fn independent_blocking_nodes_of_one_trip_overlap() {
    threaded(|engine| {
        let barrier = Arc::new(Barrier::new(2));
        register_fn(engine, unary("Meet"), move |call| {
            barrier.wait();
            call.forward(0, 0)
        });
        let meet = |name| node(name, "test.Meet", &["v"]);
        let nodes = [meet("a"), meet("b"), node("sum", "Add", &["a", "b"])];
        assert_eq!(run(engine, repeat(Some(5), body(nodes, "sum")), &[1.0]).unwrap(), [32.0]);
    });
}

#[test]
fn ordered_state_in_a_body_lasts_across_trips_and_runs_of_one_clone() {
    struct Count;

    impl StatefulKernel for Count {
        type State = f32;
        const SHARING: Sharing = Sharing::Ordered;

        fn new_state(&self) -> opweave_plugin::Result<f32> {
            Ok(0.0)
        }

        fn run(&self, count: &mut f32, call: &Call<'_>) -> opweave_plugin::Result<()> {
            *count += 1.0;
            call.output(0, &[1]).map(|output| output[0] = *count)
        }
    }

    everywhere(|engine| {
        register(engine, unary("Count").never_blocks().stateful(Device::Cpu, |_| Ok(Count)));
        let counted = repeat(Some(3), body([node("n", "test.Count", &["v"])], "n"));
        let predictor = engine.predictor(counted).unwrap();
        let runs: Vec<_> =
            (0..20).map(|_| predictor.run_async(x(&[0.0]), &RunOptions::default())).collect();
        for (run, number) in runs.into_iter().zip(1_u8..) {
            assert_eq!(run.wait().unwrap()["y"], vec![f32::from(3 * number)].into());
        }
        assert_eq!(predictor.clone().run(x(&[0.0])).unwrap()["y"], vec![3_f32].into());
    });
}

#[test]
fn an_endless_loop_obeys_its_deadline() {
    everywhere(|engine| {
        let sleep = node("n", "probe.SleepAsync", &["v"]).attr("ms", 1);
        let inner = node("n", "Loop", &["", "", "v"]).subgraph("body", body([], "v"));
        let bodies = [node("n", "Neg", &["v"]), sleep, inner].map(|node| body([node], "n"));
        for body in bodies.into_iter().chain([body([], "v")]) {
            let predictor = engine.predictor(repeat(None, body)).unwrap();
            for is_async in [false, true] {
                let mut options = RunOptions::default();
                options.deadline = Some(Instant::now() + Duration::from_millis(30));
                let result = match is_async {
                    true => predictor.run_async(x(&[1.0]), &options).wait(),
                    false => predictor.run_with(x(&[1.0]), &options),
                };
                assert_eq!(result.unwrap_err().kind(), ErrorKind::Deadline);
                _ = engine.scheduler().idle().wait();
            }
        }
    });
}

#[test]
fn endless_loops_leave_the_compute_pool_free_and_can_be_cancelled() {
    threaded(|engine| {
        let endless =
            engine.predictor(repeat(None, body([node("n", "Neg", &["v"])], "n"))).unwrap();
        let runs: Vec<_> =
            (0..3).map(|_| endless.run_async(x(&[1.0]), &RunOptions::default())).collect();
        let other =
            engine.call(Node::new("n", "Neg"), [Tensor::scalar(1_f32)], &RunOptions::default());
        assert_eq!(other.wait().unwrap()["Y"], Tensor::scalar(-1_f32));
        for run in runs {
            run.canceller().cancel();
            assert_eq!(run.wait().unwrap_err().kind(), ErrorKind::Cancelled);
        }
        _ = engine.scheduler().idle().wait();
    });
}

#[test]
fn an_endless_loops_outputs_meet_the_memory_limit() {
    with(
        |config| config.memory_limit = 1 << 20,
        |engine| {
            let error = run(engine, repeat(None, body([], "v").output("each", "v")), &[1.0; 256]);
            assert_eq!(error.unwrap_err().kind(), ErrorKind::OutOfMemory);
        },
    );
}

#[test]
fn a_failure_in_a_body_names_its_node_and_ends_the_loop() {
    everywhere(|engine| {
        let calls = Arc::new(AtomicUsize::new(0));
        let counter = calls.clone();
        register_fn(engine, unary("Tire"), move |call| match counter.fetch_add(1, SeqCst) {
            2 => Err(opweave_plugin::Error::invalid("too tired")),
            _ => call.forward(0, 0),
        });
        let nodes =
            [node("a", "Neg", &["v"]), node("b", "test.Tire", &["a"]), node("c", "Neg", &["b"])];
        let predictor = engine.predictor(repeat(Some(5), body(nodes, "c"))).unwrap();
        let error = predictor.run(x(&[1.0])).unwrap_err();
        assert_eq!(
            (error.node(), error.message(), calls.load(SeqCst)),
            (Some("loop/b"), "too tired", 3)
        );
        assert_eq!(predictor.run(x(&[1.0])).unwrap()["y"], vec![1_f32].into());
    });
}

#[test]
fn each_trip_has_seeds_of_its_own() {
    everywhere(|engine| {
        register_fn(engine, unary("Draw").random().never_blocks(), |call| {
            call.output(0, &[2])
                .map(|output| output.copy_from_slice(&[call.seed(), call.run_seed()]))
        });
        let body = body([node("n", "test.Draw", &["one"])], "v").output("each", "n");
        let graph = repeat(Some(50), body).output("seeds", "loop.1");
        let seeds =
            || engine.predictor(graph.clone()).unwrap().run(x(&[0.0])).unwrap()["seeds"].clone();
        assert_eq!(seeds(), seeds());
        assert_eq!(HashSet::<&u64>::from_iter(seeds().data().unwrap()).len(), 100);
    });
}

#[test]
fn a_branch_that_cannot_run_matters_only_if_it_is_taken() {
    everywhere(|engine| {
        let squeeze = node("b", "Squeeze", &["x", "axes"]);
        let graph = |graph: Graph| {
            let node = branch("if", "flag", squeeze.clone(), node("b", "Neg", &["x"]));
            graph
                .input("x", DType::F32, [2])
                .constant("axes", vec![0_i64])
                .node(node)
                .output("y", "if")
        };
        let fed = engine.predictor(graph(Graph::new().input("flag", DType::Bool, [1]))).unwrap();
        let given = |flag| fed.run([("x", vec![1_f32, 2.0].into()), ("flag", vec![flag].into())]);
        assert_eq!(given(false).unwrap()["y"], vec![-1_f32, -2.0].into());
        assert_eq!(given(true).unwrap_err().node(), Some("if/b"));

        let shape = Node::new("shape", "Shape").inputs(["if"]);
        let sized = Graph::new().input("flag", DType::Bool, [1]).input("x", DType::F32, [2]);
        let sized = sized.constant("axes", vec![0_i64]).node(shape).output("y", "shape");
        let sized = sized.node(branch("if", "flag", squeeze.clone(), node("b", "Neg", &["x"])));
        let inputs = [("x", vec![1_f32, 2.0].into()), ("flag", vec![true].into())];
        assert_eq!(engine.predictor(sized).unwrap().run(inputs).unwrap_err().node(), Some("if/b"));

        let known = |flag| engine.predictor(graph(Graph::new().constant("flag", vec![flag])));
        assert_eq!(known(false).unwrap().outputs()[0].to_string(), "f32 [2]");
        assert_eq!(known(true).unwrap_err().node(), Some("if/b"));
    });
}

#[test]
fn only_the_shapes_that_every_trip_keeps_are_inferred() {
    threaded(|engine| {
        let inferred = |step: Node| {
            let body = body([step], "n").constant("axes", vec![0_i64]).output("each", "x");
            let graph = Graph::new()
                .input("x", DType::F32, [Dim::from("rows"), Dim::from(3)])
                .input_of_any_shape("trips", DType::I64)
                .node(node("loop", "Loop", &["trips", "", "x"]).subgraph("body", body));
            let predictor =
                engine.predictor(graph.output("last", "loop.0").output("all", "loop.1")).unwrap();
            assert_eq!(predictor.outputs()[1].to_string(), "f32 [?, ?, 3]");
            predictor.outputs()[0].to_string()
        };
        assert_eq!(inferred(node("n", "Neg", &["v"])), "f32 [rows, 3]");
        assert_eq!(inferred(node("n", "Concat", &["v", "x"]).attr("axis", 0)), "f32 [?, 3]");
        assert_eq!(inferred(node("n", "Unsqueeze", &["v", "axes"])), "f32 of any shape");
    });
}

#[test]
fn mistakes_are_named() {
    threaded(|engine| {
        let cast = node("n", "Cast", &["v"]).attr("to", 7);
        let grow = node("n", "Concat", &["v", "v"]).attr("axis", 0);
        let scan = |count: i64| {
            node("n", "Scan", &["x"]).attr("num_scan_inputs", count).subgraph("body", body([], "v"))
        };
        let cases = [
            (
                repeat(Some(2), body([], "nothing")),
                "node `loop`: no input, constant or node is named `nothing`",
            ),
            (
                repeat(Some(2), body([], "loop")),
                "node `loop`: it depends on itself, through `loop`",
            ),
            (
                repeat(Some(2), Graph::new().output("go", "x")),
                "the subgraph `body` must have 3 inputs, not 0",
            ),
            (repeat(Some(2), body([cast], "n")), "a trip turned carried value 0 from f32 into i64"),
            (
                repeat(Some(2), body([grow], "n").output("each", "n")),
                "output 2 of its body: it must be f32 [2] on every trip, not f32 [4]",
            ),
            (graph([scan(2)], "n"), "`num_scan_inputs` must be 1 to 1, not 2"),
            (
                graph([node("n", "Neg", &["x"]).subgraph("body", body([], "v"))], "n"),
                "it takes no subgraph `body`",
            ),
        ];
        for (graph, part) in cases {
            let error = run(engine, graph, &[1.0]).unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidInput && error.to_string().contains(part),
                "{error}"
            );
        }
    });
}

#[test]
fn subgraphs_nest_64_deep() {
    everywhere(|engine| {
        let nested = |depth, innermost: Node| {
            let wrap = |inner, _| {
                body(
                    [
                        node("n", "Loop", &["trips", "", "v"]).subgraph("body", inner),
                        node("m", "Abs", &["n"]),
                    ],
                    "m",
                )
            };
            repeat(Some(1), (1..depth).fold(body([innermost], "n"), wrap))
        };
        let later = node("n", "probe.SleepAsync", &["v"]).attr("ms", 0);
        assert_eq!(
            run(engine, nested(64, node("n", "Add", &["v", "one"])), &[1.0]).unwrap(),
            [2.0]
        );
        assert_eq!(run(engine, nested(64, later), &[1.0]).unwrap(), [1.0]);
        let error = run(engine, nested(65, node("n", "Neg", &["v"])), &[1.0]).unwrap_err();
        assert_eq!(error.message(), "subgraphs nest deeper than the limit of 64");
    });
}

#[test]
fn a_branch_changes_in_place_what_nothing_else_uses() {
    threaded(|engine| {
        let ports = [Port::new("x"), Port::new("y").reuses_input()];
        let take = Operator::new("test", "Take").input(ports[0].clone()).output(ports[1].clone());
        register_fn(engine, take.never_blocks(), |call| {
            call.reuse::<f32>(0, 0)?.map(drop).ok_or(opweave_plugin::Error::invalid("it is shared"))
        });
        let take = || node("b", "test.Take", &["own"]);
        let nodes = [
            node("own", "Neg", &["x"]),
            node("c", "IsNaN", &["x"]),
            branch("if", "c", take(), take()),
        ];
        assert_eq!(run(engine, graph(nodes, "if"), &[1.0]).unwrap(), [-1.0]);
    });
}

#[test]
fn padding_a_scan_with_empty_tensors_takes_no_time() {
    everywhere(|engine| {
        let each = Graph::new().input_of_any_shape("row", DType::F32).output("row", "row");
        let scan = node("n", "Scan", &["lengths", "x"]).opset(8).attr("num_scan_inputs", 1);
        let graph = graph([scan.subgraph("body", each)], "n").constant("lengths", vec![1_i64]);
        let x = Tensor::new::<f32>(&[1, 1 << 40, 0], vec![]).unwrap();
        assert_eq!(engine.predictor(graph).unwrap().run([("x", x.clone())]).unwrap()["y"], x);
    });
}
