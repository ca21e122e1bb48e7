//! The table of rarely used functions of each element. They have no vector form, and share a loop.

use opweave_plugin::{Attr, Call, DType, Node, Operator, Result};

use super::unary;
use crate::support::number::{FLOATS, NUMBERS, Number};

/// The result for an element and the attributes.
type Formula = fn(f64, [f64; 2]) -> f64;

/// The names of the ports.
const LONG: [&str; 2] = ["input", "output"];
const SHORT: [&str; 2] = ["X", "Y"];

/// Each row is the documentation, the name and the ports, any attributes with their defaults, the
/// opsets and the types, and then the formula.
macro_rules! table {
    ($(
        #[doc = $doc:literal]
        $name:ident($ports:expr $(, $attr:ident $(= $default:literal)?)*),
        $opsets:expr, $types:expr, |$x:ident| $formula:expr;
    )*) => {
        pub(super) fn operators() -> Vec<Operator> {
            vec![$({
                let operator = unary::declare(stringify!($name), $doc.trim(), $ports, $types);
                $(let attr = Attr::new::<f32>(stringify!($attr)).doc("See the formula.");
                let operator = operator.attr(attr$(.default($default))?);)*
                let formula: Formula = |$x, [$($attr,)* ..]| $formula;
                with_kernel(operator.opsets($opsets), &[$(stringify!($attr)),*], formula)
            }),*]
        }
    };
}

table! {
    /// Takes the arccosine of each element.
    Acos(LONG), 7.., FLOATS, |x| x.acos();
    /// Takes the inverse hyperbolic cosine of each element.
    Acosh(LONG), 9.., FLOATS, |x| libm::acosh(x);
    /// Takes the arcsine of each element.
    Asin(LONG), 7.., FLOATS, |x| x.asin();
    /// Takes the inverse hyperbolic sine of each element.
    Asinh(LONG), 9.., FLOATS, |x| libm::asinh(x);
    /// Takes the arctangent of each element.
    Atan(LONG), 7.., FLOATS, |x| x.atan();
    /// Takes the inverse hyperbolic tangent of each element.
    Atanh(LONG), 9.., FLOATS, |x| libm::atanh(x);
    /// Replaces each negative element x by `alpha` · (exp(x / `alpha`) - 1).
    Celu(SHORT, alpha = 1.0), 12.., FLOATS,
        |x| if x < 0.0 { alpha * (x / alpha).exp_m1() } else { x };
    /// Takes the hyperbolic cosine of each element.
    Cosh(LONG), 9.., FLOATS, |x| x.cosh();
    /// Adds `bias` to elements below -`lambd`, subtracts it above `lambd`, and gives 0 elsewhere.
    Shrink(LONG, bias = 0.0, lambd = 0.5), 9.., NUMBERS,
        |x| if x < -lambd { x + bias } else if x > lambd { x - bias } else { 0.0 };
    /// Takes the hyperbolic sine of each element.
    Sinh(LONG), 9.., FLOATS, |x| x.sinh();
    /// Computes x / (1 + abs(x)) for each element x.
    Softsign(LONG), 1.., FLOATS, |x| x / (1.0 + x.abs());
    /// Takes the tangent of each element.
    Tan(LONG), 7.., FLOATS, |x| x.tan();
    /// Replaces each element that does not exceed `alpha` by zero.
    ThresholdedRelu(SHORT, alpha = 1.0), 1.., FLOATS, |x| if x > alpha { x } else { 0.0 };

    // Experimental operators, which ONNX has withdrawn and ONNX Runtime still runs.

    /// Computes `alpha` · x + `beta` for each element x.
    Affine(SHORT, alpha = 1.0, beta = 0.0), ..10, FLOATS, |x| alpha * x + beta;
    /// Computes `alpha` · ln(1 + exp(`beta` · x)) for each element x.
    ParametricSoftplus(SHORT, alpha, beta), ..10, FLOATS,
        |x| alpha * ((beta * x).max(0.0) + (-(beta * x).abs()).exp().ln_1p());
    /// Multiplies each element by `scale`.
    Scale(LONG, scale = 1.0), ..10, FLOATS, |x| scale * x;
    /// Computes `alpha` · tanh(`beta` · x) for each element x.
    ScaledTanh(LONG, alpha, beta), ..10, FLOATS, |x| alpha * (beta * x).tanh();
}

fn with_kernel(operator: Operator, names: &'static [&str], formula: Formula) -> Operator {
    operator.cpu(move |node: &Node<'_>| {
        let mut attrs = [0.0; 2];
        for (attr, name) in attrs.iter_mut().zip(names) {
            *attr = node.attr::<f32>(name)?.into();
        }
        Ok(move |call: &Call<'_>| match call.dtype(0)? {
            DType::F16 | DType::BF16 | DType::F32 => apply::<f32>(call, formula, attrs),
            _ => apply::<f64>(call, formula, attrs),
        })
    })
}

fn apply<T: Number>(call: &Call<'_>, formula: Formula, attrs: [f64; 2]) -> Result<()> {
    unary::apply::<T>(call, &|_, input, out| {
        input.inspect(|input| out.copy_from_slice(input));
        out.iter_mut().for_each(|x| *x = T::from_f64(formula(x.cast(), attrs)));
    })
}
