//! Who fails when a worker ends.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use opweave::{Engine, EngineType, ErrorKind, Graph, Node, PendingRun, RunOptions, Tensor};
use opweave_tests::{built, isolate, with};

use crate::{assert_fails, isolated, kill, plain, run, single, until};

#[test]
fn a_crash_names_its_cause_node_and_plugin_and_the_next_run_works() {
    fn test(engine: &Engine) {
        for (how, cause) in [("segv", "SIGSEGV"), ("abort", "SIGABRT"), ("exit", "status 3")] {
            let crash = single(engine, "probe.Crash", |node| node.attr("how", how));
            let error = run(&crash, -1.0).unwrap_err();
            assert_eq!((error.node(), error.plugin()), (Some("n"), Some("probe")));
            assert_fails(Err::<(), _>(error), ErrorKind::Crashed, cause);
            assert_eq!(run(&crash, 2.0).unwrap(), 2.0);
        }
        let snapshot = engine.scheduler().snapshot();
        assert!(snapshot.to_string().contains("worker restarts so far: 3"), "{snapshot}");
    }
    isolated(|_| (), test);
    isolated(|config| config.engine_type = EngineType::Naive, test);
}

#[test]
fn of_the_calls_in_flight_the_pure_ones_are_tried_again() {
    isolated(
        |_| (),
        |engine| {
            let file = tempfile::NamedTempFile::new().unwrap();
            let meet = |operator: &str, lines: f32| -> PendingRun {
                let path = Tensor::from_strings(&[], &[file.path().to_str().unwrap()]).unwrap();
                engine.call(
                    Node::new(operator, &format!("rogue.{operator}")),
                    [vec![lines].into(), path],
                    &RunOptions::default(),
                )
            };
            // Only a second attempt writes the fifth line, so none of these can end before the crash.
            let [pure, later, impure] = ["Meet", "LaterMeet", "ImpureMeet"].map(|it| meet(it, 5.0));
            assert_fails(meet("Meet", -4.0).wait(), ErrorKind::Crashed, "SIGABRT");
            for innocent in [pure, later] {
                assert_eq!(innocent.wait().unwrap()["y"], vec![5_f32].into());
            }
            assert_fails(impure.wait(), ErrorKind::Crashed, "(SIGABRT) with 4 calls in flight");
            // The guilty call runs a third time if its spare had served another.
            assert!(matches!(fs::read(file.path()).unwrap().len(), 7 | 8));
        },
    );
}

#[test]
fn calls_that_were_to_finish_later_share_their_spare() {
    isolated(
        |_| (),
        |engine| {
            let (pid, later) = (plain(engine, "rogue.Pid"), plain(engine, "rogue.LaterPid"));
            let first = run(&pid, 0.0).unwrap();
            let runs: Vec<_> = (0..200).map(|_| crate::start(&later, first)).collect();
            until(|| {
                engine
                    .scheduler()
                    .snapshot()
                    .running
                    .iter()
                    .filter(|it| it.thread.is_none())
                    .count()
                    == 200
            });
            kill(first as u32, libc::SIGKILL);
            let pids = runs
                .into_iter()
                .map(|run| run.wait().unwrap()["y"].data::<f32>().unwrap()[0] as u32);
            assert!(pids.collect::<HashSet<_>>().len() < 50);
        },
    );
}

#[test]
fn a_spare_that_an_earlier_turn_has_damaged_fails_no_innocent_call() {
    isolated(
        |_| (),
        |engine| {
            let (pid, once) = (plain(engine, "rogue.Pid"), plain(engine, "rogue.Once"));
            let first = run(&pid, 0.0).unwrap();
            let runs: Vec<_> = (0..8).map(|_| crate::start(&once, first)).collect();
            until(|| engine.scheduler().snapshot().running.len() == 8);
            kill(first as u32, libc::SIGKILL);
            runs.into_iter().for_each(|run| drop(run.wait().unwrap()));
        },
    );
}

#[test]
fn a_crash_deep_in_nested_calls_is_not_repeated_at_each_level() {
    isolated(
        |config| config.custom_op_threads = 1,
        |engine| {
            let chain = plain(engine, "rogue.Chain");
            assert_fails(run(&chain, -40.0), ErrorKind::Crashed, "SIGABRT");
            assert_eq!(engine.scheduler().stats().worker_restarts, 1);
            assert_eq!(run(&chain, 40.0).unwrap(), 0.0);
        },
    );
}

