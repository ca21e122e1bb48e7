//! `DynamicQuantizeLSTM`.

use std::sync::Mutex;

use opweave_plugin::{
    Array, Call, DType, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use super::cell::Kind;
use super::layer::{self, Extents, Layer};
use super::unroll;
use crate::quantised::gemm::{self, Matrix, Rows, Weights};
use crate::support::cpu::Cpu;
use crate::support::inputs::{Inputs, sample, sizes, times};
use crate::support::{microsoft, shape, wide};

/// The positions of the scales of `W` and `R`. Each is followed by its zero points.
const SCALES: [usize; 2] = [8, 10];

pub(super) fn operator() -> Operator {
    let doc = "Computes `LSTM` with 8-bit weights, quantising what they multiply as it comes.";
    let bytes = |name, doc| Port::new(name).doc(doc).types(&[DType::I8, DType::U8]);
    let scale = |name| {
        Port::new(name)
            .doc("One for each direction, or for each of its columns.")
            .types(&[DType::F32])
            .rank(1)
            .rank(2)
    };
    let zero = |name| bytes(name, "The zero points, likewise.").rank(1).rank(2);
    let weights = [
        bytes("W", "The input's weights: directions, features, and all gates' units."),
        bytes("R", "The state's weights: directions, units, and all gates' units."),
    ];
    let matrix = || Array::new([1, 1, 4], [3_i8, -2, 1, 4]);
    let example = Example::new().input(sample(&[3, 2, 1])).input(matrix()).input(matrix());
    let example = (3..SCALES[0]).fold(example, |example, _| example.omit_input());
    layer::declare(microsoft("DynamicQuantizeLSTM", doc), Kind::Lstm, &[DType::F32], weights)
        .input(scale("W_scale"))
        .input(zero("W_zero_point"))
        .input(scale("R_scale"))
        .input(zero("R_zero_point"))
        .example(example.input([0.5_f32]).input([0_i8]).input([0.25_f32]).input([0_i8]))
        .infer(|node| {
            let layer = new_layer(node)?;
            check(&layer, Inputs::Node(node)).and_then(|_| layer.infer(node))
        })
        .cpu(|node| {
            let weights = [Weights::new(node, 1, false)?, Weights::new(node, 2, false)?];
            Ok(Quantised { layer: new_layer(node)?, weights })
        })
}

fn new_layer(node: &Node<'_>) -> Result<Layer> {
    let mut layer = Layer::new(node, Kind::Lstm, false)?;
    layer.is_quantised = true;
    Ok(layer)
}

fn check(layer: &Layer, inputs: Inputs<'_>) -> Result<Extents> {
    let extents = layer.extents(inputs)?;
    let most = [Dim::from(layer.cells.len()), times(extents.units, 4)?];
    for found in (SCALES[0]..SCALES[1] + 2).filter_map(|index| inputs.shape(index)) {
        let fits = shape::agree(&found, &most) || shape::agree(&found, &most[..1]);
        ensure!(fits, "a scale or zero point is {found:?}, but must be {most:?} or its first axis");
    }
    inputs.dtype(&[1, SCALES[0] + 1])?;
    inputs.dtype(&[2, SCALES[1] + 1])?;
    Ok(extents)
}

struct Quantised {
    layer: Layer,
    weights: [Weights; 2],
}

/// `W` or `R` in a run.
struct Operand<'a> {
    directions: usize,
    matrices: Matrix<'a>,
    scales: &'a [f32],
    zeros: &'a [i32],
}

impl Operand<'_> {
    fn multiply(
        &self,
        cpu: Cpu<'_>,
        direction: usize,
        x: &[f32],
        room: &mut [u8],
        out: &mut [f32],
    ) -> Result<()> {
        let own =
            |len: usize| len / self.directions * direction..len / self.directions * (direction + 1);
        let bytes = &mut room[..x.len()];
        let (scale, zero) = gemm::quantise(cpu, x, bytes)?;
        let left = (Rows { bytes, is_signed: false, zeros: &[zero.into()] }, scale);
        let right = (self.matrices.nth(direction), &self.scales[own(self.scales.len())]);
        gemm::multiply_scaled(cpu, left, right, &self.zeros[own(self.zeros.len())], &[], out)
    }
}

impl Kernel for Quantised {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (extents, directions) =
            (check(&self.layer, Inputs::Call(call))?, self.layer.cells.len());
        let operand = |at: usize| -> Result<_> {
            let (scales, zeros) =
                (wide::input(call, SCALES[at])?, gemm::zero_points(call, SCALES[at] + 1)?);
            Ok(Operand { directions, matrices: self.weights[at].matrices(call)?, scales, zeros })
        };
        let ([w, r], [batch, units]) =
            ([operand(0)?, operand(1)?], sizes([extents.batch, extents.units])?);
        let room = || call.scratch::<u8>(batch * units).map(Mutex::new);
        let rooms = [room()?, room()?];
        let weights = unroll::Weights {
            input: &|cpu, direction, x, out| {
                w.multiply(cpu, direction, x, cpu.scratch(x.len())?, out)
            },
            state: &|cpu, ([direction, _], _), state, out| {
                let mut room = rooms[direction].lock().expect("each direction has its own");
                r.multiply(cpu, direction, state, &mut room, out)
            },
        };
        unroll::run(call, &self.layer, &extents, weights)
    }
}
