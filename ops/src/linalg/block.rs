//! One rectangle of an `f32` product, as a thread takes it through the caches.
//!
//! It takes a *slab* of the shared axis at a time, and runs each panel's part of the slab past all
//! of its rows. Each sum is taken in the order of the shared axis, so no result depends on how work
//! is divided.

use std::ops::Range;

use opweave_plugin::Result;
use smallvec::SmallVec;

use super::epilogue::{Epilogue, Place};
use super::operand::{Left, Panels, Right};
use super::product::{Pass, Product};
use super::tile::{Ahead, MAX_ROWS, Rows, Strip};
use crate::simd::{Floats, Level, MAX_LANES, Simd, dispatch, prefetch, transpose};
use crate::support::cpu::Core;
use crate::support::parts::Parts;

/// The most of the shared axis in a slab, with which a panel of 16 columns fits the first cache.
const SLAB: usize = 384;
/// The same for wider panels, which come from the second cache anyway.
const WIDE_SLAB: usize = 512;
/// The slab of a wide B that is read where it lies: as many rows as the hardware reads ahead in.
const THIN_SLAB: usize = 16;
/// The elements of the buffer for a B that must be rearranged. They fit the first cache.
const BUFFER: usize = 6 * 1024;
/// How many elements ahead a single row of tiles asks for its weights.
const STREAM_AHEAD: usize = 512;

/// The most elements of weights that are used again and again, and need not be asked for.
const CACHED: usize = 1 << 19;

#[repr(align(64))]
struct Buffer([f32; BUFFER + MAX_LANES]);

pub(super) struct Block<'a> {
    pub(super) level: Level,
    pub(super) product: &'a Product,
    pub(super) a: Left<'a>,
    pub(super) b: Right<'a>,
    pub(super) epilogue: &'a Epilogue<'a>,
    pub(super) matrix: usize,
    pub(super) rows: Range<usize>,
    pub(super) panels: Range<usize>,
    /// For a product that takes long enough to be worth stopping.
    pub(super) watched: Option<Core<'a>>,
}

