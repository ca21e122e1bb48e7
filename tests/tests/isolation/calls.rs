//! What crosses to a worker and back.

use std::fs;

use opweave::{DType, ErrorKind, Graph, LoadOptions, Node, RunOptions, Tensor};
use opweave_tests::{built, compile, load, threaded};

use crate::{assert_fails, isolated, kill, plain, run, single, start, until};

#[test]
fn tensors_of_every_kind_and_size_come_back_equal() {
    isolated(
        |_| (),
        |engine| {
            let words = Tensor::from_strings(&[3], &[&b"warp"[..], b"", b"\xff\0"]).unwrap();
            let map = Tensor::map(words.clone(), vec![1_f32, 2.0, 3.0].into()).unwrap();
            let large: Vec<_> = (0..3_000_000).collect();
            for tensor in [
                Tensor::scalar(true),
                Tensor::new::<f32>(&[2, 0], vec![]).unwrap(),
                Tensor::from_bytes(DType::U4, &[2], &[7, 15]).unwrap(),
                Tensor::sequence(vec![words.clone(); 2]).unwrap(),
                Tensor::sequence(vec![map.clone()]).unwrap(),
                Tensor::from(large),
                Tensor::none(),
                words,
                map,
            ] {
                let echo = engine.call(
                    Node::new("n", "rogue.Echo"),
                    [tensor.clone()],
                    &RunOptions::default(),
                );
                assert_eq!(echo.wait().unwrap()["y"], tensor);
            }
        },
    );
}

#[test]
fn a_mutated_input_reaches_later_nodes_and_a_constant_outlives_a_restart() {
    isolated(
        |_| (),
        |engine| {
            let graph = Graph::new()
                .input("x", DType::F32, [1])
                .constant("three", Tensor::from(vec![3_f32]))
                .node(Node::new("twice", "Add").inputs(["x", "x"]))
                .node(Node::new("negate", "rogue.Negate").inputs(["twice"]))
                .node(Node::new("scale", "rogue.Scale").inputs(["twice", "three"]));
            let predictor = engine.predictor(graph.output("y", "scale")).unwrap();
            assert_eq!(run(&predictor, 1.0).unwrap(), -6.0);
            run(&plain(engine, "rogue.Chain"), -1.0).unwrap_err();
            assert_eq!(run(&predictor, 2.0).unwrap(), -12.0);
        },
    );
}

#[test]
fn the_shared_memory_that_carried_weights_is_given_back() {
    isolated(
        |_| (),
        |engine| {
            let graph = Graph::new()
                .input("x", DType::F32, [1])
                .constant("weights", Tensor::from(vec![3_f32; 1 << 20]))
                .node(Node::new("scale", "rogue.Scale").inputs(["x", "weights"]));
            let predictor = engine.predictor(graph.output("y", "scale")).unwrap();
            assert_eq!(run(&predictor, 2.0).unwrap(), 6.0);
            let pid = run(&plain(engine, "rogue.Pid"), 0.0).unwrap();
            let size = |file: fs::DirEntry| fs::metadata(file.path()).map_or(0, |it| it.len());
            let is_lane = |file: &fs::DirEntry| {
                fs::read_link(file.path()).is_ok_and(|it| it.to_string_lossy().contains("lane"))
            };
            let lanes =
                || fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().filter(is_lane);
            until(|| (1..1 << 20).contains(&lanes().map(size).sum::<u64>()));
        },
    );
}

#[test]
fn a_worker_cannot_change_an_input_or_a_delivered_output() {
    isolated(
        |_| (),
        |engine| {
            let (vandal, x) = (plain(engine, "rogue.Vandal"), Tensor::from(vec![5_f32]));
            let outputs = [(); 3].map(|()| vandal.run([("x", x.clone())]).unwrap());
            for tensor in outputs.iter().map(|outputs| &outputs["y"]).chain([&x]) {
                assert_eq!(tensor.data::<f32>().unwrap(), [5.0]);
            }
        },
    );
}

