//! Repeated runs, which are replayed as CUDA graphs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use opweave::{
    DType, Device, Engine, ErrorKind, Graph, Node, Predictor, RunOptions, Tensor, Tensors,
};
use opweave_plugin::{Call, DevicePtr, Port};
use opweave_tests::models::transformers::{TOKENS, encoder, sentences};

use crate::operators::{add, ends, unary};
use crate::spy::{Spy, meddle};
use crate::{GPU, alone, assert_close, graph, keeping, predictor_on, register, threaded, with, x};

/// After this many runs of one shape, it has been recorded.
const WARM: u64 = 3;

/// The encoder, and the same in an engine that never replays.
fn encoders(engine: &Engine, dtype: DType) -> [Predictor; 2] {
    let mut config = engine.config().clone();
    config.skip_passes = vec!["replay".into()];
    [engine, &Engine::new(config).unwrap()].map(|it| it.predictor(encoder(dtype)).unwrap())
}

fn total(calls: &BTreeMap<String, usize>, is_counted: fn(&str) -> bool) -> usize {
    calls.iter().filter(|(name, _)| is_counted(name)).map(|(_, count)| count).sum()
}

#[test]
fn a_repeated_encoder_run_makes_five_driver_calls_beside_its_copies() {
    alone(|| {
        threaded(|engine| {
            let [predictor, plain] = encoders(engine, DType::F16);
            let inputs: Vec<_> = (0..16).map(|seed| sentences(seed, [1, 8])).collect();
            let expected = inputs.iter().map(|it| plain.run(it.clone()).unwrap());
            let (expected, spy) = (expected.collect::<Vec<_>>(), Spy::new());
            for (at, (inputs, expected)) in inputs.into_iter().zip(expected).enumerate() {
                let found = match at % 2 {
                    0 => predictor.run(inputs),
                    _ => predictor.run_async(inputs, &RunOptions::default()).wait(),
                };
                assert_eq!(found.unwrap(), expected);
                // By then each stream has its event and its thread.
                if let (calls, 10..) = (spy.take(), at) {
                    assert_eq!(calls.get("cuGraphLaunch"), Some(&1), "{calls:?}");
                    assert_eq!(total(&calls, |name| name.starts_with("cuMemcpy")), 2, "{calls:?}");
                    assert!(total(&calls, |name| !name.starts_with("cuMemcpy")) <= 5, "{calls:?}");
                }
            }
        });
    });
}

#[test]
fn changing_shapes_each_get_their_own_recording() {
    alone(|| {
        threaded(|engine| {
            let ([predictor, plain], spy) = (encoders(engine, DType::F32), Spy::new());
            // The first two have as many tokens.
            for (seed, shape) in (0..).zip([[2, 3], [3, 2], [1, 5], [0, 4]].repeat(5)) {
                let [found, expected] =
                    [&predictor, &plain].map(|it| it.run(sentences(seed, shape)));
                assert_eq!(found.unwrap(), expected.unwrap(), "{seed}");
            }
            assert_eq!(
                [spy.count("cuGraphInstantiateWithFlags"), spy.count("cuGraphLaunch")],
                [3, 9]
            );
            drop(predictor);
            assert_eq!(spy.count("cuGraphExecDestroy"), 3);
        });
    });
}

#[test]
fn a_failed_run_between_replays_names_its_cause_and_spoils_no_other() {
    threaded(|engine| {
        let [predictor, plain] = encoders(engine, DType::F32);
        for seed in 0..2 * WARM {
            let inputs = sentences(seed, [1, 2]);
            assert_eq!(predictor.run(inputs.clone()).unwrap(), plain.run(inputs.clone()).unwrap());
            let ids = Tensor::new(&[1, 2], vec![1, TOKENS as i64]).unwrap();
            let error =
                predictor.run([("ids", ids), ("mask", inputs["mask"].clone())]).unwrap_err();
            assert!(error.message().starts_with("index 50 is out of range"), "{error}");
            let mut late = RunOptions::default();
            late.deadline = Some(Instant::now() + Duration::from_micros(seed * 40));
            match predictor.run_with(inputs.clone(), &late) {
                Ok(found) => assert_eq!(found, plain.run(inputs).unwrap()),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Deadline),
            }
        }
    });
}

#[test]
fn clones_replay_at_once() {
    alone(|| {
        threaded(|engine| {
            let ([predictor, plain], spy) = (encoders(engine, DType::F16), Spy::new());
            let client = |first: u64| {
                let (clone, options) = (predictor.clone(), RunOptions::default());
                for seed in first..first + 8 {
                    let dropped = clone.run_async(sentences(!seed, [1, 3]), &options);
                    let found = clone.run(sentences(seed, [1, 3])).unwrap();
                    drop(dropped);
                    assert_eq!(found, plain.run(sentences(seed, [1, 3])).unwrap(), "{seed}");
                }
            };
            thread::scope(|scope| [0, 100].map(|first| scope.spawn(move || client(first))).len());
            assert!(spy.count("cuGraphLaunch") >= 10, "{}", spy.count("cuGraphLaunch"));
        });
    });
}

