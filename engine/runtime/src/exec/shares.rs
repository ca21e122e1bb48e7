//! Dividing the segments of a bundle among its operations.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The next number of a range, on a cache line of its own.
#[repr(align(128))]
struct Next(AtomicUsize);

/// The numbers below a count, in a range for each part.
#[derive(Clone)]
pub(super) struct Shares {
    count: usize,
    next: Arc<[Next]>,
}

impl Shares {
    pub(super) fn new(count: usize, parts: usize) -> Self {
        let parts = parts.min(count);
        Self { count, next: (0..parts).map(|part| Next((count * part / parts).into())).collect() }
    }

    pub(super) fn range(&self, part: usize) -> Range<usize> {
        self.count * part / self.next.len()..self.count * (part + 1) / self.next.len()
    }

    /// The numbers that no other part has taken: first those of its own range, and then of the rest.
    pub(super) fn take(&self, own: usize) -> impl Iterator<Item = usize> {
        (own..self.next.len()).chain(0..own).flat_map(|part| {
            let (next, end) = (&self.next[part].0, self.range(part).end);
            std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(move |&it| it < end)
        })
    }
}
