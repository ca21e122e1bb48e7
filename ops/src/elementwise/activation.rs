//! The table of activation functions. Its rows are like those of [`unary`](super::unary).

use super::map::Unary;
use super::unary::{in_f64, table};
use crate::simd::{Floats, Simd, math};
use crate::support::number::{FLOATS, Number, SIGNED};

table! {
    /// Replaces each negative element x by `alpha` · (exp(x) - 1).
    Elu(X, alpha = 1.0) -> Y, 6.., FLOATS,
        |x| in_f64(x, |x| if x < 0.0 { alpha * x.exp_m1() } else { x }),
        x.lt(0.0).select(math::exp_m1_of_negative(x) * alpha, x);
    /// Clips `alpha` · x + `beta` to the range from 0 to 1, for each element x.
    HardSigmoid(X, alpha = 0.2, beta = 0.5) -> Y, 6.., FLOATS,
        |x| in_f64(x, |x| (alpha * x + beta).clamp(0.0, 1.0)),
        x.mul_add(alpha, beta).clamp(0.0, 1.0);
    /// Multiplies each element x by x / 6 + 1 / 2, clipped to the range from 0 to 1.
    HardSwish(X) -> Y, 14.., FLOATS,
        |x| in_f64(x, |x| x * ((x + 3.0) / 6.0).clamp(0.0, 1.0)),
        x * ((x + 3.0) * (1.0 / 6.0)).clamp(0.0, 1.0);
    /// Multiplies each negative element by `alpha`.
    LeakyRelu(X, alpha = 0.01) -> Y, 6.., FLOATS,
        |x| in_f64(x, |x| if x < 0.0 { alpha * x } else { x }), x.lt(0.0).select(x * alpha, x);
    /// Multiplies each element x by tanh(ln(1 + exp(x))).
    Mish(X) -> Y, 18.., FLOATS, |x| in_f64(x, |x| x * Softplus {}.scalar(x).tanh()),
        x * math::tanh(Softplus {}.vector::<S>(x));
    /// Replaces each negative element by zero.
    Relu(X) -> Y, 6.., SIGNED,
        |x| x.greater(T::default()), x.le(0.0).select(x.like(0.0), x);
    /// Computes `Elu` with this `alpha`, times `gamma`.
    Selu(X, alpha = 1.673_263_2, gamma = 1.050_701) -> Y, 6.., FLOATS,
        |x| in_f64(x, |x| gamma * Elu { alpha: alpha as f32 }.scalar(x)),
        Elu { alpha }.vector::<S>(x) * gamma;
    /// Applies the logistic function, 1 / (1 + exp(-x)), to each element.
    Sigmoid(X) -> Y, 6.., FLOATS,
        |x| in_f64(x, |x| 1.0 / (1.0 + (-x).exp())), math::sigmoid(x);
    /// Computes ln(1 + exp(x)) for each element x.
    Softplus(X) -> Y, 1.., FLOATS,
        |x| in_f64(x, |x| x.max(0.0) + (-x.abs()).exp().ln_1p()),
        Relu {}.vector::<S>(x) + math::ln_1p(math::exp_of_negative(-x.abs()));
    /// Multiplies each element x by the logistic function of `alpha` · x.
    Swish(X, alpha = 1.0) -> Y, 24.., FLOATS,
        |x| in_f64(x, |x| x * Sigmoid {}.scalar(alpha * x)), x * math::sigmoid(x * alpha);
}
