//! `MatMul`.

use opweave_plugin::{Call, Kernel, Node, Operator, Port, Result};

use super::cuda::Weights;
use super::cuda::epilogue::Epilogue;
use super::gemm;
use super::product::{Factor, Product, product_shape, with_factor};
use super::weights::Packed;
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
        .cpu(|node| Ok(MatMul { packed: Packed::new(node, false)? }))
        .cuda(on_cuda)
}

fn infer(node: &Node<'_>) -> Result<()> {
    let shapes = node.input(0)?.shape().zip(node.input(1)?.shape());
    let shape = shapes.map(|(a, b)| product_shape(a, b)).transpose()?;
    node.infer_output(0, infer_shared_type(node)?, shape.as_deref())
}

struct MatMul {
    /// A constant `B`, in the order in which the products read it.
    packed: Option<Packed>,
}

impl Kernel for MatMul {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, dtype) = (Cpu::of(call), shared_type(call)?);
        let (product, shape) = Product::new(call.shape(0)?, call.shape(1)?)?;
        if let Some(packed) = &self.packed {
            let a = wide::input(call, 0)?;
            return wide::output(call, &shape, |out| {
                gemm::multiply(cpu, &product, a, packed.right(), out)
            });
        }
        with_factor!(dtype, T => wide::output(call, &shape, |out| {
            T::multiply(cpu, &product, wide::input(call, 0)?, wide::input(call, 1)?, out)
        }))
    }
}

fn on_cuda(node: &Node<'_>) -> Result<impl Kernel + use<>> {
    gpu::require_floats(node, 2)?;
    let weights = Weights::new(node, false)?;
    Ok(move |call: &Call<'_>| {
        let (product, shape) = Product::new(call.shape(0)?, call.shape(1)?)?;
        let (out, _) = gpu::output(call, &shape)?;
        weights.multiply(call, &product, false, &Epilogue::new(out, product.n))
    })
}
