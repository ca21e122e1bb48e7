//! `ChannelsLastConv`.

use opweave_plugin::{
    Array, Attr, Block, Call, DType, Example, Kernel, Node, Operator, Result, Shared, ensure,
};

use super::depthwise::Depthwise;
use super::windows::Padded;
use super::winograd::{self, outliers};
use super::{channels_first, plane, with_channels_first};
use crate::fused::epilogue::{self, Activation, Ending};
use crate::linalg::epilogue::Epilogue;
use crate::linalg::gemm;
use crate::linalg::operand::{Left, Panels, Right};
use crate::linalg::product::Product;
use crate::simd::{Level, transpose};
use crate::spatial::conv::{Filters, SCALE, WEIGHTS, declare_fused};
use crate::spatial::window::Slide;
use crate::support::cpu::Cpu;
use crate::support::shape::{self, Sizes};
use crate::support::{known_shape, run_dims, wide};

pub(super) fn operator() -> Operator {
    let doc = "Computes the fused `Conv` with the channels last, for one group or for one of each channel.";
    let example = Example::new()
        .input(Array::new([1, 3, 1], [1.0_f32, 2.0, 3.0]))
        .input(Array::new([1, 1, 2], [1.0_f32, 2.0]));
    declare_fused("ChannelsLastConv", doc, WEIGHTS, &[DType::F32])
        .attr(
            Attr::new::<bool>("winograd")
                .doc("Whether to use that method where it suits.")
                .default(false),
        )
        .example(example.output(Array::new([1, 2, 1], [5.0_f32, 8.0])))
        .infer(|node| {
            let (filters, shapes) =
                (Filters::new(node)?, known_shape(node, 0).zip(known_shape(node, 1)));
            let shape = shapes.map(|(x, w)| {
                with_channels_first(x, true, |x| filters.shape(x, w, known_shape(node, 2)))
            });
            node.infer_output(0, Some(DType::F32), shape.transpose()?.as_deref())
        })
        .cpu(Conv::new)
}

struct Conv {
    filters: Filters,
    /// Constant weights, as [`arrange`] leaves them.
    packed: Option<Shared<Block<f32>>>,
    /// For Winograd's method: the [gains](outliers::gains) of constant weights.
    gains: Option<Vec<f32>>,
    activation: Option<Activation>,
}

/// The filters, the channels of one, and its taps.
fn sizes(groups: usize, weights: &[usize]) -> Result<[usize; 3]> {
    ensure!(weights.len() > 2 && !weights.contains(&0), "the weights {weights:?} have no taps");
    let fits = groups == 1 || weights[..2] == [groups, 1];
    ensure!(fits, "the weights {weights:?} are not for one group, or for one of each channel");
    Ok([weights[0], weights[1], weights[2..].iter().product()])
}

fn arranged_len(level: Level, groups: usize, [filters, channels, taps]: [usize; 3]) -> usize {
    if groups > 1 { filters * taps } else { Panels::new(level, filters).len(channels * taps) }
}

/// Makes a matrix with a column for each filter, and a row for each channel of each tap. For one
/// group it is packed.
pub(in crate::spatial) fn arrange(
    level: Level,
    groups: usize,
    [filters, channels, taps]: [usize; 3],
    from: &[f32],
    to: &mut [f32],
) {
    if groups > 1 {
        return transpose(level, from, to, [filters, taps], [taps, filters]);
    }
    let (panels, k) = (Panels::new(level, filters), channels * taps);
    // A few channels at a time are transposed, and then dealt out to their taps.
    let batch = (256 / taps).max(1);
    let mut rows = vec![0.0; batch * taps * panels.step(0)];
    for panel in 0..panels.count() {
        let (columns, step) = (panels.columns(panel), panels.step(panel));
        rows.fill(0.0);
        for first in (0..channels).step_by(batch) {
            let len = batch.min(channels - first) * taps;
            transpose(
                level,
                &from[columns.start * k + first * taps..],
                &mut rows,
                [columns.len(), len],
                [k, step],
            );
            for (at, row) in rows.chunks_exact(step).take(len).enumerate() {
                let place = at % taps * channels + first + at / taps;
                to[panels.range(k, panel, place..place + 1)].copy_from_slice(row);
            }
        }
    }
}

