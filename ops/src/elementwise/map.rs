//! The loops that apply a function to each element, perhaps in place.

use opweave_plugin::Result;

use crate::simd::{Floats, Level, Simd, dispatch};
use crate::support::cpu::Cpu;
use crate::support::number::Number;

/// A function of one number, in two forms.
pub(crate) trait Unary: Copy + Send + Sync + 'static {
    fn scalar<T: Number>(self, x: T) -> T;

    fn vector<S: Simd>(self, x: Floats<S>) -> Floats<S>;
}

/// Computes a piece of the output, from an input as long or else from the piece itself.
pub(crate) type Loop<'a, T> = dyn Fn(Level, Option<&[T]>, &mut [T]) + Sync + 'a;

/// Fills `out` from `input`, or changes it in place.
pub(super) fn map<T: Number>(
    cpu: Cpu<'_>,
    input: Option<&[T]>,
    out: &mut [T],
    each_piece: &Loop<'_, T>,
) -> Result<()> {
    let level = cpu.level;
    cpu.split(out, 16, 2, &|start, out| {
        each_piece(level, input.map(|input| &input[start..][..out.len()]), out);
        Ok(())
    })
}

/// The [`Loop`] for any type.
pub(super) fn plain<T: Number>(function: impl Unary) -> impl Fn(Level, Option<&[T]>, &mut [T]) {
    move |_, input, out| {
        for (i, out) in out.iter_mut().enumerate() {
            *out = function.scalar(input.map_or(*out, |input| input[i]));
        }
    }
}

/// The [`Loop`] for a formula that is simple enough for the compiler to vectorise.
pub(crate) fn simple<T: Number>(
    formula: impl Fn(T) -> T + Copy,
) -> impl Fn(Level, Option<&[T]>, &mut [T]) {
    move |level, input, out| {
        dispatch!(level, _ => match (input, formula) {
            (Some(input), f) => out.iter_mut().zip(input).for_each(|(out, &x)| *out = f(x)),
            (None, f) => out.iter_mut().for_each(|x| *x = f(*x)),
        });
    }
}

/// The [`Loop`] for `f32`.
pub(crate) fn vectorised(function: impl Unary) -> impl Fn(Level, Option<&[f32]>, &mut [f32]) {
    move |level, input, out| dispatch!(level, simd => each_vector(simd, function, input, out))
}

#[inline(always)]
fn each_vector<S: Simd>(simd: S, function: impl Unary, input: Option<&[f32]>, out: &mut [f32]) {
    let lanes = S::LANES;
    let (out, rest) = out.split_at_mut(out.len() - out.len() % lanes);
    for (i, out) in out.chunks_exact_mut(lanes).enumerate() {
        let from = input.map_or(&*out, |input| &input[i * lanes..][..lanes]);
        function.vector(Floats::load(simd, from)).store(out);
    }
    // The rest goes through the same formula, so that a result does not depend on its position.
    if !rest.is_empty() {
        let from = input.map_or(&*rest, |input| &input[out.len()..]);
        function.vector(Floats::load(simd, from)).store(rest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::elementwise::activation::*;
    use crate::elementwise::gelu::{Gelu, TanhGelu};
    use crate::elementwise::unary::*;
    use crate::support::testing::{Random, assert_close, cpus};

    /// Checks the vector form against the scalar one, which computes in `f64`. Beyond a
    /// relative error it may be off by `slack`.
    fn check<F: Unary>(function: F, slack: f32) {
        let every_magnitude = (0..=u32::MAX).step_by(100_003).map(f32::from_bits);
        let near_zero = (-60_000..60_000).map(|i| i as f32 / 4999.0);
        let edges = [-0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 88.72, 88.73, -87.2, -104.0];
        let input: Vec<_> = every_magnitude.chain(near_zero).chain(edges).collect();
        for cpu in cpus() {
            let (mut out, mut in_place) = (vec![7.0; input.len()], input.clone());
            map(cpu, Some(&input), &mut out, &vectorised(function)).unwrap();
            map(cpu, None, &mut in_place, &vectorised(function)).unwrap();
            for ((&x, found), again) in input.iter().zip(out).zip(in_place) {
                let expected = function.scalar(x);
                let close = (found - expected).abs() <= 1e-6 * expected.abs().min(f32::MAX) + slack;
                assert!(
                    close || found == expected || found.is_nan() && expected.is_nan(),
                    "{}({x:e}) = {expected:e}, not {found:e}, at {:?}",
                    std::any::type_name::<F>(),
                    cpu.level
                );
                assert_eq!(found.to_bits(), again.to_bits());
            }
        }
    }

    #[test]
    fn clipping_matches_the_standard_library() {
        for mut random in Random::cases(100) {
            let len = random.size(200);
            let (input, clip) = (random.floats(&[len]), simple(|x: f32| x.clipped(-1.0, 2.5)));
            let expected: Vec<_> = input.iter().map(|x| x.clamp(-1.0, 2.5)).collect();
            for cpu in cpus() {
                for (from, mut out) in [(Some(&input[..]), vec![7.0; len]), (None, input.clone())] {
                    map(cpu, from, &mut out, &clip).unwrap();
                    assert_close(&out, &expected, 0.0, cpu.level);
                }
            }
        }
    }

    #[test]
    fn vector_forms_are_accurate_over_the_whole_range() {
        macro_rules! check {
            ($slack:expr; $($function:expr),*) => { $(check($function, $slack);)* };
        }
        check!(0.0; Abs {}, Ceil {}, Cos {}, Floor {}, Log {}, Neg {}, Relu {}, Round {}, Sign {});
        check!(0.0; Sin {}, Sqrt {});
        // Results too small to be normal may become zero.
        check!(2e-38; Elu { alpha: 0.5 }, Erf {}, Exp {}, HardSwish {}, LeakyRelu { alpha: 0.1 });
        check!(2e-38; Reciprocal {}, Selu { alpha: 1.7, gamma: 1.1 }, Sigmoid {}, Softplus {}, Tanh {});
        check!(2e-35; Mish {}, Swish { alpha: 0.5 });
        // These cancel where they come near zero.
        check!(1e-6; Gelu, HardSigmoid { alpha: 0.2, beta: 0.5 }, TanhGelu);
    }
}
