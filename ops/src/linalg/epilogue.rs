//! What happens to complete sums before they leave the registers, and then the cache.

use std::ops::{Add, Mul};

use crate::simd::{Floats, Simd};

/// Changes consecutive results, given where the first is in the output.
pub(crate) type Finish<'a> = dyn Fn(usize, &mut [f32]) + Sync + 'a;

/// The steps, in their order.
#[derive(Clone, Copy, Default)]
pub(crate) struct Epilogue<'a> {
    /// A factor, and a number to add, for each column.
    pub(crate) scale: Option<&'a [f32]>,
    pub(crate) bias: Option<&'a [f32]>,
    /// A number to add for each result.
    pub(crate) residual: Option<&'a [f32]>,
    pub(crate) finish: Option<&'a Finish<'a>>,
}

/// An element of an output whose rows have `step` columns.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) row: usize,
    pub(crate) column: usize,
    pub(crate) step: usize,
}

impl Place {
    #[inline(always)]
    pub(crate) fn down(self, rows: usize) -> Self {
        Self { row: self.row + rows, ..self }
    }

    #[inline(always)]
    pub(crate) fn offset(self) -> usize {
        self.row * self.step + self.column
    }
}

impl Epilogue<'_> {
    /// Asserts that it is for an output of this many columns and elements.
    pub(crate) fn check(&self, columns: usize, len: usize) {
        let has = |numbers: Option<&[f32]>, len| numbers.is_none_or(|numbers| numbers.len() == len);
        assert!(has(self.scale, columns) && has(self.bias, columns) && has(self.residual, len));
    }

    /// Takes all steps but the last, for a tile whose last vectors have `last` columns.
    ///
    /// # Safety
    /// The tile lies within an output that has been [checked](Self::check).
    #[inline(always)]
    pub(crate) unsafe fn apply<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        place: Place,
        last: usize,
        sums: &mut [[Floats<S>; VECTORS]; ROWS],
    ) {
        macro_rules! combine {
            ($numbers:expr, $operator:path, |$row:pat_param| $start:expr) => {
                if let Some(numbers) = $numbers {
                    for ($row, sums) in sums.iter_mut().enumerate() {
                        for (vector, sum) in sums.iter_mut().enumerate() {
                            let lanes = if vector + 1 < VECTORS { S::LANES } else { last };
                            let from = numbers.as_ptr().wrapping_add($start + vector * S::LANES);
                            // SAFETY: the caller's promise.
                            *sum = $operator(*sum, unsafe { Floats::read(simd, from, lanes) });
                        }
                    }
                }
            };
        }
        combine!(self.scale, Mul::mul, |_| place.column);
        combine!(self.bias, Add::add, |_| place.column);
        combine!(self.residual, Add::add, |row| place.down(row).offset());
    }

    /// Takes the last step.
    #[inline(always)]
    pub(crate) fn finish(&self, offset: usize, results: &mut [f32]) {
        self.finish.inspect(|finish| finish(offset, results));
    }
}
