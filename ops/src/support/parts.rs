//! An output of which each task writes parts that are not consecutive.

use std::marker::PhantomData;
use std::slice;

pub(crate) struct Parts<'a, T>(*mut T, usize, PhantomData<&'a mut [T]>);

// SAFETY: the elements are reached only by unsafe code, which keeps threads apart.
unsafe impl<T: Send> Sync for Parts<'_, T> {}

impl<'a, T> Parts<'a, T> {
    pub(crate) fn new(out: &'a mut [T]) -> Self {
        Self(out.as_mut_ptr(), out.len(), PhantomData)
    }

    /// The address of an element, once it is found that `len` are there from it on.
    #[inline]
    pub(crate) fn address(&self, start: usize, len: usize) -> *mut T {
        assert!(start <= self.1 && len <= self.1 - start);
        self.0.wrapping_add(start)
    }

    /// # Safety
    /// Nothing else uses these elements meanwhile.
    #[allow(clippy::mut_from_ref, reason = "the caller keeps the borrows apart")]
    #[inline]
    pub(crate) unsafe fn slice(&self, start: usize, len: usize) -> &mut [T] {
        // SAFETY: `address` checks the range, and the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.address(start, len), len) }
    }
}
