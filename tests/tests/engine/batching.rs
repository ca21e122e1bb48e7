//! Runs that a batcher joins. An operator that waits at a gate lets a test decide what queues.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use opweave::{
    BatchOptions, Batcher, DType, Dim, Engine, ErrorKind, Graph, Node, PendingAnswer, Priority,
    RunOptions, Tensor,
};
use opweave_plugin::{Call, Error, Operator, Port, ensure};
use opweave_tests::models::{word2vec, words};

use crate::stopping::within;
use crate::{everywhere, register, threaded, x};

/// The test's side of `test.Gate`, which tells of each call, and then waits to be let through.
/// It refuses a negative number.
struct Gate {
    calls: Receiver<Vec<f32>>,
    passes: Sender<()>,
}

impl Gate {
    fn new(engine: &Engine, is_pure: bool) -> Self {
        let ((tell, calls), (passes, wait)) = (mpsc::channel(), mpsc::channel());
        let wait = Arc::new(Mutex::new(wait));
        let gate = Operator::new("test", "Gate").input(Port::new("x")).output(Port::new("y"));
        let gate = if is_pure { gate.pure() } else { gate };
        let kernel = move |call: &Call| {
            let numbers = call.input(0)?.data::<f32>()?;
            _ = tell.send(numbers.to_vec());
            while wait.lock().unwrap().recv_timeout(Duration::from_millis(1))
                == Err(mpsc::RecvTimeoutError::Timeout)
            {
                if call.is_cancelled() {
                    _ = tell.send(vec![]);
                    return Err(Error::invalid("cancelled"));
                }
            }
            ensure!(numbers.iter().all(|&it| it >= 0.0), "one of {numbers:?} is negative");
            call.forward(0, 0)
        };
        register(engine, gate.cpu(move |_| Ok(kernel.clone())));
        Self { calls, passes }
    }

    fn next(&self) -> Vec<f32> {
        self.calls.recv().unwrap()
    }

    /// Lets all calls through from now on, and gives those that have not been seen.
    fn open(self) -> impl Fn() -> Vec<Vec<f32>> {
        let Self { calls, passes } = self;
        drop(passes);
        move || calls.try_iter().collect()
    }
}

fn chain(shape: &[&str], operators: &[&str]) -> Graph {
    let mut graph = Graph::new().input("x", DType::F32, shape.iter().copied());
    for (at, operator) in operators.iter().enumerate() {
        let before = at.checked_sub(1).map_or("x".into(), |before| format!("n{before}"));
        graph = graph.node(Node::new(&format!("n{at}"), operator).inputs([before]));
    }
    graph.output("y", &format!("n{}", operators.len() - 1))
}

fn batcher(engine: &Engine, graph: Graph, max_batch: usize) -> opweave::Result<Batcher> {
    let mut options = BatchOptions::default();
    (options.max_batch, options.concurrency, options.max_queue) = (max_batch, Some(1), 3);
    Batcher::new(engine.predictor(graph)?, &options)
}

/// A batcher whose only place is taken by a run of `[0]`, which waits at the gate.
fn held(engine: &Engine, is_pure: bool, operators: &[&str]) -> (Batcher, Gate, PendingAnswer) {
    let gate = Gate::new(engine, is_pure);
    let batcher = batcher(engine, chain(&["batch"], operators), 4).unwrap();
    let first = start(&batcher, &[0.0]);
    assert_eq!(gate.next(), [0.0]);
    (batcher, gate, first)
}

fn start(batcher: &Batcher, rows: &[f32]) -> PendingAnswer {
    batcher.run_async(x(rows), &RunOptions::default())
}

fn answer(pending: PendingAnswer) -> Vec<f32> {
    pending.wait().unwrap()["y"].data().unwrap().to_vec()
}

#[test]
fn what_has_queued_is_one_batch_and_each_caller_gets_its_own_rows() {
    threaded(|engine| {
        let (batcher, gate, _first) = held(engine, true, &["test.Gate"]);
        let all: [&[f32]; 5] = [&[1.0], &[2.0, 3.0], &[4.0, 5.0], &[6.0], &[7.0; 5]];
        let (pending, calls) = (all.map(|rows| start(&batcher, rows)), gate.open());
        // The last first, so that nobody polls the batches before it.
        pending.into_iter().zip(all).rev().for_each(|(it, rows)| assert_eq!(answer(it), rows));
        assert_eq!(calls(), [vec![1.0, 2.0, 3.0, 6.0], vec![4.0, 5.0], vec![7.0; 5]]);
        let stats = batcher.stats();
        assert_eq!((stats.batches, stats.runs, stats.rows, stats.queued), (4, 6, 12, 0));
    });
}

