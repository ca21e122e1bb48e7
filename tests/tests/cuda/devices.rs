//! Choosing devices, and copies between them.

use std::thread;

use opweave::{Config, Device, Engine, ErrorKind, Graph, Node, Reader, Tensors};

use crate::operators::{register_doublers, slow_graph, square};
use crate::spy::Spy;
use crate::{
    GPU, alone, assert_close, driver, everywhere, predictor_on, run, single, threaded, with, x,
};

const OTHER: Device = Device::Cuda(1);

fn has_two_gpus() -> bool {
    let has_two = driver::devices() >= 2;
    assert!(has_two || !driver::is_simulated());
    if !has_two {
        eprintln!("skipped: it needs two GPUs");
    }
    has_two
}

#[test]
fn a_device_that_does_not_exist_is_named() {
    opweave_tests::gpu();
    let (mut config, missing) = (Config::default(), Device::Cuda(99));
    let engine = Engine::new(config.clone()).unwrap();
    config.device = missing;
    for error in [
        Engine::new(config).err(),
        engine.check_device(missing).err(),
        predictor_on(missing, &engine, single("Neg", |node| node)).err(),
        engine.predictor(single("Neg", |node| node.device(missing))).err(),
    ] {
        let error = error.unwrap();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.message().starts_with("cannot open cuda:99"), "{error}");
    }
}

#[test]
fn a_pipeline_puts_a_model_on_a_device_and_nothing_is_fused_across_devices() {
    with(
        |config| config.device = Device::Cpu,
        |engine| {
            let folder = tempfile::tempdir().unwrap();
            let head = "version = 1\ninputs.x = { type = 'f32', shape = [1, 1] }\n";
            let inner = "outputs.y = 'relu'
                constants.w = { type = 'f32', value = [[-2.0, 3.0]] }
                nodes.product = { op = 'MatMul', inputs = ['x', 'w'] }
                nodes.relu = { op = 'Relu', inputs = ['product'], device = 'cpu' }";
            let outer = "outputs.y = 'neg'
                nodes.inner = { model = 'inner.toml', inputs = ['x'], device = 'cuda' }
                nodes.neg = { op = 'Neg', inputs = ['inner'] }";
            for (name, text) in [("inner.toml", inner), ("outer.toml", outer)] {
                std::fs::write(folder.path().join(name), format!("{head}{text}")).unwrap();
            }
            let graph = Graph::load(folder.path().join("outer.toml")).unwrap();
            let predictor = engine.predictor(graph).unwrap();
            let places =
                [("inner/product", GPU), ("inner/relu", Device::Cpu), ("neg", Device::Cpu)];
            assert_eq!(predictor.placement().collect::<Vec<_>>(), places);
            let outputs = predictor.run([("x", x(&[2.0])[0].1.reshape(&[1, 1]).unwrap())]).unwrap();
            assert_eq!(outputs["y"].data::<f32>().unwrap(), [0.0, -6.0]);
        },
    );
}

#[test]
fn values_go_from_one_gpu_to_another_and_back() {
    if !has_two_gpus() {
        return;
    }
    everywhere(|engine| {
        let sightings = register_doublers(engine);
        let twice = |name, input| Node::new(name, "test.Twice").inputs([input]);
        let graph = slow_graph()
            .node(twice("there", "slow").device(OTHER))
            .node(twice("back", "there"))
            .node(Node::new("y", "Sub").inputs(["back", "there"]).device(OTHER));
        let split = engine.predictor(graph.output("y", "y")).unwrap();
        let whole = slow_graph().node(Node::new("y", "Add").inputs(["slow", "slow"]));
        let whole = predictor_on(Device::Cpu, engine, whole.output("y", "y")).unwrap();
        thread::scope(|scope| {
            for seeds in [0..6, 6..12, 12..18] {
                scope.spawn(|| {
                    for seed in seeds {
                        let [a, b] = [&split, &whole].map(|it| it.run(square(seed)).unwrap());
                        assert_close(&a["y"], &b["y"], 1e-4);
                    }
                });
            }
        });
        assert_eq!(sightings.count(|seen| seen.context), 2);
    });
}

#[test]
fn a_batch_that_was_uploaded_ahead_also_serves_another_gpu_and_another_engine() {
    threaded(|engine| {
        let mut reader = Reader::new(engine, [Ok(Tensors::from(x(&[1.0, 2.0])))]).prefetch();
        let (batch, second) =
            (reader.next().unwrap().unwrap(), Engine::new(engine.config().clone()).unwrap());
        let others = [Some((&second, GPU)), has_two_gpus().then_some((engine, OTHER))];
        for (engine, device) in others.into_iter().flatten() {
            let predictor = predictor_on(device, engine, single("Neg", |node| node)).unwrap();
            assert_eq!(predictor.run(batch.clone()).unwrap()["y"], vec![-1_f32, -2.0].into());
        }
    });
}

#[test]
fn the_callers_own_context_stays_current() {
    everywhere(|engine| {
        assert_eq!(run(engine, single("Neg", |node| node), &[1.0]).unwrap(), [-1.0]);
        assert_eq!(driver::current(), 0);
        let own = driver::enter(driver::devices() - 1);
        let second = Engine::new(engine.config().clone()).unwrap();
        assert_eq!(run(&second, single("Neg", |node| node), &[1.0]).unwrap(), [-1.0]);
        drop(second);
        assert_eq!(driver::current(), own);
    });
}

#[test]
fn a_child_of_fork_is_refused_the_gpu_and_never_calls_the_driver() {
    alone(|| {
        let mut config = Config::default();
        (config.device, config.engine_type) = (GPU, opweave::EngineType::Naive);
        let engine = Engine::new(config).unwrap();
        let predictor = engine.predictor(slow_graph().output("y", "slow")).unwrap();
        let mut reader = Reader::new(&engine, [Ok(Tensors::from(square(0)))]).prefetch();
        let batch = reader.next().unwrap().unwrap();
        let (expected, spy) = (predictor.run(batch.clone()).unwrap(), Spy::new());

        // SAFETY: this process runs one test, whose engine has no threads.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let errors = [
                engine.check_device(GPU).err(),
                engine.predictor(single("Neg", |node| node)).err(),
            ];
            let is_refused =
                errors.iter().all(|it| it.as_ref().is_some_and(|it| it.message().contains("fork")));
            drop((batch, reader, predictor, engine));
            let is_fine = is_refused && spy.count("cuCtxGetCurrent") == 0;
            // SAFETY: it only ends the process, without the harness's handlers.
            unsafe { libc::_exit(i32::from(!is_fine)) }
        }
        let mut status = -1;
        // SAFETY: the pointer is valid for writing.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        assert_eq!(predictor.run(batch).unwrap(), expected);
    });
}
