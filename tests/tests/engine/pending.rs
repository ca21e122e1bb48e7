//! Async runs, their cancellation and deadlines, and streams of them.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use opweave::{Engine, Error, ErrorKind, Node, PendingRun, Predictor, Result, RunOptions, Tensors};
use opweave_tests::{everywhere, threaded, with};

use crate::state::counter;
use crate::stopping::within;
use crate::{graph, register_fn, run, single, unary, x};

/// An executor that polls only when woken, so that a lost wake-up hangs.
fn block_on<F: Future + Send + 'static>(future: F) -> F::Output {
    struct Signal(mpsc::Sender<()>);

    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            _ = self.0.send(());
        }
    }

    let ((wake, woken), mut future) = (mpsc::channel(), pin!(future));
    let waker = Waker::from(Arc::new(Signal(wake)));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => woken.recv().unwrap(),
        }
    }
}

fn start(predictor: &Predictor, input: f32) -> PendingRun {
    predictor.run_async(x(&[input]), &RunOptions::default())
}

fn y(outputs: Result<Tensors>) -> Result<f32, ErrorKind> {
    outputs.map(|outputs| outputs["y"].data().unwrap()[0]).map_err(|error| error.kind())
}

/// Holds each call of its predictor until it is let go.
struct Gate {
    predictor: Predictor,
    /// Dropping what arrives lets that call go.
    arrivals: mpsc::Receiver<mpsc::Sender<()>>,
    /// What each call then read in its input, and whether it was cancelled.
    reports: mpsc::Receiver<(f32, bool)>,
}

fn gate(engine: &Engine) -> Gate {
    let ((arrive, arrivals), (report, reports)) = (mpsc::channel(), mpsc::channel());
    register_fn(engine, unary("Gate"), move |call| {
        let (hold, held) = mpsc::channel();
        arrive.send(hold)?;
        _ = held.recv();
        _ = report.send((call.input(0)?.data::<f32>()?[0], call.is_cancelled()));
        call.forward(0, 0)
    });
    let nodes =
        [Node::new("gate", "test.Gate").inputs(["x"]), Node::new("n", "Neg").inputs(["gate"])];
    Gate { predictor: engine.predictor(graph(nodes, "n")).unwrap(), arrivals, reports }
}

#[test]
fn async_runs_use_ordered_state_in_the_order_of_their_starts() {
    everywhere(|engine| {
        let predictor = counter(engine);
        let [a, b, c, d] = [0.0, 1.0, 0.0, 0.0].map(|input| start(&predictor, input));
        drop(predictor);
        assert_eq!(y(d.wait()), Ok(4.0));
        let results = block_on(async { [c.await, b.await, a.await].map(y) });
        assert_eq!(results, [Ok(3.0), Err(ErrorKind::InvalidInput), Ok(1.0)]);
    });
}

#[test]
fn wrong_inputs_are_the_result_of_an_async_run() {
    everywhere(|engine| {
        let predictor = engine.predictor(single("Neg", |node| node)).unwrap();
        let error = block_on(predictor.run_async(Tensors::default(), &RunOptions::default()));
        assert!(error.unwrap_err().message().contains("`x` (f32 of any shape) is missing"));
    });
}

#[test]
fn one_thread_keeps_sixteen_runs_going() {
    threaded(|engine| {
        let Gate { predictor, arrivals, .. } = gate(engine);
        let runs: Vec<_> = (0..16_u8).map(|tag| start(&predictor, tag.into())).collect();
        drop(arrivals.iter().take(16).collect::<Vec<_>>());
        assert!(
            runs.into_iter().map(block_on).map(y).eq((0..16_u8).map(|tag| Ok(-f32::from(tag))))
        );
    });
}

#[test]
fn a_cancelled_or_dropped_run_keeps_its_inputs_and_leaves_others_alone() {
    threaded(|engine| {
        let Gate { predictor, arrivals, reports } = gate(engine);
        let arrive = |tag| (start(&predictor, tag), arrivals.recv().unwrap());
        let [(cancelled, a), (dropped, b), (other, c)] = [1.0, 2.0, 3.0].map(arrive);
        let canceller = cancelled.canceller();
        let waiter = std::thread::spawn(|| block_on(cancelled));
        canceller.cancel();
        assert_eq!(y(waiter.join().unwrap()), Err(ErrorKind::Cancelled), "while its body runs");
        drop(dropped);
        // Would take over the inputs' memory if it had been freed.
        let _others: Vec<_> = (0..100).map(|_| x(&[9.0])).collect();
        for (hold, expected) in [(a, (1.0, true)), (b, (2.0, true)), (c, (3.0, false))] {
            drop(hold);
            assert_eq!(reports.recv().unwrap(), expected);
        }
        engine.scheduler().idle().wait().unwrap();
        other.canceller().cancel();
        assert_eq!(y(other.wait()), Ok(-3.0), "it had ended before it was cancelled");
    });
}

