//! `BatchNormalization`.

use opweave_plugin::{Attr, Call, Dim, Example, Kernel, Node, Operator, Port, Result, ensure};

use super::standardise::{self, Affine};
use crate::support::cpu::Cpu;
use crate::support::number::{FLOATS, Number};
use crate::support::wide::{self, with_float};
use crate::support::{gpu, infer_like_input, known_shape, onnx, run_dims, shape};

static PTX: &str = include_str!("batch.ptx");
const ALWAYS_SPATIAL_SINCE: i64 = 9;
const TRAINING_SINCE: i64 = 14;

pub(super) fn operators() -> [Operator; 3] {
    let port = |name, doc| Port::new(name).doc(doc).types(FLOATS);
    let operator = |has_vectors: bool| {
        let parameter = |name, doc| match has_vectors {
            true => port(name, doc).rank(1),
            false => port(name, doc),
        };
        let doc = "Standardises each channel by a mean and a variance, then scales and shifts it.";
        let momentum = "The share of the given statistics in the running ones.";
        onnx("BatchNormalization", doc)
            .input(port("X", "A batch, channels and any further axes."))
            .input(parameter("scale", "A factor for each channel."))
            .input(parameter("B", "A bias for each channel."))
            .input(parameter("input_mean", "The mean of each channel."))
            .input(parameter("input_var", "The variance of each channel."))
            .output(port("Y", "The result, in the same type and shape.").reuses_input())
            .output(port("running_mean", "`input_mean`, updated in training.").optional())
            .output(port("running_var", "`input_var`, updated in training.").optional())
            .attr(epsilon())
            .attr(Attr::new::<f64>("momentum").doc(momentum).default(0.9_f32))
            .infer(infer)
            .cpu(BatchNorm::new)
            .cuda(on_cuda)
    };
    // A node of these versions trains if it has further outputs.
    let old = |has_vectors| {
        operator(has_vectors)
            .output(port("saved_mean", "The batch's own means.").optional())
            .output(port("saved_var", "The reciprocals of its deviations.").optional())
    };
    let spatial = "Without it, each element of an item counts as a channel of its own.";
    let training = "Whether to use the batch's own statistics.";
    [
        (old(false).opsets(7..ALWAYS_SPATIAL_SINCE))
            .attr(Attr::new::<bool>("spatial").doc(spatial).default(true))
            .example((0..4).fold(Example::new().input([[3.0_f32]]), |it, _| it.input([1.0_f32]))),
        old(true).opsets(ALWAYS_SPATIAL_SINCE..TRAINING_SINCE),
        (operator(true).opsets(TRAINING_SINCE..))
            .attr(Attr::new::<bool>("training_mode").doc(training).default(false)),
    ]
}

pub(super) fn epsilon() -> Attr {
    Attr::new::<f64>("epsilon").doc("What is added to the variance.").default(1e-5_f32)
}

/// Checks that a parameter has a number for each channel of `x`. A vector is one channel.
pub(super) fn check_per_channel(x: &[Dim], parameter: Option<&[Dim]>) -> Result<()> {
    ensure!(!x.is_empty(), "the input has no batch axis");
    let (channels, found) =
        (x.get(1).map_or(1.into(), |&c| c), parameter.unwrap_or(&[Dim::UNKNOWN]));
    ensure!(shape::agree(found, &[channels]), "a parameter is {found:?}, but the input is {x:?}");
    Ok(())
}

/// The number of channels, and of the elements of one in one item of the batch.
pub(super) fn channels(x: &[usize]) -> (usize, usize) {
    (x.get(1).map_or(1, |&channels| channels), x.iter().skip(2).product())
}

fn infer(node: &Node<'_>) -> Result<()> {
    if let Some(x) = node.input(0)?.shape() {
        let norm = BatchNorm::new(node)?;
        (1..5).try_for_each(|index| norm.check_parameter(x, known_shape(node, index)))?;
    }
    for index in 1..node.num_outputs() {
        let given = node.input(statistic(index))?;
        node.infer_output(index, given.dtype(), given.shape())?;
    }
    infer_like_input(node)
}

/// The input whose type and shape an output after the first has.
fn statistic(output: usize) -> usize {
    3 + (output - 1) % 2
}

#[derive(Clone, Copy)]
struct BatchNorm {
    epsilon: f64,
    /// Only in training.
    momentum: Option<f64>,
    is_spatial: bool,
}

