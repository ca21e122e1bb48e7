//! Vectors at the machine's width, and the choice of instructions at run time.
//!
//! A loop is written once, for any [`Simd`], and [`dispatch!`] compiles it for each [`Level`]. All
//! that it calls must be `#[inline(always)]`, closures too, since only code that is inlined there
//! may use the level's instructions. A plain loop inside `dispatch!` is vectorised by the compiler.
//!
//! The portable SIMD crates ask for Ice Lake before they use AVX-512, which leaves out Skylake and
//! Cascade Lake servers, and have neither masked loads nor integer dot products.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod level;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(test)]
mod tests;
mod transpose;
mod vector;

pub(crate) use level::{Level, dispatch, dispatch_dot};
pub use level::{SIMD_NAMES, limit_simd, simd_in_use};
pub(crate) use transpose::{transpose, transpose_words};
pub(crate) use vector::{Floats, Ints};

/// The most lanes of any level.
pub(crate) const MAX_LANES: usize = 16;

/// The instructions of one level. A value proves that the processor has them.
///
/// Loops use them through [`Floats`] and [`Ints`].
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    /// The 32-bit elements of a vector.
    const LANES: usize;
    const REGISTERS: usize;
    /// Whether `mul_add` rounds only once.
    const FUSES: bool = true;

    type F: Copy;
    type I: Copy;
    /// The outcome of a comparison in each lane.
    type M: Copy;

    /// Runs code that may use these instructions.
    fn vectorize<R>(self, code: impl FnOnce() -> R) -> R;

    /// [`LANES`](Self::LANES), where the type has no name.
    #[inline(always)]
    fn lanes(self) -> usize {
        Self::LANES
    }

    /// # Safety
    /// A vector can be read at `from`, which need not be aligned.
    unsafe fn load(self, from: *const f32) -> Self::F;
    /// # Safety
    /// A vector can be written at `to`, which need not be aligned.
    unsafe fn store(self, to: *mut f32, a: Self::F);

    /// Loads `count` lanes, at most all, and clears the others.
    ///
    /// # Safety
    /// That many can be read at `from`.
    #[inline(always)]
    unsafe fn load_first(self, from: *const f32, count: usize) -> Self::F {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the caller's promise, and `lanes` has room for any vector.
        unsafe {
            lanes.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(from.cast(), 4 * count);
            self.load(lanes.as_ptr())
        }
    }

    /// # Safety
    /// `count` lanes, at most all, can be written at `to`.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize, a: Self::F) {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the caller's promise, and `lanes` has room for any vector.
        unsafe {
            self.store(lanes.as_mut_ptr(), a);
            to.cast::<u8>().copy_from_nonoverlapping(lanes.as_ptr().cast(), 4 * count);
        }
    }

    /// # Safety
    /// An `f16` for each lane can be read at `from`.
    unsafe fn load_f16(self, from: *const u16) -> Self::F;
    /// # Safety
    /// A `u16` for each lane can be read at `from`.
    unsafe fn load_u16(self, from: *const u16) -> Self::I;
    /// # Safety
    /// A byte for each lane can be read at `from`.
    unsafe fn load_u8(self, from: *const u8) -> Self::I;
    /// Stores the low byte of each lane.
    ///
    /// # Safety
    /// As many bytes can be written at `to`.
    unsafe fn store_u8(self, to: *mut u8, a: Self::I);

    fn splat(self, a: f32) -> Self::F;
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// `a` if it is greater than `b`, and otherwise `b`, even if that is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a` if it is less than `b`, and otherwise `b`.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    fn sqrt(self, a: Self::F) -> Self::F;
    fn floor(self, a: Self::F) -> Self::F;
    fn round_ties_even(self, a: Self::F) -> Self::F;
    /// The lanes of both in turn: those of their first halves, and then those of the second.
    fn interleave(self, a: Self::F, b: Self::F) -> [Self::F; 2];

    fn lt(self, a: Self::F, b: Self::F) -> Self::M;
    fn le(self, a: Self::F, b: Self::F) -> Self::M;
    fn eq(self, a: Self::F, b: Self::F) -> Self::M;
    fn select(self, mask: Self::M, a: Self::F, b: Self::F) -> Self::F;
    fn any(self, mask: Self::M) -> bool;

    fn bits(self, a: Self::F) -> Self::I;
    fn with_bits(self, a: Self::I) -> Self::F;
    fn convert(self, a: Self::I) -> Self::F;
    fn splat_int(self, a: i32) -> Self::I;
    fn add_ints(self, a: Self::I, b: Self::I) -> Self::I;
    fn sub_ints(self, a: Self::I, b: Self::I) -> Self::I;
    fn mul_ints(self, a: Self::I, b: Self::I) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn shl(self, a: Self::I, by: u32) -> Self::I;
    /// Repeats the sign.
    fn shr(self, a: Self::I, by: u32) -> Self::I;
}

/// A way to add the four products of two *quads* of bytes to each lane, exactly.
pub(crate) trait Dot: Copy + Send + Sync + 'static {
    type S: Simd;
    /// Whether the left operand is `i8`, and not `u8`. The right one is always `i8`.
    const IS_SIGNED: bool;
    /// In how many *parts* a quad is multiplied. With two, the left operand has its first and third
    /// byte as the halves of one word, and the others in the next.
    const PARTS: usize;

    fn simd(self) -> Self::S;

    /// Runs code that may use these instructions.
    fn vectorize<R>(self, code: impl FnOnce() -> R) -> R;

    /// One part of the right operand.
    #[inline(always)]
    fn part(self, quads: Ints<Self::S>, _index: usize) -> Ints<Self::S> {
        quads
    }

    /// Adds the products of one part.
    fn dot(self, sums: Ints<Self::S>, left: Ints<Self::S>, right: Ints<Self::S>) -> Ints<Self::S>;

    /// Adds the products of whole quads, of bytes below 128 with `i8`.
    #[inline(always)]
    fn dot_small(
        self,
        sums: Ints<Self::S>,
        small: Ints<Self::S>,
        right: Ints<Self::S>,
    ) -> Ints<Self::S> {
        self.dot(sums, small, right)
    }
}

/// Defines methods of [`Simd`] that are only instructions which touch no memory.
macro_rules! instructions {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the processor has the instructions.
            unsafe { $body }
        }
    )*};
}
use instructions;

/// The same for the methods that read or write memory.
macro_rules! accesses {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the processor has the instructions, and the caller
            // vouches for the memory.
            unsafe { $body }
        }
    )*};
}
use accesses;

/// Defines `vectorize` for a type that exists only where the processor has these features.
macro_rules! vectorize_with {
    ($features:literal) => {
        #[inline(always)]
        fn vectorize<R>(self, code: impl FnOnce() -> R) -> R {
            #[inline]
            #[target_feature(enable = $features)]
            fn enabled<R>(code: impl FnOnce() -> R) -> R {
                code()
            }
            // SAFETY: `self` proves that the processor has the features.
            unsafe { enabled(code) }
        }
    };
}
use vectorize_with;

/// Asks for a cache line to be brought into the second cache.
#[inline(always)]
pub(crate) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every AArch64 has the instruction, and it never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}

/// Copies less than a vector. Not inlined, or the compiler merges it with the copy of a whole one
/// that it is the alternative to.
#[cold]
#[inline(never)]
pub(crate) fn copy_few<T: Copy>(from: &[T], to: &mut [T]) {
    to[..from.len()].copy_from_slice(from);
}
