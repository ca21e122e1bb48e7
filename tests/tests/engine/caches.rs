//! What the engine keeps between runs: enough to have no cliff, and less once it is idle.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use opweave::{DType, Engine, Graph, Node, RunOptions, Tensor};
use opweave_plugin::{Attr, Call, Completion, Device, Result, Sharing, StatefulKernel};
use opweave_tests::{threaded, with};

use crate::{graph, register, register_fn, single, unary, x};

#[derive(Default)]
struct Counts {
    made: AtomicUsize,
    freed: AtomicUsize,
}

/// Its calls meet at the barrier, and its states count themselves.
struct Connects(Arc<Counts>, Arc<Barrier>);

struct Connection(Arc<Counts>);

impl Drop for Connection {
    fn drop(&mut self) {
        self.0.freed.fetch_add(1, SeqCst);
    }
}

impl StatefulKernel for Connects {
    type State = Connection;
    const SHARING: Sharing = Sharing::Pooled;

    fn new_state(&self) -> Result<Connection> {
        self.0.made.fetch_add(1, SeqCst);
        Ok(Connection(self.0.clone()))
    }

    fn run(&self, _: &mut Connection, call: &Call) -> Result<()> {
        self.1.wait();
        call.forward(0, 0)
    }
}

fn register_connects(engine: &Engine, meeting: usize) -> Arc<Counts> {
    let (counts, barrier) = (Arc::<Counts>::default(), Arc::new(Barrier::new(meeting)));
    let (operator, own) =
        (unary("Connects").attr(Attr::new::<i64>("to").default(0)), counts.clone());
    register(
        engine,
        operator.stateful(Device::Cpu, move |_| Ok(Connects(own.clone(), barrier.clone()))),
    );
    counts
}

/// Registers `test.Calls`, which calls `test.Connects` with this many different attributes.
fn register_caller(engine: &Engine, callees: i64) {
    register_fn(engine, unary("Calls"), move |call| {
        let x = call.value(0)?;
        for to in 0..callees {
            call.invoke("test.Connects").attr("to", to).input(&x).start()?.wait()?;
        }
        call.forward(0, 0)
    });
}

fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn any_number_of_nodes_keep_the_states_of_their_nested_calls() {
    threaded(|engine| {
        let counts = register_connects(engine, 1);
        register_caller(engine, 1);
        let nodes = (0..200).map(|at| Node::new(&format!("n{at}"), "test.Calls").inputs(["x"]));
        let predictor = engine.predictor(graph(nodes, "n0")).unwrap();
        (0..3).for_each(|_| drop(predictor.run(x(&[])).unwrap()));
        assert_eq!(counts.made.load(SeqCst), 200);
    });
}

#[test]
fn a_node_that_repeats_many_different_calls_comes_to_keep_them_all() {
    threaded(|engine| {
        let counts = register_connects(engine, 1);
        register_caller(engine, 200);
        let predictor = engine.predictor(single("test.Calls", |node| node)).unwrap();
        let made =
            [(); 4].map(|()| predictor.run(x(&[])).map(|_| counts.made.load(SeqCst)).unwrap());
        assert_eq!(made[1], made[3]);
    });
}

#[test]
fn idle_kernels_of_nested_calls_are_freed() {
    with(
        |config| config.custom_op_idle_timeout = Duration::ZERO,
        |engine| {
            let counts = register_connects(engine, 1);
            register_caller(engine, 200);
            let predictor = engine.predictor(single("test.Calls", |node| node)).unwrap();
            (0..3).for_each(|_| drop(predictor.run(x(&[])).unwrap()));
            wait_until(|| counts.made.load(SeqCst) - counts.freed.load(SeqCst) == 65);
        },
    );
}

#[test]
fn single_calls_of_any_size_share_a_state() {
    threaded(|engine| {
        let counts = register_connects(engine, 1);
        for size in 0..5 {
            let (node, x) = (Node::new("n", "test.Connects"), Tensor::from(vec![0_f32; size]));
            assert_eq!(
                engine.call(node, [x.clone()], &RunOptions::default()).wait().unwrap()["y"],
                x
            );
        }
        assert_eq!(counts.made.load(SeqCst), 1);
    });
}

