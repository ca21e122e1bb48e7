//! The table of operators that apply a mathematical function to each element.

use opweave_plugin::{Call, DType, Kernel, Node, Operator, Port, Result};

use super::map::{self, Loop, Unary};
use crate::simd::{Floats, Simd, math};
use crate::support::cpu::Cpu;
use crate::support::number::{Convert, FLOATS, NUMBERS, Number, SIGNED};
use crate::support::wide::{self, with_wide};
use crate::support::{gpu, infer_like_input, onnx};

static PTX: &str = include_str!("unary.ptx");
/// The rows of the tables that have a function in `unary.cu`.
const ON_CUDA: &str =
    "Abs Cos Erf Exp HardSigmoid HardSwish LeakyRelu Log Neg Reciprocal Relu Sigmoid Sin Sqrt Tanh";

/// Each row is the documentation, the name and the ports, any attributes with their defaults, the
/// opsets and the types, and then the formulas for one number and for a vector of `f32`.
macro_rules! table {
    ($(
        #[doc = $doc:literal]
        $name:ident($input:ident $(, $attr:ident = $default:literal)*) -> $output:ident,
        $opsets:expr, $types:expr, |$x:ident| $scalar:expr, $vector:expr;
    )*) => {
        $(#[doc = $doc]
        #[derive(Clone, Copy)]
        pub(crate) struct $name {
            $(pub(crate) $attr: f32,)*
        }

        impl Unary for $name {
            fn scalar<T: Number>(self, $x: T) -> T {
                $(let $attr = f64::from(self.$attr);)*
                $scalar
            }

            #[inline(always)]
            fn vector<S: Simd>(self, $x: Floats<S>) -> Floats<S> {
                $(let $attr = self.$attr;)*
                $vector
            }
        })*

        /// The loop of the row with this name, given its attributes in their order.
        pub(crate) fn named(name: &str, attrs: &[f32]) -> Option<$crate::fused::epilogue::Activation> {
            match (name, attrs) {
                $((stringify!($name), &[$($attr),*]) => {
                    Some(Box::new($crate::elementwise::map::vectorised($name { $($attr),* })))
                })*
                _ => None,
            }
        }

        pub(super) fn operators() -> Vec<opweave_plugin::Operator> {
            vec![$({
                let ports = [stringify!($input), stringify!($output)];
                let operator = $crate::elementwise::unary::declare(
                    stringify!($name), $doc.trim(), ports, $types,
                );
                $(let attr = opweave_plugin::Attr::new::<f32>(stringify!($attr));
                let operator = operator.attr(attr.doc("See the formula.").default($default));)*
                let attrs = &[$(stringify!($attr)),*];
                let operator = $crate::elementwise::unary::with_cuda(operator, stringify!($name), attrs);
                $crate::elementwise::unary::with_kernel(operator.opsets($opsets), |_node| {
                    Ok($name { $($attr: _node.attr(stringify!($attr))?),* })
                })
            }),*]
        }
    };
}
pub(super) use table;

