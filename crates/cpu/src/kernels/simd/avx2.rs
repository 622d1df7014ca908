//! AVX2 with FMA and F16C: x86 processors since 2013. Its extension is AVX-VNNI, which Intel's
//! laptops have had since 2021.

use std::arch::x86_64::*;

use super::{ByteKernel, Isa, Lanes, Octet, Shuffles, enter_wide};

#[derive(Clone, Copy)]
pub struct Avx2 {
    has_vnni: bool,
}

impl Isa for Avx2 {
    type Wide = Ymm;
    type Narrow = Ymm;

    fn detect(has_vnni: bool) -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!has_vnni || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self { has_vnni })
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` came from `detect`.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    unsafe fn enter_extended(self, kernel: impl ByteKernel) {
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        unsafe fn enabled(kernel: impl ByteKernel) {
            kernel.run::<Ymm<true>>();
        }
        if self.has_vnni { enabled(kernel) } else { enter_wide(self, kernel) }
    }
}

/// 256-bit vectors.
pub struct Ymm<const VNNI: bool = false>;

impl<const VNNI: bool> Lanes for Ymm<VNNI> {
    const COUNT: usize = 8;
    const SHORT_SUMS: bool = !VNNI;
    const SHIFTS_SIGNED: bool = VNNI;

    type F = __m256;
    type I = __m256i;

    inlined! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn load(from: *const f32) -> __m256 { _mm256_loadu_ps(from) }
        fn load_f16(from: *const u16) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
        fn load_bf16(from: *const u16) -> __m256 {
            let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
        }
        fn load_e4m3(from: *const u8) -> __m256 {
            let words = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadl_epi64(from.cast())));
            _mm256_cvtph_ps(_mm_and_si128(words, _mm_set1_epi16(!0x4000)))
        }
        fn load_i8(from: *const i8) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())))
        }
        fn store(to: *mut f32, value: __m256) { _mm256_storeu_ps(to, value) }
        fn store_f16(to: *mut u16, value: __m256) {
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value))
        }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn fma(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn sum(a: __m256) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn largest(a: __m256) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn round(a: __m256) -> __m256i { _mm256_cvtps_epi32(a) }
        fn to_float(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn as_float(a: __m256i) -> __m256 { _mm256_castsi256_ps(a) }
        fn as_int(a: __m256) -> __m256i { _mm256_castps_si256(a) }
        fn power_of_two(n: __m256i) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_add_epi32(n, _mm256_set1_epi32(127))))
        }

        fn splat_int(value: i32) -> __m256i { _mm256_set1_epi32(value) }
        fn store_int(to: *mut u8, value: __m256i) { _mm256_storeu_si256(to.cast(), value) }
        fn add_int(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn pair_dot(total: __m256i, a: __m256i, b: __m256i) -> __m256i {
            if VNNI { return _mm256_dpwssd_avx_epi32(total, a, b) }
            _mm256_add_epi32(total, _mm256_madd_epi16(a, b))
        }

        fn dot_add(partial: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
            if VNNI { return _mm256_dpbusd_avx_epi32(partial, weights, inputs) }
            _mm256_add_epi16(partial, _mm256_maddubs_epi16(weights, inputs))
        }
        fn dot_add_signed(partial: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
            if VNNI { return Self::dot_add(partial, _mm256_xor_si256(weights, _mm256_set1_epi8(-128)), inputs) }
            // The instruction takes one unsigned operand, so the inputs take the weights' signs.
            Self::dot_add(partial, _mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights))
        }
        fn dot_finish(total: __m256i, partial: __m256i) -> __m256i {
            if VNNI { return Self::add_int(total, partial) }
            Self::pair_dot(total, partial, _mm256_set1_epi16(1))
        }
        fn dot_finish_scaled(total: __m256i, partial: __m256i, multiplier: __m256i) -> __m256i {
            if VNNI { return Self::add_int(total, _mm256_mullo_epi32(partial, multiplier)) }
            Self::pair_dot(total, partial, multiplier)
        }
        fn settled(partial: __m256i) -> __m256i { opaque(partial) }
        fn multiplier(value: __m256i) -> __m256i { if VNNI { _mm256_srai_epi32::<16>(value) } else { value } }
    }
}

impl Shuffles for Ymm {
    inlined! {
        fn and(a: __m256i, mask: u32) -> __m256i { _mm256_and_si256(a, Self::splat_int(mask as i32)) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn shift_left(a: __m256i, bits: usize) -> __m256i {
            _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn shift_right(a: __m256i, bits: usize) -> __m256i {
            _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn high_bytes(a: __m256i) -> __m256i { _mm256_srai_epi16::<8>(a) }
        fn split_f16(a: __m256i) -> [__m256; 2] {
            let order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
            let sorted = _mm256_shuffle_epi8(a, _mm256_broadcastsi128_si256(order));
            let both = _mm256_permute4x64_epi64::<0b11_01_10_00>(sorted);
            [_mm256_cvtph_ps(_mm256_castsi256_si128(both)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(both))]
        }

        fn pick_bytes(a: __m256i, order: [u8; 4]) -> __m256i {
            let starts = _mm256_broadcastsi128_si256(_mm_setr_epi32(0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c));
            _mm256_shuffle_epi8(a, Self::or(starts, Self::splat_int(i32::from_le_bytes(order))))
        }
        fn spread_nibble(a: __m256i, nibble: usize, value: u8) -> __m256i {
            let (bytes, value) = (Self::pick_bytes(a, [nibble as u8 / 2; 4]), _mm256_set1_epi8(value as i8));
            // A low bit makes its byte positive, and a high one makes it at least 16.
            if nibble.is_multiple_of(2) {
                _mm256_sign_epi8(value, Self::and(bytes, 0x0804_0201))
            } else {
                _mm256_min_epu8(value, Self::and(bytes, 0x8040_2010))
            }
        }
        fn look_up_bytes(table: &[i8; 16], indices: __m256i) -> __m256i {
            _mm256_shuffle_epi8(Self::load_repeated(table.as_ptr().cast()), indices)
        }

        fn load_repeated(from: *const u8) -> __m256i { _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast())) }
        fn load_rows(from: *const u8, stride: usize) -> [__m256i; 4] {
            let mut rows = [_mm256_setzero_si256(); 4];
            for row in 0..4 {
                let (low, high) = (from.add(row * stride), from.add((row + 4) * stride));
                rows[row] = _mm256_loadu2_m128i(high.cast(), low.cast());
            }
            rows
        }
        fn transpose(rows: [__m256i; 4]) -> [__m256i; 4] {
            let [a, b, c, d] = rows;
            let (ab_low, ab_high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
            [
                _mm256_unpacklo_epi64(ab_low, cd_low),
                _mm256_unpackhi_epi64(ab_low, cd_low),
                _mm256_unpacklo_epi64(ab_high, cd_high),
                _mm256_unpackhi_epi64(ab_high, cd_high),
            ]
        }
        fn sum_rows(rows: [__m256i; 4]) -> __m256i {
            let [a, b, c, d] = rows;
            let ab = _mm256_add_epi32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            let cd = _mm256_add_epi32(_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
            _mm256_add_epi32(_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd))
        }
    }
}

impl Octet for Ymm {
    inlined! {
        fn evens_first(a: __m256i) -> __m256i {
            let order = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
            _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_shuffle_epi8(a, _mm256_broadcastsi128_si256(order)))
        }
        fn reorder(a: __m256i, order: &[u8; 16]) -> __m256i { _mm256_shuffle_epi8(a, Self::load_repeated(order.as_ptr())) }
        fn pack_bytes(lanes: [__m256i; 4]) -> __m256i {
            let [a, b, c, d] = lanes;
            let bytes = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
        }
        fn sum_int(a: __m256i) -> i32 {
            let four = _mm_add_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a));
            let two = _mm_add_epi32(four, _mm_shuffle_epi32::<0b1110>(four));
            _mm_cvtsi128_si32(_mm_add_epi32(two, _mm_shuffle_epi32::<1>(two)))
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn opaque(mut value: __m256i) -> __m256i {
    std::arch::asm!("/* {} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags));
    value
}
