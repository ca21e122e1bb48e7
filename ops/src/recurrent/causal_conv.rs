//! `CausalConvWithState`, of the standard and of `com.microsoft`.

use opweave_plugin::{
    Attr, Call, DType, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use crate::fused::epilogue::Activation;
use crate::fused::function;
use crate::simd::dispatch;
use crate::support::cpu::Cpu;
use crate::support::inputs::{ANY, Inputs, positive, refuse_if, sample, sizes, times};
use crate::support::shape::{self, Dims};
use crate::support::staged::{SINGLES, Staged};
use crate::support::{choice, microsoft, onnx, wide};

const BIAS: usize = 2;
const PAST: usize = 3;
/// The attributes that only ONNX Runtime's CUDA kernel takes, and their defaults.
const UNSUPPORTED: [(&str, i64); 7] = [
    ("input_channel_offset", 0),
    ("input_channels", 0),
    ("ndim", 1),
    ("state_channels_last", -1),
    ("state_length", 0),
    ("state_update_capacity", 0),
    ("state_window", 0),
];

pub(super) fn operators() -> [Operator; 2] {
    let (name, doc) = (
        "CausalConvWithState",
        "Convolves each channel with its own filter over the present and earlier steps.",
    );
    let last = "Whether the steps come before the channels, which may have several axes.";
    let extended = declare(microsoft(name, doc), true)
        .attr(Attr::new::<i64>("dilation").doc("The distance between a filter's taps.").default(1))
        .attr(Attr::new::<bool>("channels_last").doc(last).default(false));
    let extended = UNSUPPORTED.iter().fold(extended, |operator, &(name, default)| {
        operator.attr(Attr::new::<i64>(name).doc("Only the default is supported.").default(default))
    });
    [declare(onnx(name, doc).opsets(27..), false), extended]
}

fn declare(operator: Operator, is_extended: bool) -> Operator {
    let port = |name, doc| Port::new(name).doc(doc).types(SINGLES);
    let activation = "`none`, or `silu` or `swish`, which are the same.";
    operator
        .input(port("input", "A batch, channels and steps."))
        .input(port("weight", "Channels, an axis of size 1, and taps.").rank(3))
        .input(port("bias", "What to add to each channel.").rank(1).optional())
        .input(
            port("past_state", "The earlier steps that the filter reaches, or else zeros.")
                .optional(),
        )
        .output(port("output", "The result, in the input's type and shape."))
        .output(port("present_state", "The `past_state` of the next call.").optional())
        .attr(Attr::new::<String>("activation").doc(activation).default("none"))
        .example(Example::new().input(sample(&[1, 2, 4])).input(sample(&[2, 1, 3])))
        .infer(move |node| {
            let (dtype, state) = CausalConv::new(node, is_extended)?.check(Inputs::Node(node))?;
            let mut outputs =
                (0..node.num_outputs()).zip([node.input(0)?.shape(), state.as_deref()]);
            outputs.try_for_each(|(index, shape)| node.infer_output(index, dtype, shape))
        })
        .cpu(move |node| CausalConv::new(node, is_extended))
}

struct CausalConv {
    dilation: usize,
    /// The axis of the steps.
    axis: usize,
    activation: Option<Activation>,
}

impl CausalConv {
    fn new(node: &Node<'_>, is_extended: bool) -> Result<Self> {
        let activates =
            choice(node, "activation", &[("none", false), ("silu", true), ("swish", true)])?;
        let activation = activates.then(|| function::named("Swish", &[])).transpose()?;
        if !is_extended {
            return Ok(Self { dilation: 1, axis: 2, activation });
        }
        for (name, default) in UNSUPPORTED {
            refuse_if(node.attr::<i64>(name)? != default, &format!("setting `{name}`"))?;
        }
        let axis = if node.attr("channels_last")? { 1 } else { 2 };
        Ok(Self { dilation: positive(node, "dilation")?, axis, activation })
    }

    /// The type of the outputs, and the shape of the state.
    fn check(&self, inputs: Inputs<'_>) -> Result<(Option<DType>, Option<Dims>)> {
        let dtype = inputs.dtype(&[0, 1, BIAS, PAST])?;
        let Some(mut state) = inputs.shape(0) else { return Ok((dtype, None)) };
        ensure!(
            state.len() == 3 || state.len() > 3 && self.axis == 1,
            "the input must have rank 3, not {}",
            state.len()
        );
        let channels = if self.axis == 1 { shape::product(&state[2..])? } else { state[1] };
        let [channels, _, taps] = inputs.fit(1, "weight", [channels, 1.into(), ANY])?;
        inputs.fit(BIAS, "bias", [channels])?;
        ensure!(taps.size() != Some(0), "the filters have no taps");
        state[self.axis] =
            times(taps.size().map_or(ANY, |taps| Dim::from(taps - 1)), self.dilation)?;
        let past = inputs.shape(PAST).unwrap_or_else(|| state.clone());
        ensure!(shape::agree(&past, &state), "`past_state` is {past:?}, but must be {state:?}");
        Ok((dtype, Some(state)))
    }
}

impl Kernel for CausalConv {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, dtype, shape) = (Cpu::of(call), call.dtype(0)?, call.shape(0)?);
        let state = self.check(Inputs::Call(call))?.1.unwrap_or_default();
        let present = Staged::new(call, 1, dtype, &state)?;
        let (x, past) = (wide::input::<f32>(call, 0)?, wide::optional::<f32>(call, PAST)?);
        let (&[channels, _, taps], [reach]) = (call.shape(1)?, sizes([state[self.axis]])?) else {
            unreachable!("the port has rank 3")
        };

        // A line is one channel's steps, or all of a sample if its channels come last.
        let step = if self.axis == 1 { channels } else { 1 };
        let (len, reach, gap) = (
            shape[self.axis].saturating_mul(step),
            reach * step,
            self.dilation.saturating_mul(step),
        );
        let at = move |line: usize, index: usize| match index.checked_sub(reach) {
            Some(index) => x[line * len + index],
            None => past.map_or(0.0, |past| past[line * reach + index]),
        };
        for (line, state) in present.data.chunks_exact_mut(reach.max(1)).enumerate() {
            (len..).zip(state).for_each(|(index, to)| *to = at(line, index));
        }
        present.finish(call)?;

        let (weights, bias, level) =
            (wide::input::<f32>(call, 1)?, wide::optional::<f32>(call, BIAS)?, cpu.level);
        let filters = Filters { weights, bias, taps, gap };
        wide::output::<f32>(call, shape, |out| {
            cpu.split_with(out, len, 2 * taps, reach + len, &|start, out, whole: &mut [f32]| {
                for (line, out) in (start / len..).zip(out.chunks_exact_mut(len)) {
                    (0..).zip(&mut whole[..reach]).for_each(|(index, to)| *to = at(line, index));
                    whole[reach..].copy_from_slice(&x[line * len..][..len]);
                    match step {
                        1 => dispatch!(level, _ => filters.along(line % channels, whole, out)),
                        _ => filters.across(whole, out),
                    }
                }
                self.activation.iter().for_each(|activation| activation(level, None, out));
                Ok(())
            })
        })
    }
}

struct Filters<'a> {
    weights: &'a [f32],
    bias: Option<&'a [f32]>,
    taps: usize,
    /// The elements from one tap to the next.
    gap: usize,
}

impl Filters<'_> {
    /// Convolves the steps of one channel.
    #[inline(always)]
    fn along(&self, channel: usize, line: &[f32], out: &mut [f32]) {
        out.fill(self.bias.map_or(0.0, |bias| bias[channel]));
        for (tap, weight) in self.weights[channel * self.taps..][..self.taps].iter().enumerate() {
            out.iter_mut().zip(&line[tap * self.gap..]).for_each(|(sum, x)| *sum += weight * x);
        }
    }

    /// Convolves steps that each have all channels.
    fn across(&self, line: &[f32], out: &mut [f32]) {
        let filters = self.weights.chunks_exact(self.taps).enumerate().cycle();
        for ((index, to), (channel, filter)) in out.iter_mut().enumerate().zip(filters) {
            let terms = filter.iter().zip(line[index..].iter().step_by(self.gap));
            let bias = self.bias.map_or(0.0, |bias| bias[channel]);
            *to = terms.fold(bias, |sum, (weight, x)| sum + weight * x);
        }
    }
}
