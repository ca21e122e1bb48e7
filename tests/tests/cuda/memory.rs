//! Device memory: its cache, its limits, and who shares it.

use std::thread;

use opweave::{Config, Engine, ErrorKind, Graph, Node, RunOptions, Tensor};
use opweave_plugin::{Call, Port};

use crate::operators::{doublings, register_doublers};
use crate::spy::Spy;
use crate::{GPU, alone, driver, graph, register, run, threaded, with, x};

const MIB: usize = 1 << 20;

#[test]
fn warm_runs_reuse_the_same_few_blocks() {
    threaded(|engine| {
        let sightings = register_doublers(engine);
        let predictor = engine.predictor(doublings(10)).unwrap();
        for _ in 0..50 {
            assert_eq!(predictor.run(x(&[1.0; 99])).unwrap()["y"], vec![1024_f32; 99].into());
        }
        assert_eq!(sightings.count(|seen| seen.input), 2);
    });
}

#[test]
fn a_long_queue_of_runs_on_the_device_does_not_empty_the_cache() {
    const RUNS: usize = 40;
    alone(|| {
        threaded(|engine| {
            let spy = Spy::new();
            let counter = spy.clone();
            let kernel = move |call: &Call| call.forward(0, 0).map(|()| counter.note("call"));
            register(engine, crate::unary("Count").cuda(move |_| Ok(kernel.clone())));
            let predictor = engine.predictor(crate::single("test.Count", |node| node)).unwrap();

            spy.set_busy(true);
            let start = |count| {
                let run = predictor.run_async(x(&[1.0]), &RunOptions::default());
                spy.wait_for("call", count);
                run
            };
            let runs: Vec<_> = (1..=RUNS).map(start).collect();
            spy.set_busy(false);
            runs.into_iter()
                .for_each(|run| assert_eq!(run.wait().unwrap()["y"], vec![1_f32].into()));
            assert_eq!(spy.stalls(), 0);
        });
    });
}

#[test]
fn clones_on_several_threads_share_one_copy_of_the_weights() {
    with(
        |config| config.gpu_memory_limit = 6 * MIB,
        |engine| {
            let sightings = register_doublers(engine);
            let model = || {
                let weights = Tensor::new(&[MIB / 256, 256], vec![0.5_f32; MIB]).unwrap();
                let nodes = [
                    Node::new("product", "MatMul").inputs(["weights", "x"]),
                    Node::new("twice", "test.Twice").inputs(["small"]),
                ];
                let graph = graph(nodes, "twice").constant("small", vec![1_f32]);
                Graph::constant(graph, "weights", weights).output("product", "product")
            };
            let predictor = engine.predictor(model()).unwrap();
            assert!(predictor.placement().all(|(_, device)| device == GPU));
            let clones = [(); 4].map(|()| predictor.clone());
            thread::scope(|scope| {
                for clone in &clones {
                    scope.spawn(|| {
                        let outputs = clone.run(x(&[1.0; 256])).unwrap();
                        assert_eq!(outputs["product"], vec![128_f32; MIB / 256].into());
                    });
                }
            });
            assert_eq!(sightings.count(|seen| seen.input), 1);
            let second_copy = engine.predictor(model()).unwrap_err();
            assert!(second_copy.message().contains("OPWEAVE_GPU_MEMORY_LIMIT"), "{second_copy}");
        },
    );
}

#[test]
fn the_cache_is_freed_before_out_of_memory_is_reported_and_the_device_lives_on() {
    alone(|| {
        driver::enter(0);
        let at_first = driver::free_bytes();
        let mut config = Config::default();
        config.device = GPU;
        let engine = Engine::new(config).unwrap();
        // Takes scratch, as large a part of the device as its input says.
        let hog = opweave_plugin::Operator::new("test", "Hog");
        let hog = hog.input(Port::new("x").on_host()).output(Port::new("y").on_host());
        let kernel = move |call: &Call| {
            let part = call.input(0)?.data::<f32>()?[0];
            call.cuda()?.scratch((part * at_first as f32) as usize)?;
            call.forward(0, 0)
        };
        register(&engine, hog.cuda(move |_| Ok(kernel)));
        let take = |part| run(&engine, crate::single("test.Hog", |node| node), &[part]);

        take(0.45).unwrap();
        assert!(driver::free_bytes() < at_first / 10 * 6, "the block is in the cache");
        take(0.7).unwrap();
        let error = take(1.1).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert!(error.to_string().contains("test.Hog") && error.message().contains("cuda:0"));
        assert!(error.message().contains("bytes of device memory"), "{error}");
        engine.check_device(GPU).unwrap();
        take(0.7).unwrap();
        drop(engine);
        assert!(driver::free_bytes() > at_first / 10 * 9, "an engine gives all back");
    });
}
