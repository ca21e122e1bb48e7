//! `MatMul`.

use opweave_plugin::{Block, Call, DType, Kernel, Node, Operator, Port, Result, Shared};

use super::cuda::Weights;
use super::cuda::epilogue::Epilogue;
use super::gemm;
use super::operand::{self, Right};
use super::product::{Factor, Product, product_shape, with_factor};
use crate::support::cpu::Cpu;
use crate::support::number::NUMBERS;
use crate::support::{gpu, infer_shared_type, onnx, shared_type, wide};

pub(super) fn operator() -> Operator {
    let doc = "Multiplies matrices, as NumPy's `matmul` does: the last two axes are the matrices, \
               and the others broadcast. Integers wrap.";
    onnx("MatMul", doc)
        .costly()
        .uses_every_thread()
        .input(Port::new("A").doc("M by K matrices, or a vector of K.").types(NUMBERS))
        .input(Port::new("B").doc("K by N matrices, or a vector of K.").types(NUMBERS))
        .output(Port::new("Y").doc("M by N matrices, less the axis of a vector.").types(NUMBERS))
        .infer(infer)
        .cpu(|node| Ok(MatMul { packed: pack_constant(node, false)? }))
        .cuda(on_cuda)
}

fn infer(node: &Node<'_>) -> Result<()> {
    let shapes = node.input(0)?.shape().zip(node.input(1)?.shape());
    let shape = shapes.map(|(a, b)| product_shape(a, b)).transpose()?;
    node.infer_output(0, infer_shared_type(node)?, shape.as_deref())
}

struct MatMul {
    /// A constant `B`, in the order in which the products read it.
    packed: Option<Shared<Block<f32>>>,
}

/// Packs and releases the second input if it is a constant that the tiles can multiply by.
pub(crate) fn pack_constant(
    node: &Node<'_>,
    is_transposed: bool,
) -> Result<Option<Shared<Block<f32>>>> {
    let constant = node.input(1)?.value().filter(|b| b.dtype() == DType::F32 && !b.is_empty());
    let Some((b, &[.., rows, columns])) = constant.map(|b| (b, b.shape())) else { return Ok(None) };
    let (k, n) = if is_transposed { (columns, rows) } else { (rows, columns) };
    if n == 1 {
        return Ok(None);
    }
    let level = fearless_simd::Level::new();
    let (len, b) = (operand::packed_len(level, b.len(), n), b.data()?);
    let layout = if is_transposed { "transposed panels" } else { "panels" };
    let packed = node.shared_block(1, layout, len, |packed| {
        match is_transposed {
            true => operand::pack_transposed(level, b, k, packed),
            false => operand::pack(level, b, k, n, packed),
        }
        Ok(())
    })?;
    node.release_input(1)?;
    Ok(Some(packed))
}

impl Kernel for MatMul {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, dtype) = (Cpu::of(call), shared_type(call)?);
        let (product, shape) = Product::new(call.shape(0)?, call.shape(1)?)?;
        if let Some(packed) = &self.packed {
            let (a, out) = (call.input(0)?.data()?, call.output(0, &shape)?);
            return gemm::multiply(cpu, &product, a, Right::Packed(packed), out);
        }
        with_factor!(dtype, T => wide::output(call, &shape, |out| {
            T::multiply(cpu, &product, wide::input(call, 0)?, wide::input(call, 1)?, out)
        }))
    }
}

fn on_cuda(node: &Node<'_>) -> Result<impl Kernel + use<>> {
    gpu::require_f32(node, 2)?;
    let weights = Weights::new(node, false)?;
    Ok(move |call: &Call<'_>| {
        let (product, shape) = Product::new(call.shape(0)?, call.shape(1)?)?;
        let (out, _) = gpu::output(call, &shape)?;
        weights.multiply(call, &product, false, &Epilogue::new(out, product.n))
    })
}
