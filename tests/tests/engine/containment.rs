//! Libraries that fail or panic in each of their callbacks, and what they leave on the engine's threads.

use std::path::Path;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};
use std::{fs, thread};

use opweave::{Config, DType, Engine, ErrorKind, Graph, Node, Result, RunOptions, Tensor};
use opweave_tests::{compile, everywhere, load, plugin, threaded, with};
use tempfile::tempdir;

use crate::{register_fn, run, single, unary, x};

/// A new engine like `engine`, with a plugin and its options.
fn fresh(config: &Config, library: &Path, options: &[(&str, &str)]) -> Result<Engine> {
    let engine = Engine::new(config.clone())?;
    // SAFETY: the fixtures keep the rules of the ABI.
    unsafe { engine.load_plugin_with(library, options)? };
    Ok(engine)
}

/// Runs the plugin's `Tour`, and then a built-in, which must work whatever became of the first.
fn tour(engine: Result<Engine>, domain: &str) -> Result<Vec<f32>> {
    let engine = engine?;
    let result = run(&engine, single(&format!("{domain}.Tour"), |node| node), &[1.0]);
    assert_eq!(run(&engine, single("Neg", |node| node), &[1.0]).unwrap(), [-1.0]);
    result
}

#[test]
fn a_c_plugins_failure_in_any_callback_keeps_its_kind_and_text() {
    everywhere(|engine| {
        let folder = tempdir().unwrap();
        let library = compile("failing", folder.path().join("failing.so"), &[]);
        let fail_in = |place| tour(fresh(engine.config(), &library, &[("fail", place)]), "failing");
        for place in ["init", "infer", "create", "state_new", "run", "chunk"] {
            let error = fail_in(place).unwrap_err();
            assert!(
                error.kind() == ErrorKind::Overloaded && error.message().ends_with(place),
                "{error}"
            );
        }
        // These have no caller, so they are only logged.
        for place in ["notify", "state_free", "destroy", "shutdown"] {
            assert_eq!(fail_in(place).unwrap(), [1.0]);
        }
    });
}

#[test]
fn sixteen_calls_that_fail_at_once_each_give_their_own_text() {
    // A call and its nested one may each take a thread.
    with(
        |config| config.custom_op_threads = 32,
        |engine| {
            let (folder, barrier) = (tempdir().unwrap(), Arc::new(Barrier::new(16)));
            load(engine, &compile("failing", folder.path().join("failing.so"), &[])).unwrap();
            register_fn(engine, unary("Meet"), move |call| {
                barrier.wait();
                call.forward(0, 0)
            });
            let graph = Graph::new().input_of_any_shape("x", DType::String).output("y", "n");
            let predictor =
                engine.predictor(graph.node(Node::new("n", "failing.Tour").inputs(["x"]))).unwrap();
            let texts: Vec<_> = (0..16).map(|number| format!("failure {number}")).collect();
            let start = |text| {
                let inputs = [("x", Tensor::from_strings(&[], &[text]).unwrap())];
                predictor.run_async(inputs, &RunOptions::default())
            };
            let runs: Vec<_> = texts.iter().map(start).collect();
            assert!(
                runs.into_iter().map(|run| run.wait().unwrap_err().message().to_owned()).eq(texts)
            );
        },
    );
}

#[test]
fn a_rust_plugins_panic_in_any_callback_is_contained() {
    everywhere(|engine| {
        let folder = tempdir().unwrap();
        let panic_in = |place| {
            let journal = folder.path().join(place);
            let options = [("panic", place), ("journal", journal.to_str().unwrap())];
            let result = tour(fresh(engine.config(), &plugin("unruly"), &options), "unruly");
            assert!(fs::read_to_string(&journal).unwrap().lines().any(|line| line == place));
            result
        };
        for place in ["set-up", "infer", "create", "new-state", "run", "chunk", "completion"] {
            let error = panic_in(place).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Panic);
            assert!(error.message().ends_with(&format!(": in {place}")), "{error}");
        }
        for place in ["drop-state", "drop-kernel", "shutdown"] {
            assert_eq!(panic_in(place).unwrap(), [1.0]);
        }
    });
}

#[test]
fn a_panic_on_cancellation_harms_neither_the_canceller_nor_the_worker() {
    threaded(|engine| {
        let folder = tempdir().unwrap();
        let (journal, mut config) = (folder.path().join("journal"), engine.config().clone());
        config.custom_op_threads = 1;
        let options = [("panic", "cancel"), ("journal", journal.to_str().unwrap())];
        let engine = fresh(&config, &plugin("unruly"), &options).unwrap();
        let predictor = engine.predictor(single("unruly.Tour", |node| node)).unwrap();
        let mut options = RunOptions::default();
        options.deadline = Some(Instant::now() + Duration::from_secs(3600));
        let waiting = predictor.run_async(x(&[]), &options);
        until(|| count(&journal, "run") == 1);
        drop(waiting);
        predictor.run(x(&[])).unwrap();
        assert_eq!(count(&journal, "cancel"), 1);
    });
}

fn count(journal: &Path, place: &str) -> usize {
    fs::read_to_string(journal).unwrap().lines().filter(|&line| line == place).count()
}

fn until(condition: impl Fn() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn thread_local_destructors_run_when_workers_retire_and_when_the_engine_goes() {
    threaded(|engine| {
        for idle_timeout in [Duration::from_millis(1), Duration::from_secs(3600)] {
            let folder = tempdir().unwrap();
            let (journal, mut config) = (folder.path().join("journal"), engine.config().clone());
            config.custom_op_idle_timeout = idle_timeout;
            let options = [("journal", journal.to_str().unwrap())];
            let engine = fresh(&config, &plugin("unruly"), &options).unwrap();
            run(&engine, single("unruly.Tour", |node| node), &[]).unwrap();
            if idle_timeout < Duration::from_secs(1) {
                until(|| count(&journal, "drop-thread-local") == 1);
            }
            drop(engine);
            for place in ["drop-thread-local", "drop-state", "drop-kernel", "shutdown"] {
                assert_eq!(count(&journal, place), 1, "{place}");
            }
        }
    });
}
