//! `Gemm` and `FusedGemm`.

use opweave_plugin::{Attr, Call, DType, Dim, Kernel, Node, Operator, Port, Result, ensure};

use super::cuda::Weights;
use super::cuda::epilogue::Epilogue;
use super::gemm;
use super::operand::Right;
use super::product::{Factor, Product, product_shape, with_factor};
use super::weights::Packed;
use crate::fused::function;
use crate::movement::rearranged;
use crate::support::cpu::Cpu;
use crate::support::number::{NUMBERS, Number};
use crate::support::shape::{self, Dims, PerAxis, Sizes};
use crate::support::staged::SINGLES;
use crate::support::walk::{Axis, Walk};
use crate::support::{
    gpu, infer_shared_type, known_shape, microsoft, onnx, run_dims, shared_type, wide,
};

const ANY_RANK_SINCE: i64 = 29;

pub(super) fn operators() -> [Operator; 3] {
    [
        operator(|port| port.rank(2)).opsets(7..ANY_RANK_SINCE),
        operator(|port| port).opsets(ANY_RANK_SINCE..),
        fused(),
    ]
}

/// `ranked` limits the rank of `A` and `Y`.
fn operator(ranked: fn(Port) -> Port) -> Operator {
    let doc = "Computes `alpha` · A · B + `beta` · C for matrices. Integers wrap.";
    declare(onnx("Gemm", doc), NUMBERS, ranked).cpu(Gemm::on_cpu).cuda(on_cuda)
}

fn fused() -> Operator {
    const PARAMETERS: [&str; 3] = ["activation_alpha", "activation_beta", "activation_gamma"];
    let operator = microsoft("FusedGemm", "Computes `Gemm`, and activates.");
    let parameter = |name| Attr::new::<Option<f32>>(name).doc("That attribute of the activation.");
    (PARAMETERS.map(parameter).into_iter())
        .fold(declare(operator, SINGLES, |port| port.rank(2)), Operator::attr)
        .attr(Attr::new::<Option<String>>("activation").doc("An operator, such as `Relu`."))
        .cpu(|node| {
            let [alpha, beta, gamma] = PARAMETERS.map(|name| node.attr::<Option<f32>>(name));
            let (parameters, name) =
                ([alpha?, beta?.or(gamma?)], node.attr::<Option<String>>("activation")?);
            let activation =
                name.map(|name| function::with_defaults(&name, &mut |at| parameters[at]));
            let (activation, gemm) = (activation.transpose()?, Gemm::on_cpu(node)?);
            Ok(move |call: &Call<'_>| {
                gemm.run_in_f32(call, &|out| {
                    activation.iter().for_each(|it| it(Cpu::of(call).level, None, out))
                })
            })
        })
}

fn declare(operator: Operator, types: &[DType], ranked: fn(Port) -> Port) -> Operator {
    let port = |name, doc| Port::new(name).doc(doc).types(types);
    operator
        .costly()
        .uses_every_thread()
        .input(ranked(port("A", "M by K, once `transA` has been applied.")))
        .input(port("B", "A K by N matrix, once `transB` has been applied.").rank(2))
        .input(port("C", "A tensor that broadcasts to M by N.").optional())
        .output(ranked(port("Y", "M by N.")))
        .attr(Attr::new::<f64>("alpha").doc("The factor of the product.").default(1.0))
        .attr(Attr::new::<f64>("beta").doc("The factor of `C`, which 0 leaves out.").default(1.0))
        .attr(Attr::new::<bool>("transA").doc("Whether to transpose `A`.").default(false))
        .attr(Attr::new::<bool>("transB").doc("Whether to transpose `B`.").default(false))
        .infer(infer)
}

fn infer(node: &Node<'_>) -> Result<()> {
    let matrix = &[Dim::UNKNOWN; 2][..];
    let a = known_shape(node, 0).or(Some(matrix).filter(|_| node.opset() < ANY_RANK_SINCE));
    let (gemm, b) = (Gemm::new(node)?, known_shape(node, 1).unwrap_or(matrix));
    let shape = a.map(|a| gemm.shape([a, b], known_shape(node, 2))).transpose()?;
    node.infer_output(0, infer_shared_type(node)?, shape.as_deref())
}

struct Gemm {
    alpha: f64,
    beta: f64,
    transposes: [bool; 2],
    packed: Option<Packed>,
}

impl Gemm {
    fn new(node: &Node<'_>) -> Result<Self> {
        let transposes = [node.attr("transA")?, node.attr("transB")?];
        Ok(Self { alpha: node.attr("alpha")?, beta: node.attr("beta")?, transposes, packed: None })
    }

    fn on_cpu(node: &Node<'_>) -> Result<Self> {
        let gemm = Self::new(node)?;
        Ok(Self { packed: Packed::new(node, gemm.transposes[1])?, ..gemm })
    }

