//! The ways in which reductions combine elements.

use super::fold::Fold;
use crate::support::number::{Convert, Number};

pub(super) struct L1;

impl Fold for L1 {
    #[inline(always)]
    fn term<T: Number>(x: T) -> T {
        x.abs()
    }
}

pub(super) struct L2;

impl Fold for L2 {
    #[inline(always)]
    fn term<T: Number>(x: T) -> T {
        x.mul(x)
    }

    fn finish<T: Number>(total: T, _: usize) -> Option<T> {
        Some(total.cast::<f64>().sqrt().cast())
    }
}

pub(super) struct LogSum;

impl Fold for LogSum {
    fn finish<T: Number>(total: T, _: usize) -> Option<T> {
        Some(total.cast::<f64>().ln().cast())
    }
}

/// Each partial result is a logarithm already, so that no power overflows.
pub(super) struct LogSumExp;

impl Fold for LogSumExp {
    const NEEDS_F64: bool = true;

    fn start<T: Number>() -> T {
        T::LOWEST
    }

    fn combine<T: Number>(a: T, b: T) -> T {
        let gap = if a == b { 0.0 } else { a.sub(b).abs().cast::<f64>() };
        a.greater(b).add((-gap).exp().ln_1p().cast())
    }
}

pub(super) struct Max;

impl Fold for Max {
    fn start<T: Number>() -> T {
        T::LOWEST
    }

    #[inline(always)]
    fn combine<T: Number>(a: T, b: T) -> T {
        a.greater(b)
    }
}

pub(super) struct Mean;

impl Fold for Mean {
    /// That of nothing is 0, as in ONNX Runtime. PyTorch's export of an empty bag relies on it.
    fn finish<T: Number>(total: T, count: usize) -> Option<T> {
        total.div((count.max(1) as u64).cast())
    }
}

pub(super) struct Min;

impl Fold for Min {
    fn start<T: Number>() -> T {
        T::HIGHEST
    }

    #[inline(always)]
    fn combine<T: Number>(a: T, b: T) -> T {
        a.lesser(b)
    }
}

pub(super) struct Prod;

impl Fold for Prod {
    fn start<T: Number>() -> T {
        T::from_f64(1.0)
    }

    #[inline(always)]
    fn combine<T: Number>(a: T, b: T) -> T {
        a.mul(b)
    }
}

pub(super) struct Sum;

impl Fold for Sum {}

pub(super) struct SumSquare;

impl Fold for SumSquare {
    #[inline(always)]
    fn term<T: Number>(x: T) -> T {
        x.mul(x)
    }
}