#[test]
fn idle_pooled_states_shrink_to_one() {
    with(
        |config| config.custom_op_idle_timeout = Duration::ZERO,
        |engine| {
            let counts = register_connects(engine, 8);
            let predictor = engine.predictor(single("test.Connects", |node| node)).unwrap();
            let runs = [(); 8].map(|()| predictor.run_async(x(&[]), &RunOptions::default()));
            runs.into_iter().for_each(|run| drop(run.wait().unwrap()));
            wait_until(|| counts.freed.load(SeqCst) == 7);
            assert_eq!(counts.made.load(SeqCst), 8);
        },
    );
}

/// The memory limit has room for a few copies of the weight, but not for one for each node.
#[test]
fn a_weight_that_many_nodes_use_is_packed_once() {
    with(
        |config| config.memory_limit = 4 << 20,
        |engine| {
            let uses: [(&str, &[usize], &[usize], &str); 4] = [
                ("MatMul", &[1, 256], &[256, 256], "Identity"),
                ("Gemm", &[1, 256], &[256, 256], "Transpose"),
                ("Conv", &[1, 64, 3, 3], &[64, 64, 3, 3], "Identity"),
                ("Conv", &[1, 256, 1, 1], &[256, 256, 1, 1], "Identity"),
            ];
            for (operator, input, weight, first) in uses {
                let ones = |shape: &[usize]| {
                    Tensor::new(shape, vec![1_f32; shape.iter().product()]).unwrap()
                };
                let mut graph =
                    Graph::new().input("x", DType::F32, input.to_vec()).constant("w", ones(weight));
                for (w, y) in (0..100).map(|at| (format!("w{at}"), format!("y{at}"))) {
                    let nodes = [
                        Node::new(&w, first).inputs(["w"]),
                        Node::new(&y, operator).inputs(["x", &w]),
                    ];
                    graph = nodes.into_iter().fold(graph, Graph::node).output(&y, &y);
                }
                let outputs = engine.predictor(graph).unwrap().run([("x", ones(input))]).unwrap();
                let sum = input.iter().product::<usize>() as f32;
                let is_right =
                    |y: &Tensor| y.data::<f32>().unwrap().iter().all(|y| (y - sum).abs() < 0.01);
                assert!(outputs.iter().all(|(_, y)| is_right(y)), "{operator}");
            }
        },
    );
}

#[test]
fn nested_calls_that_finish_later_count_as_pending() {
    with(
        |config| config.max_pending = 3,
        |engine| {
            let open = Arc::new(Mutex::new(BTreeMap::<usize, Completion>::new()));
            let (started, ended) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
            let own = open.clone();
            register_fn(engine, unary("Later").finishes_later(), move |call| {
                call.forward(0, 0)?;
                let number = call.input(0)?.data::<f32>()?[0] as usize;
                own.lock().unwrap().insert(number, call.finish_later()?);
                Ok(())
            });
            let (own_started, own_ended) = (started.clone(), ended.clone());
            register_fn(engine, unary("Starts"), move |call| {
                let mut calls = vec![];
                for count in 1..=20 {
                    let x = call.new_value(&[], &[count as f32])?;
                    calls.push(call.invoke("test.Later").input(&x).start()?);
                    own_started.store(count, SeqCst);
                    assert!(count <= own_ended.load(SeqCst) + 3, "{count} calls are open");
                }
                calls.into_iter().try_for_each(|call| call.wait().map(drop))?;
                call.forward(0, 0)
            });
            let predictor = engine.predictor(single("test.Starts", |node| node)).unwrap();
            let run = predictor.run_async(x(&[]), &RunOptions::default());
            for done in 0..20 {
                wait_until(|| {
                    started.load(SeqCst) >= (done + 3).min(20)
                        && open.lock().unwrap().contains_key(&(done + 1))
                });
                ended.fetch_add(1, SeqCst);
                let completion = open.lock().unwrap().remove(&(done + 1)).unwrap();
                completion.finish(|_| Ok(()));
            }
            run.wait().unwrap();
        },
    );
}