    /// The axes of an operand as it is multiplied.
    fn oriented<T: Copy>(&self, index: usize, axes: &[T]) -> PerAxis<T> {
        let mut axes = PerAxis::from_slice(axes);
        if let (true, [.., rows, columns]) = (self.transposes[index], &mut axes[..]) {
            std::mem::swap(rows, columns);
        }
        axes
    }

    fn shape(&self, [a, b]: [&[Dim]; 2], c: Option<&[Dim]>) -> Result<Dims> {
        let (shape, c) =
            (product_shape(&self.oriented(0, a), &self.oriented(1, b))?, c.unwrap_or(&[]));
        ensure!(shape::stretches(c, &shape), "`C` is {c:?}, which does not broadcast to {shape:?}");
        Ok(shape)
    }

    /// The product of a run, and the shape of its result.
    fn product(&self, call: &Call<'_>) -> Result<(Product, Sizes)> {
        let (a, b, c) = (call.shape(0)?, call.shape(1)?, run_dims(call, 2));
        let shape = shape::sizes(&self.shape([&shape::dims(a), &shape::dims(b)], c.as_deref())?)?;
        let (rows, b) = (shape[..shape.len() - 1].iter().product(), self.oriented(1, b));
        Ok((Product::single(rows, b[0], b[1]), shape))
    }

    fn operand<'c, T: Number>(&self, call: &'c Call<'_>, index: usize) -> Result<&'c [T]> {
        let shape = call.shape(index)?;
        let axis = |at: usize| Axis { size: shape[at], steps: [shape[at + 1..].iter().product()] };
        let axes: PerAxis<_> = (0..shape.len()).map(axis).collect();
        rearranged(Cpu::of(call), wide::input(call, index)?, Walk::new(self.oriented(index, &axes)))
    }

    /// Scales the product, and adds `C`.
    fn finish<T: Number>(&self, call: &Call<'_>, shape: &[usize], out: &mut [T]) -> Result<()> {
        let scaled = |x: T, by: f64| if by == 1.0 { x } else { T::from_f64(x.cast::<f64>() * by) };
        if self.alpha != 1.0 {
            out.iter_mut().for_each(|y| *y = scaled(*y, self.alpha));
        }
        let Some(c) = wide::optional::<T>(call, 2)?.filter(|_| self.beta != 0.0) else {
            return Ok(());
        };
        let walk = Walk::broadcast(shape, [call.shape(2)?]);
        for (run, [offset]) in walk.runs(0, out.len()) {
            let (out, add) = (&mut out[run], |y: &mut T, c| *y = y.add(scaled(c, self.beta)));
            match walk.inner.steps {
                [0] => out.iter_mut().for_each(|y| add(y, c[offset])),
                _ => out.iter_mut().zip(&c[offset..]).for_each(|(y, &c)| add(y, c)),
            }
        }
        Ok(())
    }

    fn run_in_f32(&self, call: &Call<'_>, then: &dyn Fn(&mut [f32])) -> Result<()> {
        let (_, (product, shape)) = (shared_type(call)?, self.product(call)?);
        wide::output(call, &shape, |out| {
            let b = match &self.packed {
                Some(packed) => packed.right(),
                None => Right::Plain(self.operand(call, 1)?),
            };
            gemm::multiply(Cpu::of(call), &product, self.operand(call, 0)?, b, out)?;
            self.finish(call, &shape, out).map(|()| then(out))
        })
    }
}

impl Kernel for Gemm {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        if self.packed.is_some() {
            return self.run_in_f32(call, &|_| ());
        }
        let (cpu, dtype, (product, shape)) =
            (Cpu::of(call), shared_type(call)?, self.product(call)?);
        with_factor!(dtype, T => wide::output(call, &shape, |out| {
            T::multiply(cpu, &product, self.operand(call, 0)?, self.operand(call, 1)?, out)?;
            self.finish(call, &shape, out)
        }))
    }
}

fn on_cuda(node: &Node<'_>) -> Result<impl Kernel + use<>> {
    gpu::require_floats(node, 3)?;
    if node.opset() >= ANY_RANK_SINCE && known_shape(node, 0).is_none_or(|a| a.len() != 2) {
        return Err(gpu::takes_only("an `A` that is known to be a matrix"));
    }
    let gemm = Gemm::new(node)?;
    let weights = Weights::new(node, gemm.transposes[1])?;
    Ok(move |call: &Call<'_>| {
        let (product, shape) = gemm.product(call)?;
        let mut epilogue = Epilogue::new(gpu::output(call, &shape)?.0, product.n);
        let mut beta = 0.0;
        if call.has_input(2) && gemm.beta != 0.0 {
            let steps = shape::broadcast_steps(call.shape(2)?);
            (epilogue, beta) = (epilogue.bias(gpu::input(call, 2)?, steps), gemm.beta as f32);
        }
        let epilogue = epilogue.factors(gemm.alpha as f32, beta);
        weights.multiply(call, &product, gemm.transposes[0], &epilogue)
    })
}
