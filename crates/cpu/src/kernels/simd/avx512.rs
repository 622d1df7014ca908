//! AVX-512 with VNNI: Intel since Cascade Lake, AMD since Zen 4.

use std::arch::x86_64::*;

use super::avx2::{Avx2, Ymm};
use super::{Isa, Lanes, Shuffles, Table, look_up_each};

#[derive(Clone, Copy)]
pub struct Avx512(());

impl Isa for Avx512 {
    type Wide = Zmm;
    type Narrow = Ymm;

    fn detect(is_extended: bool) -> Option<Self> {
        let present = !is_extended
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect(false).and(present.then_some(Self(())))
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
        fn load_e4m3(from: *const u8) -> __m512 {
            let words = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            _mm512_cvtph_ps(_mm256_and_si256(words, _mm256_set1_epi16(!0x4000)))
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
            <Ymm>::sum(<Ymm>::add(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)))
        }
        fn largest(a: __m512) -> f32 {
            <Ymm>::largest(<Ymm>::max(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)))
        }
        fn round(a: __m512) -> __m512i { _mm512_cvtps_epi32(a) }
        fn to_float(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn as_float(a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }
        fn as_int(a: __m512) -> __m512i { _mm512_castps_si512(a) }
        fn power_of_two(n: __m512i) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_add_epi32(n, _mm512_set1_epi32(127))))
        }

        fn splat_int(value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn store_int(to: *mut u8, value: __m512i) { _mm512_storeu_si512(to.cast(), value) }
        fn add_int(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn pair_dot(total: __m512i, a: __m512i, b: __m512i) -> __m512i {
            add_pair_products(total, a, b)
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
        fn settled(partial: __m512i) -> __m512i { opaque(partial) }
        fn multiplier(value: __m512i) -> __m512i { _mm512_srai_epi32::<16>(value) }
    }
}

impl Shuffles for Zmm {
    inlined! {
        fn and(a: __m512i, mask: u32) -> __m512i { _mm512_and_si512(a, Self::splat_int(mask as i32)) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(a: __m512i, bits: usize) -> __m512i {
            _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn shift_right(a: __m512i, bits: usize) -> __m512i {
            _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn high_bytes(a: __m512i) -> __m512i { _mm512_srai_epi16::<8>(a) }
        fn split_f16(a: __m512i) -> [__m512; 2] {
            let (low, high) = (_mm512_cvtepi32_epi16(a), _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(a)));
            [_mm512_cvtph_ps(low), _mm512_cvtph_ps(high)]
        }

        fn pick_bytes(a: __m512i, order: [u8; 4]) -> __m512i {
            let starts = _mm512_broadcast_i32x4(_mm_setr_epi32(0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c));
            _mm512_shuffle_epi8(a, Self::or(starts, Self::splat_int(i32::from_le_bytes(order))))
        }
        fn spread_nibble(a: __m512i, nibble: usize, value: u8) -> __m512i {
            let bytes = Self::pick_bytes(a, [nibble as u8 / 2; 4]);
            let own_bit = Self::splat_int(0x0804_0201 << (nibble % 2 * 4));
            _mm512_maskz_set1_epi8(_mm512_test_epi8_mask(bytes, own_bit), value as i8)
        }
        fn look_up_bytes(table: &[i8; 16], indices: __m512i) -> __m512i {
            _mm512_shuffle_epi8(Self::load_repeated(table.as_ptr().cast()), indices)
        }
        fn look_up_halves<const ENTRIES: usize>(table: &Table<ENTRIES>, indices: &mut [__m512i]) {
            if ENTRIES > 1024 { return look_up_each(table, indices) }
            // Up to 512 entries at a time are in registers.
            let (table, mut found) = (table.0.as_ptr().cast::<__m512i>(), [_mm512_setzero_si512(); 32]);
            for part in 0..ENTRIES.div_ceil(512) {
                let table = table.add(16 * part);
                for (at, index) in indices.iter_mut().enumerate() {
                    let mut entries = of_256(table, *index);
                    if ENTRIES > 256 {
                        entries = _mm512_mask_mov_epi16(entries, has_bit(*index, 8), of_256(table.add(8), *index));
                    }
                    if part > 0 {
                        let is_later = _mm512_cmpge_epu16_mask(*index, _mm512_set1_epi16(512 * part as i16));
                        entries = _mm512_mask_mov_epi16(found[at], is_later, entries);
                    }
                    *(if 512 * (part + 1) < ENTRIES { &mut found[at] } else { index }) = entries;
                }
            }
        }

        fn load_repeated(from: *const u8) -> __m512i { _mm512_broadcast_i32x4(_mm_loadu_si128(from.cast())) }
        fn load_rows(from: *const u8, stride: usize) -> [__m512i; 4] {
            let (low, high) = (<Ymm>::load_rows(from, stride), <Ymm>::load_rows(from.add(8 * stride), stride));
            let mut rows = [_mm512_setzero_si512(); 4];
            for row in 0..4 {
                rows[row] = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low[row]), high[row]);
            }
            rows
        }
        fn load_long_rows(from: *const u8, stride: usize) -> [[__m512i; 4]; 2] {
            let mut sides = [[_mm512_setzero_si512(); 4]; 2];
            for row in 0..4 {
                let early = join_halves(from.add(row * stride), from.add((row + 4) * stride));
                let late = join_halves(from.add((row + 8) * stride), from.add((row + 12) * stride));
                sides[0][row] = _mm512_shuffle_i32x4::<0b10_00_10_00>(early, late);
                sides[1][row] = _mm512_shuffle_i32x4::<0b11_01_11_01>(early, late);
            }
            sides
        }
        fn transpose(rows: [__m512i; 4]) -> [__m512i; 4] {
            let [a, b, c, d] = rows;
            let (ab_low, ab_high) = (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            [
                _mm512_unpacklo_epi64(ab_low, cd_low),
                _mm512_unpackhi_epi64(ab_low, cd_low),
                _mm512_unpacklo_epi64(ab_high, cd_high),
                _mm512_unpackhi_epi64(ab_high, cd_high),
            ]
        }
        fn sum_rows(rows: [__m512i; 4]) -> __m512i {
            let [a, b, c, d] = rows;
            let ab = _mm512_add_epi32(_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let cd = _mm512_add_epi32(_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            _mm512_add_epi32(_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd))
        }
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn opaque(mut value: __m512i) -> __m512i {
    std::arch::asm!("/* {} */", inout(zmm_reg) value, options(nomem, nostack, preserves_flags));
    value
}

/// The compiler would split the intrinsic into two instructions.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
unsafe fn add_pair_products(mut total: __m512i, a: __m512i, b: __m512i) -> __m512i {
    std::arch::asm!(
        "vpdpwssd {}, {}, {}",
        inout(zmm_reg) total, in(zmm_reg) a, in(zmm_reg) b,
        options(pure, nomem, nostack, preserves_flags),
    );
    total
}

inlined! {
    fn join_halves(low: *const u8, high: *const u8) -> __m512i {
        let low = _mm512_castsi256_si512(_mm256_loadu_si256(low.cast()));
        opaque(_mm512_inserti64x4::<1>(low, _mm256_loadu_si256(high.cast())))
    }

    fn has_bit(halves: __m512i, bit: usize) -> __mmask32 {
        _mm512_test_epi16_mask(halves, _mm512_set1_epi16(1 << bit))
    }

    // A masked permutation leaves the other indices as they were, for the next one.
    fn of_128(table: *const __m512i, indices: __m512i) -> __m512i {
        let is_upper = has_bit(indices, 6);
        let half_done = _mm512_mask2_permutex2var_epi16(*table, indices, !is_upper, *table.add(1));
        _mm512_mask2_permutex2var_epi16(*table.add(2), half_done, is_upper, *table.add(3))
    }

    fn of_256(table: *const __m512i, indices: __m512i) -> __m512i {
        _mm512_mask_mov_epi16(of_128(table, indices), has_bit(indices, 7), of_128(table.add(4), indices))
    }
}
