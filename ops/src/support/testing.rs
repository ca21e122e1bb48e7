//! Machines, data and plain index arithmetic for the unit tests.

use std::fmt::Debug;

use opweave_plugin::{DType, Dim, Element, Result};

use super::cpu::Cpu;
use super::shape::Dims;
use super::walk::Walk;
use crate::simd::Level;

/// Each SIMD level that this machine has, with work divided for one thread and for three.
pub(crate) fn cpus() -> impl Iterator<Item = Cpu<'static>> {
    let mut levels = Level::all();
    levels.push(Level::EMULATED);
    levels.into_iter().flat_map(|level| [1, 3].map(|threads| Cpu::pretend(level, threads)))
}

/// Scattered multiples of 1/8 from -4 to 4, whose sums and products are exact in any order.
pub(crate) fn eighths(shape: &[usize], seed: u64) -> Vec<f32> {
    let mut state = seed;
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((state >> 33) % 65) as f32 / 8.0 - 4.0
    };
    (0..shape.iter().product()).map(next).collect()
}

/// A seeded source of awkward sizes and values.
pub(crate) struct Random(u64);

impl Random {
    /// One for each of `count` cases. A failure prints the seed last.
    pub(crate) fn cases(count: u64) -> impl Iterator<Item = Self> {
        (0..count).inspect(|seed| println!("seed {seed}")).map(Self)
    }

    pub(crate) fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_add(1).wrapping_mul(6_364_136_223_846_793_005);
        (self.0 >> 33) as usize % end
    }

    /// From 1 to `most`.
    pub(crate) fn size(&mut self, most: usize) -> usize {
        1 + self.below(most)
    }

    pub(crate) fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// [`eighths`], among which every third time are a few NaN and infinities.
    pub(crate) fn floats(&mut self, shape: &[usize]) -> Vec<f32> {
        let mut floats = eighths(shape, self.below(1 << 30) as u64);
        for _ in 0..self.pick(&[0, 0, 2]).min(floats.len()) {
            let at = self.below(floats.len());
            floats[at] = self.pick(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY]);
        }
        floats
    }

    /// A walk over tensors that broadcast, their elements, and the offsets at each position.
    pub(crate) fn broadcast<const N: usize>(
        &mut self,
    ) -> (Walk<N>, [Vec<f32>; N], Vec<[usize; N]>) {
        let shape = [self.size(4), self.size(5), self.size(70)];
        let shapes = [(); N].map(|()| shape.map(|size| self.pick(&[size, size, 1])));
        let offsets = indices(&shape).map(|at| shapes.map(|shape| offset(&at, &shape))).collect();
        let walk = Walk::broadcast(&shape, shapes.each_ref().map(|shape| &shape[..]));
        (walk, shapes.map(|shape| self.floats(&shape)), offsets)
    }
}

/// Memory whose floats are NaN, so that a result shows if it depends on them.
pub(crate) fn junk<T: Element>(len: usize) -> &'static mut [T] {
    let junk = vec![T::default(); len].leak();
    if T::DTYPE != DType::Bool {
        // SAFETY: any bytes are a number.
        unsafe { junk.as_mut_ptr().write_bytes(u8::MAX, len) };
    }
    junk
}

/// Checks that each float is within `error` of the expected one, or that both are NaN.
#[track_caller]
pub(crate) fn assert_close(found: &[f32], expected: &[f32], error: f32, context: impl Debug) {
    assert_eq!(found.len(), expected.len(), "{context:?}");
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        let is_close = found == expected || (found - expected).abs() <= error;
        let both_nan = found.is_nan() && expected.is_nan();
        assert!(is_close || both_nan, "element {at} is {found}, not {expected}, for {context:?}");
    }
}

/// Every index of a shape, in row-major order.
pub(crate) fn indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(|position: usize| {
        let along = |axis: usize| position / shape[axis + 1..].iter().product::<usize>();
        (0..shape.len()).map(|axis| along(axis) % shape[axis]).collect()
    })
}

/// The offset of an index in a tensor that is broadcast to cover it.
pub(crate) fn offset(index: &[usize], shape: &[usize]) -> usize {
    let index = &index[index.len() - shape.len()..];
    index.iter().zip(shape).fold(0, |offset, (i, size)| offset * size + i % size)
}

/// A shape in which -1 stands for an unknown size.
pub(crate) fn partly_known(shape: &[i64]) -> Dims {
    shape.iter().map(|&size| usize::try_from(size).map_or(Dim::UNKNOWN, Dim::from)).collect()
}

/// The outcome of a shape rule as text.
pub(crate) fn show(outcome: Result<impl Debug>) -> String {
    outcome.map_or_else(|error| error.to_string(), |shape| format!("{shape:?}"))
}