#[test]
fn runs_that_pile_up_on_the_device_share_a_few_recordings() {
    alone(|| {
        threaded(|engine| {
            let predictor = engine.predictor(around("Neg")).unwrap();
            (0..WARM).for_each(|_| drop(predictor.run(x(&[0.0])).unwrap()));
            let spy = Spy::new();
            spy.set_busy(true);
            let start = |number: u8| {
                let run = predictor.run_async(x(&[number.into()]), &RunOptions::default());
                spy.wait_for("cuGraphLaunch", number.into());
                run
            };
            let runs: Vec<_> = (1..=20).map(start).collect();
            spy.set_busy(false);
            for (run, number) in runs.into_iter().zip(1_u8..) {
                assert_eq!(run.wait().unwrap()["y"], vec![-f32::from(number)].into());
            }
            assert_eq!(spy.count("cuGraphInstantiateWithFlags"), 2);
        });
    });
}

/// One node, with four negations before it and four after.
fn around(operator: &str) -> Graph {
    let node = |at: usize| {
        let before = at.checked_sub(1).map_or("x".into(), |before| before.to_string());
        Node::new(&at.to_string(), if at == 4 { operator } else { "Neg" }).inputs([before])
    };
    graph((0..9).map(node), "8")
}

/// Registers a kernel that doubles, after `first`, and counts its calls.
fn doubler(
    engine: &Engine,
    operator: opweave_plugin::Operator,
    first: fn(&Call, usize) -> opweave_plugin::Result<()>,
) -> Arc<AtomicUsize> {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    let kernel = move |call: &Call| {
        let (x, y) = first(call, counter.fetch_add(1, SeqCst)).and_then(|()| ends(call))?;
        let spare = call.cuda()?.scratch(4 * call.input(0)?.len())?;
        // SAFETY: the call's output, input and scratch.
        unsafe { add(call, [spare, x, x]).and_then(|()| add(call, [y, x, x])) }
    };
    register(engine, operator.never_blocks().cuda(move |_| Ok(kernel.clone())));
    calls
}

/// Runs a doubler between built-ins ten times. Returns its calls, and the last run's graph launches.
fn ten_runs(
    operator: opweave_plugin::Operator,
    first: fn(&Call, usize) -> opweave_plugin::Result<()>,
) -> [usize; 2] {
    let mut config = opweave::Config::default();
    config.device = GPU;
    let engine = Engine::new(config).unwrap();
    let calls = doubler(&engine, operator, first);
    let (predictor, spy) = (engine.predictor(around("test.Twice")).unwrap(), Spy::new());
    for number in 0..10_u8 {
        spy.take();
        let (value, twice) = (f32::from(number), f32::from(2 * number));
        assert_eq!(predictor.run(x(&[value, 1.0])).unwrap()["y"], vec![twice, 2.0].into());
    }
    [calls.load(SeqCst), spy.count("cuGraphLaunch")]
}

#[test]
fn a_pure_plugins_launches_are_replayed_and_any_other_kernel_ends_a_graph() {
    fn peek(call: &Call) -> opweave_plugin::Result<()> {
        let mut found = [0_f32; 2];
        // SAFETY: the input has two elements.
        unsafe { call.cuda()?.read_back(call.input(0)?.device_ptr()?, &mut found)? };
        assert_eq!(found[1], 1.0);
        Ok(())
    }
    alone(|| {
        let pure = || unary("Twice").pure();
        assert_eq!(ten_runs(pure(), |_, _| Ok(())), [WARM as usize, 1]);
        assert_eq!(ten_runs(unary("Twice"), |_, _| Ok(())), [10, 2]);
        assert_eq!(ten_runs(pure(), |call, _| call.cuda()?.stream().map(drop)), [10, 2]);
        assert_eq!(ten_runs(pure(), |call, _| peek(call)), [10, 2]);
        assert_eq!(ten_runs(pure(), |call, _| Ok(_ = call.seed())), [10, 2]);
        let nested =
            |call: &Call, _| call.invoke("Neg").input(&call.value(0)?).start()?.wait().map(drop);
        assert_eq!(ten_runs(pure(), nested), [10, 2]);
        // It shows what it does only while it is recorded, which costs one further call.
        assert_eq!(
            ten_runs(pure(), |call, count| if count < 2 { Ok(()) } else { peek(call) }),
            [11, 2]
        );
    });
}

#[test]
fn elements_that_a_kernel_reads_on_the_host_are_part_of_what_must_repeat() {
    threaded(|engine| {
        let graph = around("Neg").input("start", DType::I64, [1]).constant("end", vec![9_i64]);
        let graph = graph.node(Node::new("rest", "Slice").inputs(["8", "start", "end"]));
        let graph = graph.node(Node::new("shape", "Shape").inputs(["rest"]));
        let predictor =
            engine.predictor(graph.output("rest", "rest").output("shape", "shape")).unwrap();
        for start in [1, 2, 0].repeat(5) {
            let inputs =
                [("x", vec![1_f32, 2.0, 3.0].into()), ("start", vec![start as i64].into())];
            let outputs: Tensors = predictor.run(inputs).unwrap();
            assert_eq!(outputs["rest"], [-1_f32, -2.0, -3.0][start..].to_vec().into());
            assert_eq!(outputs["shape"], vec![3 - start as i64].into());
        }
    });
}