/// Multiplies the windows of one group by its arranged weights.
pub(in crate::spatial) fn by_product(
    cpu: Cpu<'_>,
    slides: &[Slide],
    [filters, channels, taps]: [usize; 3],
    [input, packed]: [&[f32]; 2],
    epilogue: &Epilogue<'_>,
    out: &mut [f32],
) -> Result<()> {
    let product = Product::single(out.len() / filters, channels * taps, filters);
    let images = slides.iter().fold(product.m, |pixels, slide| pixels / slide.output);
    let padded = Padded::new(cpu, slides, [images, channels, channels], input, 0.0)?;
    gemm::multiply_then(
        cpu,
        &product,
        Left::Windows(padded.windows(0)),
        Right::Packed(packed),
        epilogue,
        out,
    )
}

impl Conv {
    fn new(node: &Node<'_>) -> Result<Self> {
        let (filters, activation) = (Filters::new(node)?, epilogue::activation(node)?);
        let (mut packed, mut gains, groups, level) = (None, None, filters.groups, Level::new());
        if let Some(weights) = node.input(1)?.value() {
            let (sizes, data) = (sizes(groups, weights.shape())?, weights.data()?);
            if node.attr("winograd")?
                && groups == 1
                && filters.window.is_dense()
                && winograd::suits(weights.shape())
            {
                gains = Some(outliers::gains(data, sizes[1] * sizes[2]));
            }
            let layout = format!("{groups} groups of {sizes:?}, by taps");
            packed =
                Some(node.shared_block(1, &layout, arranged_len(level, groups, sizes), |to| {
                    arrange(level, groups, sizes, data, to);
                    Ok(())
                })?);
            node.release_input(1)?;
        }
        Ok(Self { filters, packed, gains, activation })
    }

    /// Checks the shapes of a run, and tells that of its output.
    fn shape(&self, call: &Call<'_>) -> Result<Sizes> {
        let (x, w, bias) =
            (shape::dims(call.shape(0)?), shape::dims(call.shape(1)?), run_dims(call, 2));
        let shape = with_channels_first(&x, true, |x| self.filters.shape(x, &w, bias.as_deref()))?;
        let scale = run_dims(call, SCALE).unwrap_or_else(|| w[..1].into());
        ensure!(shape::agree(&scale, &w[..1]), "the scale is {scale:?}, for {:?} filters", w[0]);
        shape::sizes(&shape)
    }
}

impl Kernel for Conv {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, shape, groups) = (Cpu::of(call), self.shape(call)?, self.filters.groups);
        let (x, w) = (call.input(0)?, call.shape(1)?);
        let (sizes @ [filters, channels, _], input) = (sizes(groups, w)?, x.data()?);
        let slides =
            plane(&self.filters.window.slides(&channels_first(x.shape(), true), &w[2..])?)?;
        let (ending, out) = (Ending::of(call, &shape, &self.activation)?, call.output(0, &shape)?);
        if out.is_empty() {
            return Ok(());
        }
        let weights: &[f32] = match &self.packed {
            Some(packed) => packed,
            None => {
                let packed = call.scratch(arranged_len(cpu.level, groups, sizes))?;
                arrange(cpu.level, groups, sizes, call.input(1)?.data()?, packed);
                packed
            }
        };
        ending.as_epilogue(wide::optional(call, SCALE)?, wide::optional(call, 2)?, |epilogue| {
            if groups > 1 {
                return Depthwise { slides, channels: filters, input, weights, epilogue }
                    .convolve(cpu, out);
            }
            if let Some(gains) = self.gains.as_ref().filter(|_| winograd::pays(slides))
                && !outliers::any(cpu, slides, input, gains)?
                && (winograd::Job { channels, filters, slides, input, packed: weights, epilogue })
                    .convolve(cpu, out)?
            {
                return Ok(());
            }
            by_product(cpu, &slides, sizes, [input, weights], epilogue, out)
        })
    }
}
