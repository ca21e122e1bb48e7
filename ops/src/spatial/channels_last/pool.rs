//! `ChannelsLastPool`.

use opweave_plugin::{
    Array, Attr, Call, DType, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use super::{channels_first, plane, with_channels_first};
use crate::fused::private;
use crate::simd::dispatch;
use crate::spatial::window::{self, Slide, Window};
use crate::support::cpu::Cpu;
use crate::support::number::Number;
use crate::support::shape::{self, Dims};

pub(super) fn operator() -> Operator {
    let port = |name, doc| Port::new(name).doc(doc).types(&[DType::F32, DType::I8, DType::U8]);
    let flag = |name, doc| Attr::new::<bool>(name).doc(doc).default(false);
    let example =
        Example::new().attr("kernel_shape", [2]).input(Array::new([1, 3, 1], [1.0_f32, 3.0, 2.0]));
    window::declare(
        private("ChannelsLastPool", "Computes `MaxPool` or `AveragePool` with the channels last."),
        true,
    )
    .input(port("X", "A batch, spatial axes and channels."))
    .output(port("Y", "An element for each window of each channel."))
    .attr(Attr::new::<Vec<i64>>("kernel_shape").doc("The taps on each spatial axis."))
    .attr(flag("ceil_mode", "Whether a last window that overhangs the padding counts."))
    .attr(flag("average", "Whether to take means, which only floats can."))
    .attr(flag("count_include_pad", "Whether the padding counts as zeros in a mean."))
    .example(example.output(Array::new([1, 2, 1], [3.0_f32, 3.0])))
    .infer(|node| {
        let (pool, x) = (Pool::new(node)?, node.input(0)?);
        node.infer_output(0, x.dtype(), x.shape().map(|x| pool.shape(x)).transpose()?.as_deref())
    })
    .cpu(Pool::new)
}

struct Pool {
    window: Window,
    averages: bool,
    counts_padding: bool,
}

impl Pool {
    fn new(node: &Node<'_>) -> Result<Self> {
        let window = Window::of_pool(node, true, node.attr("ceil_mode")?)?;
        Ok(Self {
            window,
            averages: node.attr("average")?,
            counts_padding: node.attr("count_include_pad")?,
        })
    }

    fn kernel(&self) -> &[usize] {
        self.window.kernel.as_deref().unwrap_or_default()
    }

    fn shape(&self, x: &[Dim]) -> Result<Dims> {
        let channels = x.last().copied().unwrap_or(Dim::UNKNOWN);
        with_channels_first(x, true, |x| {
            self.window.shape(x, channels, &shape::dims(self.kernel()))
        })
    }

    /// How many taps of an output a mean divides by.
    fn count(&self, slide: Slide, output: usize) -> usize {
        let padded =
            Slide { input: slide.input + slide.pads[0] + slide.pads[1], pads: [0; 2], ..slide };
        if self.counts_padding { padded } else { slide }.taps_inside(output).0.len()
    }

    /// Combines the elements of each window, and then calls `finish` with each pixel and its position.
    fn fold<T: Number>(
        &self,
        call: &Call<'_>,
        neutral: T,
        combine: impl Fn(T, T) -> T + Sync,
        finish: impl Fn(&mut [T], [(Slide, usize); 2]) + Sync,
    ) -> Result<()> {
        let (cpu, x) = (Cpu::of(call), call.input(0)?);
        let out = call.output::<T>(0, &shape::sizes(&self.shape(&shape::dims(x.shape()))?)?)?;
        let [down, across] =
            plane(&self.window.slides(&channels_first(x.shape(), true), self.kernel())?)?;
        let (level, channels, input) = (cpu.level, x.shape()[x.shape().len() - 1], x.data::<T>()?);
        cpu.split(out, channels, (down.taps * across.taps).saturating_add(2), &|start, out| {
            dispatch!(level, _ => for (pixel, out) in (start / channels..).zip(out.chunks_exact_mut(channels)) {
                let (row, x) = (pixel / across.output, pixel % across.output);
                let (image, y) = (row / down.output, row % down.output);
                let ((rows, top), (columns, left)) = (down.taps_inside(y), across.taps_inside(x));
                out.fill(neutral);
                for i in 0..rows.len() {
                    for j in 0..columns.len() {
                        let at = (image * down.input + top + i * down.dilation) * across.input + left + j * across.dilation;
                        for (total, &x) in out.iter_mut().zip(&input[at * channels..]) {
                            *total = combine(*total, x);
                        }
                    }
                }
                finish(out, [(down, y), (across, x)]);
            });
            Ok(())
        })
    }

    fn max<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        ensure!(!self.averages, "a mean needs floats, not {}", T::DTYPE);
        self.fold(call, T::LOWEST, T::greater, |_, _| ())
    }
}

impl Kernel for Pool {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        match call.dtype(0)? {
            DType::I8 => self.max::<i8>(call),
            DType::U8 => self.max::<u8>(call),
            _ if !self.averages => self.max::<f32>(call),
            _ => self.fold(call, 0.0, <f32 as Number>::add, |sums, position| {
                let [rows, columns] = position.map(|(slide, at)| self.count(slide, at) as f32);
                sums.iter_mut().for_each(|sum| *sum /= rows * columns);
            }),
        }
    }
}
