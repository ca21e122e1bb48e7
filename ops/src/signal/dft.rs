//! `DFT`.

use opweave_plugin::{
    Array, Attr, Call, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use super::fft::{Complex, Fft, conjugate};
use super::{Integers, SINCE, check_parts, half_spectrum, integer_port};
use crate::movement::rearranged;
use crate::support::cpu::Cpu;
use crate::support::list::List;
use crate::support::number::{FLOATS, Number};
use crate::support::shape::{self, Dims};
use crate::support::walk::{Axis, Walk};
use crate::support::wide::{self, with_float};
use crate::support::{known_shape, onnx};

const AXIS_INPUT_SINCE: i64 = 20;

pub(super) fn operators() -> [Operator; 2] {
    let operator = || {
        let input = "Signals whose last axis has size 1, or 2 for real and imaginary parts.";
        let length = "The length to cut or pad to. Without it, the axis's size n, or 2 · (n - 1) \
                      for a one-sided inverse.";
        let output = "Complex numbers, or real ones from a one-sided inverse.";
        let onesided =
            "Whether the spectrum holds only its first `dft_length` / 2 + 1 frequencies.";
        let example = Example::new().input(Array::new([1, 2, 1], [1.0_f32, 2.0]));
        onnx("DFT", "Computes the discrete Fourier transform along an axis, of any length.")
            .input(Port::new("input").doc(input).types(FLOATS))
            .input(integer_port("dft_length", length).optional())
            .output(Port::new("output").doc(output).types(FLOATS))
            .attr(Attr::new::<bool>("inverse").doc("Whether to invert it.").default(false))
            .attr(Attr::new::<bool>("onesided").doc(onesided).default(false))
            .example(example)
            .infer(infer)
            .cpu(Dft::new)
    };
    let axis = Attr::new::<i64>("axis").doc("The axis, which is not the last.").default(1);
    let axis_port = integer_port("axis", "The axis, which is not the last. Without it, -2.");
    [
        operator().opsets(SINCE..AXIS_INPUT_SINCE).attr(axis),
        operator().opsets(AXIS_INPUT_SINCE..).input(axis_port.optional()),
    ]
}

fn infer(node: &Node<'_>) -> Result<()> {
    let dft = Dft::new(node)?;
    let shape = known_shape(node, 0).map(|x| dft.geometry(x, Integers::Known(node))).transpose()?;
    node.infer_output(0, node.input(0)?.dtype(), shape.as_ref().map(|(shape, ..)| &shape[..]))
}

struct Dft {
    axis: Option<i64>,
    is_inverse: bool,
    is_onesided: bool,
}

impl Dft {
    fn new(node: &Node<'_>) -> Result<Self> {
        let axis = if node.opset() < AXIS_INPUT_SINCE { node.attr("axis")? } else { None };
        Ok(Self { axis, is_inverse: node.attr("inverse")?, is_onesided: node.attr("onesided")? })
    }

    fn gives_real(&self) -> bool {
        self.is_inverse && self.is_onesided
    }

    /// The output's shape, and if they are known the axis and the length of the transform.
    fn geometry(&self, x: &[Dim], inputs: Integers<'_>) -> Result<(Dims, usize, Dim)> {
        ensure!(x.len() >= 2, "the input must have at least two axes, not {}", x.len());
        let (last, given) = (x.len() - 1, inputs.size(1, "dft_length", 1)?);
        check_parts(x[last])?;
        let named = match (self.axis, inputs.list(2)?) {
            (Some(axis), _) => Some(axis),
            (None, List::Omitted) => Some(-2),
            (None, list) => list.single("axis")?,
        };
        let mut shape = if named.is_some() { x.into() } else { shape::unknown(x.len())? };
        shape[last] = if self.gives_real() { 1 } else { 2 }.into();
        let Some(named) = named else { return Ok((shape, 0, Dim::UNKNOWN)) };
        let axis = shape::axis(named, x.len())?;
        ensure!(axis != last, "the axis cannot be the last, which holds the parts of a number");
        let len = match (given, x[axis].size()) {
            (Some(len), _) => len,
            (None, Some(size)) if self.gives_real() => shape::dim(size.saturating_sub(1) * 2)?,
            (None, None) if self.gives_real() => Dim::UNKNOWN,
            (None, _) => x[axis],
        };
        ensure!(len.size() != Some(0), "the length of the transform is 0");
        shape[axis] = if self.is_onesided && !self.is_inverse { half_spectrum(len) } else { len };
        shape::count(&shape).map(|_| (shape, axis, len))
    }

    fn transform<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, own) = (Cpu::of(call), call.shape(0)?);
        let (shape, axis, len) = self.geometry(&shape::dims(own), Integers::Given(call))?;
        let (shape, len, last) = (shape::sizes(&shape)?, len.size().unwrap_or(0), own.len() - 1);
        wide::output(call, &shape, |out: &mut [T]| {
            let (x, inner) =
                (wide::input::<T>(call, 0)?, shape[axis + 1..last].iter().product::<usize>());
            let (parts, count) = ([own[last], shape[last]], own[axis]);
            let load = |line: usize, signal: &mut [Complex]| {
                let first = line / inner * count * inner + line % inner;
                let wanted = if self.gives_real() { len / 2 + 1 } else { len };
                signal.fill([0.0; 2]);
                for (at, to) in signal[..count.min(wanted)].iter_mut().enumerate() {
                    *to = number(x, parts[0], first + at * inner);
                }
                if self.gives_real() {
                    (wanted..len).for_each(|at| signal[at] = conjugate(signal[len - at]));
                }
            };
            let lines =
                Lines { len, kept: shape[axis], parts: parts[1], is_inverse: self.is_inverse };
            if inner == 1 {
                return lines.transform(cpu, &load, out);
            }
            let by_line = call.scratch(out.len())?;
            lines.transform(cpu, &load, by_line)?;
            let line = shape[axis] * parts[1];
            let axes = [
                (out.len() / line / inner, line * inner),
                (shape[axis], parts[1]),
                (inner, line),
                (parts[1], 1),
            ];
            let walk = Walk::new(axes.map(|(size, step)| Axis { size, steps: [step] }));
            out.copy_from_slice(rearranged(cpu, by_line, walk)?);
            Ok(())
        })
    }
}