#[test]
fn batched_answers_equal_single_ones_on_many_threads() {
    everywhere(|engine| {
        let plain = engine.predictor(word2vec()).unwrap();
        let mut options = BatchOptions::default();
        options.max_batch = 8;
        let batcher = Batcher::new(plain.clone(), &options).unwrap();
        let client = |first: u64| {
            let inputs = |seed| words(seed, 1 + seed as usize % 3);
            let start = |seed| (seed, batcher.run_async(inputs(seed), &RunOptions::default()));
            // Every fifth caller leaves.
            for (seed, pending) in
                (first..first + 40).map(start).filter(|it| it.0 % 5 > 0).collect::<Vec<_>>()
            {
                let (found, expected) = (pending.wait().unwrap(), plain.run(inputs(seed)).unwrap());
                let [found, expected] = [&found, &expected].map(|it| &it["probabilities"]);
                assert_eq!(found.shape(), expected.shape());
                let pairs =
                    found.data::<f32>().unwrap().iter().zip(expected.data::<f32>().unwrap());
                pairs.for_each(|(a, b)| assert!((a - b).abs() <= 1e-5 * b, "{seed}: {a} and {b}"));
            }
        };
        thread::scope(|scope| [0, 100, 200].map(|first| scope.spawn(move || client(first))).len());
    });
}

#[test]
fn only_runs_whose_other_sizes_and_other_inputs_are_equal_share_a_batch() {
    threaded(|engine| {
        let gate = Gate::new(engine, true);
        let graph = chain(&["batch", "width"], &["test.Gate"]).input("scale", DType::F32, [1]);
        let graph = graph.node(Node::new("z", "Mul").inputs(["n0", "scale"])).output("z", "z");
        let batcher = batcher(engine, graph, 8).unwrap();
        let start = |(row, scale): (&[f32], f32)| {
            let x = Tensor::new(&[1, row.len()], row.to_vec()).unwrap();
            batcher.run_async([("x", x), ("scale", vec![scale].into())], &RunOptions::default())
        };
        let all: [(&[f32], f32); 5] =
            [(&[0.0], 1.0), (&[1.0], 2.0), (&[2.0, 3.0], 2.0), (&[4.0], 3.0), (&[5.0], 2.0)];
        let (pending, calls) = (all.map(start), gate.open());
        for (pending, (row, scale)) in pending.into_iter().zip(all) {
            let expected: Vec<_> = row.iter().map(|it| it * scale).collect();
            assert_eq!(pending.wait().unwrap()["z"].data::<f32>().unwrap(), expected);
        }
        assert_eq!(calls(), [vec![0.0], vec![1.0, 5.0], vec![2.0, 3.0], vec![4.0]]);
    });
}

#[test]
fn strings_are_joined_with_those_of_about_their_length() {
    threaded(|engine| {
        let gate = Gate::new(engine, true);
        let graph = chain(&["batch"], &["test.Gate"]).input("s", DType::String, ["batch"]);
        let batcher = batcher(engine, graph.output("t", "s"), 8).unwrap();
        let texts = ["", "a", &"b".repeat(100), "cc", &"d".repeat(110)]
            .map(|it| Tensor::from_strings(&[1], &[it]).unwrap());
        let start = |at: usize| {
            batcher.run_async(
                [("x", vec![at as f32].into()), ("s", texts[at].clone())],
                &RunOptions::default(),
            )
        };
        let (pending, calls) = ([0, 1, 2, 3, 4].map(start), gate.open());
        assert_eq!(pending.map(|it| it.wait().unwrap()["t"].clone()), texts);
        assert_eq!(calls(), [vec![0.0], vec![1.0, 3.0], vec![2.0, 4.0]]);
    });
}

