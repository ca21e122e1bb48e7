//! Graphs with many parallel branches, which share a few operations.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier};

use opweave::{Graph, Node};
use opweave_plugin::{Error, Operator};
use opweave_tests::{everywhere, with};

use crate::{graph, register_fn, run, unary};

const BRANCHES: usize = 101;

/// Sums branches of two nodes, of which the first has the operator that `first` names.
fn branches(first: impl Fn(usize) -> &'static str) -> Graph {
    let branch = |at| {
        let (start, end) = (format!("start{at}"), format!("end{at}"));
        [Node::new(&start, first(at)).inputs(["x"]), Node::new(&end, "test.Count").inputs([start])]
    };
    let sum = Node::new("sum", "Sum").inputs((0..BRANCHES).map(|at| format!("end{at}")));
    graph((0..BRANCHES).flat_map(branch).chain([sum]), "sum")
}

fn on_compute_pool(name: &str) -> Operator {
    unary(name).never_blocks()
}

fn counter(engine: &opweave::Engine) -> Arc<AtomicUsize> {
    let calls = Arc::<AtomicUsize>::default();
    let count = calls.clone();
    register_fn(engine, on_compute_pool("Count"), move |call| {
        count.fetch_add(1, Relaxed);
        call.forward(0, 0)
    });
    calls
}

#[test]
fn each_branch_runs_once_and_a_failure_skips_only_its_own() {
    everywhere(|engine| {
        let calls = counter(engine);
        register_fn(engine, on_compute_pool("Fail"), |_| Err(Error::invalid("no")));
        assert_eq!(run(engine, branches(|_| "test.Count"), &[2.0]).unwrap(), [202.0]);
        assert_eq!(calls.swap(0, Relaxed), 2 * BRANCHES);
        let failing = branches(|at| if at % 50 == 7 { "test.Fail" } else { "test.Count" });
        assert_eq!(run(engine, failing, &[2.0]).unwrap_err().node(), Some("start7"));
        assert_eq!(calls.load(Relaxed), 2 * (BRANCHES - 2));
    });
}

#[test]
fn neighbouring_branches_overlap_in_one_operation_for_each_thread() {
    with(
        |config| config.cpu_threads = 3,
        |engine| {
            counter(engine);
            let (barrier, pending) = (Arc::new(Barrier::new(3)), Arc::<AtomicUsize>::default());
            let (scheduler, seen) = (engine.clone(), pending.clone());
            register_fn(engine, on_compute_pool("Meet"), move |call| {
                seen.fetch_max(scheduler.scheduler().stats().pending, Relaxed);
                barrier.wait();
                call.forward(0, 0)
            });
            let meeting = branches(|at| if at < 3 { "test.Meet" } else { "test.Count" });
            assert_eq!(run(engine, meeting, &[1.0]).unwrap(), [101.0]);
            assert_eq!(pending.load(Relaxed), 3 + 1);
        },
    );
}
