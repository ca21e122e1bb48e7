//! NEON, and the dot products of Armv8.2. Stable Rust reaches those, and `f16`, only by assembly.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{Dot, Ints, Simd, accesses, instructions, vectorize_with};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

impl Simd for Neon {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;

    type F = float32x4_t;
    type I = int32x4_t;
    type M = uint32x4_t;

    vectorize_with!("neon");

    accesses! {
        load(from: *const f32) -> Self::F = from.cast::<Self::F>().read_unaligned();
        store(to: *mut f32, a: Self::F) -> () = to.cast::<Self::F>().write_unaligned(a);
        load_f16(from: *const u16) -> Self::F = {
            let wide: Self::F;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) vld1_u16(from), options(pure, nomem, nostack));
            wide
        };
        load_u16(from: *const u16) -> Self::I = vreinterpretq_s32_u32(vmovl_u16(vld1_u16(from)));
        load_u8(from: *const u8) -> Self::I = {
            let bytes = vcreate_u8(from.cast::<u32>().read_unaligned().into());
            vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes))))
        };
        store_u8(to: *mut u8, a: Self::I) -> () = {
            let bytes = vmovn_s16(vcombine_s16(vmovn_s32(a), vmovn_s32(a)));
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_s8(bytes)));
        };
    }

    instructions! {
        splat(a: f32) -> Self::F = vdupq_n_f32(a);
        add(a: Self::F, b: Self::F) -> Self::F = vaddq_f32(a, b);
        sub(a: Self::F, b: Self::F) -> Self::F = vsubq_f32(a, b);
        mul(a: Self::F, b: Self::F) -> Self::F = vmulq_f32(a, b);
        div(a: Self::F, b: Self::F) -> Self::F = vdivq_f32(a, b);
        mul_add(a: Self::F, b: Self::F, c: Self::F) -> Self::F = vfmaq_f32(c, a, b);
        max(a: Self::F, b: Self::F) -> Self::F = vbslq_f32(vcgtq_f32(a, b), a, b);
        min(a: Self::F, b: Self::F) -> Self::F = vbslq_f32(vcltq_f32(a, b), a, b);
        sqrt(a: Self::F) -> Self::F = vsqrtq_f32(a);
        floor(a: Self::F) -> Self::F = vrndmq_f32(a);
        round_ties_even(a: Self::F) -> Self::F = vrndnq_f32(a);
        interleave(a: Self::F, b: Self::F) -> [Self::F; 2] = [vzip1q_f32(a, b), vzip2q_f32(a, b)];

        lt(a: Self::F, b: Self::F) -> Self::M = vcltq_f32(a, b);
        le(a: Self::F, b: Self::F) -> Self::M = vcleq_f32(a, b);
        eq(a: Self::F, b: Self::F) -> Self::M = vceqq_f32(a, b);
        select(mask: Self::M, a: Self::F, b: Self::F) -> Self::F = vbslq_f32(mask, a, b);
        any(mask: Self::M) -> bool = vmaxvq_u32(mask) != 0;

        bits(a: Self::F) -> Self::I = vreinterpretq_s32_f32(a);
        with_bits(a: Self::I) -> Self::F = vreinterpretq_f32_s32(a);
        convert(a: Self::I) -> Self::F = vcvtq_f32_s32(a);
        splat_int(a: i32) -> Self::I = vdupq_n_s32(a);
        add_ints(a: Self::I, b: Self::I) -> Self::I = vaddq_s32(a, b);
        sub_ints(a: Self::I, b: Self::I) -> Self::I = vsubq_s32(a, b);
        mul_ints(a: Self::I, b: Self::I) -> Self::I = vmulq_s32(a, b);
        and(a: Self::I, b: Self::I) -> Self::I = vandq_s32(a, b);
        xor(a: Self::I, b: Self::I) -> Self::I = veorq_s32(a, b);
        shl(a: Self::I, by: u32) -> Self::I = vshlq_s32(a, vdupq_n_s32(by as i32));
        shr(a: Self::I, by: u32) -> Self::I = vshlq_s32(a, vdupq_n_s32(-(by as i32)));
    }
}

impl Dot for Neon {
    type S = Self;
    const IS_SIGNED: bool = true;
    const PARTS: usize = 1;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    vectorize_with!("neon");

    instructions! {
        dot(sums: Ints<Self>, left: Ints<Self>, right: Ints<Self>) -> Ints<Self> = {
            let (a, b) = (vreinterpretq_s8_s32(left.0), vreinterpretq_s8_s32(right.0));
            let low = vpaddlq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)));
            sums + sums.with(vpaddq_s32(low, vpaddlq_s16(vmull_high_s8(a, b))))
        };
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct NeonDot(Neon);

impl NeonDot {
    pub(super) fn detect() -> Option<Self> {
        Neon::detect().filter(|_| is_aarch64_feature_detected!("dotprod")).map(Self)
    }
}

#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction is enabled, and changes only the register of `sums`.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}

impl Dot for NeonDot {
    type S = Neon;
    const IS_SIGNED: bool = true;
    const PARTS: usize = 1;

    #[inline(always)]
    fn simd(self) -> Neon {
        self.0
    }

    vectorize_with!("neon,dotprod");

    instructions! {
        dot(sums: Ints<Neon>, left: Ints<Neon>, right: Ints<Neon>) -> Ints<Neon> =
            sums.with(sdot(sums.0, left.0, right.0));
    }
}
