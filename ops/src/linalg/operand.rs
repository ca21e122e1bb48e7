//! The layouts in which the `f32` product takes its operands, and how to pack them.
//!
//! A packed matrix is cut into *panels* of as many columns as a tile has, each of which lies row by
//! row. The last one is only as wide as its columns are in whole vectors.

use std::ops::Range;

use opweave_plugin::Element;

use super::tile::{self, Rows};
use crate::simd::{Floats, Level, Simd, dispatch, transpose};
use crate::support::walk::Walk;

/// The left operand.
#[derive(Clone, Copy)]
pub(crate) enum Left<'a> {
    /// Row by row.
    Plain(&'a [f32]),
    Windows(Windows<'a, f32>),
}

/// One matrix whose rows may overlap, as the windows of a convolution do.
#[derive(Clone, Copy)]
pub(crate) struct Windows<'a, T> {
    pub(crate) data: &'a [T],
    /// Where each row starts.
    pub(crate) starts: &'a Walk<1>,
    /// A row is a run of `len` elements at each of these distances from its start.
    pub(crate) runs: &'a [u64],
    pub(crate) len: usize,
}

impl<T> Windows<'_, T> {
    /// Fills `to` with the starts of the rows from `first` on.
    pub(crate) fn list_starts(&self, first: usize, to: &mut [usize]) {
        let [step] = self.starts.inner.steps;
        for (run, [offset]) in self.starts.runs(first, to.len()) {
            to[run].iter_mut().enumerate().for_each(|(at, to)| *to = offset + at * step);
        }
    }

    /// Where some columns lie, counted from the start of a row.
    pub(super) fn runs_of(&self, columns: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        (columns.start / self.len..columns.end.div_ceil(self.len)).map(move |run| {
            let within = |column: usize| column.saturating_sub(run * self.len).min(self.len);
            let offset = self.runs[run] as usize;
            offset + within(columns.start)..offset + within(columns.end)
        })
    }
}

