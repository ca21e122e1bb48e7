//! The CUDA kernels against the CPU's, on the simulator or on a real GPU.

#[path = "../../../plugins/examples/text/src/mean_pool.rs"]
mod mean_pool;

use opweave::{Config, DType, Device, Engine, ErrorKind, Tensor};

use crate::case::{self, Case};
use crate::{
    Feed, awkward_cases, check, engine, floats, hostile, mismatch, run, stated_cases, with_results,
};

const GPU: Device = Device::Cuda(0);
const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

fn on_gpu(config: &mut Config) {
    config.device = opweave_tests::gpu();
}

/// By how much an element may be off beyond its own rounding. These operators subtract numbers
/// that are as large as their largest result, and that a GPU rounds in its own way.
fn slack(case: &Case, expected: &Tensor) -> f64 {
    let cancels = ["Attention", "Gelu", "LogSoftmax", "MeanPool", "Normalization"];
    let is_smooth = |(name, value): &(String, _)| name == "activation" && *value != "Relu".into();
    if !cancels.iter().any(|end| case.operator.ends_with(end)) && !case.attrs.iter().any(is_smooth)
    {
        return 0.0;
    }
    let (all, error) = floats(expected).unwrap();
    // Tensor cores take the weights of attention in 16 bits.
    let rounds_weights = case.operator.ends_with("Attention") && expected.dtype() != DType::F32;
    let most = all.into_iter().filter(|x| x.is_finite()).fold(0.0, |most, x| x.abs().max(most));
    most * if rounds_weights { error / 2.0 } else { 1e-6 }
}

/// Runs each case with each feed, and reports all that fail or do not run on `device`.
fn check_on(device: Device, engine: &Engine, cases: &[Case], feeds: &[Feed]) {
    let problem = |case: &Case, feed| match (run(engine, case, feed), case.expected.as_ref()?) {
        (Ok((predictor, _)), _) if !predictor.placement().any(|it| it == ("node", device)) => {
            Some(format!("it does not run on {device:?}"))
        }
        (Ok((_, found)), Ok(expected)) => (found.iter().zip(expected))
            .find_map(|(found, expected)| mismatch(found, expected, slack(case, expected))),
        (Ok((_, found)), Err(_)) => Some(format!("it gives {}", found[0])),
        (Err(error), Err(part)) if error.message().contains(part) => {
            (error.kind() != ErrorKind::InvalidInput).then(|| format!("{:?}", error.kind()))
        }
        (Err(error), _) => Some(error.to_string()),
    };
    let failure = |case: &Case| {
        let mut feeds = feeds.iter().filter(|feed| match **feed {
            Feed::Unaligned(at) | Feed::Temporary(at) => {
                matches!(case.inputs.get(at), Some(Some(input)) if FLOATS.contains(&input.dtype()))
            }
            _ => true,
        });
        feeds.find_map(|&f| Some(format!("{}\n    with {f:?}: {}", case.title, problem(case, f)?)))
    };
    let failures: Vec<_> = cases.iter().filter_map(failure).collect();
    assert!(!cases.is_empty() && failures.is_empty(), "{}", failures.join("\n"));
}

fn cases(file: &str) -> Vec<Case> {
    with_results(&engine(|_| ()), case::parse(file))
}

#[test]
fn every_case_holds() {
    check(&engine(on_gpu), &stated_cases(), &[Feed::AnyShape, Feed::Weights]);
}

#[test]
fn every_path_of_every_kernel_matches_the_cpu() {
    use Feed::*;
    let unaligned = [0, 1, 2, 3].map(Unaligned);
    let feeds = [[KnownShape, Weights, Temporary(0), Temporary(1)], unaligned];
    check_on(GPU, &engine(on_gpu), &cases(include_str!("cuda.txt")), feeds.as_flattened());
}

/// The cases of a file that have `f32`, with another type in its place.
fn cases_in(dtype: &str, file: &str) -> Vec<Case> {
    let lines = file.lines().filter(|line| line.contains("f32[") && !line.starts_with('#'));
    cases(&lines.collect::<Vec<_>>().join("\n").replace("f32[", &format!("{dtype}[")))
}

#[test]
fn every_kernel_takes_16_bit_floats() {
    let engine = engine(on_gpu);
    let file = concat!(include_str!("cuda.txt"), include_str!("tensor_cores.txt"));
    check_on(GPU, &engine, &cases_in("f16", file), &[Feed::KnownShape, Feed::Unaligned(0)]);
    check_on(GPU, &engine, &cases_in("bf16", file), &[Feed::Weights]);
    check_on(GPU, &engine, &cases_in("f16", include_str!("tensor_cores.txt")), &[Feed::Weights]);
}

