//! Plugins beside built-ins on the GPU.

use std::time::Duration;

use opweave::check::{self, Event};
use opweave::{Config, DType, Device, Engine, EngineType, Graph, Node, Tensor, Tensors};
use opweave_plugin::{Call, Operator, Port};
use opweave_tests::{compile, load, plugin, root};

fn engine(device: Device, engine_type: EngineType) -> Engine {
    opweave_tests::gpu();
    let mut config = Config::default();
    (config.device, config.engine_type) = (device, engine_type);
    Engine::new(config).unwrap()
}

/// The first example's outputs, and the nodes that ran on the CPU.
fn search(engine: &Engine) -> (Tensors, Vec<String>) {
    let folder = root().join("plugins/examples/search");
    load(engine, &plugin("search")).unwrap();
    let predictor = engine.predictor(Graph::load(folder.join("pipeline.toml")).unwrap()).unwrap();
    let read =
        |input: &opweave::Input| Tensor::load(folder.join(format!("{}.txt", input.name())), input);
    let inputs = predictor.inputs().iter().map(|input| (input.name(), read(input).unwrap()));
    let on_cpu = predictor.placement().filter(|&(_, device)| device == Device::Cpu);
    (predictor.run(inputs).unwrap(), on_cpu.map(|(name, _)| name.into()).collect())
}

#[test]
fn the_first_example_gives_the_same_with_its_built_ins_on_the_gpu() {
    let (expected, _) = search(&engine(Device::Cpu, EngineType::Threaded));
    for engine_type in [EngineType::Threaded, EngineType::Naive] {
        let (found, on_cpu) = search(&engine(Device::Cuda(0), engine_type));
        assert_eq!(on_cpu, ["query_counts", "line_counts", "rank"]);
        assert_eq!(found["best"], expected["best"]);
        let scores = [&found, &expected].map(|outputs| outputs["score"].data::<f32>().unwrap());
        assert!(scores[0].iter().zip(scores[1]).all(|(a, b)| (a - b).abs() < 1e-6), "{scores:?}");
    }
}

#[test]
fn a_plugin_kernel_reads_back_what_a_built_in_enqueued() {
    let engine = engine(Device::Cuda(0), EngineType::Threaded);
    let peek = Operator::new("test", "Peek")
        .input(Port::new("x"))
        .output(Port::new("y").on_host())
        .cuda(|_| {
            Ok(|call: &Call| {
                let input = call.input(0)?;
                assert!(input.data::<f32>().is_err(), "device memory is never lent as a slice");
                // SAFETY: the input has as many elements as the output.
                unsafe {
                    call.cuda()?
                        .read_back(input.device_ptr()?, call.output::<f32>(0, input.shape())?)
                }
            })
        });
    engine.register("test", |plugin| plugin.add(peek)).unwrap();
    let graph =
        Graph::new().input("x", DType::F32, ["n"]).node(Node::new("neg", "Neg").inputs(["x"]));
    let predictor = engine
        .predictor(graph.node(Node::new("peek", "test.Peek").inputs(["neg"])).output("y", "peek"));
    let predictor = predictor.unwrap();
    std::thread::scope(|threads| {
        for tag in [1.0_f32, 2.0, 3.0, 4.0] {
            let predictor = &predictor;
            threads.spawn(move || {
                for len in 0..20 {
                    assert_eq!(
                        predictor.run([("x", vec![tag; len].into())]).unwrap()["y"],
                        vec![-tag; len].into()
                    );
                }
            });
        }
    });
}

#[test]
fn a_check_names_a_cuda_kernel_that_disagrees_with_the_cpus() {
    let engine = engine(Device::Cuda(0), EngineType::Threaded);
    let call_of = |name: &'static str| {
        move |call: &Call| {
            call.set_output(0, &call.invoke(name).input(&call.value(0)?).start()?.wait()?[0])
        }
    };
    for (name, on_gpu) in [("Agrees", "Neg"), ("Disagrees", "Abs")] {
        let operator = Operator::new("test", name).input(Port::new("x").types(&[DType::F32]));
        let operator = operator.output(Port::new("y")).cpu(move |_| Ok(call_of("Neg")));
        engine
            .register(name, |plugin| plugin.add(operator.cuda(move |_| Ok(call_of(on_gpu)))))
            .unwrap();
        let info = engine.operators().into_iter().find(|info| info.name == name).unwrap();
        let mut findings = Vec::new();
        let note = |event| {
            findings.extend(Some(event).filter(|event| !matches!(event, Event::Calling(_))))
        };
        let passed = check::operator(&engine, &info, Duration::from_secs(60), note).unwrap();
        match (name, &findings[..]) {
            ("Agrees", []) if passed > 0 => {}
            ("Disagrees", [Event::Fault(fault), ..]) if fault.contains(", on CUDA") => {}
            _ => panic!("{name}: {findings:?}"),
        }
    }
}

#[test]
fn a_plugin_built_for_version_1_0_launches_its_kernel() {
    let (engine, folder) =
        (engine(Device::Cuda(0), EngineType::Threaded), tempfile::tempdir().unwrap());
    let flags = ["-Wno-unused-parameter"];
    load(&engine, &compile("abi-1.0/plugin", folder.path().join("frozen.so"), &flags)).unwrap();
    let graph = Graph::new().input_of_any_shape("x", DType::F32).output("y", "same");
    let predictor =
        engine.predictor(graph.node(Node::new("same", "frozen.Same").inputs(["x"]))).unwrap();
    assert_eq!(predictor.placement().collect::<Vec<_>>(), [("same", Device::Cuda(0))]);
    assert_eq!(
        predictor.run([("x", Tensor::scalar(2.5_f32))]).unwrap()["y"],
        Tensor::scalar(2.5_f32)
    );
}

#[test]
fn an_isolated_cuda_kernel_is_refused_by_name() {
    let (mut config, folder) = (Config::default(), tempfile::tempdir().unwrap());
    config.device = opweave_tests::gpu();
    config.custom_op_isolation = opweave::Isolation::Process;
    config.custom_op_worker = Some(opweave_tests::built("timer")); // it travels with these tests
    let (engine, flags) = (Engine::new(config).unwrap(), ["-Wno-unused-parameter"]);
    load(&engine, &compile("abi-1.0/plugin", folder.path().join("frozen.so"), &flags)).unwrap();
    let plan = |node: Node| {
        let graph = Graph::new().input_of_any_shape("x", DType::F32).output("y", "same");
        engine.predictor(graph.node(node.inputs(["x"])))
    };
    let error = plan(Node::new("same", "frozen.Same")).unwrap_err();
    assert!(error.plugin() == Some("frozen") && error.message().contains("isolated"), "{error}");
    let on_cpu = plan(Node::new("same", "frozen.Same").device(Device::Cpu)).unwrap();
    assert_eq!(on_cpu.run([("x", Tensor::scalar(2.5_f32))]).unwrap()["y"], Tensor::scalar(2.5_f32));
}