#[test]
fn a_bad_run_fails_alone_and_effects_after_the_failure_happen_once() {
    threaded(|engine| {
        let seen = Arc::new(Mutex::new(vec![]));
        let (log, note) = (seen.clone(), Operator::new("test", "Note"));
        let kernel = move |call: &Call| {
            log.lock().unwrap().extend_from_slice(call.input(0)?.data::<f32>()?);
            call.forward(0, 0)
        };
        let note =
            note.input(Port::new("x")).output(Port::new("y")).cpu(move |_| Ok(kernel.clone()));
        engine.register("notes", |plugin| plugin.add(note)).unwrap();
        let (batcher, gate, _first) = held(engine, true, &["test.Gate", "test.Note"]);
        let [a, bad, b, c] = [1.0, -2.0, 3.0, 4.0].map(|row| start(&batcher, &[row]));
        let wrong = batcher.run([("x", Tensor::scalar(1_f32))]).unwrap_err();
        assert_eq!(wrong.message(), "input `x` must be f32 [batch], not f32 []");
        let _calls = gate.open();
        assert_eq!([a, b, c].map(answer), [[1.0], [3.0], [4.0]]);
        assert_eq!(bad.wait().unwrap_err().message(), "one of [-2.0] is negative");
        seen.lock().unwrap().sort_by(f32::total_cmp);
        assert_eq!(*seen.lock().unwrap(), [0.0, 1.0, 3.0, 4.0]);
    });
}

#[test]
fn a_batch_that_has_had_effects_is_not_run_again_and_shows_nobody_anothers_data() {
    threaded(|engine| {
        let (batcher, gate, _first) = held(engine, false, &["test.Gate"]);
        let (pending, calls) = ([17.0, -2.0].map(|row| start(&batcher, &[row])), gate.open());
        for error in pending.map(|it| it.wait().unwrap_err()) {
            assert_eq!((error.kind(), error.node()), (ErrorKind::Unavailable, Some("n0")));
            assert!(
                error.message().contains("effects") && !error.message().contains("17"),
                "{error}"
            );
        }
        assert_eq!(calls(), [[17.0, -2.0]]);
    });
}

#[test]
fn runs_whose_outputs_turn_out_to_have_no_rows_go_alone() {
    threaded(|engine| {
        let (batcher, gate, _first) = held(engine, true, &["test.Gate", "ReduceSum"]);
        let (pending, _calls) = ([1.0, 2.0].map(|row| start(&batcher, &[row])), gate.open());
        assert_eq!(pending.map(answer), [[1.0], [2.0]]);
    });
}

#[test]
fn a_run_leaves_the_queue_when_it_is_dropped_or_late_and_an_urgent_one_goes_first() {
    threaded(|engine| {
        let (batcher, gate, _first) = held(engine, true, &["test.Gate"]);
        let (kept, mut urgent) = (start(&batcher, &[1.0]), RunOptions::default());
        drop(start(&batcher, &[2.0]));
        let late = batcher.run_async(x(&[3.0]), &within(1)).wait().unwrap_err();
        assert_eq!((late.kind(), batcher.stats().queued), (ErrorKind::Deadline, 1));
        urgent.priority = Priority::High;
        let (urgent, calls) = (batcher.run_async(x(&[4.0]), &urgent), gate.open());
        assert_eq!([kept, urgent].map(answer), [[1.0], [4.0]]);
        assert_eq!(calls(), [[4.0], [1.0]]);
    });
}

#[test]
fn a_batch_is_cancelled_only_once_all_of_its_callers_have_left() {
    threaded(|engine| {
        let (batcher, gate, first) = held(engine, true, &["test.Gate"]);
        // Nothing is joined until a run has shown that the output has its rows.
        gate.passes.send(()).unwrap();
        assert_eq!(answer(first), [0.0]);
        let (first, _) = (start(&batcher, &[0.0]), gate.next());
        let [a, b] = [1.0, 2.0].map(|row| start(&batcher, &[row]));
        drop(first);
        let mut calls = [gate.next(), gate.next()];
        calls.sort_by_key(Vec::len);
        assert_eq!(calls, [vec![], vec![1.0, 2.0]]);
        drop(a);
        gate.passes.send(()).unwrap();
        assert_eq!(answer(b), [2.0]);
    });
}

#[test]
fn a_run_is_refused_at_once_if_the_queue_is_full_or_too_long_for_its_deadline() {
    threaded(|engine| {
        let (batcher, _gate, _first) = held(engine, true, &["test.Gate"]);
        let offer = |mut options: RunOptions| {
            options.or_refuse = true;
            batcher.run_async(x(&[1.0]), &options)
        };
        thread::sleep(Duration::from_millis(50)); // which every batch is now known to take
        let error = offer(within(60)).wait().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Overloaded && error.message().contains("deadline"),
            "{error}"
        );
        let _admitted = [(); 3].map(|()| offer(within(600_000)));
        let error = offer(RunOptions::default()).wait().unwrap_err();
        assert_eq!(
            (error.kind(), error.message()),
            (ErrorKind::Overloaded, "the queue is full, with 3 runs")
        );
        let _patient = start(&batcher, &[1.0]);
        assert_eq!(batcher.stats().queued, 4);
    });
}

