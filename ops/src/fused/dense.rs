//! `Dense`.

use fearless_simd::dispatch;
use opweave_plugin::{
    Attr, Block, Call, DType, Dim, Kernel, Node, Operator, Result, Shared, ensure,
};

use super::epilogue::{self, Activation, Ending};
use super::{port, private};
use crate::linalg::cuda::epilogue::Epilogue;
use crate::linalg::cuda::{self, Weights};
use crate::linalg::gemm;
use crate::linalg::matmul::pack_constant;
use crate::linalg::operand::{self, Left, Right};
use crate::linalg::product::{Product, product_shape};
use crate::support::cpu::Cpu;
use crate::support::shape::{self, Dims, Sizes};
use crate::support::{gpu, known_shape, run_dims, wide};

pub(super) fn operator() -> Operator {
    let dense =
        private("Dense", "Multiplies by a matrix, adds a bias and a residual, and activates.")
            .uses_every_thread()
            .input(port("X", "Rows of K elements."))
            .input(port("W", "A K by N matrix.").rank(2))
            .input(port("B", "A bias for each of the N columns.").rank(1).optional())
            .output(port("Y", "Rows of N elements."))
            .attr(Attr::new::<bool>("transposed").doc("Whether `W` is N by K.").default(false));
    epilogue::declare(dense)
        .infer(infer)
        .cpu(|node| {
            let is_transposed = node.attr("transposed")?;
            let (packed, activation) =
                (pack_constant(node, is_transposed)?, epilogue::activation(node)?);
            Ok(Dense { is_transposed, packed, activation })
        })
        .cuda(on_cuda)
}

fn infer(node: &Node<'_>) -> Result<()> {
    let (w, is_transposed) =
        (known_shape(node, 1).unwrap_or(&[Dim::UNKNOWN; 2]), node.attr("transposed")?);
    let shape = known_shape(node, 0).map(|x| shape(x, w, known_shape(node, 2), is_transposed));
    node.infer_output(0, Some(DType::F32), shape.transpose()?.as_deref())
}

fn shape(x: &[Dim], w: &[Dim], bias: Option<&[Dim]>, is_transposed: bool) -> Result<Dims> {
    let [k, n] = if is_transposed { [w[1], w[0]] } else { [w[0], w[1]] };
    let bias = bias.unwrap_or(&[Dim::UNKNOWN]);
    ensure!(shape::agree(bias, &[n]), "the bias is {bias:?}, but there are {n:?} columns");
    product_shape(x, &[k, n])
}

fn output_shape(call: &Call<'_>, is_transposed: bool) -> Result<Sizes> {
    let [x, w] = [call.shape(0)?, call.shape(1)?].map(shape::dims);
    shape::sizes(&shape(&x, &w, run_dims(call, 2).as_deref(), is_transposed)?)
}

struct Dense {
    is_transposed: bool,
    packed: Option<Shared<Block<f32>>>,
    activation: Option<Activation>,
}

impl Kernel for Dense {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, x) = (Cpu::of(call), call.input(0)?);
        let (shape, bias) =
            (output_shape(call, self.is_transposed)?, wide::optional::<f32>(call, 2)?);
        let (ending, out) = (Ending::of(call, &shape, &self.activation)?, call.output(0, &shape)?);
        if out.is_empty() {
            return Ok(());
        }
        let (level, k, n) = (cpu.level, x.shape()[x.shape().len() - 1], shape[shape.len() - 1]);
        let finish = |row: usize, column: usize, sums: &mut [f32]| {
            dispatch!(level, _ => {
                if let Some(bias) = bias {
                    sums.iter_mut().zip(&bias[column..]).for_each(|(sum, bias)| *sum += bias);
                }
                ending.apply(row * n + column, sums);
            });
        };
        if k == 0 {
            out.fill(0.0);
            out.chunks_mut(n).enumerate().for_each(|(row, sums)| finish(row, 0, sums));
            return Ok(());
        }
        let w = match &self.packed {
            Some(packed) => Right::Packed(packed),
            None if self.is_transposed => {
                let packed = call.scratch(operand::packed_len(level, k * n, n))?;
                operand::pack_transposed(level, call.input(1)?.data()?, k, packed);
                Right::Packed(packed)
            }
            None => Right::Plain(call.input(1)?.data()?),
        };
        let product = Product::single(out.len() / n, k, n);
        gemm::multiply_then(cpu, &product, Left::Plain(x.data()?), w, out, Some(&finish))
    }
}

fn on_cuda(node: &Node<'_>) -> Result<impl Kernel + use<>> {
    gpu::require_f32(node, node.num_inputs())?;
    let (is_transposed, activation) =
        (node.attr("transposed")?, cuda::epilogue::Activation::new(node)?);
    let weights = Weights::new(node, is_transposed)?;
    Ok(move |call: &Call<'_>| {
        let (x, shape) = (call.shape(0)?, output_shape(call, is_transposed)?);
        let (rows, n) = (shape[..shape.len() - 1].iter().product(), shape[shape.len() - 1]);
        let epilogue = Epilogue::new(gpu::output(call, &shape)?.0, n)
            .bias(gpu::optional(call, 2)?, [0, 1])
            .ending(call, &shape, activation)?;
        weights.multiply(call, &Product::single(rows, x[x.len() - 1], n), false, &epilogue)
    })
}