impl BatchNorm {
    fn new(node: &Node<'_>) -> Result<Self> {
        let is_training = match node.opset() {
            ..TRAINING_SINCE => node.num_outputs() > 1,
            _ => node.attr("training_mode")?,
        };
        Ok(Self {
            epsilon: node.attr("epsilon")?,
            momentum: is_training.then_some(node.attr("momentum")?),
            is_spatial: node.opset() >= ALWAYS_SPATIAL_SINCE || node.attr("spatial")?,
        })
    }

    fn check_parameter(&self, x: &[Dim], parameter: Option<&[Dim]>) -> Result<()> {
        if self.is_spatial || x.len() < 2 {
            return check_per_channel(x, parameter);
        }
        let found = parameter.unwrap_or(&x[1..]);
        ensure!(shape::agree(found, &x[1..]), "a parameter is {found:?}, but the input is {x:?}");
        Ok(())
    }

    fn check(&self, call: &Call<'_>) -> Result<()> {
        let x = shape::dims(call.shape(0)?);
        (1..5).try_for_each(|index| self.check_parameter(&x, run_dims(call, index).as_deref()))
    }

    fn normalise<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let (channels, len) = channels(call.shape(0)?);
        let (channels, len) = if self.is_spatial { (channels, len) } else { (channels * len, 1) };
        let (scale, bias) = (wide::input::<T>(call, 1)?, wide::input::<T>(call, 2)?);
        let given = [wide::input::<T>(call, 3)?, wide::input::<T>(call, 4)?];
        let used = match self.momentum {
            Some(_) => measure(call, channels, len)?,
            None => given,
        };
        for index in 1..call.num_outputs() {
            let (out, kept) = (call.scratch(channels)?, self.momentum.unwrap_or(1.0));
            let input = statistic(index);
            for (out, (given, used)) in
                out.iter_mut().zip(given[input - 3].iter().zip(used[input - 3]))
            {
                let (given, used) = (given.cast::<f64>(), used.cast::<f64>());
                *out = match index {
                    1 | 2 => given * kept + used * (1.0 - kept),
                    3 => used,
                    _ => (used + self.epsilon).sqrt().recip(),
                };
            }
            wide::write(call, index, call.dtype(input)?, call.shape(input)?, out)?;
        }
        wide::update(call, |input, out| {
            standardise::each_row(Cpu::of(call), input, out, len, &|row, _| {
                let c = row % channels;
                Affine::new(used.map(|all| all[c].cast()), self.epsilon, scale[c], bias[c])
            })
        })
    }
}

impl Kernel for BatchNorm {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        self.check(call)?;
        with_float!(call.dtype(0)?, T => self.normalise::<T>(call))
    }
}

fn on_cuda(node: &Node<'_>) -> Result<impl Kernel + use<>> {
    gpu::require_floats(node, 5)?;
    let norm @ BatchNorm { epsilon, momentum, is_spatial } = BatchNorm::new(node)?;
    gpu::require(is_spatial, "statistics for each channel")?;
    gpu::require(momentum.is_none() && node.num_outputs() == 1, "given statistics")?;
    Ok(move |call: &Call<'_>| {
        norm.check(call)?;
        let [input, scale, bias, mean, variance] = [0, 1, 2, 3, 4].map(|at| gpu::input(call, at));
        let (input, of, epsilon) = (input?, [scale?, bias?, mean?, variance?], epsilon as f32);
        let (out, len) = gpu::output_over(call, call.shape(0)?, 1)?;
        let (channels, pixels) = channels(call.shape(0)?);
        let in_quads = gpu::is_aligned(&[input, out], &[pixels]);
        let (launch, quads) = gpu::elements(PTX, "BatchNormalization", len, in_quads);
        let [pixels, channels] = [pixels, channels].map(gpu::divisor);
        // SAFETY: the function's parameters, with the sizes of these very tensors.
        unsafe {
            call.cuda()?
                .launch(launch, &[&input, &out, &len, &quads, &pixels, &channels, &of, &epsilon])
        }
    })
}

/// The means and the variances of the channels in this batch.
fn measure<'c, T: Number>(call: &'c Call<'_>, channels: usize, len: usize) -> Result<[&'c [T]; 2]> {
    let (x, means, variances) =
        (wide::input::<T>(call, 0)?, call.scratch(channels)?, call.scratch(channels)?);
    for channel in 0..channels {
        let rows = x.chunks_exact(len.max(1)).skip(channel).step_by(channels);
        [means[channel], variances[channel]] = standardise::moments(rows).map(T::from_f64);
    }
    Ok([means, variances])
}
