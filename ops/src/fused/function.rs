//! Activation functions that an attribute names.

use opweave_plugin::{Error, Result};

use super::epilogue::Activation;
use crate::elementwise::gelu::{Gelu, TanhGelu};
use crate::elementwise::map::{self, Unary};
use crate::elementwise::{activation, unary};
use crate::support::number::Number;

/// Each name, with the defaults of its parameters.
const FUNCTIONS: &[(&str, &[f32])] = &[
    ("Affine", &[1.0, 0.0]),
    ("Clip", &[f32::MIN, f32::MAX]),
    ("Elu", &[1.0]),
    ("Gelu", &[]),
    ("HardSigmoid", &[0.2, 0.5]),
    ("HardSwish", &[]),
    ("LeakyRelu", &[0.01]),
    ("ParametricSoftplus", &[1.0, 1.0]),
    ("Relu", &[]),
    ("ScaledTanh", &[1.0, 1.0]),
    ("Selu", &[1.673_263_2, 1.050_701]),
    ("Sigmoid", &[]),
    ("Softplus", &[]),
    ("Softsign", &[]),
    ("Tanh", &[]),
    ("ThresholdedRelu", &[1.0]),
];

/// The function with this name in any letter case. `parameter` is asked for each that the function
/// has, by position, and may leave it at its default.
pub(crate) fn with_defaults(
    name: &str,
    parameter: &mut dyn FnMut(usize) -> Option<f32>,
) -> Result<Activation> {
    let known = FUNCTIONS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
    let (name, defaults) = known.copied().unwrap_or((name, &[]));
    let parameters = defaults.iter().enumerate().map(|(at, &it)| parameter(at).unwrap_or(it));
    named(name, &parameters.collect::<Vec<_>>())
}

pub(crate) fn named(name: &str, parameters: &[f32]) -> Result<Activation> {
    fn boxed(function: impl Unary) -> Activation {
        Box::new(map::vectorised(function))
    }

    fn softplus(x: f32) -> f32 {
        x.max(0.0) + (-x.abs()).exp().ln_1p()
    }

    Ok(match (name, parameters) {
        ("Clip", &[min, max]) => Box::new(map::simple(move |x: f32| x.clipped(min, max))),
        ("Gelu", []) => boxed(Gelu),
        ("Swish", []) => named(name, &[1.0])?,
        ("TanhGelu", []) => boxed(TanhGelu),
        ("Affine", &[a, b]) => rare([a, b], |x, [a, b]| a * x + b),
        ("ParametricSoftplus", &[a, b]) => rare([a, b], |x, [a, b]| a * softplus(b * x)),
        ("ScaledTanh", &[a, b]) => rare([a, b], |x, [a, b]| a * (b * x).tanh()),
        ("Softsign", []) => rare([0.0; 2], |x, _| x / (1.0 + x.abs())),
        ("ThresholdedRelu", &[a]) => rare([a; 2], |x, [a, _]| if x > a { x } else { 0.0 }),
        _ => (unary::named(name, parameters).or_else(|| activation::named(name, parameters)))
            .ok_or_else(|| {
                Error::invalid(format_args!("{name} with {parameters:?} is no activation"))
            })?,
    })
}

/// All functions that are not worth a loop of their own share this one.
fn rare(parameters: [f32; 2], formula: fn(f32, [f32; 2]) -> f32) -> Activation {
    Box::new(move |_, input, out| {
        input.inspect(|input| out.copy_from_slice(input));
        out.iter_mut().for_each(|x| *x = formula(*x, parameters));
    })
}
