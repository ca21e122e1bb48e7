//! `Dense`.

use opweave_plugin::{Attr, Call, Dim, Kernel, Node, Operator, Result, ensure};

use super::epilogue::{self, Activation, Ending};
use super::{floats, private};
use crate::linalg::cuda::epilogue::Epilogue;
use crate::linalg::cuda::{self, Weights};
use crate::linalg::gemm;
use crate::linalg::operand::{Left, Right};
use crate::linalg::product::{Product, product_shape};
use crate::linalg::tile::Rows;
use crate::linalg::weights::Packed;
use crate::support::cpu::Cpu;
use crate::support::shape::{self, Dims, Sizes};
use crate::support::staged::SINGLES;
use crate::support::{gpu, known_shape, run_dims, wide};

pub(super) fn operator() -> Operator {
    let dense =
        private("Dense", "Multiplies by a matrix, adds a bias and a residual, and activates.")
            .uses_every_thread()
            .input(floats("X", "Rows of K elements."))
            .input(floats("W", "A K by N matrix.").rank(2))
            .input(floats("B", "A bias for each of the N columns.").rank(1).optional())
            .output(floats("Y", "Rows of N elements."))
            .attr(Attr::new::<bool>("transposed").doc("Whether `W` is N by K.").default(false));
    epilogue::declare(dense, SINGLES)
        .infer(infer)
        .cpu(|node| {
            let is_transposed = node.attr("transposed")?;
            let (packed, activation) =
                (Packed::new(node, is_transposed)?, epilogue::activation(node)?);
            Ok(Dense { is_transposed, packed, activation })
        })
        .cuda(on_cuda)
}

fn infer(node: &Node<'_>) -> Result<()> {
    let (w, is_transposed) =
        (known_shape(node, 1).unwrap_or(&[Dim::UNKNOWN; 2]), node.attr("transposed")?);
    let shape = known_shape(node, 0).map(|x| shape(x, w, known_shape(node, 2), is_transposed));
    node.infer_output(0, node.input(0)?.dtype(), shape.transpose()?.as_deref())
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
    packed: Option<Packed>,
    activation: Option<Activation>,
}

impl Kernel for Dense {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, x) = (Cpu::of(call), call.shape(0)?);
        let (shape, bias) =
            (output_shape(call, self.is_transposed)?, wide::optional::<f32>(call, 2)?);
        let ending = Ending::of(call, &shape, &self.activation)?;
        wide::output(call, &shape, |out: &mut [f32]| {
            let (mut k, n) = (x[x.len() - 1], shape[shape.len() - 1]);
            let (mut x, mut w) = (wide::input(call, 0)?, self.weights(call)?);
            if k == 0 {
                let zeros = call.scratch(out.len())?;
                zeros.fill(0.0);
                (k, x, w) = (1, &*zeros, Right::Plain(zeros));
            }
            let product = Product::single(out.len() / n, k, n);
            ending.as_epilogue(None, bias, |epilogue| {
                gemm::multiply_then(cpu, &product, Left::Plain(x), w, epilogue, out)
            })
        })
    }
}

impl Dense {
    fn weights<'c>(&'c self, call: &'c Call<'_>) -> Result<Right<'c>> {
        Ok(match &self.packed {
            Some(packed) => packed.right(),
            None if self.is_transposed => {
                Right::Columns(Rows { first: wide::input(call, 1)?, step: call.shape(1)?[1] })
            }
            None => Right::Plain(wide::input(call, 1)?),
        })
    }
}

fn on_cuda(node: &Node<'_>) -> Result<impl Kernel + use<>> {
    gpu::require_floats(node, node.num_inputs())?;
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
