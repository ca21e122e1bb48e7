//! Deadlines: they stop long kernels, and name the node that was running.

use std::time::{Duration, Instant};

use opweave::{DType, ErrorKind, Graph, Node, RunOptions, Tensor};
use opweave_tests::everywhere;

use crate::{graph, register_fn, unary, x};

pub(crate) fn within(milliseconds: u64) -> RunOptions {
    let mut options = RunOptions::default();
    options.deadline = Some(Instant::now() + Duration::from_millis(milliseconds));
    options
}

/// Each of these would take minutes, and so outlast the test's own limit.
#[test]
fn long_kernels_stop_at_their_deadline() {
    everywhere(|engine| {
        let pool = Node::new("n", "MaxPool").attr("kernel_shape", [1000, 1000]);
        let cases: [(Node, &[&[usize]]); 3] = [
            (Node::new("n", "MatMul"), &[&[14_000, 14_000], &[14_000, 14_000]]),
            (Node::new("n", "Conv"), &[&[1, 8, 1200, 1200], &[16, 8, 200, 200]]),
            (pool, &[&[1, 1, 2000, 2000]]),
        ];
        for (node, shapes) in cases {
            let names = &["a", "b"][..shapes.len()];
            let graph =
                names.iter().fold(Graph::new(), |it, name| it.input_of_any_shape(name, DType::F32));
            let predictor =
                engine.predictor(graph.node(node.inputs(names.to_vec())).output("y", "n"));
            let zeros =
                |shape: &&[usize]| Tensor::new(shape, vec![0_f32; shape.iter().product()]).unwrap();
            let inputs: Vec<_> = names.iter().zip(shapes.iter().map(zeros)).collect();
            let error = predictor.unwrap().run_with(inputs, &within(100)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Deadline);
            _ = engine.scheduler().idle().wait();
        }
    });
}

/// The graph and its inputs are small, so the calling thread runs it.
#[test]
fn long_kernels_stop_at_their_deadline_behind_small_inputs() {
    everywhere(|engine| {
        let graph = (Graph::new().input("side", DType::I64, [2]))
            .node(Node::new("square", "ConstantOfShape").inputs(["side"]))
            .node(Node::new("image", "Unsqueeze").inputs(["square", "axes"]))
            .constant("axes", vec![0_i64, 1])
            .node(Node::new("y", "MaxPool").inputs(["image"]).attr("kernel_shape", [1000, 1000]));
        let predictor = engine.predictor(graph.output("y", "y")).unwrap();
        let error = predictor.run_with([("side", Tensor::from(vec![2000_i64; 2]))], &within(300));
        assert_eq!(error.unwrap_err().kind(), ErrorKind::Deadline);
    });
}

#[test]
fn a_missed_deadline_names_the_node_that_was_running() {
    everywhere(|engine| {
        register_fn(engine, unary("Stay"), |call| {
            while call.time_left() != Some(Duration::ZERO) {
                std::thread::sleep(Duration::from_millis(1));
            }
            call.forward(0, 0)
        });
        let nodes =
            [("quick", "Neg", "x"), ("slow", "test.Stay", "quick"), ("never", "Neg", "slow")];
        let nodes = nodes.map(|(name, operator, input)| Node::new(name, operator).inputs([input]));
        let predictor = engine.predictor(graph(nodes, "never")).unwrap();
        let blocking = predictor.run_with(x(&[1.0]), &within(500));
        for result in [blocking, predictor.run_async(x(&[1.0]), &within(500)).wait()] {
            let error = result.unwrap_err();
            assert_eq!((error.kind(), error.node()), (ErrorKind::Deadline, Some("slow")));
        }
    });
}
