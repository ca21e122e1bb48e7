//! AVX-512 as Skylake servers have it, and the VNNI of later ones.

use std::arch::x86_64::*;

use super::avx2::Avx2;
use super::{Dot, Ints, Simd, accesses, instructions, vectorize_with};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq");
        Avx2::detect().filter(|_| has_all).map(|_| Self(()))
    }
}

#[inline(always)]
fn first(count: usize) -> __mmask16 {
    ((1_u32 << count) - 1) as __mmask16
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    type F = __m512;
    type I = __m512i;
    type M = __mmask16;

    vectorize_with!("avx512f,avx512vl,avx512bw,avx512dq,avx2,fma,f16c,bmi1,bmi2");

    accesses! {
        load(from: *const f32) -> __m512 = _mm512_loadu_ps(from);
        store(to: *mut f32, a: __m512) -> () = _mm512_storeu_ps(to, a);
        load_first(from: *const f32, count: usize) -> __m512 = _mm512_maskz_loadu_ps(first(count), from);
        store_first(to: *mut f32, count: usize, a: __m512) -> () = _mm512_mask_storeu_ps(to, first(count), a);
        load_f16(from: *const u16) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()));
        load_u16(from: *const u16) -> __m512i = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
        load_u8(from: *const u8) -> __m512i = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
        store_u8(to: *mut u8, a: __m512i) -> () = _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(a));
    }

    instructions! {
        splat(a: f32) -> __m512 = _mm512_set1_ps(a);
        add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        sqrt(a: __m512) -> __m512 = _mm512_sqrt_ps(a);
        floor(a: __m512) -> __m512 = _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(a);
        round_ties_even(a: __m512) -> __m512 = _mm512_roundscale_ps::<_MM_FROUND_NO_EXC>(a);
        interleave(a: __m512, b: __m512) -> [__m512; 2] = {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
        };

        lt(a: __m512, b: __m512) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b);
        le(a: __m512, b: __m512) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LE_OQ>(a, b);
        eq(a: __m512, b: __m512) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b);
        select(mask: __mmask16, a: __m512, b: __m512) -> __m512 = _mm512_mask_blend_ps(mask, b, a);
        any(mask: __mmask16) -> bool = _mm512_mask2int(mask) != 0;

        bits(a: __m512) -> __m512i = _mm512_castps_si512(a);
        with_bits(a: __m512i) -> __m512 = _mm512_castsi512_ps(a);
        convert(a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
        splat_int(a: i32) -> __m512i = _mm512_set1_epi32(a);
        add_ints(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        sub_ints(a: __m512i, b: __m512i) -> __m512i = _mm512_sub_epi32(a, b);
        mul_ints(a: __m512i, b: __m512i) -> __m512i = _mm512_mullo_epi32(a, b);
        and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        shl(a: __m512i, by: u32) -> __m512i = _mm512_sll_epi32(a, _mm_cvtsi32_si128(by as i32));
        shr(a: __m512i, by: u32) -> __m512i = _mm512_sra_epi32(a, _mm_cvtsi32_si128(by as i32));
    }
}

/// Widens to 16 bits, since the multiply-add of bytes saturates.
impl Dot for Avx512 {
    type S = Self;
    const IS_SIGNED: bool = false;
    const PARTS: usize = 2;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    vectorize_with!("avx512f,avx512vl,avx512bw,avx512dq,avx2,fma,f16c,bmi1,bmi2");

    instructions! {
        part(quads: Ints<Self>, index: usize) -> Ints<Self> = {
            let high = if index == 0 { _mm512_slli_epi16::<8>(quads.0) } else { quads.0 };
            quads.with(_mm512_srai_epi16::<8>(high))
        };
        dot(sums: Ints<Self>, left: Ints<Self>, right: Ints<Self>) -> Ints<Self> =
            sums + sums.with(_mm512_madd_epi16(left.0, right.0));
        dot_small(sums: Ints<Self>, small: Ints<Self>, right: Ints<Self>) -> Ints<Self> =
            sums + sums.with(_mm512_madd_epi16(_mm512_maddubs_epi16(small.0, right.0), _mm512_set1_epi16(1)));
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Vnni(Avx512);

impl Vnni {
    pub(super) fn detect() -> Option<Self> {
        Avx512::detect().filter(|_| is_x86_feature_detected!("avx512vnni")).map(Self)
    }
}

impl Dot for Vnni {
    type S = Avx512;
    const IS_SIGNED: bool = false;
    const PARTS: usize = 1;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    vectorize_with!("avx512vnni,avx512f,avx512vl,avx512bw,avx512dq,avx2,fma,f16c,bmi1,bmi2");

    instructions! {
        dot(sums: Ints<Avx512>, left: Ints<Avx512>, right: Ints<Avx512>) -> Ints<Avx512> =
            sums.with(_mm512_dpbusd_epi32(sums.0, left.0, right.0));
    }
}