impl Block<'_> {
    /// # Safety
    /// `out` is the whole result, for which the epilogue has been checked, and nothing else uses
    /// this rectangle of it meanwhile.
    pub(super) unsafe fn compute(&self, out: &Parts<'_, f32>) -> Result<()> {
        let &Self { level, product: &Product { m, k, n, .. }, .. } = self;
        let (panels, [left, right]) =
            (Panels::new(level, n), self.product.batch.offsets(self.matrix));
        let b = match self.b {
            Right::Plain(b) => Right::Rows(Rows { first: &b[right * k * n..], step: n }),
            Right::Packed(b) => Right::Packed(&b[right * panels.len(k)..]),
            Right::Narrow { packed, is_f16 } => {
                Right::Narrow { packed: &packed[right * panels.len(k)..], is_f16 }
            }
            b => b,
        };
        let mut starts: SmallVec<[_; 256]> =
            self.rows.clone().map(|row| (left * m + row) * k).collect();
        let a = match self.a {
            Left::Plain(a) => a,
            Left::Windows(windows) => {
                windows.list_starts(self.rows.start, &mut starts);
                windows.data
            }
        };
        let (slab, mut buffer, mut runs) = (self.slab(b, panels), None, SmallVec::<[_; 16]>::new());
        // One row of tiles uses each weight once, so it takes them in the order in which they lie.
        let is_streamed = starts.len() <= MAX_ROWS && !matches!(b, Right::Rows(_));
        let part = |index: usize| {
            let (slabs, count) = (k.div_ceil(slab), self.panels.len());
            let [panel, start] = if is_streamed {
                [index / slabs, index % slabs]
            } else {
                [index % count, index / count]
            };
            let panel =
                if self.product.pass == Pass::Backwards { count - 1 - panel } else { panel };
            (self.panels.start + panel, start * slab..k.min((start + 1) * slab))
        };
        let parts = k.div_ceil(slab) * self.panels.len();
        for index in 0..parts {
            self.watched.map_or(Ok(()), Core::check)?;
            let (panel, depth) = part(index);
            runs.clear();
            match self.a {
                Left::Plain(_) => runs.push(depth.clone()),
                Left::Windows(windows) => runs.extend(windows.runs_of(depth.clone())),
            }
            let (columns, step) = (panels.columns(panel), panels.step(panel));
            let own = panels.range(k, panel, depth.clone());
            let next = match (is_streamed, index + 1 < parts) {
                (true, _) if self.product.pass != Pass::Once && panels.len(k) <= CACHED => 0..0,
                (true, _) => own.start + STREAM_AHEAD..own.end + STREAM_AHEAD,
                (false, true) => panels.range(k, part(index + 1).0, part(index + 1).1),
                (false, false) => panels.range(k, self.panels.end % panels.count(), 0..slab),
            };
            let ahead = match b {
                Right::Packed(b) => Ahead::of(b, next),
                Right::Narrow { packed, .. } if !is_streamed => Ahead::of(packed, next),
                _ => Ahead::of(a, 0..0),
            };
            let b = match b {
                Right::Packed(b) => Rows { first: &b[own], step },
                Right::Rows(b) if columns.len() == step && !self.repacks(b) => {
                    Rows { first: &b.first[depth.start * b.step + columns.start..], ..b }
                }
                b => {
                    #[expect(clippy::unnecessary_lazy_evaluations, reason = "clearing it is slow")]
                    let buffer = &mut buffer.get_or_insert_with(|| Buffer([0.0; _])).0;
                    self.rearrange(b, panels, panel, depth.clone(), buffer);
                    Rows { first: &buffer[..], step }
                }
            };
            let place =
                Place { row: self.matrix * m + self.rows.start, column: columns.start, step: n };
            let first = out.address(place.offset(), (starts.len() - 1) * n + columns.len());
            let (c, columns, resume) = (Rows { first, step: n }, columns.len(), depth.start > 0);
            let epilogue = (depth.end == k).then_some((self.epilogue, place));
            let strip =
                Strip { a, starts: &starts, runs: &runs, b, c, columns, resume, epilogue, ahead };
            // SAFETY: these rows and columns lie within the rectangle.
            unsafe { compute_strip(level, &strip) };
        }
        // SAFETY: the caller's promise.
        unsafe { self.finish(panels, out) };
        Ok(())
    }

    /// Rows far apart evict each other, so a wide B is packed if enough tiles will read it.
    fn repacks(&self, b: Rows<&[f32]>) -> bool {
        b.step > 128 && self.rows.len() > 2 * MAX_ROWS
    }

    /// The depth of all slabs but the last, which may be thinner.
    fn slab(&self, b: Right<'_>, panels: Panels) -> usize {
        let most = match b {
            Right::Packed(_) if self.rows.len() <= MAX_ROWS => usize::MAX,
            Right::Packed(_) if panels.width > 16 => WIDE_SLAB,
            Right::Packed(_) => SLAB,
            Right::Rows(b) if self.panels.len() > 2 && !self.repacks(b) => THIN_SLAB,
            _ => SLAB.min(BUFFER / panels.step(0)),
        };
        self.product.k.div_ceil(self.product.k.div_ceil(most))
    }

    /// Fills `buffer` with some rows of a panel, as if B were packed. The padding is arbitrary.
    fn rearrange(
        &self,
        b: Right<'_>,
        panels: Panels,
        panel: usize,
        rows: Range<usize>,
        buffer: &mut [f32],
    ) {
        let (level, columns, step) = (self.level, panels.columns(panel), panels.step(panel));
        match b {
            Right::Columns(b) => {
                let from = &b.first[columns.start * b.step + rows.start..];
                transpose(level, from, buffer, [columns.len(), rows.len()], [b.step, step]);
            }
            Right::Rows(b) => dispatch!(level, simd => {
                for (row, to) in rows.zip(buffer.chunks_exact_mut(step)) {
                    copy(simd, &b.first[row * b.step..][columns.clone()], to);
                }
            }),
            Right::Narrow { packed, is_f16 } => {
                let from = &packed[panels.range(self.product.k, panel, rows)];
                dispatch!(level, simd => widen(simd, from, is_f16, buffer));
            }
            Right::Gathered(b) => {
                dispatch!(level, simd => b.pack(simd, rows, columns, Rows { first: buffer, step }))
            }
            Right::Plain(_) | Right::Packed(_) => unreachable!("these are read where they lie"),
        }
    }

    /// # Safety
    /// As for [`compute`](Self::compute).
    unsafe fn finish(&self, panels: Panels, out: &Parts<'_, f32>) {
        let (Some(finish), &Product { m, n, .. }) = (self.epilogue.finish, self.product) else {
            return;
        };
        let columns =
            panels.columns(self.panels.start).start..panels.columns(self.panels.end - 1).end;
        let (runs, len) = if columns.len() == n {
            (1, self.rows.len() * n)
        } else {
            (self.rows.len(), columns.len())
        };
        for row in self.rows.clone().take(runs) {
            let offset = (self.matrix * m + row) * n + columns.start;
            // SAFETY: these are results of the rectangle.
            finish(offset, unsafe { out.slice(offset, len) });
        }
    }
}

/// # Safety
/// As for [`Strip::compute`].
pub(crate) unsafe fn compute_strip(level: Level, strip: &Strip<'_>) {
    // SAFETY: the caller's promise.
    dispatch!(level, simd => unsafe { strip.compute(simd) });
}

#[inline(always)]
fn copy<S: Simd>(simd: S, from: &[f32], to: &mut [f32]) {
    for (from, to) in from.chunks(S::LANES).zip(to.chunks_exact_mut(S::LANES)) {
        Floats::load(simd, from).store(to);
    }
}

#[inline(always)]
fn widen<S: Simd>(simd: S, from: &[u16], is_f16: bool, to: &mut [f32]) {
    for (from, to) in from.chunks_exact(S::LANES).zip(to.chunks_exact_mut(S::LANES)) {
        prefetch(from.as_ptr().wrapping_add(2 * STREAM_AHEAD));
        Floats::widen(simd, from, is_f16).store(to);
    }
}