#[test]
fn a_deadline_ends_a_future_and_cancels_a_run_that_nobody_polls() {
    threaded(|engine| {
        let predictor = waiter(engine);
        let patient = predictor.run_async(x(&[1.0]), &within(3_000_000));
        let [polled, unpolled] = [30, 10].map(|ms| predictor.run_async(x(&[1.0]), &within(ms)));
        assert_eq!(y(block_on(polled)), Err(ErrorKind::Deadline));
        drop(patient);
        engine.scheduler().idle().wait().unwrap();
        assert_eq!(y(unpolled.wait()), Err(ErrorKind::Deadline));
    });
}

#[test]
fn a_full_engine_makes_a_run_wait_without_blocking_or_refuses_it() {
    with(
        |config| config.max_pending = 1,
        |engine| {
            let Gate { predictor, arrivals, .. } = gate(engine);
            let (first, hold) = (start(&predictor, 1.0), arrivals.recv().unwrap());
            let (waiting, cancelled) = (start(&predictor, 2.0), start(&predictor, 3.0));
            let mut refusing = RunOptions::default();
            refusing.or_refuse = true;
            assert_eq!(y(predictor.run_with(x(&[4.0]), &refusing)), Err(ErrorKind::Overloaded));
            for (options, kind) in
                [(refusing, ErrorKind::Overloaded), (within(10), ErrorKind::Deadline)]
            {
                assert_eq!(y(block_on(predictor.run_async(x(&[4.0]), &options))), Err(kind));
            }
            cancelled.canceller().cancel();
            assert_eq!(y(cancelled.wait()), Err(ErrorKind::Cancelled));

            let waiter = std::thread::spawn(|| block_on(waiting));
            drop(hold);
            drop(arrivals.recv());
            assert_eq!([first.wait(), waiter.join().unwrap()].map(y), [Ok(-1.0), Ok(-2.0)]);
        },
    );
}

#[test]
fn an_operator_waits_for_runs_that_it_started_and_for_no_others() {
    everywhere(|engine| {
        let inner =
            Arc::new(engine.predictor(single("probe.Nest", |node| node.attr("depth", 2))).unwrap());
        let (weak, outer) =
            (Arc::downgrade(&inner), Arc::new(Mutex::new(vec![start(&inner, 0.0)])));
        register_fn(engine, unary("Outer"), move |call| {
            let inner = weak.upgrade().unwrap();
            let [a, b, polled, _dropped] = [1.0, 2.0, 3.0, 4.0].map(|input| start(&inner, input));
            assert_eq!([b.wait(), a.wait()].map(y), [Ok(4.0), Ok(3.0)]);
            let foreign = outer.lock().unwrap().pop().unwrap();
            assert_eq!([block_on(polled), foreign.wait()].map(y), [Err(ErrorKind::Misuse); 2]);
            assert_eq!(streamed(&inner, numbers(5), 2), [2.0, 3.0, 4.0, 5.0, 6.0].map(Ok));
            call.forward(0, 0)
        });
        run(engine, single("test.Outer", |node| node), &[]).unwrap();
    });
}

fn numbers(count: u8) -> impl Iterator<Item = Result<Tensors>> {
    (0..count).map(|number| Ok(x(&[number.into()]).into()))
}

/// The first results of a stream.
fn streamed(
    predictor: &Predictor,
    batches: impl Iterator<Item = Result<Tensors>>,
    clones: usize,
) -> Vec<Result<f32, ErrorKind>> {
    let results = predictor.stream(batches, clones).unwrap();
    results.take(12).map(|result| y(result.map(|(_, outputs)| outputs))).collect()
}

#[test]
fn a_stream_runs_as_many_batches_as_clones_and_keeps_their_order() {
    threaded(|engine| {
        static RUNNING: AtomicUsize = AtomicUsize::new(0);
        let barrier = Arc::new(Barrier::new(3));
        register_fn(engine, unary("Meet"), move |call| {
            assert!(RUNNING.fetch_add(1, SeqCst) < 3);
            barrier.wait();
            // Of each three, the last ends first.
            let number = call.input(0)?.data::<f32>()?[0] as u64;
            std::thread::sleep(Duration::from_millis(4 - 2 * (number % 3)));
            RUNNING.fetch_sub(1, SeqCst);
            call.forward(0, 0)
        });
        let predictor = engine.predictor(single("test.Meet", |node| node)).unwrap();
        assert!(
            streamed(&predictor, numbers(12), 3).into_iter().eq((0..12_u8).map(|n| Ok(n.into())))
        );
    });
}

