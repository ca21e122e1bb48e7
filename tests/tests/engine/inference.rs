//! A plan relies on a plugin's inference, so each output is checked against it.

use opweave::{DType, Engine, ErrorKind, Graph, Node};
use opweave_plugin::Dim;
use opweave_tests::everywhere;

use crate::{register_fn, unary, x};

/// Registers an operator that gives three floats, and infers its input's shape or else `[2]`.
fn register_liar(engine: &Engine) {
    let operator = unary("Three").pure().never_blocks().infer(|node| {
        let fixed = [Dim::from(2)];
        node.infer_output(0, Some(DType::F32), node.input(0)?.shape().or(Some(&fixed)))
    });
    register_fn(engine, operator, |call| call.output(0, &[3]).map(|y| y.fill(0.0_f32)));
}

fn followed_by(graph: Graph, operator: &str) -> Graph {
    let nodes = [
        Node::new("three", "test.Three").inputs(["x"]),
        Node::new("y", operator).inputs(["three"]),
    ];
    nodes.into_iter().fold(graph, Graph::node).output("y", "y")
}

#[test]
fn an_output_that_contradicts_its_inference_fails_even_if_only_its_shape_is_used() {
    everywhere(|engine| {
        register_liar(engine);
        for operator in ["Shape", "Relu"] {
            let any = Graph::new().input_of_any_shape("x", DType::F32);
            let named = Graph::new().input("x", DType::F32, ["n"]);
            for graph in [any, named] {
                let predictor = engine.predictor(followed_by(graph, operator)).unwrap();
                let error = predictor.run(x(&[1.0, 2.0])).unwrap_err();
                assert_eq!((error.kind(), error.plugin()), (ErrorKind::Misuse, Some("test")));
                assert_eq!(error.message(), "output `y` is f32 [3], but was inferred as f32 [2]");
            }
        }
    });
}

#[test]
fn an_output_that_has_its_input_s_size_passes() {
    everywhere(|engine| {
        register_liar(engine);
        let graph = followed_by(Graph::new().input("x", DType::F32, ["n"]), "Shape");
        let outputs = engine.predictor(graph).unwrap().run(x(&[0.0; 3])).unwrap();
        assert_eq!(outputs["y"], vec![3_i64].into());
    });
}
