//! The CUDA device, on the simulator or on a real GPU. The simulator faults on any race between
//! streams, so there a right result also shows that the work was in order.

#[path = "../engine/clones.rs"]
mod clones;
#[path = "../engine/common.rs"]
mod common;
mod devices;
mod driver;
mod faults;
mod memory;
mod models;
mod operators;
mod order;
mod plugins;
mod prefetch;
mod profile;
#[path = "../engine/readers.rs"]
mod readers;
mod replay;
mod resident;
mod spy;

use std::process::Command;
use std::{env, thread};

use opweave::{
    Config, DType, Device, Engine, EngineType, Graph, Predictor, PredictorOptions, Tensor, bf16,
    f16,
};

use self::common::{graph, register, register_fn, run, single, unary, x};

const GPU: Device = Device::Cuda(0);

fn with(configure: impl FnOnce(&mut Config), test: impl FnOnce(&Engine) + Send + 'static) {
    let configure = |config: &mut Config| {
        config.device = opweave_tests::gpu();
        configure(config);
    };
    opweave_tests::with(configure, test);
}

fn threaded(test: fn(&Engine)) {
    with(|_| (), test);
}

fn everywhere(test: fn(&Engine)) {
    with(|config| config.engine_type = EngineType::Naive, test);
    threaded(test);
}

fn predictor_on(device: Device, engine: &Engine, graph: Graph) -> opweave::Result<Predictor> {
    let mut options = PredictorOptions::default();
    options.device = Some(device);
    engine.predictor_with(graph, &options)
}

/// A predictor whose outputs of these names stay on the GPU.
fn keeping(engine: &Engine, graph: Graph, outputs: &[&str]) -> opweave::Result<Predictor> {
    let mut options = PredictorOptions::default();
    options.device_outputs = outputs.iter().map(|&name| name.into()).collect();
    engine.predictor_with(graph, &options)
}

/// Each type of floats, and by how much a small model's outputs may differ from the CPU's in it.
const FLOATS: [(DType, f32); 3] = [(DType::F32, 1e-4), (DType::F16, 0.02), (DType::BF16, 0.15)];

#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor, tolerance: f32) {
    fn floats(tensor: &Tensor) -> Vec<f32> {
        match tensor.dtype() {
            DType::F16 => tensor.data::<f16>().unwrap().iter().map(|it| it.to_f32()).collect(),
            DType::BF16 => tensor.data::<bf16>().unwrap().iter().map(|it| it.to_f32()).collect(),
            _ => tensor.data().unwrap().to_vec(),
        }
    }
    assert_eq!((found.dtype(), found.shape()), (expected.dtype(), expected.shape()));
    let pairs = floats(&found.to_cpu().unwrap()).into_iter().zip(floats(expected));
    for (at, (found, expected)) in pairs.enumerate() {
        assert!((found - expected).abs() <= tolerance, "element {at} is {found}, not {expected}");
    }
}

/// Runs the calling test again in a process of its own, for one that spoils or fills the device.
fn alone(test: impl FnOnce()) {
    const MARK: &str = "CUDA_TEST_IS_ALONE";
    if env::var_os(MARK).is_some() {
        opweave_tests::gpu();
        return test();
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args([thread::current().name().unwrap(), "--exact"]).env(MARK, "1");
    let child = child.env("CUDA_SIM_MEMORY", (256 << 20).to_string()).output().unwrap();
    let [report, log] = [&child.stdout, &child.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(child.status.success() && report.contains("1 passed"), "{report}{log}");
}
