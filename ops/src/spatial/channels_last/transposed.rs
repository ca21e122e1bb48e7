//! `ChannelsLastConvTranspose`.
//!
//! A matrix product gives what each pixel of the input contributes through each tap. Each pixel of
//! the output then adds up the contributions that reach it.

use opweave_plugin::{
    Array, Block, Call, DType, Example, Kernel, Node, Operator, Result, Shared, ensure,
};

use super::{plane, with_channels_first};
use crate::fused::private;
use crate::linalg::gemm;
use crate::linalg::operand::{Panels, Right};
use crate::linalg::product::Product;
use crate::simd::{Level, dispatch};
use crate::spatial::conv;
use crate::spatial::conv_transpose::{ConvTranspose, WEIGHTS, declare_sizes};
use crate::spatial::window::{Slide, Slides};
use crate::support::cpu::Cpu;
use crate::support::staged::add;
use crate::support::{known_shape, run_dims, shape, wide};

pub(super) fn operator() -> Operator {
    let operator = private(
        "ChannelsLastConvTranspose",
        "Computes `ConvTranspose` for one group, with the channels last.",
    );
    let example = Example::new()
        .input(Array::new([1, 2, 1], [1.0_f32, 2.0]))
        .input(Array::new([1, 1, 2], [1.0_f32, 3.0]));
    declare_sizes(conv::declare(operator, WEIGHTS, &[DType::F32]))
        .uses_every_thread()
        .example(example.output(Array::new([1, 3, 1], [1.0_f32, 5.0, 6.0])))
        .infer(|node| {
            let (conv, shapes) =
                (ConvTranspose::new(node)?, known_shape(node, 0).zip(known_shape(node, 1)));
            ensure!(conv.filters.groups == 1, "there is more than one group");
            let shape = shapes.map(|(x, w)| {
                with_channels_first(x, true, |x| conv.shape(x, w, known_shape(node, 2)))
            });
            node.infer_output(0, Some(DType::F32), shape.transpose()?.as_deref())
        })
        .cpu(Transposed::new)
}

struct Transposed {
    conv: ConvTranspose,
    packed: Option<Shared<Block<f32>>>,
}

/// The panels of a matrix with a row for each channel, and a column for each filter of each tap.
fn panels(weights: &[usize]) -> Panels {
    Panels::new(Level::new(), weights[1..].iter().product())
}

fn pack(shape: &[usize], weights: &[f32], packed: &mut [f32]) {
    let (filters, taps) = (shape[1], shape[2..].iter().product::<usize>());
    let places: Vec<_> =
        (0..filters * taps).map(|column| column % filters * taps + column / filters).collect();
    panels(shape)
        .fill(shape[0], packed, |row, column| weights[row * filters * taps + places[column]]);
}

impl Transposed {
    fn new(node: &Node<'_>) -> Result<Self> {
        let mut packed = None;
        if let Some(w) = node.input(1)?.value().filter(|w| w.shape().len() > 2 && !w.is_empty()) {
            let (layout, len) = (
                format!("transposed filters of {:?}", w.shape()),
                panels(w.shape()).len(w.shape()[0]),
            );
            packed = Some(node.shared_block(1, &layout, len, |to| {
                w.data().map(|data| pack(w.shape(), data, to))
            })?);
            node.release_input(1)?;
        }
        Ok(Self { conv: ConvTranspose::new(node)?, packed })
    }
}

/// Each tap that reaches a position of the output, with the position of the input that it comes from.
#[inline(always)]
fn sources(slide: Slide, position: usize) -> impl Iterator<Item = [usize; 2]> {
    let padded = position + slide.pads[0];
    let (first, step) =
        if slide.dilation == 1 { (padded % slide.stride, slide.stride) } else { (0, 1) };
    (first..slide.taps).step_by(step).filter_map(move |tap| {
        let distance = padded.checked_sub(tap * slide.dilation)?;
        (distance.is_multiple_of(slide.stride) && distance / slide.stride < slide.output)
            .then_some([tap, distance / slide.stride])
    })
}

impl Kernel for Transposed {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, x, w, bias) = (Cpu::of(call), call.input(0)?, call.shape(1)?, run_dims(call, 2));
        let rule = |x: &[_]| self.conv.shape(x, &shape::dims(w), bias.as_deref());
        let out = call.output(
            0,
            &shape::sizes(&with_channels_first(&shape::dims(x.shape()), true, rule)?)?,
        )?;
        let axes = w.len() - 2;
        let slides =
            (0..axes).map(|axis| self.conv.slide([axis, axes], x.shape()[1 + axis], w[2 + axis]));
        let [down, across] = plane(&slides.collect::<Result<Slides>>()?)?;
        if out.is_empty() {
            return Ok(());
        }
        let weights: &[f32] = match &self.packed {
            Some(packed) => packed,
            None => {
                let packed = call.scratch(panels(w).len(w[0]))?;
                pack(w, call.input(1)?.data()?, packed);
                packed
            }
        };
        let (level, filters, bias) = (cpu.level, w[1], wide::optional::<f32>(call, 2)?);
        let (pixels, taps) = (x.shape()[..=axes].iter().product(), down.taps * across.taps);
        let parts = call.scratch(usize::saturating_mul(pixels, taps * filters))?;
        gemm::multiply(
            cpu,
            &Product::single(pixels, w[0], taps * filters),
            x.data()?,
            Right::Packed(weights),
            parts,
        )?;
        cpu.split(out, filters, 2 + taps, &|start, out| {
            dispatch!(level, _ => for (pixel, out) in (start / filters..).zip(out.chunks_exact_mut(filters)) {
                match bias {
                    Some(bias) => out.copy_from_slice(bias),
                    None => out.fill(0.0),
                }
                let (row, column) = (pixel / across.input, pixel % across.input);
                for [i, y] in sources(down, row % down.input) {
                    for [j, x] in sources(across, column) {
                        let source = (row / down.input * down.output + y) * across.output + x;
                        add(out, &parts[(source * taps + i * across.taps + j) * filters..]);
                    }
                }
            });
            Ok(())
        })
    }
}
