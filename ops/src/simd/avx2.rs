//! AVX2, with the extensions that every processor which has it has too.

use std::arch::x86_64::*;

use super::{Dot, Ints, Simd, accesses, instructions, vectorize_with};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2");
        has_all.then_some(Self(()))
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn first(count: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    type F = __m256;
    type I = __m256i;
    type M = __m256;

    vectorize_with!("avx2,fma,f16c,bmi1,bmi2");

    accesses! {
        load(from: *const f32) -> __m256 = _mm256_loadu_ps(from);
        store(to: *mut f32, a: __m256) -> () = _mm256_storeu_ps(to, a);
        load_first(from: *const f32, count: usize) -> __m256 = _mm256_maskload_ps(from, first(count));
        store_first(to: *mut f32, count: usize, a: __m256) -> () = _mm256_maskstore_ps(to, first(count), a);
        load_f16(from: *const u16) -> __m256 = _mm256_cvtph_ps(_mm_loadu_si128(from.cast()));
        load_u16(from: *const u16) -> __m256i = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
        load_u8(from: *const u8) -> __m256i = _mm256_cvtepu8_epi32(_mm_loadu_si64(from));
        store_u8(to: *mut u8, a: __m256i) -> () = {
            let quads = _mm256_shuffle_epi8(a, _mm256_set1_epi32(0x0c08_0400));
            let high = _mm256_extracti128_si256::<1>(quads);
            _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(quads), high));
        };
    }

    instructions! {
        splat(a: f32) -> __m256 = _mm256_set1_ps(a);
        add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        min(a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);
        sqrt(a: __m256) -> __m256 = _mm256_sqrt_ps(a);
        floor(a: __m256) -> __m256 = _mm256_floor_ps(a);
        round_ties_even(a: __m256) -> __m256 = _mm256_round_ps::<_MM_FROUND_NO_EXC>(a);
        interleave(a: __m256, b: __m256) -> [__m256; 2] = {
            let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        };

        lt(a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_LT_OQ>(a, b);
        le(a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_LE_OQ>(a, b);
        eq(a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_EQ_OQ>(a, b);
        select(mask: __m256, a: __m256, b: __m256) -> __m256 = _mm256_blendv_ps(b, a, mask);
        any(mask: __m256) -> bool = _mm256_movemask_ps(mask) != 0;

        bits(a: __m256) -> __m256i = _mm256_castps_si256(a);
        with_bits(a: __m256i) -> __m256 = _mm256_castsi256_ps(a);
        convert(a: __m256i) -> __m256 = _mm256_cvtepi32_ps(a);
        splat_int(a: i32) -> __m256i = _mm256_set1_epi32(a);
        add_ints(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        sub_ints(a: __m256i, b: __m256i) -> __m256i = _mm256_sub_epi32(a, b);
        mul_ints(a: __m256i, b: __m256i) -> __m256i = _mm256_mullo_epi32(a, b);
        and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        xor(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
        shl(a: __m256i, by: u32) -> __m256i = _mm256_sll_epi32(a, _mm_cvtsi32_si128(by as i32));
        shr(a: __m256i, by: u32) -> __m256i = _mm256_sra_epi32(a, _mm_cvtsi32_si128(by as i32));
    }
}

/// Widens to 16 bits, since the multiply-add of bytes saturates.
impl Dot for Avx2 {
    type S = Self;
    const IS_SIGNED: bool = false;
    const PARTS: usize = 2;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    vectorize_with!("avx2,fma,f16c,bmi1,bmi2");

    instructions! {
        part(quads: Ints<Self>, index: usize) -> Ints<Self> = {
            let high = if index == 0 { _mm256_slli_epi16::<8>(quads.0) } else { quads.0 };
            quads.with(_mm256_srai_epi16::<8>(high))
        };
        dot(sums: Ints<Self>, left: Ints<Self>, right: Ints<Self>) -> Ints<Self> =
            sums + sums.with(_mm256_madd_epi16(left.0, right.0));
        dot_small(sums: Ints<Self>, small: Ints<Self>, right: Ints<Self>) -> Ints<Self> =
            sums + sums.with(_mm256_madd_epi16(_mm256_maddubs_epi16(small.0, right.0), _mm256_set1_epi16(1)));
    }
}
