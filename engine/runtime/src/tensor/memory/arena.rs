//! Memory for the packed weights of one plan.
//!
//! Side by side, even small weights lie in huge pages. Those are quicker to get from the system, and
//! a run that streams through them misses the TLB far less often.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{Advice, MmapMut, MmapRaw, UncheckedAdvice};

use super::{ALIGNMENT, Allocation, HUGE_PAGE};
use crate::base::Result;

/// A plan's first bytes come from elsewhere, so that a small one wastes no huge page.
const FIRST_BYTES: usize = HUGE_PAGE / 2;
/// The regions double in size up to this.
const LARGEST_REGION: usize = 256 << 20;
/// A multiple of the size of a small page on every system.
const PAGE: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Arena {
    /// The last region, and what is left of it.
    region: Option<(Arc<MmapRaw>, Range<usize>)>,
    asked: usize,
}

/// Its pages go back to the system when it is dropped, and the region with its last part.
struct Part(Arc<MmapRaw>, Range<usize>);

impl Arena {
    /// Like [`Allocation::on_host`].
    pub(crate) fn allocate(&mut self, bytes: usize) -> Result<Allocation> {
        self.asked = self.asked.saturating_add(bytes);
        (self.asked > FIRST_BYTES)
            .then(|| self.carve(bytes))
            .flatten()
            .map_or_else(|| Allocation::on_host(bytes), Ok)
    }

    fn carve(&mut self, bytes: usize) -> Option<Allocation> {
        let bytes = bytes.max(1).checked_next_multiple_of(ALIGNMENT)?;
        if self.region.as_ref().is_none_or(|(_, left)| left.len() < bytes) {
            let size =
                bytes.max(self.asked.min(LARGEST_REGION)).checked_next_multiple_of(HUGE_PAGE)?;
            let pages = MmapRaw::from(MmapMut::map_anon(size.checked_add(HUGE_PAGE)?).ok()?);
            let start = pages.as_ptr().align_offset(HUGE_PAGE);
            // The advice only saves time, so a system that does not know it may refuse.
            _ = pages.advise_range(Advice::HugePage, start, size);
            self.region = Some((Arc::new(pages), start..start + size));
        }
        let (pages, left) = self.region.as_mut()?;
        let own = left.start..left.start + bytes;
        left.start = own.end;
        Some(Allocation::new(
            NonNull::new(pages.as_mut_ptr().wrapping_add(own.start))?,
            Part(pages.clone(), own),
        ))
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
}
