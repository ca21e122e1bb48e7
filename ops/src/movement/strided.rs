//! Copies the elements that a [`Walk`] visits, which is all that transposing, slicing and repeating do.

use std::array;

use opweave_plugin::{Call, DType, Result};

use super::Movement;
use crate::simd::{Level, transpose_words};
use crate::support::cpu::Cpu;
use crate::support::walk::Walk;

/// How many rows of the output a transposition writes side by side: a cache line of `f32`.
const BAND: usize = 16;
/// Short rows are taken in bands of about this many elements.
const BAND_ELEMENTS: usize = 2048;

/// An element to move.
pub(super) trait Item: Copy + Send + Sync {
    /// The element that starts with these bytes, or an empty string.
    fn constant(bytes: [u8; 8]) -> Self;

    /// `a` if the condition holds, and else `b`, in a form that vectorises.
    fn select(condition: bool, a: Self, b: Self) -> Self;

    /// Sets element `column` of each `row` of `out`, which has `width` columns, to
    /// `from[column * step + row]`.
    fn transpose(_: Level, from: &[Self], step: usize, out: &mut [Self], width: usize) {
        let rows = out.len() / width;
        for column in 0..width {
            for row in 0..rows {
                out[row * width + column] = from[column * step + row];
            }
        }
    }
}

/// A string: which input has it, and where. No input has the empty one.
impl Item for [u64; 2] {
    fn constant(_: [u8; 8]) -> Self {
        [u64::MAX; 2]
    }

    fn select(condition: bool, a: Self, b: Self) -> Self {
        if condition { a } else { b }
    }
}

/// The methods for an array of as many bytes as this integer has.
macro_rules! like_integer {
    ($integer:ty) => {
        fn constant(bytes: [u8; 8]) -> Self {
            array::from_fn(|i| bytes[i])
        }

        #[inline(always)]
        fn select(condition: bool, a: Self, b: Self) -> Self {
            let (a, b) = (<$integer>::from_ne_bytes(a), <$integer>::from_ne_bytes(b));
            (b ^ (a ^ b) & <$integer>::from(condition).wrapping_neg()).to_ne_bytes()
        }
    };
}

impl Item for [u8; 1] {
    like_integer!(u8);
}

impl Item for [u8; 2] {
    like_integer!(u16);
}

impl Item for [u8; 8] {
    like_integer!(u64);
}

impl Item for [u8; 4] {
    like_integer!(u32);

    fn transpose(level: Level, from: &[Self], step: usize, out: &mut [Self], width: usize) {
        transpose_words(level, from, out, [width, out.len() / width], [step, width]);
    }
}

/// The elements of the only input that `walk` visits, starting at the offset `first`.
pub(super) struct Strided {
    pub(super) first: usize,
    pub(super) walk: Walk<1>,
}

/// [`Strided::view_or_copy`], or what does the same on another device.
pub(super) type Deliver = fn(&Strided, &Call<'_>, usize, &[usize]) -> Result<()>;

impl Strided {
    /// Whether the elements lie side by side, in order, so that a view can stand for the copy.
    pub(super) fn is_contiguous(&self) -> bool {
        self.walk.outer.is_empty() && self.walk.inner.steps == [1]
    }

    /// Sets an output to the elements, without a copy if it can.
    pub(super) fn view_or_copy(
        &self,
        call: &Call<'_>,
        output: usize,
        shape: &[usize],
    ) -> Result<()> {
        // Strings have views only of the whole.
        let has_view = call.dtype(0)? != DType::String && !shape.contains(&0);
        match has_view && self.is_contiguous() {
            true => call.set_output(output, &call.value(0)?.view(self.first, shape)?),
            false => self.set(call, &[0], output, shape),
        }
    }

    /// The axes outside the innermost, if along the last of them each row of the output starts one
    /// element after the row before. Such rows are best copied several at a time.
    pub(super) fn transposed_rows(&self) -> Option<Walk<1>> {
        let Walk { outer, inner } = &self.walk;
        (outer.last()?.steps == [1] && inner.steps[0].cast_signed() > 1)
            .then(|| Walk::new(outer.iter().copied()))
    }

    /// Copies along the innermost axis.
    fn copy_runs<T: Item>(&self, from: &[T], start: usize, out: &mut [T]) {
        let [step] = self.walk.inner.steps;
        for (run, [offset]) in self.walk.runs(start, out.len()) {
            let (mut at, out) = (self.first.wrapping_add(offset), &mut out[run]);
            if step == 1 {
                out.copy_from_slice(&from[at..][..out.len()]);
            } else if step == 0 {
                out.fill(from[at]);
            } else {
                for out in out {
                    (*out, at) = (from[at], at.wrapping_add(step));
                }
            }
        }
    }

    /// Copies whole [transposed rows](Self::transposed_rows). Taking a band of them at a time uses
    /// all of each cache line that is read.
    fn copy_bands<T: Item>(
        &self,
        level: Level,
        rows: &Walk<1>,
        from: &[T],
        start: usize,
        out: &mut [T],
    ) {
        let (width, [step]) = (self.walk.inner.size, self.walk.inner.steps);
        for (run, [offset]) in rows.runs(start / width, out.len() / width) {
            let from = &from[self.first.wrapping_add(offset)..];
            let height = (BAND_ELEMENTS / width).max(1).next_multiple_of(BAND);
            let bands = out[run.start * width..run.end * width].chunks_mut(height * width);
            for (index, band) in bands.enumerate() {
                T::transpose(level, &from[index * height..], step, band, width);
            }
        }
    }
}

impl Movement for Strided {
    fn fill<T: Item>(&self, cpu: Cpu<'_>, inputs: &[&[T]], out: &mut [T]) -> Result<()> {
        let (level, rows) = (cpu.level, self.transposed_rows());
        let (unit, cost) = if rows.is_some() { (BAND * self.walk.inner.size, 2) } else { (16, 1) };
        cpu.split(out, unit, cost, &|start, out| {
            match &rows {
                Some(rows) => self.copy_bands(level, rows, inputs[0], start, out),
                None => self.copy_runs(inputs[0], start, out),
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::support::shape::strides;
    use crate::support::testing::{cpus, indices};
    use crate::support::walk::Axis;

    fn check<const SIZE: usize>(shape: &[usize], order: &[usize])
    where
        [u8; SIZE]: Item,
    {
        let item = |offset: usize| array::from_fn(|byte| offset.to_le_bytes()[byte]);
        let from: Vec<[u8; SIZE]> = (0..shape.iter().product()).map(item).collect();
        let sizes: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
        let steps: Vec<_> = order.iter().map(|&axis| strides(shape)[axis]).collect();
        let expected: Vec<_> = indices(&sizes)
            .map(|index| from[index.iter().zip(&steps).map(|(i, step)| i * step).sum::<usize>()])
            .collect();
        let axes = sizes.iter().zip(steps).map(|(&size, step)| Axis { size, steps: [step] });
        let strided = Strided { first: 0, walk: Walk::new(axes) };
        for cpu in cpus() {
            let mut out = vec![[255; SIZE]; from.len()];
            strided.fill(cpu, &[&from], &mut out).unwrap();
            assert!(out == expected, "{shape:?} in the order {order:?} at {:?}", cpu.level);
        }
    }

    #[test]
    fn every_order_of_awkward_axes_matches_plain_indexing() {
        let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
        for shape in [[1, 1, 1], [2, 3, 5], [1, 16, 32], [3, 21, 35], [7, 103, 101]] {
            for order in orders {
                check::<4>(&shape, &order);
                check::<8>(&shape, &order);
            }
        }
    }
}
