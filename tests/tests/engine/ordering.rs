//! Ordered state when runs wait for room, or are stopped halfway.

use std::pin::Pin;
use std::sync::{Arc, Barrier};
use std::task::{Context, Wake, Waker};

use opweave::{Canceller, Engine, ErrorKind, Node, PendingRun, Predictor, RunOptions};
use opweave_tests::{threaded, with};

use crate::state::counter;
use crate::{graph, register_fn, unary, x};

/// Counts in `first` and in `last`. Between them, a run of the input 5 meets the barrier twice.
fn gated_counters(engine: &Engine, counts_first: bool) -> (Predictor, Arc<Barrier>) {
    counter(engine);
    let barrier = Arc::new(Barrier::new(2));
    let gate = barrier.clone();
    register_fn(engine, unary("Gate").input(opweave_plugin::Port::new("after")), move |call| {
        if call.input(0)?.data::<f32>()? == [5.0] {
            gate.wait();
            gate.wait();
        }
        call.forward(0, 0)
    });
    let nodes = [
        Node::new("first", if counts_first { "test.Count" } else { "Identity" }).inputs(["x"]),
        Node::new("gate", "test.Gate").inputs(["x", "first"]),
        Node::new("last", "test.Count").inputs(["gate"]),
    ];
    (engine.predictor(graph(nodes, "last").output("first", "first")).unwrap(), barrier)
}

fn count(run: PendingRun) -> f32 {
    run.wait().unwrap()["y"].data().unwrap()[0]
}

#[test]
fn runs_that_wait_for_room_keep_the_order_of_the_calls() {
    with(
        |config| config.max_pending = 1,
        |engine| {
            for ends_with_a_blocking_run in [false, true] {
                let engine = Engine::new(engine.config().clone()).unwrap();
                let (predictor, barrier) = gated_counters(&engine, false);
                let start = |input| predictor.run_async(x(&[input]), &RunOptions::default());
                let held = start(5.0);
                barrier.wait();
                let [second, dropped, third, fourth] = [0.0; 4].map(start);
                drop(dropped);
                barrier.wait();
                if ends_with_a_blocking_run {
                    assert_eq!(
                        predictor.run(x(&[0.0])).unwrap()["y"].data::<f32>().unwrap(),
                        [5.0]
                    );
                }
                assert_eq!([fourth, third, second, held].map(count), [4.0, 3.0, 2.0, 1.0]);
            }
        },
    );
}

#[test]
fn a_run_that_is_cancelled_just_as_it_finds_room_ends() {
    /// A poll drops the last poll's waker after it has looked whether the run was stopped.
    struct CancelsWhenDropped(Canceller);

    impl Wake for CancelsWhenDropped {
        fn wake(self: Arc<Self>) {}
    }

    impl Drop for CancelsWhenDropped {
        fn drop(&mut self) {
            self.0.cancel();
        }
    }

    with(
        |config| config.max_pending = 1,
        |engine| {
            let (predictor, barrier) = gated_counters(engine, false);
            let start = |input| predictor.run_async(x(&[input]), &RunOptions::default());
            let held = start(5.0);
            barrier.wait();
            let mut next = start(0.0);
            let waker = Waker::from(Arc::new(CancelsWhenDropped(next.canceller())));
            assert!(Pin::new(&mut next).poll(&mut Context::from_waker(&waker)).is_pending());
            drop(waker);
            barrier.wait();
            assert_eq!(count(held), 1.0);
            if let Err(error) = next.wait() {
                assert_eq!(error.kind(), ErrorKind::Cancelled);
            }
            assert!(count(start(0.0)) >= 2.0);
        },
    );
}

#[test]
fn a_run_that_is_stopped_between_two_states_fails_later_runs_of_that_clone() {
    threaded(|engine| {
        let (predictor, barrier) = gated_counters(engine, true);
        let start = |input| predictor.run_async(x(&[input]), &RunOptions::default());
        let (stopped, next) = (start(5.0), start(0.0));
        barrier.wait();
        stopped.canceller().cancel();
        barrier.wait();
        for run in [next, start(0.0)] {
            let error = run.wait().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Misuse);
            assert!(error.message().contains("states disagree; clone the predictor"), "{error}");
        }
        let outputs = predictor.clone().run(x(&[0.0])).unwrap();
        assert_eq!(outputs["first"], outputs["y"]);
    });
}

#[test]
fn a_run_that_is_stopped_before_any_state_leaves_them_in_step() {
    threaded(|engine| {
        let (predictor, _) = gated_counters(engine, true);
        let mut late = RunOptions::default();
        late.deadline = Some(std::time::Instant::now());
        assert_eq!(predictor.run_with(x(&[0.0]), &late).unwrap_err().kind(), ErrorKind::Deadline);
        assert_eq!(count(predictor.run_async(x(&[0.0]), &RunOptions::default())), 1.0);
    });
}
