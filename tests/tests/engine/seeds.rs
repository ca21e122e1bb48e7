//! Random numbers: different for each run, clone and call, and reproducible from the seed.

use std::collections::HashSet;

use opweave::{Engine, Graph, Node, Predictor, PredictorOptions, RunOptions, Tensor};
use opweave_tests::{threaded, with};

use crate::{graph, register_fn, single, unary, x};

fn register_seed(engine: &Engine) {
    register_fn(engine, unary("Seed"), |call| {
        call.set_output(0, &call.new_value(&[], &[call.seed()])?)
    });
}

fn draw(predictor: &Predictor) -> Vec<u8> {
    predictor.run(x(&[1.0; 64])).unwrap()["y"].bytes().unwrap().into()
}

/// What two runs of a predictor, of two clones and of a clone's clone give.
fn draws(engine: &Engine, graph: &Graph, seed: u64) -> Vec<Vec<u8>> {
    let mut options = PredictorOptions::default();
    options.seed = seed;
    let first = engine.predictor_with(graph.clone(), &options).unwrap();
    let clones = [first.clone(), first.clone()];
    let all = [&first, &clones[0], &clones[1], &clones[0].clone()].map(|it| [draw(it), draw(it)]);
    all.concat()
}

#[test]
fn runs_and_clones_differ_and_follow_from_the_seed() {
    threaded(|engine| {
        register_seed(engine);
        let dropout = |input: &str, node: Node| {
            let graph = graph([node.inputs([input, "", "training"])], "n");
            graph.constant("training", Tensor::scalar(true)).constant("ones", vec![1.0_f32; 64])
        };
        for graph in [
            single("test.Seed", |node| node),
            dropout("x", Node::new("n", "Dropout").attr("seed", 7)),
            dropout("x", Node::new("n", "Dropout")),
            dropout("ones", Node::new("n", "Dropout").attr("seed", 7)),
        ] {
            let [first, again, other] = [0, 0, 1].map(|seed| draws(engine, &graph, seed));
            assert_eq!(first, again);
            assert_eq!(first.iter().chain(&other).collect::<HashSet<_>>().len(), 16);
        }
    });
}

#[test]
fn single_calls_differ() {
    threaded(|engine| {
        register_seed(engine);
        let call = |_| {
            let (node, x) = (Node::new("n", "test.Seed"), Tensor::scalar(0.0_f32));
            engine.call(node, [x], &RunOptions::default()).wait().unwrap()["y"].data().unwrap()[0]
        };
        assert_eq!((0..5).map(call).collect::<HashSet<u64>>().len(), 5);
    });
}

#[test]
fn skipping_a_pass_changes_no_seed() {
    let (send, seeds) = std::sync::mpsc::channel();
    for skipped in [vec![], vec!["all".to_owned()]] {
        let send = send.clone();
        with(
            |config| config.skip_passes = skipped,
            move |engine| {
                register_seed(engine);
                let nodes = [
                    Node::new("folded", "Neg").inputs(["c"]),
                    Node::new("n", "test.Seed").inputs(["folded"]),
                ];
                let graph = graph(nodes, "n").constant("c", vec![1.0_f32]);
                send.send(draw(&engine.predictor(graph).unwrap())).unwrap();
            },
        );
    }
    assert_eq!(seeds.recv().unwrap(), seeds.recv().unwrap());
}
