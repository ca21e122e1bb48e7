//! The geometry of a batch of matrix products, and the plain way to compute them.

use opweave_plugin::{Dim, Error, Result};

use super::gemm;
use super::operand::Right;
use crate::support::cpu::Cpu;
use crate::support::number::Number;
use crate::support::shape::{self, Dims};
use crate::support::walk::Walk;

/// An operand as a batch of matrices. A vector is one row on the left, one column on the right.
fn matrices<T: Copy + From<usize>>(shape: &[T], on_left: bool) -> Option<(&[T], [T; 2])> {
    match *shape {
        [] => None,
        [len] => Some((&[], if on_left { [1.into(), len] } else { [len, 1.into()] })),
        [ref batch @ .., rows, columns] => Some((batch, [rows, columns])),
    }
}

/// The shape of the product, by the rule of NumPy's `matmul`.
pub(crate) fn product_shape(a: &[Dim], b: &[Dim]) -> Result<Dims> {
    let refuse = |why| Error::invalid(format_args!("cannot multiply {a:?} by {b:?}: {why}"));
    let operands = matrices(a, true).zip(matrices(b, false));
    let ((a_batch, [m, a_k]), (b_batch, [b_k, n])) =
        operands.ok_or_else(|| refuse("an operand has rank 0"))?;
    shape::unify(a_k, b_k).ok_or_else(|| refuse("the inner sizes differ"))?;
    let mut shape =
        shape::broadcast(a_batch, b_batch).map_err(|_| refuse("the batches do not broadcast"))?;
    shape.extend((a.len() > 1).then_some(m));
    shape.extend((b.len() > 1).then_some(n));
    shape::count(&shape)?;
    Ok(shape)
}

/// How a product goes through its right operand.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pass {
    /// It expects none of it in the cache.
    Once,
    /// Products that take turns with these each start on the columns that the last one ended with.
    Forwards,
    Backwards,
}

/// Products of `m` by `k` matrices with `k` by `n` ones, all in row-major order.
pub(crate) struct Product {
    pub(crate) m: usize,
    pub(crate) k: usize,
    pub(crate) n: usize,
    /// For each product, which matrix of either operand it takes.
    pub(crate) batch: Walk<2>,
    pub(crate) pass: Pass,
}

impl Product {
    pub(crate) fn single(m: usize, k: usize, n: usize) -> Self {
        Self { m, k, n, batch: Walk::new([]), pass: Pass::Once }
    }

    /// The products for operands of these shapes, and the shape of the result.
    pub(crate) fn new(a: &[usize], b: &[usize]) -> Result<(Self, shape::Sizes)> {
        let shape = shape::sizes(&product_shape(&shape::dims(a), &shape::dims(b))?)?;
        let ((a_batch, [m, k]), (b_batch, [_, n])) =
            matrices(a, true).zip(matrices(b, false)).expect("the rule refuses rank 0");
        let batch = Walk::broadcast(&shape[..a_batch.len().max(b_batch.len())], [a_batch, b_batch]);
        let product = match b_batch.iter().all(|&size| size == 1) {
            // Matrices that share their right operand are one tall matrix.
            true => Self::single(m * batch.len(), k, n),
            false => Self { m, k, n, batch, pass: Pass::Once },
        };
        Ok((product, shape))
    }

    /// Multiplies numbers of any type, a row of sums at a time.
    pub(super) fn plain<T: Number>(
        &self,
        cpu: Cpu<'_>,
        a: &[T],
        b: &[T],
        out: &mut [T],
    ) -> Result<()> {
        let &Self { m, k, n, .. } = self;
        cpu.split(out, n, k.saturating_mul(2), &|start, out| {
            for (row, out) in (start / n..).zip(out.chunks_exact_mut(n)) {
                let [left, right] = self.batch.offsets(row / m);
                let (a, b) = (&a[(left * m + row % m) * k..][..k], &b[right * k * n..][..k * n]);
                out.fill(T::default());
                for (a, b) in a.iter().zip(b.chunks_exact(n)) {
                    out.iter_mut().zip(b).for_each(|(sum, &b)| *sum = sum.add(a.mul(b)));
                }
            }
            Ok(())
        })
    }
}

/// A type in which products are computed.
pub(crate) trait Factor: Number {
    fn multiply(
        cpu: Cpu<'_>,
        product: &Product,
        a: &[Self],
        b: &[Self],
        out: &mut [Self],
    ) -> Result<()> {
        product.plain(cpu, a, b, out)
    }
}

impl Factor for i64 {}
impl Factor for f64 {}

impl Factor for f32 {
    fn multiply(
        cpu: Cpu<'_>,
        product: &Product,
        a: &[f32],
        b: &[f32],
        out: &mut [f32],
    ) -> Result<()> {
        gemm::multiply(cpu, product, a, Right::Plain(b), out)
    }
}

/// Evaluates an expression with `$T` standing for the [`Factor`] that serves a numeric type. Sums
/// and products of any integers wrap as those of `i64` do.
macro_rules! with_factor {
    ($dtype:expr, $T:ident => $body:expr) => {
        if $crate::support::number::FLOATS.contains(&$dtype) {
            $crate::support::wide::with_float!($dtype, $T => $body)
        } else {
            type $T = i64;
            $body
        }
    };
}
pub(crate) use with_factor;