#[test]
fn lost_ordered_state_is_an_error_until_the_predictor_is_cloned() {
    isolated(
        |_| (),
        |engine| {
            let count = plain(engine, "rogue.Count");
            let unused = count.clone();
            assert_eq!([0.0; 2].map(|x| run(&count, x).unwrap()), [1.0, 2.0]);
            run(&plain(engine, "rogue.Chain"), -1.0).unwrap_err();
            for _ in 0..2 {
                assert_fails(run(&count, 0.0), ErrorKind::Crashed, "ordered state was lost");
            }
            assert_eq!([unused, count.clone()].map(|it| run(&it, 0.0).unwrap()), [1.0, 1.0]);
        },
    );
}

#[test]
fn a_crash_in_loading_planning_or_restarting_is_an_error() {
    with(isolate, |engine| {
        let folder = tempfile::tempdir().unwrap();
        let trigger = folder.path().join("trigger");
        let options = [("set-up", trigger.to_str().unwrap())];
        // SAFETY: it is isolated.
        let load = || unsafe { engine.load_plugin_with(built("librogue.so"), &options) };
        fs::write(&trigger, "").unwrap();
        assert_fails(
            load(),
            ErrorKind::Crashed,
            "while loading: the plugin's worker process crashed",
        );
        fs::remove_file(&trigger).unwrap();
        load().unwrap();

        let chain = plain(engine, "rogue.Chain");
        let graph = Graph::new().input("x", opweave::DType::F32, [1]).output("y", "n");
        let planned = engine.predictor(graph.node(Node::new("n", "rogue.BadStart").inputs(["x"])));
        assert_fails(planned, ErrorKind::Crashed, "node `n` (rogue.BadStart");

        fs::write(&trigger, "").unwrap();
        (0..3).for_each(|_| assert_fails(run(&chain, 1.0), ErrorKind::Crashed, "while loading"));
        fs::remove_file(&trigger).unwrap();
        assert_eq!(run(&chain, 1.0).unwrap(), 0.0);
    });
}

#[test]
fn a_worker_past_its_memory_limit_is_killed() {
    isolated(
        |config| config.custom_op_memory_limit = 48 << 20,
        |engine| {
            let hoard = plain(engine, "rogue.Hoard");
            assert_fails(
                run(&hoard, -1.0),
                ErrorKind::OutOfMemory,
                "CUSTOM_OP_MEMORY_LIMIT (48MiB)",
            );
            assert_eq!(run(&hoard, 1.0).unwrap(), 1.0);
        },
    );
}

/// Calls an operator that returns its input from four threads, until `meanwhile` has ended. Returns
/// how many calls failed. No answer may be wrong.
fn under_load(engine: &Engine, operator: &str, meanwhile: impl FnOnce()) -> usize {
    let (predictor, is_over) = (plain(engine, operator), AtomicBool::new(false));
    let call = |number: usize| {
        let x = Tensor::from(vec![number as f32; 1 + number % 7 * 5000]);
        let result = predictor.run([("x", x.clone())]);
        result
            .map(|outputs| assert_eq!(outputs["y"], x))
            .map_err(|it| assert_eq!(it.kind(), ErrorKind::Crashed, "{it}"))
    };
    thread::scope(|scope| {
        let calls =
            || (0..).take_while(|_| !is_over.load(Relaxed)).filter(|&it| call(it).is_err()).count();
        let callers = [(); 4].map(|()| scope.spawn(calls));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(meanwhile));
        is_over.store(true, Relaxed);
        outcome.unwrap();
        callers.into_iter().map(|caller| caller.join().unwrap()).sum()
    })
}

#[test]
fn scribbling_over_all_shared_memory_fails_only_the_scribbler() {
    isolated(
        |_| (),
        |engine| {
            let scribble = plain(engine, "rogue.Scribble");
            let failures = under_load(engine, "rogue.Scribble", || {
                for seed in 1..=30 {
                    assert_fails(
                        run(&scribble, -seed as f32),
                        ErrorKind::Crashed,
                        "worker process",
                    );
                }
            });
            assert_eq!(failures, 0);
        },
    );
}

#[test]
fn kills_at_random_moments_give_only_errors() {
    isolated(
        |_| (),
        |engine| {
            let pid = plain(engine, "rogue.Pid");
            let failures = under_load(engine, "rogue.Echo", || {
                for round in 1..=60 {
                    let pid = (0..).find_map(|_| run(&pid, 0.0).ok()).unwrap();
                    thread::sleep(Duration::from_micros(round * 7919 % 3000));
                    kill(pid as u32, libc::SIGKILL);
                    until(|| engine.scheduler().stats().worker_restarts == round);
                }
            });
            assert!(failures > 0);
            assert!(run(&pid, 0.0).is_ok());
        },
    );
}
