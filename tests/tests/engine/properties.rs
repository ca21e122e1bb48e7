//! The planner goes by what operators declare, so a plugin is planned as well as a built-in.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use opweave::{DType, Engine, Graph, Node, Predictor, Tensor};
use opweave_plugin::{Call, Operator, Port};
use opweave_tests::threaded;

use crate::{graph, register_fn, unary, x};

fn forward(call: &Call) -> opweave_plugin::Result<()> {
    call.forward(0, 0)
}

fn nodes(predictor: &Predictor) -> Vec<&str> {
    predictor.placement().map(|(name, _)| name).collect()
}

fn plan_on_a_constant(engine: &Engine, operator: &str, len: usize) -> Predictor {
    let nodes = ["used", "unused"].map(|name| Node::new(name, operator).inputs(["c"]));
    engine.predictor(graph(nodes, "used").constant("c", vec![0_u8; len])).unwrap()
}

#[test]
fn a_random_operator_is_removed_but_not_folded() {
    threaded(|engine| {
        register_fn(engine, unary("Random").random().never_blocks(), forward);
        assert_eq!(nodes(&plan_on_a_constant(engine, "test.Random", 1)), ["used"]);
    });
}

#[test]
fn a_costly_operator_is_folded_only_on_small_constants() {
    threaded(|engine| {
        let like_input =
            |node: &opweave_plugin::Node| node.infer_output(0, None, node.input(0)?.shape());
        let declare = |name| unary(name).pure().never_blocks().infer(like_input);
        register_fn(engine, declare("Cheap"), forward);
        register_fn(engine, declare("Costly").costly(), forward);
        for (operator, len, left) in
            [("Cheap", 1 << 20, 0), ("Costly", 9, 0), ("Costly", 1 << 20, 1)]
        {
            let predictor = plan_on_a_constant(engine, &format!("test.{operator}"), len);
            assert_eq!(nodes(&predictor).len(), left, "{operator} of {len}");
        }
    });
}

#[test]
fn an_elementwise_operator_keeps_the_channels_last() {
    threaded(|engine| {
        let like_input = |node: &opweave_plugin::Node| {
            node.infer_output(0, Some(DType::F32), node.input(0)?.shape())
        };
        let declare = |name| unary(name).pure().never_blocks().infer(like_input);
        register_fn(engine, declare("Each").elementwise(), forward);
        register_fn(engine, declare("Whole"), forward);
        let mut random = opweave_tests::models::Random::new(1);
        let (x, w) = (random.tensor(&[1, 8, 9], 0.0, 1.0), random.tensor(&[8, 8, 3], 0.0, 1.0));
        let [each, whole] = ["test.Each", "test.Whole"].map(|operator| {
            let graph = (Graph::new().input("x", DType::F32, [1, 8, 9]).constant("w", w.clone()))
                .node(Node::new("first", "Conv").inputs(["x", "w"]))
                .node(Node::new("between", operator).inputs(["first"]))
                .node(Node::new("y", "Conv").inputs(["between", "w"]));
            let predictor = engine.predictor(graph.output("y", "y")).unwrap();
            (nodes(&predictor).len(), predictor.run([("x", x.clone())]).unwrap()["y"].clone())
        });
        assert_eq!([each.0, whole.0], [5, 7]);
        assert_eq!(each.1, whole.1);
    });
}

#[test]
fn sizes_are_followed_through_an_operator_that_copies() {
    threaded(|engine| {
        for (name, port, left) in
            [("Copies", Port::new("x").copied(), 0), ("Opaque", Port::new("x"), 2)]
        {
            let operator = Operator::new("test", name).input(port).output(Port::new("y"));
            register_fn(engine, operator.pure().never_blocks(), |call| {
                call.set_output(0, &call.value(0)?.view(1, &[1])?)
            });
            let graph = (Graph::new().input("x", DType::F32, ["n".into(), opweave::Dim::from(3)]))
                .node(Node::new("shape", "Shape").inputs(["x"]))
                .node(Node::new("width", &format!("test.{name}")).inputs(["shape"]));
            let predictor = engine.predictor(graph.output("y", "width")).unwrap();
            assert_eq!(nodes(&predictor).len(), left);
            let outputs = predictor.run([("x", Tensor::new(&[2, 3], vec![0_f32; 6]).unwrap())]);
            assert_eq!(outputs.unwrap()["y"], vec![3_i64].into());
        }
    });
}

#[test]
fn tiny_predictable_branches_are_one_operation() {
    threaded(|engine| {
        let like_input =
            |node: &opweave_plugin::Node| node.infer_output(0, None, node.input(0)?.shape());
        let declare = |name| unary(name).pure().never_blocks().infer(like_input);
        let (watched, most_pending) = (Arc::new(engine.clone()), Arc::new(AtomicUsize::new(0)));
        let (weak, most) = (Arc::downgrade(&watched), most_pending.clone());
        let count = move |call: &Call| {
            most.fetch_max(weak.upgrade().unwrap().scheduler().stats().pending, Relaxed);
            forward(call)
        };
        register_fn(engine, declare("Known").predictable(), count.clone());
        register_fn(engine, declare("Unknown"), count);
        let operations = ["test.Known", "test.Unknown"].map(|operator| {
            let start =
                Graph::new().input("x", DType::F32, [1]).node(Node::new("t", "Neg").inputs(["x"]));
            let branch = |graph: Graph, name| {
                graph.node(Node::new(name, operator).inputs(["t"])).output(name, name)
            };
            let predictor = engine.predictor(["a", "b"].into_iter().fold(start, branch)).unwrap();
            predictor.run(x(&[1.0])).unwrap();
            most_pending.swap(0, Relaxed)
        });
        assert!(matches!(operations, [1, 2 | 3]), "{operations:?}");
    });
}