/// The right operand.
#[derive(Clone, Copy)]
pub(crate) enum Right<'a> {
    /// Row by row.
    Plain(&'a [f32]),
    /// One matrix, by its rows.
    Rows(Rows<&'a [f32]>),
    /// One matrix, by its columns.
    Columns(Rows<&'a [f32]>),
    /// From [`pack`] at the same SIMD level.
    Packed(&'a [f32]),
    /// The same for the bits of `f16`, or else of `bf16`.
    Narrow {
        packed: &'a [u16],
        is_f16: bool,
    },
    Gathered(Gathered<'a>),
}

/// One matrix, whose element lies at the sum of its row's offset and its column's.
#[derive(Clone, Copy)]
pub(crate) struct Gathered<'a> {
    pub(crate) data: &'a [f32],
    pub(crate) rows: &'a [u64],
    /// Its innermost step is 1.
    pub(crate) columns: &'a Walk<1>,
}

impl Gathered<'_> {
    /// Copies some rows and columns into `panel`, which has room for one more vector.
    #[inline(always)]
    pub(super) fn pack<S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        columns: Range<usize>,
        panel: Rows<&mut [f32]>,
    ) {
        let mut pieces = smallvec::SmallVec::<[_; 16]>::new();
        for (run, [offset]) in self.columns.runs(columns.start, columns.len()) {
            pieces.extend(run.clone().step_by(S::LANES).map(|at| (at, offset + at - run.start)));
        }
        for (row, &first) in self.rows[rows].iter().enumerate() {
            // Whole vectors are quickest. What they bring in excess is overwritten next.
            for &(at, offset) in &pieces[..] {
                let to = &mut panel.first[row * panel.step + at..][..S::LANES];
                Floats::load(simd, &self.data[first as usize + offset..]).store(to);
            }
        }
    }
}

/// The panels of a matrix with `n` columns, at one SIMD level.
#[derive(Clone, Copy)]
pub(crate) struct Panels {
    n: usize,
    lanes: usize,
    /// The columns of all but the last.
    pub(crate) width: usize,
}

impl Panels {
    #[inline]
    pub(crate) fn new(level: Level, n: usize) -> Self {
        let (lanes, width) = dispatch!(level, simd => (simd.lanes(), tile::columns(simd)));
        Self { n, lanes, width }
    }

    #[inline]
    pub(crate) fn count(self) -> usize {
        self.n.div_ceil(self.width)
    }

    #[inline]
    pub(crate) fn columns(self, panel: usize) -> Range<usize> {
        panel * self.width..self.n.min((panel + 1) * self.width)
    }

    /// The distance between the rows of a panel.
    #[inline]
    pub(crate) fn step(self, panel: usize) -> usize {
        self.columns(panel).len().next_multiple_of(self.lanes)
    }

    /// The elements of a packed matrix with `k` rows.
    #[inline]
    pub(crate) fn len(self, k: usize) -> usize {
        self.n.next_multiple_of(self.lanes).saturating_mul(k)
    }

    /// Where some rows of a panel lie in such a matrix.
    #[inline]
    pub(crate) fn range(self, k: usize, panel: usize, rows: Range<usize>) -> Range<usize> {
        let (first, step) = (panel * self.width * k, self.step(panel));
        first + rows.start * step..first + rows.end * step
    }

    /// Fills `packed` with a matrix of `k` rows, given its element at a row and a column.
    pub(crate) fn fill<T: Element>(
        self,
        k: usize,
        packed: &mut [T],
        element: impl Fn(usize, usize) -> T,
    ) {
        for panel in 0..self.count() {
            let rows = packed[self.range(k, panel, 0..k)].chunks_exact_mut(self.step(panel));
            for (row, to) in rows.enumerate() {
                let (to, padding) = to.split_at_mut(self.columns(panel).len());
                (panel * self.width..).zip(to).for_each(|(column, to)| *to = element(row, column));
                padding.fill(T::default());
            }
        }
    }
}

/// The columns of all panels but the last.
pub(crate) fn panel_width(level: Level) -> usize {
    Panels::new(level, 0).width
}

/// The room that [`pack`] needs for `len` elements in rows of `n`.
pub(crate) fn packed_len(level: Level, len: usize, n: usize) -> usize {
    Panels::new(level, n).len(len / n)
}

/// Packs a `k` by `n` matrix, and pads it with zeros.
pub(crate) fn pack<T: Element>(level: Level, b: Rows<&[T]>, [k, n]: [usize; 2], packed: &mut [T]) {
    /// So many rows at a time read and write whole pages.
    const BAND: usize = 16;
    let panels = Panels::new(level, n);
    for (first, panel) in
        (0..k).step_by(BAND).flat_map(|row| (0..panels.count()).map(move |it| (row, it)))
    {
        let (columns, band) =
            (panels.columns(panel), panels.range(k, panel, first..k.min(first + BAND)));
        for (row, to) in (first..).zip(packed[band].chunks_exact_mut(panels.step(panel))) {
            let (to, padding) = to.split_at_mut(columns.len());
            to.copy_from_slice(&b.first[row * b.step..][columns.clone()]);
            if !padding.is_empty() {
                padding.fill(T::default());
            }
        }
    }
}

/// Like [`pack`], for a matrix that is given by its columns.
pub(crate) fn pack_columns(level: Level, b: Rows<&[f32]>, [k, n]: [usize; 2], packed: &mut [f32]) {
    let panels = Panels::new(level, n);
    for panel in (0..panels.count()).filter(|_| k > 0) {
        let (columns, step) = (panels.columns(panel), panels.step(panel));
        let to = &mut packed[panels.range(k, panel, 0..k)];
        if columns.len() < step {
            to.fill(0.0);
        }
        transpose(
            level,
            &b.first[columns.start * b.step..],
            to,
            [columns.len(), k],
            [b.step, step],
        );
    }
}

/// The same for columns of `k` elements that follow each other.
pub(crate) fn pack_transposed(level: Level, b: &[f32], k: usize, packed: &mut [f32]) {
    pack_columns(
        level,
        Rows { first: b, step: k },
        [k, b.len().checked_div(k).unwrap_or(0)],
        packed,
    );
}