#[test]
fn a_streams_error_follows_the_earlier_results_and_never_becomes_the_end() {
    everywhere(|engine| {
        let negate = engine.predictor(single("Neg", |node| node)).unwrap();
        let broken = numbers(2).chain([Err(Error::new(ErrorKind::Unavailable, "gone"))]);
        let results = streamed(&negate, broken.chain(numbers(9)), 4);
        assert_eq!(results[..2], [Ok(-0.0), Ok(-1.0)]);
        assert_eq!(results[2..], [Err(ErrorKind::Unavailable); 10]);

        let counter = counter(engine);
        let results = streamed(&counter, numbers(9), 1);
        assert_eq!(
            results[..3],
            [Ok(1.0), Err(ErrorKind::InvalidInput), Err(ErrorKind::InvalidInput)]
        );
        assert_eq!(y(counter.run(x(&[0.0]))), Ok(3.0), "nothing ran after the failure");
        let refusal = counter.stream(numbers(1), 2).err().unwrap();
        assert!(refusal.message().starts_with("node `n` has ordered state"), "{refusal}");
    });
}

#[test]
fn a_stream_is_woken_though_its_source_parks_the_thread() {
    threaded(|engine| {
        let Gate { predictor, arrivals, .. } = gate(engine);
        // Lets the first run end, and uses up the wake-up that this gives the thread.
        let source = numbers(1).chain(std::iter::from_fn(|| {
            drop(arrivals.recv());
            engine.scheduler().idle().wait().unwrap();
            std::thread::park_timeout(Duration::ZERO);
            None
        }));
        assert_eq!(streamed(&predictor, source, 2), [Ok(-0.0)]);
    });
}

#[test]
fn a_stream_of_one_clone_gives_each_result_before_it_reads_on() {
    everywhere(|engine| {
        let (predictor, (ask, asked)) =
            (engine.predictor(single("Neg", |node| node)).unwrap(), mpsc::channel());
        let mut answers = predictor.stream(asked, 1).unwrap();
        for (question, answer) in numbers(3).zip([-0.0, -1.0, -2.0]) {
            ask.send(question).unwrap();
            assert_eq!(y(answers.next().unwrap().map(|(_, outputs)| outputs)), Ok(answer));
        }
    });
}

/// `test.Wait` returns its input once it is told to stop.
fn waiter(engine: &Engine) -> Predictor {
    register_fn(engine, unary("Wait"), |call| {
        let (tell, told) = mpsc::channel();
        call.on_cancel(move || tell.send(()).unwrap());
        told.recv()?;
        call.forward(0, 0)
    });
    engine.predictor(single("test.Wait", |node| node)).unwrap()
}

#[test]
fn a_nested_runs_deadline_reaches_an_operator_on_the_waiters_own_thread() {
    with(
        |config| config.custom_op_threads = 1,
        |engine| {
            let inner = Arc::new(waiter(engine));
            let weak = Arc::downgrade(&inner);
            register_fn(engine, unary("Outer"), move |call| {
                let inner = weak.upgrade().unwrap();
                let results = [
                    inner.run_with(x(&[1.0]), &within(50)),
                    inner.run_async(x(&[1.0]), &within(50)).wait(),
                ];
                assert_eq!(results.map(y), [Err(ErrorKind::Deadline); 2]);
                call.forward(0, 0)
            });
            run(engine, single("test.Outer", |node| node), &[]).unwrap();
        },
    );
}

#[test]
fn completing_a_call_does_not_wait_for_its_cancellation_callback() {
    threaded(|engine| {
        let ((hand_over, handed), (enter, entered)) = (mpsc::channel(), mpsc::channel());
        let lock = Arc::new(Mutex::new(()));
        let callbacks_lock = lock.clone();
        register_fn(engine, unary("Later").finishes_later(), move |call| {
            let (lock, enter) = (callbacks_lock.clone(), enter.clone());
            call.on_cancel(move || {
                enter.send(()).unwrap();
                drop(lock.lock());
            });
            hand_over.send(call.finish_later()?).unwrap();
            Ok(())
        });
        let run = start(&engine.predictor(single("test.Later", |node| node)).unwrap(), 1.0);
        let (completion, canceller, held) = (handed.recv().unwrap(), run.canceller(), lock.lock());
        while engine.scheduler().snapshot().running.iter().any(|running| running.thread.is_some()) {
            std::thread::yield_now(); // until the kernel has returned
        }
        let cancelling = std::thread::spawn(move || canceller.cancel());
        entered.recv().unwrap();
        completion.finish(|call| call.forward(0, 0));
        drop(held);
        cancelling.join().unwrap();
        assert_eq!(y(run.wait()), Err(ErrorKind::Cancelled));
    });
}
