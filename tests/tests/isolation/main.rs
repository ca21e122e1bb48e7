//! Plugins that crash, hang or are slow.

mod calls;
mod crashes;
mod limits;
mod processes;
mod timeouts;

use std::thread;
use std::time::Duration;

use opweave::{Config, DType, Engine, ErrorKind, Graph, Node, PendingRun, Predictor, Result};
use opweave::{RunOptions, Tensor};
use opweave_tests::{built, isolate, load, with};

/// Runs a test with the plugins probe and rogue, each in its worker.
fn isolated(configure: impl FnOnce(&mut Config), test: fn(&Engine)) {
    let configure = |config: &mut Config| {
        isolate(config);
        configure(config);
    };
    with(configure, move |engine| {
        load(engine, &built("librogue.so")).unwrap();
        test(engine);
    });
}

/// A predictor from `x` to `y` through one node, whose name is `n`.
fn single(engine: &Engine, operator: &str, configure: impl FnOnce(Node) -> Node) -> Predictor {
    let node = configure(Node::new("n", operator).inputs(["x"]));
    let graph = Graph::new().input_of_any_shape("x", DType::F32).node(node);
    engine.predictor(graph.output("y", "n")).unwrap()
}

fn plain(engine: &Engine, operator: &str) -> Predictor {
    single(engine, operator, |node| node)
}

fn start(predictor: &Predictor, x: f32) -> PendingRun {
    predictor.run_async([("x", Tensor::from(vec![x]))], &RunOptions::default())
}

fn run(predictor: &Predictor, x: f32) -> Result<f32> {
    Ok(predictor.run([("x", Tensor::from(vec![x]))])?["y"].data()?[0])
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_millis(1));
    }
}

fn kill(pid: u32, signal: i32) {
    // SAFETY: it takes plain numbers. Each test signals only processes that it has started.
    unsafe { libc::kill(pid as i32, signal) };
}
