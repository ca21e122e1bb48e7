//! `STFT`.

use opweave_plugin::{
    Array, Attr, Call, Dim, Error, Example, Node, Operator, Port, Result, ensure,
};

use super::dft::{Lines, number};
use super::fft::Complex;
use super::{Integers, SINCE, check_parts, half_spectrum, integer_port};
use crate::support::cpu::Cpu;
use crate::support::number::{FLOATS, Number};
use crate::support::wide::{self, with_float};
use crate::support::{agree, known_shape, onnx, run_dims, shape};

pub(super) fn operator() -> Operator {
    let port = |name, doc| Port::new(name).doc(doc).types(FLOATS);
    let signal = "N signals of L samples: N by L, N by L by 1, or N by L by 2 for complex ones.";
    let length = "The samples in a frame. Without it, the window's length, or else L.";
    let onesided = "Whether to keep only the first `frame_length` / 2 + 1 frequencies.";
    let example = Example::new().input(Array::new([1, 3, 1], [1.0_f32, 2.0, 3.0])).input(1_i64);
    onnx("STFT", "Computes the Fourier transform of each frame of a signal.")
        .opsets(SINCE..)
        .input(port("signal", signal).rank(2).rank(3))
        .input(integer_port("frame_step", "The samples from the start of one frame to the next."))
        .input(port("window", "The weight of each sample of a frame.").rank(1).optional())
        .input(integer_port("frame_length", length).optional())
        .output(port("output", "N by frames by frequencies by 2.").rank(4))
        .attr(Attr::new::<bool>("onesided").doc(onesided).default(true))
        .example(example.input([1.0_f32, 0.5]))
        .infer(infer)
        .cpu(|node| {
            let is_onesided = node.attr("onesided")?;
            Ok(move |call: &Call<'_>| with_float!(call.dtype(0)?, T => run::<T>(call, is_onesided)))
        })
}

fn infer(node: &Node<'_>) -> Result<()> {
    let signal = known_shape(node, 0).unwrap_or(&[Dim::UNKNOWN; 3]);
    let window = node.has_input(2).then(|| known_shape(node, 2).map_or(Dim::UNKNOWN, |w| w[0]));
    let (shape, _) = geometry(signal, window, Integers::Known(node), node.attr("onesided")?)?;
    let dtype = agree([0, 2].into_iter().filter_map(|index| node.input(index).ok()?.dtype()))?;
    node.infer_output(0, dtype, Some(&shape))
}

/// The output's shape, and the length and the step of the frames.
fn geometry(
    signal: &[Dim],
    window: Option<Dim>,
    inputs: Integers<'_>,
    is_onesided: bool,
) -> Result<([Dim; 4], [Dim; 2])> {
    signal.get(2).map_or(Ok(()), |&parts| check_parts(parts))?;
    let len = match (inputs.size(3, "frame_length", 1)?, window) {
        (Some(len), Some(window)) => shape::unify(len, window).ok_or_else(|| {
            Error::invalid(format_args!(
                "`frame_length` is {len:?}, but the window's is {window:?}"
            ))
        })?,
        (len, window) => len.or(window).unwrap_or(signal[1]),
    };
    ensure!(len.size() != Some(0), "a frame must have a sample");
    let (step, mut frames) = (inputs.required(1, "frame_step", 1)?, Dim::UNKNOWN);
    if let (Some(samples), Some(len)) = (signal[1].size(), len.size()) {
        ensure!(len <= samples, "a frame has {len} samples, but the signal has only {samples}");
        frames = step.size().map_or(frames, |step| ((samples - len) / step + 1).into());
    }
    let shape = [signal[0], frames, if is_onesided { half_spectrum(len) } else { len }, 2.into()];
    shape::count(&shape).map(|_| (shape, [len, step]))
}

fn run<T: Number>(call: &Call<'_>, is_onesided: bool) -> Result<()> {
    agree([0, 2].into_iter().filter_map(|index| call.dtype(index).ok()))?;
    let (own, window) = (call.shape(0)?, run_dims(call, 2).map(|window| window[0]));
    let (shape, frames) = geometry(&shape::dims(own), window, Integers::Given(call), is_onesided)?;
    let (shape, [len, step]) = (shape::sizes(&shape)?, frames.map(|dim| dim.size().unwrap_or(0)));
    let (x, window) = (wide::input::<T>(call, 0)?, wide::optional::<f64>(call, 2)?);
    let parts = own.get(2).map_or(1, |&parts| parts);
    let load = |line: usize, frame: &mut [Complex]| {
        let first = line / shape[1] * own[1] + line % shape[1] * step;
        for (at, to) in frame.iter_mut().enumerate() {
            let weight = window.map_or(1.0, |window| window[at]);
            *to = number(x, parts, first + at).map(|part| part * weight);
        }
    };
    let lines = Lines { len, kept: shape[2], parts: 2, is_inverse: false };
    wide::output(call, &shape, |out: &mut [T]| lines.transform(Cpu::of(call), &load, out))
}
