//! `Gelu`.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use opweave_plugin::{Attr, Node, Operator, Result};

use super::map::Unary;
use super::unary::{self, in_f64};
use crate::simd::{Floats, Simd, math};
use crate::support::choice;
use crate::support::number::{FLOATS, Number};

pub(super) fn operator() -> Operator {
    let doc = "Multiplies each element by the normal distribution's probability of a lesser one.";
    let approximate = "`none`, or `tanh` for the usual approximation.";
    unary::declare("Gelu", doc, ["X", "Y"], FLOATS)
        .opsets(20..)
        .attr(Attr::new::<String>("approximate").doc(approximate).default("none"))
        .cpu(|node| Ok(if uses_tanh(node)? { unary::boxed(TanhGelu) } else { unary::boxed(Gelu) }))
        .cuda(|node| {
            unary::on_cuda(node, if uses_tanh(node)? { "TanhGelu" } else { "Gelu" }, [0.0; 2])
        })
}

fn uses_tanh(node: &Node<'_>) -> Result<bool> {
    choice(node, "approximate", &[("none", false), ("tanh", true)])
}

#[derive(Clone, Copy)]
pub(crate) struct Gelu;

impl Unary for Gelu {
    fn scalar<T: Number>(self, x: T) -> T {
        in_f64(x, |x| 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2))
    }

    #[inline(always)]
    fn vector<S: Simd>(self, x: Floats<S>) -> Floats<S> {
        x * math::erf(x * FRAC_1_SQRT_2 as f32).mul_add(0.5, 0.5)
    }
}

/// Since (1 + tanh(u)) / 2 is the logistic function of 2u, this is x times that of an odd cubic.
#[derive(Clone, Copy)]
pub(crate) struct TanhGelu;

impl TanhGelu {
    const LINEAR: f64 = SQRT_2 * FRAC_2_SQRT_PI;
    const CUBIC: f64 = 0.044_715 * Self::LINEAR;
}

impl Unary for TanhGelu {
    fn scalar<T: Number>(self, x: T) -> T {
        in_f64(x, |x| x / (1.0 + (-x * (x * x * Self::CUBIC + Self::LINEAR)).exp()))
    }

    #[inline(always)]
    fn vector<S: Simd>(self, x: Floats<S>) -> Floats<S> {
        x * math::sigmoid(x * (x * x).mul_add(Self::CUBIC as f32, Self::LINEAR as f32))
    }
}
