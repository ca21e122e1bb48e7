//! `FusedMatMul`, and its older name `TransposeMatMul`.

use opweave_plugin::{Attr, Call, Dim, Kernel, Node, Operator, Port, Result, ensure};

use super::gemm;
use super::product::{Factor, Product, product_shape};
use super::weights::Packed;
use crate::movement::rearranged;
use crate::support::cpu::Cpu;
use crate::support::number::{FLOATS, Number};
use crate::support::shape::{self, PerAxis};
use crate::support::walk::{Axis, Walk};
use crate::support::wide::{self, with_float};
use crate::support::{infer_shared_type, known_shape, microsoft, shared_type};

pub(super) fn operators() -> [Operator; 2] {
    let flag = |name, operand| {
        let doc =
            format!("Whether the first axis of `{operand}` is its rows, before `trans{operand}`.");
        Attr::new::<bool>(name).doc(&doc).default(false)
    };
    let fused =
        operator("FusedMatMul", true).attr(flag("transBatchA", 'A')).attr(flag("transBatchB", 'B'));
    [fused, operator("TransposeMatMul", false)]
}

fn operator(name: &str, has_batch_flags: bool) -> Operator {
    let port = |name, doc| Port::new(name).doc(doc).types(FLOATS);
    microsoft(name, "Computes `MatMul` of operands that may be transposed, times `alpha`.")
        .costly()
        .uses_every_thread()
        .input(port("A", "M by K matrices, once transposed, or a vector of K."))
        .input(port("B", "K by N matrices, once transposed, or a vector of K."))
        .output(port("Y", "M by N matrices, less the axis of a vector."))
        .attr(Attr::new::<f64>("alpha").doc("The factor of the product.").default(1.0))
        .attr(Attr::new::<bool>("transA").doc("Whether to transpose `A`.").default(false))
        .attr(Attr::new::<bool>("transB").doc("Whether to transpose `B`.").default(false))
        .infer(move |node| {
            let (it, shapes) = (
                Transposed::new(node, has_batch_flags)?,
                known_shape(node, 0).zip(known_shape(node, 1)),
            );
            let shape =
                shapes.map(|(a, b)| product_shape(&it.oriented::<Dim>(0, a)?, &it.oriented(1, b)?));
            node.infer_output(0, infer_shared_type(node)?, shape.transpose()?.as_deref())
        })
        .cpu(move |node| {
            let mut it = Transposed::new(node, has_batch_flags)?;
            if known_shape(node, 1).is_some_and(|b| b.len() == 2) {
                it.packed = Packed::new(node, it.transposes[1])?;
            }
            Ok(it)
        })
}

struct Transposed {
    alpha: f64,
    transposes: [bool; 2],
    rows_first: [bool; 2],
    packed: Option<Packed>,
}

impl Transposed {
    fn new(node: &Node<'_>, has_batch_flags: bool) -> Result<Self> {
        let flag = |name| if has_batch_flags { node.attr(name) } else { Ok(false) };
        Ok(Self {
            alpha: node.attr("alpha")?,
            transposes: [node.attr("transA")?, node.attr("transB")?],
            rows_first: [flag("transBatchA")?, flag("transBatchB")?],
            packed: None,
        })
    }

    /// The axes of an operand as it is multiplied.
    fn oriented<T: Copy>(&self, index: usize, axes: &[T]) -> Result<PerAxis<T>> {
        let (mut axes, rank) = (PerAxis::from_slice(axes), axes.len());
        if self.rows_first[index] {
            ensure!(rank >= 3, "an operand of rank {rank} has no batch to transpose");
            axes[..rank - 1].rotate_left(1);
        }
        if self.transposes[index] && rank >= 2 {
            axes.swap(rank - 2, rank - 1);
        }
        Ok(axes)
    }

    fn operand<'c, T: Number>(&self, call: &'c Call<'_>, index: usize) -> Result<&'c [T]> {
        let shape = call.shape(index)?;
        let axes = shape
            .iter()
            .zip(shape::strides(shape))
            .map(|(&size, step)| Axis { size, steps: [step] });
        let walk = Walk::new(self.oriented(index, &axes.collect::<PerAxis<_>>())?);
        rearranged(Cpu::of(call), wide::input(call, index)?, walk)
    }

    fn scale<T: Number>(&self, out: &mut [T]) {
        if self.alpha != 1.0 {
            let alpha = T::from_f64(self.alpha);
            out.iter_mut().for_each(|y| *y = y.mul(alpha));
        }
    }
}

impl Kernel for Transposed {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, dtype) = (Cpu::of(call), shared_type(call)?);
        let (product, shape) =
            Product::new(&self.oriented(0, call.shape(0)?)?, &self.oriented(1, call.shape(1)?)?)?;
        if let Some(packed) = &self.packed {
            return wide::output(call, &shape, |out| {
                gemm::multiply(cpu, &product, self.operand(call, 0)?, packed.right(), out)
                    .map(|()| self.scale(out))
            });
        }
        with_float!(dtype, T => wide::output(call, &shape, |out| {
            let (a, b) = (self.operand(call, 0)?, self.operand(call, 1)?);
            T::multiply(cpu, &product, a, b, out).map(|()| self.scale(out))
        }))
    }
}
