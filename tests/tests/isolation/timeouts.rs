//! `CUSTOM_OP_TIMEOUT_MS`, and calls that ignore a cancellation.

use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use opweave::{Config, Engine, EngineType, ErrorKind, RunOptions, Tensor};
use opweave_plugin::{Call, Operator, Port};
use opweave_tests::{isolate, with};

use crate::{assert_fails, isolated, kill, plain, run, single, start, until};

const LATE: &str = "node `n` (probe.Sleep, from plugin `probe`): it ran past CUSTOM_OP_TIMEOUT_MS";

fn impatient(config: &mut Config) {
    config.custom_op_timeout = Duration::from_millis(300);
}

#[test]
fn a_call_that_times_out_is_cancelled_and_fails_its_run() {
    fn test(engine: &Engine) {
        let sleep = |operator, ms: i64| single(engine, operator, |node| node.attr("ms", ms));
        assert_fails(run(&sleep("probe.Sleep", 86_400_000), 1.0), ErrorKind::Deadline, LATE);
        let pending = start(&sleep("probe.SleepAsync", 86_400_000), 1.0);
        assert_fails(pending.wait(), ErrorKind::Deadline, "CUSTOM_OP_TIMEOUT_MS (300 ms)");
        until(|| engine.scheduler().stats().pending == 0);
        assert_eq!(run(&sleep("probe.Sleep", 1), 1.0).unwrap(), 1.0);
        assert_eq!(engine.scheduler().stats().worker_restarts, 0);
    }
    with(impatient, test);
    isolated(impatient, test);
}

#[test]
fn the_time_out_of_an_isolated_call_stops_its_nested_calls() {
    let configure = |config: &mut Config| {
        impatient(config);
        config.custom_op_threads = 1;
    };
    isolated(configure, |engine| {
        assert_fails(
            run(&plain(engine, "rogue.Flood"), 1000.0),
            ErrorKind::Deadline,
            "rogue.Flood",
        );
        until(|| engine.scheduler().stats().pending == 0);
        assert_eq!(engine.scheduler().stats().worker_restarts, 0);
    });
}

#[test]
fn in_naive_mode_a_late_call_fails_when_it_returns() {
    let naive = |config: &mut Config| {
        (config.engine_type, config.custom_op_timeout) =
            (EngineType::Naive, Duration::from_millis(1));
    };
    with(naive, |engine| {
        let sleep = single(engine, "probe.Sleep", |node| node.attr("ms", 5));
        assert_fails(run(&sleep, 1.0), ErrorKind::Deadline, LATE);
    });
}

#[test]
fn the_caller_returns_while_a_call_in_this_process_is_still_stuck() {
    with(impatient, |engine| {
        let gate = Arc::new(Barrier::new(2));
        let inside = gate.clone();
        let stuck = Operator::new("test", "Stuck").input(Port::new("x")).output(Port::new("y"));
        let stuck = stuck.never_blocks().cpu(move |_| {
            let inside = inside.clone();
            Ok(move |call: &Call| {
                assert!(call.time_left().is_some_and(|left| left.as_millis() <= 300));
                inside.wait();
                call.forward(0, 0)
            })
        });
        engine.register("test", |plugin| plugin.add(stuck)).unwrap();
        assert_fails(run(&plain(engine, "test.Stuck"), 1.0), ErrorKind::Deadline, "test.Stuck");
        gate.wait();
    });
}

#[test]
fn a_worker_that_ignores_the_time_out_is_killed() {
    fn test(engine: &Engine) {
        let (hang, words) =
            (plain(engine, "probe.Hang"), "(300 ms), so the plugin's worker process was killed");
        assert_fails(run(&hang, -1.0), ErrorKind::Deadline, words);
        assert_eq!(run(&hang, 1.0).unwrap(), 1.0);
        assert_fails(run(&plain(engine, "rogue.Never"), 1.0), ErrorKind::Deadline, words);
        let pid = plain(engine, "rogue.Pid");
        kill(run(&pid, 0.0).unwrap() as u32, libc::SIGSTOP);
        until(|| run(&pid, 0.0).is_err());
        assert_eq!(engine.scheduler().stats().worker_restarts, 3);
    }
    isolated(impatient, test);
    isolated(
        |config| {
            impatient(config);
            config.engine_type = EngineType::Naive;
        },
        test,
    );
}

#[test]
fn without_a_time_out_a_hung_call_gives_its_thread_back_after_its_runs_deadline() {
    with(isolate, |engine| {
        let (hang, mut options) = (plain(engine, "probe.Hang"), RunOptions::default());
        options.deadline = Some(Instant::now() + Duration::from_millis(500));
        let result = hang.run_with([("x", Tensor::from(vec![-1_f32]))], &options);
        assert_fails(result, ErrorKind::Deadline, "the run's deadline passed");
        until(|| engine.scheduler().stats().pending == 0);
        assert_eq!(run(&hang, 1.0).unwrap(), 1.0);
    });
}