#[test]
fn brief_runs_of_one_thread_share_a_batch() {
    threaded(|engine| {
        let batcher = batcher(engine, chain(&["batch"], &["Neg"]), 4).unwrap();
        let pending = [1.0, 2.0, 3.0].map(|row| start(&batcher, &[row]));
        assert_eq!(pending.map(answer), [[-1.0], [-2.0], [-3.0]]);
        assert_eq!(batcher.stats().batches, 1);
    });
}

#[test]
fn a_run_from_inside_an_operator_nests() {
    everywhere(|engine| {
        let inner = Arc::new(batcher(engine, chain(&["batch"], &["probe.Identity"]), 4).unwrap());
        let weak = Arc::downgrade(&inner);
        let kernel = move |call: &Call| {
            assert_eq!(answer(start(&weak.upgrade().unwrap(), &[5.0])), [5.0]);
            call.forward(0, 0)
        };
        let outer = Operator::new("test", "Outer").input(Port::new("x")).output(Port::new("y"));
        register(engine, outer.cpu(move |_| Ok(kernel.clone())));
        let outer = batcher(engine, chain(&["batch"], &["test.Outer"]), 4).unwrap();
        assert_eq!(answer(start(&outer, &[1.0])), [1.0]);
    });
}

#[test]
fn a_graph_without_rows_is_refused_by_name() {
    threaded(|engine| {
        let why = |graph| batcher(engine, graph, 2).unwrap_err().to_string();
        let fixed = Graph::new().input("x", DType::F32, [Dim::Fixed(1)]).output("y", "x");
        assert_eq!(
            why(fixed.clone()),
            "the graph cannot be batched: output `y` is f32 [1], which has no rows to divide"
        );
        assert_eq!(answer(start(&batcher(engine, fixed, 1).unwrap(), &[3.0])), [3.0]);
        assert!(why(chain(&["batch"], &["ReduceSum"])).contains("no rows to divide"));
    });
}

#[test]
fn an_output_whose_first_axis_only_happens_to_fit_is_not_divided() {
    threaded(|engine| {
        let why = batcher(engine, chain(&["batch", "n"], &["Transpose"]), 2).unwrap_err();
        assert!(why.message().contains("[n, batch], which does not have the batch"), "{why}");

        let gate = Gate::new(engine, true);
        let graph = chain(&["batch", "n"], &["test.Gate", "Transpose"]);
        let batcher = batcher(engine, graph, 2).unwrap();
        let start = |row: [f32; 2]| {
            let x = Tensor::new(&[1, 2], row.to_vec()).unwrap();
            batcher.run_async([("x", x)], &RunOptions::default())
        };
        let rows = [[1.0, 2.0], [11.0, 12.0], [21.0, 22.0]];
        let (pending, _calls) = (rows.map(start), gate.open());
        assert_eq!(pending.map(answer), rows);
    });
}

#[test]
fn a_run_that_has_left_is_not_part_of_a_second_attempt() {
    threaded(|engine| {
        let (batcher, gate, _first) = held(engine, true, &["test.Gate"]);
        let [left, kept, _other, _bad] = [1.0, 2.0, 3.0, -4.0].map(|row| start(&batcher, &[row]));
        gate.passes.send(()).unwrap();
        assert_eq!(gate.next().len(), 4);
        drop(left);
        let calls = gate.open();
        assert_eq!(answer(kept), [2.0]);
        assert!(!calls().concat().contains(&1.0));
    });
}

#[test]
fn an_error_that_quotes_a_caller_does_not_spoil_the_health() {
    threaded(|engine| {
        let node =
            Node::new("y", "probe.Panic").inputs(["x"]).attr("message", "; clone the predictor");
        let graph = Graph::new().input("x", DType::F32, ["batch"]).node(node).output("y", "y");
        let batcher = batcher(engine, graph, 1).unwrap();
        assert!(batcher.run(x(&[1.0])).is_err() && batcher.check_health().is_ok());
    });
}