#[test]
fn a_gpu_without_tensor_cores_takes_them_too() {
    // The simulator's second GPU is such a one.
    let (engine, device) = (engine(on_gpu), Device::Cuda(1));
    if engine.check_device(device).is_err() {
        return assert!(opweave_tests::is_prebuilt(), "the simulator has two GPUs");
    }
    let engine = crate::engine(|config| config.device = device);
    let cases = cases_in("f16", include_str!("tensor_cores.txt"));
    check_on(device, &engine, &cases, &[Feed::Weights]);
}

#[test]
fn every_tiling_matches_the_cpu() {
    check_on(GPU, &engine(on_gpu), &cases(include_str!("tilings.txt")), &[Feed::Weights]);
}

#[test]
fn the_kernels_for_quantised_tensors_match_the_cpu() {
    check_on(GPU, &engine(on_gpu), &cases(include_str!("quantised_cuda.txt")), &[Feed::Weights]);
}

#[test]
fn every_operator_with_a_kernel_has_a_case() {
    let cases = case::parse(concat!(
        include_str!("cuda.txt"),
        include_str!("quantised_cuda.txt"),
        include_str!("awkward.txt")
    ));
    let moves_nothing = ["Flatten", "Identity", "Reshape", "Shape", "Squeeze", "Unsqueeze"];
    for operator in engine(on_gpu).operators().iter().filter(|it| it.devices.contains(&"cuda")) {
        let name = operator.to_string();
        let is_covered = cases.iter().any(|case| case.operator == name);
        assert!(is_covered || moves_nothing.contains(&&*name), "{name} has no case");
    }
}

#[test]
fn kernels_match_the_cpu_on_awkward_shapes() {
    let (engine, mut cases) = (engine(on_gpu), awkward_cases());
    let operators = engine.operators();
    cases.retain(|case| {
        operators.iter().any(|op| op.to_string() == case.operator && op.devices.contains(&"cuda"))
    });
    let is_taken = |case: &Case| {
        let is_float = FLOATS.contains(&case.inputs[0].as_ref().unwrap().dtype());
        let is_result_taken =
            |it: &Tensor| [&FLOATS[..], &[DType::I32, DType::Bool]].concat().contains(&it.dtype());
        is_float && matches!(&case.expected, Some(Ok(all)) if is_result_taken(&all[0]))
    };
    let (taken, others): (Vec<_>, _) = cases.into_iter().partition(is_taken);
    check_on(GPU, &engine, &taken, &[Feed::Weights]);
    check_on(Device::Cpu, &engine, &others, &[Feed::Weights]);
}

#[test]
fn what_a_kernel_declines_runs_on_the_cpu() {
    let declined = "\
        Conv | f32[1,2,3,3,3] ~ | f32[4,2,2,2,2] ~\n\
        Conv strides=[40000] pads=[0,40000] | f32[1,2,3] ~ | f32[4,2,2] ~\n\
        MaxPool kernel_shape=[2] | f32[1,1,3] -> f32[1,1,2] 1 2 | i64[1,1,2] 1 2\n\
        AveragePool kernel_shape=[5000] pads=[4999,0] | f32[1,1,3] ~\n\
        BatchNormalization training_mode=1 | f32[4,1] ~ | f32[1] 1 | f32[1] 0 | f32[1] 0 | f32[1] 1\n\
        Clip | f32[9] ~ | f32[] -1\n\
        Expand | f32[2,1,2,1,2,1,2,1] ~ | i64[9] 2 2 2 2 2 2 2 2 2\n\
        Tile | f32[2,2,2,2,2] ~ | i64[5] 2 2 2 2 2\n\
        Div | i32[99] | i32[1] 2\n\
        Add | f64[99] ~ | f64[99] ~";
    check_on(Device::Cpu, &engine(on_gpu), &cases(declined), &[Feed::KnownShape]);
}

#[test]
fn damaged_cases_fail_cleanly_or_agree_with_inference() {
    hostile::check(on_gpu);
}

#[test]
fn the_text_examples_pooling_matches_the_cpu() {
    let [cpu, gpu] = [engine(|_| ()), engine(on_gpu)];
    for engine in [&cpu, &gpu] {
        engine.register("text", |plugin| plugin.add(mean_pool::operator())).unwrap();
    }
    let cases = "\
        text.MeanPool | f32[3,3,600] ~ | i64[3,3] 1 0 1 0 0 0 1 1 7\n\
        text.MeanPool | f32[1,37,5] ~ | i64[1,37]\n\
        text.MeanPool | f32[2,2,1] nan 3 nan 3 | i64[2,2] 0 1 1 1\n\
        text.MeanPool | f32[2,0,3] | i64[2,0]\n\
        text.MeanPool | f32[0,2,3] | i64[0,2]\n\
        text.MeanPool | f32[1,2,3] | i64[1,3] -> error: `mask` has the shape";
    check_on(GPU, &gpu, &with_results(&cpu, case::parse(cases)), &[Feed::AnyShape]);
}