table! {
    /// Takes the absolute value of each element. The lowest integer wraps to itself.
    Abs(X) -> Y, 6.., NUMBERS, |x| x.abs(), x.abs();
    /// Rounds each element up.
    Ceil(X) -> Y, 6.., FLOATS, |x| in_f64(x, f64::ceil), x.ceil();
    /// Takes the cosine of each element.
    Cos(input) -> output, 7.., FLOATS, |x| in_f64(x, f64::cos), math::cos(x);
    /// Applies the error function to each element.
    Erf(input) -> output, 9.., FLOATS, |x| in_f64(x, libm::erf), math::erf(x);
    /// Raises e to the power of each element.
    Exp(input) -> output, 6.., FLOATS, |x| in_f64(x, f64::exp), math::exp(x);
    /// Rounds each element down.
    Floor(X) -> Y, 6.., FLOATS, |x| in_f64(x, f64::floor), x.floor();
    /// Takes the natural logarithm of each element, which is NaN for a negative one.
    Log(input) -> output, 6.., FLOATS, |x| in_f64(x, f64::ln), math::ln(x);
    /// Negates each element. The lowest integer wraps to itself.
    Neg(X) -> Y, 6.., SIGNED, |x| x.neg(), -x;
    /// Divides 1 by each element.
    Reciprocal(X) -> Y, 6.., FLOATS, |x| in_f64(x, f64::recip), x.like(1.0) / x;
    /// Rounds each element to the nearest integer, and a half to the even one.
    Round(X) -> Y, 11.., FLOATS, |x| in_f64(x, f64::round_ties_even), x.round_ties_even();
    /// Replaces each element but zero and NaN by 1 or -1.
    Sign(input) -> output, 9.., NUMBERS, |x| in_f64(x, |x| if x == 0.0 { x } else { x.signum() }),
        x.abs().gt(0.0).select(x.like(1.0).copysign(x), x);
    /// Takes the sine of each element.
    Sin(input) -> output, 7.., FLOATS, |x| in_f64(x, f64::sin), math::sin(x);
    /// Takes the square root of each element, which is NaN for a negative one.
    Sqrt(X) -> Y, 6.., FLOATS, |x| in_f64(x, f64::sqrt), x.sqrt();
    /// Takes the hyperbolic tangent of each element.
    Tanh(input) -> output, 6.., FLOATS, |x| in_f64(x, f64::tanh), math::tanh(x);
}

pub(crate) fn in_f64<T: Number>(x: T, function: impl Fn(f64) -> f64) -> T {
    function(x.cast()).cast()
}

/// Declares all of an operator but its attributes and its kernels.
pub(super) fn declare(name: &str, doc: &str, ports: [&str; 2], types: &[DType]) -> Operator {
    let result = Port::new(ports[1]).doc("The result, in the same type and shape.");
    onnx(name, doc)
        .elementwise()
        .input(Port::new(ports[0]).doc("A tensor of any shape.").types(types))
        .output(result.types(types).reuses_input())
        .infer(infer_like_input)
}

/// Adds the CUDA kernel of a row, if it has one.
pub(super) fn with_cuda(
    operator: Operator,
    name: &'static str,
    attrs: &'static [&str],
) -> Operator {
    if !ON_CUDA.split(' ').any(|known| known == name) {
        return operator;
    }
    operator.cuda(move |node| {
        let attr = |at: usize| attrs.get(at).map_or(Ok(0.0), |name| node.attr(name));
        on_cuda(node, name, [attr(0)?, attr(1)?])
    })
}

pub(super) fn with_kernel<F: Unary>(
    operator: Operator,
    new: fn(&Node<'_>) -> Result<F>,
) -> Operator {
    operator.cpu(move |node| Ok(boxed(new(node)?)))
}

/// A kernel of one type for all functions, so that what calls kernels is compiled only once.
pub(super) fn boxed(function: impl Unary) -> crate::support::BoxedKernel {
    Box::new(move |call| match call.dtype(0)? {
        DType::F16 | DType::BF16 | DType::F32 => apply(call, &map::vectorised(function)),
        dtype => with_wide!(dtype, T => apply::<T>(call, &map::plain(function))),
    })
}

/// Sets the output to the first input, changed piece by piece.
pub(super) fn apply<T: Number>(call: &Call<'_>, each_piece: &Loop<'_, T>) -> Result<()> {
    wide::update(call, |input, out| map::map(Cpu::of(call), input, out, each_piece))
}

/// The kernel for a function of `unary.cu` with these attributes.
pub(super) fn on_cuda(
    node: &Node<'_>,
    name: &'static str,
    attrs: [f32; 2],
) -> Result<impl Kernel + use<>> {
    gpu::require_floats(node, node.num_inputs())?;
    Ok(move |call: &Call<'_>| {
        let (input, (out, len)) =
            (gpu::input(call, 0)?, gpu::output_over(call, call.shape(0)?, 1)?);
        let (launch, quads) = gpu::elements(PTX, name, len, gpu::is_aligned(&[input, out], &[]));
        // SAFETY: the parameters of `UNARY`; both tensors have `len` elements.
        unsafe { call.cuda()?.launch(launch, &[&input, &out, &len, &quads, &attrs]) }
    })
}
