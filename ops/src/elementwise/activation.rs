//! The table of activation functions. Its rows are like those of [`unary`](super::unary).

use fearless_simd::prelude::*;

use super::map::Unary;
use super::unary::{in_f64, table};
use crate::support::number::{FLOATS, Number, SIGNED};
use crate::support::simd::{self, Floats, clamp, like};

table! {
    /// Replaces each negative element x by `alpha` · (exp(x) - 1).
    Elu(X, alpha = 1.0) -> Y, 6.., FLOATS,
        |x| in_f64(x, |x| if x < 0.0 { alpha * x.exp_m1() } else { x }),
        x.simd_lt(0.0).select(simd::exp_m1_of_negative::<S>(x) * alpha, x);
    /// Clips `alpha` · x + `beta` to the range from 0 to 1, for each element x.
    HardSigmoid(X, alpha = 0.2, beta = 0.5) -> Y, 6.., FLOATS,
        |x| in_f64(x, |x| (alpha * x + beta).clamp(0.0, 1.0)),
        clamp::<S>(x.mul_add(alpha, beta), 0.0, 1.0);
    /// Multiplies each element x by x / 6 + 1 / 2, clipped to the range from 0 to 1.
    HardSwish(X) -> Y, 14.., FLOATS,
        |x| in_f64(x, |x| x * ((x + 3.0) / 6.0).clamp(0.0, 1.0)),
        x * clamp::<S>((x + 3.0) * (1.0 / 6.0), 0.0, 1.0);
    /// Multiplies each negative element by `alpha`.
    LeakyRelu(X, alpha = 0.01) -> Y, 6.., FLOATS,
        |x| in_f64(x, |x| if x < 0.0 { alpha * x } else { x }), x.simd_lt(0.0).select(x * alpha, x);
    /// Multiplies each element x by tanh(ln(1 + exp(x))).
    Mish(X) -> Y, 18.., FLOATS, |x| in_f64(x, |x| x * Softplus {}.scalar(x).tanh()),
        x * simd::tanh::<S>(Softplus {}.vector::<S>(x));
    /// Replaces each negative element by zero.
    Relu(X) -> Y, 6.., SIGNED,
        |x| x.greater(T::default()), x.simd_le(0.0).select(like::<S>(x, 0.0), x);
    /// Computes `Elu` with this `alpha`, times `gamma`.
    Selu(X, alpha = 1.673_263_2, gamma = 1.050_701) -> Y, 6.., FLOATS,
        |x| in_f64(x, |x| gamma * Elu { alpha: alpha as f32 }.scalar(x)),
        Elu { alpha }.vector::<S>(x) * gamma;
    /// Applies the logistic function, 1 / (1 + exp(-x)), to each element.
    Sigmoid(X) -> Y, 6.., FLOATS,
        |x| in_f64(x, |x| 1.0 / (1.0 + (-x).exp())), simd::sigmoid::<S>(x);
    /// Computes ln(1 + exp(x)) for each element x.
    Softplus(X) -> Y, 1.., FLOATS,
        |x| in_f64(x, |x| x.max(0.0) + (-x.abs()).exp().ln_1p()),
        Relu {}.vector::<S>(x) + simd::ln_1p::<S>(simd::exp_of_negative::<S>(-x.abs()));
    /// Multiplies each element x by the logistic function of `alpha` · x.
    Swish(X, alpha = 1.0) -> Y, 24.., FLOATS,
        |x| in_f64(x, |x| x * Sigmoid {}.scalar(alpha * x)), x * simd::sigmoid::<S>(x * alpha);
}
