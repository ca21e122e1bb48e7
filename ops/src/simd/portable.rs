//! Vectors as arrays, which the compiler maps to whatever every processor of the target has.

use std::array::from_fn;

use opweave_plugin::f16;

use super::{Dot, Ints, Simd, accesses};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Portable<const LANES: usize>;

/// Defines methods by what they do to the lanes at an index.
macro_rules! each_lane {
    ($at:ident: $($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $lane:expr;)*) => {$(
        #[inline]
        fn $name(self, $($argument: $type),*) -> $result {
            from_fn(|$at| $lane)
        }
    )*};
}

impl<const N: usize> Simd for Portable<N> {
    const LANES: usize = N;
    const REGISTERS: usize = if N > 8 { 32 } else { 16 };
    const FUSES: bool = false;

    type F = [f32; N];
    type I = [i32; N];
    type M = [bool; N];

    #[inline]
    fn vectorize<R>(self, code: impl FnOnce() -> R) -> R {
        code()
    }

    accesses! {
        load(from: *const f32) -> Self::F = from.cast::<Self::F>().read_unaligned();
        store(to: *mut f32, a: Self::F) -> () = to.cast::<Self::F>().write_unaligned(a);
        load_f16(from: *const u16) -> Self::F = from.cast::<[f16; N]>().read().map(f16::to_f32);
        load_u16(from: *const u16) -> Self::I = from.cast::<[u16; N]>().read().map(i32::from);
        load_u8(from: *const u8) -> Self::I = from.cast::<[u8; N]>().read().map(i32::from);
        store_u8(to: *mut u8, a: Self::I) -> () = to.cast::<[u8; N]>().write(a.map(|a| a as u8));
    }

    each_lane! { i:
        add(a: Self::F, b: Self::F) -> Self::F = a[i] + b[i];
        sub(a: Self::F, b: Self::F) -> Self::F = a[i] - b[i];
        mul(a: Self::F, b: Self::F) -> Self::F = a[i] * b[i];
        div(a: Self::F, b: Self::F) -> Self::F = a[i] / b[i];
        mul_add(a: Self::F, b: Self::F, c: Self::F) -> Self::F = a[i] * b[i] + c[i];
        max(a: Self::F, b: Self::F) -> Self::F = if a[i] > b[i] { a[i] } else { b[i] };
        min(a: Self::F, b: Self::F) -> Self::F = if a[i] < b[i] { a[i] } else { b[i] };
        sqrt(a: Self::F) -> Self::F = a[i].sqrt();
        floor(a: Self::F) -> Self::F = a[i].floor();
        round_ties_even(a: Self::F) -> Self::F = a[i].round_ties_even();

        lt(a: Self::F, b: Self::F) -> Self::M = a[i] < b[i];
        le(a: Self::F, b: Self::F) -> Self::M = a[i] <= b[i];
        eq(a: Self::F, b: Self::F) -> Self::M = a[i] == b[i];
        select(mask: Self::M, a: Self::F, b: Self::F) -> Self::F = if mask[i] { a[i] } else { b[i] };

        bits(a: Self::F) -> Self::I = a[i].to_bits().cast_signed();
        with_bits(a: Self::I) -> Self::F = f32::from_bits(a[i].cast_unsigned());
        convert(a: Self::I) -> Self::F = a[i] as f32;
        add_ints(a: Self::I, b: Self::I) -> Self::I = a[i].wrapping_add(b[i]);
        sub_ints(a: Self::I, b: Self::I) -> Self::I = a[i].wrapping_sub(b[i]);
        mul_ints(a: Self::I, b: Self::I) -> Self::I = a[i].wrapping_mul(b[i]);
        and(a: Self::I, b: Self::I) -> Self::I = a[i] & b[i];
        xor(a: Self::I, b: Self::I) -> Self::I = a[i] ^ b[i];
        shl(a: Self::I, by: u32) -> Self::I = a[i] << by;
        shr(a: Self::I, by: u32) -> Self::I = a[i] >> by;
    }

    #[inline]
    fn splat(self, a: f32) -> Self::F {
        [a; N]
    }

    #[inline]
    fn splat_int(self, a: i32) -> Self::I {
        [a; N]
    }

    #[inline]
    fn interleave(self, a: Self::F, b: Self::F) -> [Self::F; 2] {
        let half = |first: usize| {
            from_fn(|i| if i % 2 == 0 { a[first + i / 2] } else { b[first + i / 2] })
        };
        [half(0), half(N / 2)]
    }

    #[inline]
    fn any(self, mask: Self::M) -> bool {
        mask.contains(&true)
    }
}

/// The narrow vectors take their bytes as NEON does, and the wide ones as AVX-512 without VNNI.
impl<const N: usize> Dot for Portable<N> {
    type S = Self;
    const IS_SIGNED: bool = N <= 8;
    const PARTS: usize = if N <= 8 { 1 } else { 2 };

    #[inline]
    fn simd(self) -> Self {
        self
    }

    #[inline]
    fn vectorize<R>(self, code: impl FnOnce() -> R) -> R {
        code()
    }

    #[inline]
    fn part(self, quads: Ints<Self>, index: usize) -> Ints<Self> {
        if Self::PARTS == 1 { quads } else { (quads >> (8 * index as u32)) & 0x00ff_00ff }
    }

    #[inline]
    fn dot(self, sums: Ints<Self>, left: Ints<Self>, right: Ints<Self>) -> Ints<Self> {
        let byte = |quads: Ints<Self>, at: u32| (quads << (24 - 8 * at)) >> 24;
        let left = |at| if Self::IS_SIGNED { byte(left, at) } else { byte(left, at) & 0xff };
        (0..4).fold(sums, |sums, at| sums + left(at) * byte(right, at))
    }
}