#[test]
fn a_fault_in_a_replay_fails_the_run() {
    alone(|| {
        threaded(|engine| {
            // Its first two calls are real, and the third is recorded.
            doubler(engine, unary("Twice").pure(), |call, count| {
                let x = call.input(0)?.device_ptr()?;
                // SAFETY: the device catches this write, and the host's memory is out of its reach.
                if count < 2 { Ok(()) } else { unsafe { add(call, [DevicePtr(64), x, x]) } }
            });
            let (predictor, spy) = (engine.predictor(around("test.Twice")).unwrap(), Spy::new());
            (1..WARM).for_each(|_| drop(predictor.run(x(&[1.0])).unwrap()));
            for _ in 0..2 {
                assert_eq!(predictor.run(x(&[1.0])).unwrap_err().kind(), ErrorKind::Device);
            }
            assert_eq!(spy.count("cuGraphLaunch"), 1);
            let on_cpu = predictor_on(Device::Cpu, engine, around("Neg")).unwrap();
            assert_close(&on_cpu.run(x(&[1.0])).unwrap()["y"], &vec![-1_f32].into(), 0.0);
        });
    });
}

#[test]
fn recordings_give_their_memory_up_before_a_run_is_refused() {
    const LIMIT: usize = 1 << 20;
    alone(|| {
        with(
            |config| config.gpu_memory_limit = LIMIT,
            |engine| {
                let hog = opweave_plugin::Operator::new("test", "Hog");
                let hog = hog.input(Port::new("x").on_host()).output(Port::new("y").on_host());
                let take =
                    |call: &Call| call.cuda()?.scratch(LIMIT).and_then(|_| call.forward(0, 0));
                register(engine, hog.cuda(move |_| Ok(take)));
                let (predictor, spy) = (engine.predictor(around("Neg")).unwrap(), Spy::new());
                let run =
                    || assert_eq!(predictor.run(x(&[1.0])).unwrap()["y"], vec![-1_f32].into());
                (0..WARM).for_each(|_| run());
                assert_eq!([spy.count("cuGraphLaunch"), spy.count("cuGraphExecDestroy")], [1, 0]);
                crate::run(engine, crate::single("test.Hog", |node| node), &[1.0]).unwrap();
                assert_eq!(spy.count("cuGraphExecDestroy"), 1);
                run();
            },
        );
    });
}

#[test]
fn recordings_give_their_memory_up_to_a_module_that_is_out_of_memory() {
    alone(|| {
        threaded(|engine| {
            let predictor = engine.predictor(around("Neg")).unwrap();
            (0..WARM).for_each(|_| drop(predictor.run(x(&[1.0])).unwrap()));
            let freed = AtomicUsize::new(0);
            meddle(move |name| {
                freed.fetch_add((name == "cuGraphExecDestroy").into(), SeqCst);
                (name == "cuModuleLoadDataEx" && freed.load(SeqCst) == 0).then_some(2)
            });
            let softmax = engine.predictor(crate::single("Softmax", |node| node)).unwrap();
            assert_eq!(softmax.run(x(&[3.0])).unwrap()["y"], vec![1_f32].into());
        });
    });
}

#[test]
fn a_graph_that_the_driver_refuses_is_not_tried_in_every_run() {
    alone(|| {
        threaded(|engine| {
            let (predictor, tries) = (engine.predictor(around("Neg")).unwrap(), Arc::default());
            let counter: Arc<AtomicUsize> = Arc::clone(&tries);
            meddle(move |name| {
                (name == "cuGraphLaunch").then(|| counter.fetch_add(1, SeqCst)).map(|_| 1)
            });
            for _ in 0..4 * WARM {
                assert_eq!(predictor.run(x(&[1.0])).unwrap()["y"], vec![-1_f32].into());
            }
            assert_eq!(tries.load(SeqCst), 1);
        });
    });
}

#[test]
fn the_host_gets_only_a_few_replays_ahead_of_outputs_that_stay_on_the_device() {
    alone(|| {
        threaded(|engine| {
            let predictor = keeping(engine, around("Neg"), &["y"]).unwrap();
            (0..WARM).for_each(|_| drop(predictor.run(x(&[1.0])).unwrap()));
            let spy = Spy::new();
            spy.set_busy(true);
            (0..100).for_each(|_| drop(predictor.run(x(&[1.0])).unwrap()));
            assert!(spy.count("cuMemAllocHost_v2") < 40, "{}", spy.count("cuMemAllocHost_v2"));
        });
    });
}

#[test]
fn a_replay_waits_for_an_input_that_another_run_is_still_computing() {
    threaded(|engine| {
        let first = keeping(engine, around("Abs"), &["y"]).unwrap();
        let second = engine.predictor(around("Neg")).unwrap();
        for number in 0..4 * WARM as u8 {
            let y = first.run(x(&[number.into()])).unwrap()["y"].clone();
            assert_eq!(second.run([("x", y)]).unwrap()["y"], vec![-f32::from(number)].into());
        }
    });
}
