//! `CUSTOM_OP_LIMITS`, and the pool's fairness between operators.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use opweave::{Config, Engine, EngineType};
use opweave_plugin::{Call, Operator, Port, Result};
use opweave_tests::{isolate, with};

use crate::{plain, run, single, start, until};

fn limited(limits: &'static str) -> impl Fn(&mut Config) {
    move |config| config.set("CUSTOM_OP_LIMITS", limits).unwrap()
}

fn unary(name: &str) -> Operator {
    Operator::new("test", name).input(Port::new("x")).output(Port::new("y").view())
}

fn register(
    engine: &Engine,
    operator: Operator,
    kernel: impl Fn(&Call) -> Result<()> + Clone + Send + Sync + 'static,
) {
    let operator = operator.cpu(move |_| Ok(kernel.clone()));
    engine.register("test", |plugin| plugin.add(operator)).unwrap();
}

/// Calls an operator `count` times at once, and returns the last answer.
fn fan_out(call: &Call, operator: &str, count: usize) -> Result<()> {
    let x = call.value(0)?;
    let calls = (0..count).map(|_| call.invoke(operator).input(&x).start());
    let answers = calls.collect::<Result<Vec<_>>>()?.into_iter().map(|call| call.wait());
    call.set_output(0, &answers.collect::<Result<Vec<_>>>()?[count - 1][0])
}

#[test]
fn a_thousand_waiting_sleeps_hold_two_threads_and_delay_no_other_operator() {
    fn test(engine: &Engine) {
        let sleep = single(engine, "probe.Sleep", |node| node.attr("ms", 86_400_000));
        let runs: Vec<_> = (0..1000).map(|_| start(&sleep, 0.0)).collect();
        until(|| engine.scheduler().snapshot().running.len() == 2);
        let (stats, snapshot) = (engine.scheduler().stats(), engine.scheduler().snapshot());
        assert_eq!((stats.peak_custom_op_threads, stats.held_back_by_limits), (2, 998));
        assert!(
            snapshot.to_string().contains(r#""n" waits for the limit on "probe.Sleep""#),
            "{snapshot}"
        );
        assert_eq!(run(&plain(engine, "probe.Identity"), 7.0).unwrap(), 7.0);
        drop(runs);
        until(|| engine.scheduler().stats().pending == 0);
        assert!(!engine.scheduler().stats().waited_for_limits.is_zero());
    }
    with(limited("probe.Sleep=2"), test);
    with(
        |config| {
            limited("PROBE=1,probe.Sleep=2")(config);
            isolate(config);
        },
        test,
    );
}

#[test]
fn a_call_that_finishes_later_keeps_its_permit() {
    with(limited("probe=3"), |engine| {
        let sleep = single(engine, "probe.SleepAsync", |node| node.attr("ms", 86_400_000));
        let mut runs: Vec<_> = (0..10).map(|_| start(&sleep, 0.0)).collect();
        let open = || {
            engine.scheduler().snapshot().running.iter().filter(|it| it.thread.is_none()).count()
        };
        for waiting in [7, 6] {
            until(|| open() == 3 && engine.scheduler().stats().held_back_by_limits == waiting);
            drop(runs.remove(0));
        }
    });
}

#[test]
fn a_limit_holds_for_direct_and_nested_calls_in_every_mode() {
    for (engine_type, cap) in
        [(EngineType::Threaded, 16), (EngineType::Threaded, 3), (EngineType::Naive, 1)]
    {
        let configure = |config: &mut Config| {
            (config.engine_type, config.custom_op_threads) = (engine_type, cap);
            limited("test.Scarce=2")(config);
        };
        with(configure, |engine| {
            let inside = Arc::new(AtomicUsize::new(0));
            register(engine, unary("Scarce").never_blocks(), move |call| {
                let others = inside.fetch_add(1, SeqCst);
                thread::sleep(Duration::from_micros(100));
                inside.fetch_sub(1, SeqCst);
                assert!(others < 2, "the limit is exceeded");
                call.forward(0, 0)
            });
            register(engine, unary("Fan"), |call| fan_out(call, "test.Scarce", 5));
            let predictors = ["test.Scarce", "test.Fan"].map(|operator| plain(engine, operator));
            thread::scope(|scope| {
                for predictor in predictors.iter().cycle().take(8) {
                    scope.spawn(|| {
                        (0..30).for_each(|_| assert_eq!(run(predictor, 1.0).unwrap(), 1.0))
                    });
                }
            });
        });
    }
}

#[test]
fn limited_operators_call_each_other_and_themselves() {
    for cap in [1, 2, 16] {
        let configure = |config: &mut Config| {
            config.custom_op_threads = cap;
            limited("test.Ping=1,test.Pong=1,probe.Nest=1")(config);
        };
        with(configure, |engine| {
            for (name, other) in [("Ping", "test.Pong"), ("Pong", "test.Ping")] {
                register(engine, unary(name), move |call| {
                    let depth = call.input(0)?.data::<f32>()?[0];
                    if depth == 0.0 {
                        return call.forward(0, 0);
                    }
                    let next = call.new_value(&[1], &[depth - 1.0])?;
                    let [first, second] = [(); 2].map(|()| call.invoke(other).input(&next).start());
                    first?.wait()?;
                    call.set_output(0, &second?.wait()?[0])
                });
            }
            let nest = single(engine, "probe.Nest", |node| node.attr("depth", 20));
            let all = [
                (plain(engine, "test.Ping"), 0_f32),
                (plain(engine, "test.Pong"), 0.0),
                (nest, 23.0),
            ];
            let runs: Vec<_> =
                all.iter().cycle().take(60).map(|(it, y)| (start(it, 3.0), y)).collect();
            for (run, &y) in runs {
                assert_eq!(run.wait().unwrap()["y"], vec![y].into());
            }
        });
    }
}

#[test]
fn with_no_setting_another_operator_gets_the_first_thread_that_is_free() {
    with(
        |_| (),
        |engine| {
            let (release, released) = mpsc::channel::<()>();
            let released = Arc::new(Mutex::new(released));
            register(engine, unary("Slow"), move |call| {
                _ = released.lock().unwrap().recv();
                call.forward(0, 0)
            });
            // The slow calls come after a quick one, which must not hide them.
            let graph = opweave::Graph::new()
                .input("x", opweave::DType::F32, [1])
                .node(opweave::Node::new("quick", "probe.Identity").inputs(["x"]))
                .node(opweave::Node::new("slow", "test.Slow").inputs(["quick"]));
            let slow = engine.predictor(graph.output("y", "slow")).unwrap();
            let mut runs = vec![];
            for count in 1..=48 {
                runs.push(start(&slow, 0.0));
                if count <= 16 {
                    until(|| {
                        engine
                            .scheduler()
                            .snapshot()
                            .running
                            .iter()
                            .filter(|it| it.name == "slow")
                            .count()
                            == count
                    });
                }
            }
            let other = start(&single(engine, "probe.Nest", |node| node.attr("depth", 0)), 5.0);
            release.send(()).unwrap();
            assert_eq!(other.wait().unwrap()["y"], vec![5_f32].into());
            drop(release);
            runs.into_iter().for_each(|run| drop(run.wait().unwrap()));
        },
    );
}
