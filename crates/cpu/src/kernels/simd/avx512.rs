//! AVX-512 with VNNI: Intel since Cascade Lake, AMD since Zen 4.

use std::arch::x86_64::*;

use super::avx2::{Avx2, Ymm};
use super::{Isa, Lanes};

#[derive(Clone, Copy)]
pub struct Avx512(());

impl Isa for Avx512 {
    type Wide = Zmm;
    // Compiled here, these get 32 registers, and `pair_dot` may become one VNNI instruction.
    type Narrow = Ymm;

    fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().and(present.then_some(Self(())))
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` came from `detect`.
        unsafe { enabled(kernel) }
    }
}

/// 512-bit vectors.
pub struct Zmm;

impl Lanes for Zmm {
    const COUNT: usize = 16;
    const SHORT_SUMS: bool = false;
    const SHIFTS_SIGNED: bool = true;

    type F = __m512;
    type I = __m512i;

    inlined! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(from: *const f32) -> __m512 { _mm512_loadu_ps(from) }
        fn load_f16(from: *const u16) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        fn load_bf16(from: *const u16) -> __m512 {
            let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
        }
        fn load_i8(from: *const i8) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())))
        }
        fn store(to: *mut f32, value: __m512) { _mm512_storeu_ps(to, value) }
        fn store_f16(to: *mut u16, value: __m512) {
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value))
        }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn sum(a: __m512) -> f32 {
            Ymm::sum(Ymm::add(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)))
        }
        fn largest(a: __m512) -> f32 {
            Ymm::largest(Ymm::max(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)))
        }
        fn round(a: __m512) -> __m512i { _mm512_cvtps_epi32(a) }
        fn to_float(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn power_of_two(n: __m512i) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_add_epi32(n, _mm512_set1_epi32(127))))
        }

        fn splat_int(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn load_int(from: *const u8) -> __m512i { _mm512_loadu_si512(from.cast()) }
        fn store_int(to: *mut u8, value: __m512i) { _mm512_storeu_si512(to.cast(), value) }
        fn add_int(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn pair_dot(total: __m512i, a: __m512i, b: __m512i) -> __m512i {
            _mm512_dpwssd_epi32(total, a, b)
        }

        fn dot_add(partial: __m512i, weights: __m512i, inputs: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(partial, weights, inputs)
        }
        fn dot_add_signed(partial: __m512i, weights: __m512i, inputs: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(partial, _mm512_xor_si512(weights, _mm512_set1_epi8(-128)), inputs)
        }
        fn dot_finish(total: __m512i, partial: __m512i) -> __m512i { _mm512_add_epi32(total, partial) }
        fn dot_finish_scaled(total: __m512i, partial: __m512i, multiplier: __m512i) -> __m512i {
            _mm512_add_epi32(total, _mm512_mullo_epi32(partial, multiplier))
        }
        fn multiplier(value: __m512i) -> __m512i { _mm512_srai_epi32::<16>(value) }
    }
}
