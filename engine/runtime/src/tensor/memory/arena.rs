//! Memory for the weights of one file, or for the packed weights of one plan.
//!
//! Side by side, even small weights lie in huge pages. Those are quicker to get from the system, and
//! a run that streams through them misses the TLB far less often. Getting pages is still most of the
//! time of loading, so each weight is packed into those of weights that were packed before it.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{Advice, MmapMut, MmapRaw, UncheckedAdvice};

use super::{ALIGNMENT, Allocation, HUGE_PAGE};
use crate::base::Result;

/// The first bytes come from elsewhere, so that a small model wastes no huge page.
const FIRST_BYTES: usize = HUGE_PAGE / 2;
/// The regions double in size up to this.
const LARGEST_REGION: usize = 256 << 20;
/// A multiple of the size of a small page on every system.
const PAGE: usize = 64 << 10;
/// The most spare parts, which are searched in turn.
const MOST_SPARES: usize = 64;

#[derive(Default)]
pub(crate) struct Arena {
    /// What is left of the last region.
    rest: Option<Part>,
    asked: usize,
    /// What was [given back](Self::recycle), in the order of the addresses.
    spares: Vec<Part>,
    /// For a file: how many bytes are likely to be asked for in all.
    expected: usize,
}

/// A range of a region. Its pages go back to the system when it is dropped, and the region with its last part.
struct Part(Arc<MmapRaw>, Range<usize>);

impl Arena {
    /// Prepares for up to this many more bytes, so that they lie in one region.
    #[cfg(any(test, feature = "onnx"))]
    pub(crate) fn expect(&mut self, bytes: usize) {
        self.expected = self.expected.saturating_add(bytes);
    }

    /// Like [`Allocation::on_host`].
    pub(crate) fn allocate(&mut self, bytes: usize) -> Result<Allocation> {
        let size = bytes.max(1).checked_next_multiple_of(ALIGNMENT);
        let part = size.and_then(|size| self.reuse(size).or_else(|| self.carve(size)));
        let allocation =
            part.and_then(|part| Some(Allocation::new(NonNull::new(part.start())?, part)));
        allocation.map_or_else(|| Allocation::on_host(bytes), Ok)
    }

    /// Keeps the pages of what any arena has allocated, for later allocations.
    pub(crate) fn recycle(&mut self, allocation: Allocation) {
        let Ok(part) = allocation.owner.downcast::<Part>() else { return };
        let place = self.spares.partition_point(|spare| spare.start() < part.start());
        self.spares.insert(place, *part);
        self.spares.dedup_by(|later, earlier| {
            let touch = Arc::ptr_eq(&earlier.0, &later.0) && earlier.1.end == later.1.start;
            if touch {
                earlier.1.end = std::mem::take(&mut later.1).end;
            }
            touch
        });
        if self.spares.len() > MOST_SPARES {
            self.drop_smallest_spare();
        }
    }

    fn drop_smallest_spare(&mut self) -> Option<usize> {
        let place = (0..self.spares.len()).min_by_key(|&at| self.spares[at].1.len())?;
        Some(self.spares.remove(place).1.len())
    }

    fn reuse(&mut self, bytes: usize) -> Option<Part> {
        let Some(spare) = self.spares.iter_mut().find(|spare| spare.1.len() >= bytes) else {
            // As many are given up as will be taken anew, so that keeping them raises no peak.
            let mut dropped = 0;
            while dropped < bytes {
                dropped += self.drop_smallest_spare()?;
            }
            return None;
        };
        let part = spare.split_off(bytes);
        // SAFETY: the part has this many bytes, which nothing else uses.
        unsafe { part.start().write_bytes(0, bytes) };
        Some(part)
    }