impl Kernel for Dft {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        with_float!(call.dtype(0)?, T => self.transform::<T>(call))
    }
}

/// One of the numbers in `x`, each of which has 1 or 2 parts.
pub(super) fn number<T: Number>(x: &[T], parts: usize, at: usize) -> Complex {
    [x[at * parts].cast(), if parts == 2 { x[at * 2 + 1].cast() } else { 0.0 }]
}

/// Many transforms of one length.
pub(super) struct Lines {
    pub(super) len: usize,
    /// How many numbers of each result to keep, and how many parts of each number.
    pub(super) kept: usize,
    pub(super) parts: usize,
    pub(super) is_inverse: bool,
}

impl Lines {
    /// Fills `out` with one result after another. `load` gives the signal of each.
    pub(super) fn transform<T: Number>(
        &self,
        cpu: Cpu<'_>,
        load: &(dyn Fn(usize, &mut [Complex]) + Sync),
        out: &mut [T],
    ) -> Result<()> {
        let (fft, core, width) = (Fft::new(cpu, self.len)?, cpu.core(), self.kept * self.parts);
        let scale = if self.is_inverse { 1.0 / self.len as f64 } else { 1.0 };
        cpu.split_with(out, width, fft.cost() / width, 2 * fft.room(), &|start, out, room| {
            let room = room.as_chunks_mut().0;
            for (line, out) in (start / width..).zip(out.chunks_exact_mut(width)) {
                load(line, &mut room[..self.len]);
                if self.is_inverse {
                    room[1..self.len].reverse();
                }
                fft.transform(core, room)?;
                for (out, result) in out.chunks_exact_mut(self.parts).zip(&*room) {
                    out.iter_mut().zip(result).for_each(|(out, x)| *out = T::from_f64(x * scale));
                }
            }
            Ok(())
        })
    }
}