#[test]
fn deep_nesting_at_a_cap_of_one_takes_one_thread_in_the_worker_too() {
    isolated(
        |config| config.custom_op_threads = 1,
        |engine| {
            let pid = run(&plain(engine, "rogue.Pid"), 0.0).unwrap();
            let threads = || fs::read_dir(format!("/proc/{pid}/task")).unwrap().count();
            let chain = plain(engine, "rogue.Chain");
            let before = threads();
            assert_eq!(run(&chain, 250.0).unwrap(), 0.0);
            assert_eq!(threads(), before);
            assert_fails(run(&chain, 300.0), ErrorKind::Unsupported, "nested more than 256 deep");
        },
    );
}

#[test]
fn a_cancellation_reaches_the_worker_and_spares_it() {
    isolated(
        |config| config.custom_op_threads = 1,
        |engine| {
            for operator in ["probe.Sleep", "probe.SleepAsync"] {
                let sleep = single(engine, operator, |node| node.attr("ms", 86_400_000));
                let pending = start(&sleep, 0.0);
                until(|| !engine.scheduler().snapshot().running.is_empty());
                pending.canceller().cancel();
                assert_fails(pending.wait(), ErrorKind::Cancelled, "cancelled");
                until(|| engine.scheduler().stats().pending == 0);
            }
            assert_eq!(engine.scheduler().stats().worker_restarts, 0);
        },
    );
}

#[test]
fn a_thousand_calls_finish_later_on_one_thread() {
    isolated(
        |config| config.custom_op_threads = 1,
        |engine| {
            let sleep = single(engine, "probe.SleepAsync", |node| node.attr("ms", 86_400_000));
            let runs: Vec<_> = (0..1000).map(|_| start(&sleep, 0.0)).collect();
            until(|| {
                engine
                    .scheduler()
                    .snapshot()
                    .running
                    .iter()
                    .filter(|it| it.thread.is_none())
                    .count()
                    == 1000
            });
            drop(runs);
            until(|| engine.scheduler().stats().pending == 0);
            assert_eq!(engine.scheduler().stats().worker_restarts, 0);
        },
    );
}

#[test]
fn a_restart_runs_the_code_that_was_loaded_whatever_has_become_of_its_file() {
    isolated(
        |_| (),
        |engine| {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("plugin.so");
            fs::copy(built("libcontract.so"), folder.path().join("other.so")).unwrap();
            load(engine, &compile("versioned", path.clone(), &["-DVERSION=1"])).unwrap();
            let version = plain(engine, "versioned.Version");
            fs::rename(folder.path().join("other.so"), &path).unwrap();
            let maps_it = |pid: &u32| {
                let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
                maps.contains(path.to_str().unwrap())
            };
            kill(crate::processes::children().into_iter().find(maps_it).unwrap(), libc::SIGKILL);
            until(|| engine.scheduler().stats().worker_restarts == 1);
            assert_eq!(run(&version, 0.0).unwrap(), 1.0);
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 1, "a copy is left");
        },
    );
}

#[test]
fn isolation_that_cannot_be_had_is_refused() {
    threaded(|engine| {
        let mut how = LoadOptions::default();
        how.isolated = Some(true);
        // SAFETY: our own plugin.
        let load = |engine: &opweave::Engine| unsafe {
            engine.load_plugin_as(built("libopweave_probe.so"), &how)
        };
        assert_fails(load(engine), ErrorKind::InvalidInput, "already loaded, without isolation");
        for (program, words) in [
            ("/nowhere", "`/nowhere` cannot be started"),
            ("false", "`false` did not answer (the plugin's worker process exited with status 1)"),
        ] {
            let mut config = engine.config().clone();
            config.custom_op_worker = Some(program.into());
            assert_fails(
                load(&opweave::Engine::new(config).unwrap()),
                ErrorKind::Unavailable,
                words,
            );
        }
    });
}