    fn carve(&mut self, bytes: usize) -> Option<Part> {
        let expected = self.expected.saturating_sub(self.asked);
        self.asked = self.asked.saturating_add(bytes);
        if self.asked.max(self.expected) <= FIRST_BYTES {
            return None;
        }
        if self.rest.as_ref().is_none_or(|rest| rest.1.len() < bytes) {
            let size = bytes.max(expected).max(self.asked.min(LARGEST_REGION));
            self.rest = Some(Part::region(size)?);
        }
        Some(self.rest.as_mut()?.split_off(bytes))
    }
}

impl Part {
    /// A new region of whole huge pages.
    fn region(bytes: usize) -> Option<Self> {
        let size = bytes.checked_next_multiple_of(HUGE_PAGE)?;
        let pages = MmapRaw::from(MmapMut::map_anon(size.checked_add(HUGE_PAGE)?).ok()?);
        let start = pages.as_ptr().align_offset(HUGE_PAGE);
        // The advice only saves time, so a system that does not know it may refuse.
        _ = pages.advise_range(Advice::HugePage, start, size);
        Some(Self(Arc::new(pages), start..start + size))
    }

    fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr().wrapping_add(self.1.start)
    }

    /// Takes its first bytes.
    fn split_off(&mut self, bytes: usize) -> Self {
        self.1.start += bytes;
        Self(self.0.clone(), self.1.start - bytes..self.1.start)
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        let base = self.0.as_ptr().addr();
        let (start, end) =
            ((base + self.1.start).next_multiple_of(PAGE), (base + self.1.end) / PAGE * PAGE);
        if start < end {
            // SAFETY: these pages lie wholly within this part, which nothing uses any more.
            _ = unsafe {
                self.0.unchecked_advise_range(UncheckedAdvice::DontNeed, start - base, end - start)
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_zeroed_and_apart_and_outlive_their_neighbours() {
        let sizes = [FIRST_BYTES, 1, 0, 3 * PAGE + 5, 70, 5 * HUGE_PAGE, PAGE, 2 * PAGE, 9];
        let mut arena = Arena::default();
        let content = |(allocation, bytes): &(Allocation, usize)| {
            // SAFETY: the allocation has this many initialised bytes, and one slice is used at a time.
            unsafe { std::slice::from_raw_parts_mut(allocation.address.as_ptr(), *bytes) }
        };
        let mut parts = Vec::from(sizes.map(|bytes| (arena.allocate(bytes).unwrap(), bytes)));
        for part in &parts {
            assert!(
                part.0.address.addr().get().is_multiple_of(ALIGNMENT)
                    && *content(part) == vec![0; part.1]
            );
            content(part).fill(7);
        }
        drop((arena, parts.remove(7), parts.remove(3)));
        assert!(parts.iter().all(|part| *content(part) == vec![7; part.1]));
    }

    #[test]
    fn neighbours_that_are_given_back_are_joined_and_cleared() {
        let (mut file, mut plan) = (Arena::default(), Arena::default());
        file.expect(5 * HUGE_PAGE);
        let [a, b, c, d] = [HUGE_PAGE; 4].map(|bytes| file.allocate(bytes).unwrap());
        let addresses = [&a, &b, &c, &d].map(|it| it.address);
        // SAFETY: each has this many bytes.
        addresses.iter().for_each(|address| unsafe { address.write_bytes(7, HUGE_PAGE) });
        [c, a, b].into_iter().for_each(|it| plan.recycle(it));
        let sizes = [2 * HUGE_PAGE, 1, HUGE_PAGE];
        let new = sizes.map(|bytes| plan.allocate(bytes).unwrap());
        assert_eq!([new[0].address, new[1].address], [addresses[0], addresses[2]]);
        assert!(!addresses.contains(&new[2].address) && plan.spares.is_empty());
        for (allocation, bytes, value) in
            [(&new[0], 2 * HUGE_PAGE, 0), (&new[2], HUGE_PAGE, 0), (&d, HUGE_PAGE, 7)]
        {
            // SAFETY: it has this many initialised bytes.
            let content = unsafe { std::slice::from_raw_parts(allocation.address.as_ptr(), bytes) };
            assert!(*content == vec![value; bytes]);
        }
    }
}
