//! NEON with dot products: Apple Silicon, and Arm cores since 2018. Its extension is i8mm, which
//! Apple has from the M2 on.
//!
//! Registers go in pairs, so the kernels see the same 16 vectors of 32 bytes as with AVX2.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{ByteKernel, Isa, Lanes, Octet, Shuffles, enter_wide};

#[derive(Clone, Copy)]
pub struct Neon {
    has_i8mm: bool,
}

impl Isa for Neon {
    type Wide = Pair;
    type Narrow = Pair;

    fn detect(has_i8mm: bool) -> Option<Self> {
        let present = is_aarch64_feature_detected!("dotprod")
            && (!has_i8mm || is_aarch64_feature_detected!("i8mm"));
        present.then_some(Self { has_i8mm })
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` came from `detect`.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    unsafe fn enter_extended(self, kernel: impl ByteKernel) {
        #[target_feature(enable = "dotprod,i8mm")]
        unsafe fn enabled(kernel: impl ByteKernel) {
            kernel.run::<Pair<true>>();
        }
        if self.has_i8mm { enabled(kernel) } else { enter_wide(self, kernel) }
    }
}

pub struct Pair<const I8MM: bool = false>;

type F = [float32x4_t; 2];
type I = [int32x4_t; 2];

/// Applies an instruction to both registers of its operands.
macro_rules! both {
    ($instruction:expr, $($pair:expr),+) => {
        [$instruction($($pair[0]),+), $instruction($($pair[1]),+)]
    };
}

impl<const I8MM: bool> Lanes for Pair<I8MM> {
    const COUNT: usize = 8;
    const SHORT_SUMS: bool = false;
    const SHIFTS_SIGNED: bool = false;
    const PAIRS_TOKENS: bool = I8MM;

    type F = F;
    type I = I;

    inlined! {
        fn splat(value: f32) -> F { [vdupq_n_f32(value); 2] }
        fn load(from: *const f32) -> F { from.cast::<F>().read_unaligned() }
        fn load_f16(from: *const u16) -> F { widen_f16(from.cast::<uint16x8_t>().read_unaligned()) }
        fn load_bf16(from: *const u16) -> F {
            let words = from.cast::<uint16x8_t>().read_unaligned();
            let wide = [vshll_n_u16::<16>(vget_low_u16(words)), vshll_high_n_u16::<16>(words)];
            both!(vreinterpretq_f32_u32, wide)
        }
        fn load_e4m3(from: *const u8) -> F {
            let words = vreinterpretq_u16_s16(vshll_n_s8::<7>(vld1_s8(from.cast())));
            widen_f16(vandq_u16(words, vdupq_n_u16(!0x4000)))
        }
        fn load_i8(from: *const i8) -> F {
            let words = vmovl_s8(vld1_s8(from));
            let wide = [vmovl_s16(vget_low_s16(words)), vmovl_high_s16(words)];
            both!(vcvtq_f32_s32, wide)
        }
        fn store(to: *mut f32, value: F) { to.cast::<F>().write_unaligned(value) }
        fn store_f16(to: *mut u16, value: F) {
            let halves: uint16x8_t;
            asm!(
                "fcvtn {0:v}.4h, {1:v}.4s",
                "fcvtn2 {0:v}.8h, {2:v}.4s",
                out(vreg) halves, in(vreg) value[0], in(vreg) value[1],
                options(pure, nomem, nostack),
            );
            to.cast::<uint16x8_t>().write_unaligned(halves)
        }
        fn add(a: F, b: F) -> F { both!(vaddq_f32, a, b) }
        fn sub(a: F, b: F) -> F { both!(vsubq_f32, a, b) }
        fn mul(a: F, b: F) -> F { both!(vmulq_f32, a, b) }
        fn div(a: F, b: F) -> F { both!(vdivq_f32, a, b) }
        fn fma(a: F, b: F, c: F) -> F { both!(vfmaq_f32, c, a, b) }
        fn max(a: F, b: F) -> F { both!(vmaxq_f32, a, b) }
        fn min(a: F, b: F) -> F { both!(vminq_f32, a, b) }
        fn sum(a: F) -> f32 { vaddvq_f32(vaddq_f32(a[0], a[1])) }
        fn largest(a: F) -> f32 { vmaxvq_f32(vmaxq_f32(a[0], a[1])) }
        fn round(a: F) -> I { both!(vcvtnq_s32_f32, a) }
        fn to_float(a: I) -> F { both!(vcvtq_f32_s32, a) }
        fn as_float(a: I) -> F { both!(vreinterpretq_f32_s32, a) }
        fn as_int(a: F) -> I { both!(vreinterpretq_s32_f32, a) }
        fn power_of_two(n: I) -> F {
            let bits = <Pair>::shift_left(Self::add_int(n, Self::splat_int(127)), 23);
            both!(vreinterpretq_f32_s32, bits)
        }

        fn splat_int(value: i32) -> I { [vdupq_n_s32(value); 2] }
        fn store_int(to: *mut u8, value: I) { to.cast::<I>().write_unaligned(value) }
        fn add_int(a: I, b: I) -> I { both!(vaddq_s32, a, b) }
        fn pair_dot(total: I, a: I, b: I) -> I { Self::add_int(total, both!(pair_products, a, b)) }

        fn dot_add(partial: I, weights: I, inputs: I) -> I { both!(signed_dot, partial, weights, inputs) }
        fn dot_add_signed(partial: I, weights: I, inputs: I) -> I { Self::dot_add(partial, weights, inputs) }
        fn dot_finish(total: I, partial: I) -> I { Self::add_int(total, partial) }
        fn dot_finish_scaled(total: I, partial: I, multiplier: I) -> I {
            both!(vmlaq_s32, total, partial, multiplier)
        }
        fn multiplier(value: I) -> I { both!(vshrq_n_s32::<16>, value) }

        // A register has eight weights of each of two rows, or those rows' sums for two tokens.
        fn pair_words(words: [I; 2]) -> [I; 2] {
            [both!(vzip1q_s32, words[0], words[1]), both!(vzip2q_s32, words[0], words[1])]
        }
        fn dot_add_pairs(partials: [I; 2], words: [I; 2], inputs: [*const i32; 2]) -> [I; 2] {
            let inputs = [vcombine_s32(vld1_s32(inputs[0]), vld1_s32(inputs[1])); 2];
            [both!(matrix_product, partials[0], inputs, words[0]), both!(matrix_product, partials[1], inputs, words[1])]
        }
        fn unpair(partials: [I; 2]) -> [I; 2] {
            let (early, late) = (both!(vreinterpretq_s64_s32, partials[0]), both!(vreinterpretq_s64_s32, partials[1]));
            let (first, second) = (both!(vzip1q_s64, early, late), both!(vzip2q_s64, early, late));
            [both!(vreinterpretq_s32_s64, first), both!(vreinterpretq_s32_s64, second)]
        }
    }
}

impl Shuffles for Pair {
    inlined! {
        fn and(a: I, mask: u32) -> I { both!(vandq_s32, a, Self::splat_int(mask as i32)) }
        fn or(a: I, b: I) -> I { both!(vorrq_s32, a, b) }
        fn xor(a: I, b: I) -> I { both!(veorq_s32, a, b) }
        fn shift_left(a: I, bits: usize) -> I { both!(vshlq_s32, a, Self::splat_int(bits as i32)) }
        fn shift_right(a: I, bits: usize) -> I {
            let unsigned = both!(vreinterpretq_u32_s32, a);
            let shifted = both!(vshlq_u32, unsigned, Self::splat_int(-(bits as i32)));
            both!(vreinterpretq_s32_u32, shifted)
        }
        fn high_bytes(a: I) -> I {
            let halves = both!(vreinterpretq_s16_s32, a);
            let widened = both!(vshrq_n_s16::<8>, halves);
            both!(vreinterpretq_s32_s16, widened)
        }
        fn split_f16(a: I) -> [F; 2] {
            let [low, high] = both!(vreinterpretq_u16_s32, a);
            [widen_f16(vuzp1q_u16(low, high)), widen_f16(vuzp2q_u16(low, high))]
        }

        fn pick_bytes(a: I, order: [u8; 4]) -> I {
            let starts = vld1q_s32([0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c].as_ptr());
            both!(shuffle, a, Self::or([starts; 2], Self::splat_int(i32::from_le_bytes(order))))
        }
        fn spread_nibble(a: I, nibble: usize, value: u8) -> I {
            let bytes = Self::pick_bytes(a, [nibble as u8 / 2; 4]);
            let own_bit = [vreinterpretq_u8_u32(vdupq_n_u32(0x0804_0201 << (nibble % 2 * 4))); 2];
            let bytes = both!(vreinterpretq_u8_s32, bytes);
            let set = both!(vtstq_u8, bytes, own_bit);
            Self::and(both!(vreinterpretq_s32_u8, set), u32::from_le_bytes([value; 4]))
        }
        fn look_up_bytes(table: &[i8; 16], indices: I) -> I {
            let table = Self::load_repeated(table.as_ptr().cast());
            both!(shuffle, table, indices)
        }

        fn load_repeated(from: *const u8) -> I { [from.cast::<int32x4_t>().read_unaligned(); 2] }
        fn load_rows(from: *const u8, stride: usize) -> [I; 4] {
            let mut rows = [Self::splat_int(0); 4];
            for row in 0..8 {
                rows[row % 4][row / 4] = from.add(row * stride).cast::<int32x4_t>().read_unaligned();
            }
            rows
        }
        fn transpose(rows: [I; 4]) -> [I; 4] {
            let [a, b, c, d] = rows;
            let (ac_low, ac_high) = (both!(vzip1q_s32, a, c), both!(vzip2q_s32, a, c));
            let (bd_low, bd_high) = (both!(vzip1q_s32, b, d), both!(vzip2q_s32, b, d));
            [
                both!(vzip1q_s32, ac_low, bd_low),
                both!(vzip2q_s32, ac_low, bd_low),
                both!(vzip1q_s32, ac_high, bd_high),
                both!(vzip2q_s32, ac_high, bd_high),
            ]
        }
        fn sum_rows(rows: [I; 4]) -> I {
            let [a, b, c, d] = rows;
            let (ab, cd) = (both!(vpaddq_s32, a, b), both!(vpaddq_s32, c, d));
            both!(vpaddq_s32, ab, cd)
        }
    }
}

impl Octet for Pair {
    inlined! {
        fn evens_first(a: I) -> I {
            let [low, high] = both!(vreinterpretq_u8_s32, a);
            [vreinterpretq_s32_u8(vuzp1q_u8(low, high)), vreinterpretq_s32_u8(vuzp2q_u8(low, high))]
        }
        fn reorder(a: I, order: &[u8; 16]) -> I { both!(shuffle, a, Self::load_repeated(order.as_ptr())) }
        fn pack_bytes(lanes: [I; 4]) -> I {
            both!(narrow_to_bytes, [lanes[0], lanes[2]], [lanes[1], lanes[3]])
        }
        fn sum_int(a: I) -> i32 { vaddvq_s32(vaddq_s32(a[0], a[1])) }
    }
}

/// The intrinsic for this instruction is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
unsafe fn signed_dot(mut total: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    asm!(
        "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
        inout(vreg) total, in(vreg) a, in(vreg) b,
        options(pure, nomem, nostack, preserves_flags),
    );
    total
}

/// Adds the products of each half of `a` with each half of `b`. Its intrinsic is not stable either.
#[inline]
#[target_feature(enable = "i8mm")]
unsafe fn matrix_product(mut total: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    asm!(
        "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b",
        inout(vreg) total, in(vreg) a, in(vreg) b,
        options(pure, nomem, nostack, preserves_flags),
    );
    total
}

inlined! {
    fn widen_f16(halves: uint16x8_t) -> F {
        let (low, high): (float32x4_t, float32x4_t);
        asm!(
            "fcvtl {0:v}.4s, {2:v}.4h",
            "fcvtl2 {1:v}.4s, {2:v}.8h",
            out(vreg) low, lateout(vreg) high, in(vreg) halves,
            options(pure, nomem, nostack),
        );
        [low, high]
    }

    fn pair_products(a: int32x4_t, b: int32x4_t) -> int32x4_t {
        let (a, b) = (vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b));
        vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b))
    }

    fn shuffle(bytes: int32x4_t, order: int32x4_t) -> int32x4_t {
        vreinterpretq_s32_u8(vqtbl1q_u8(vreinterpretq_u8_s32(bytes), vreinterpretq_u8_s32(order)))
    }

    fn narrow_to_bytes(first: I, second: I) -> int32x4_t {
        let first = vqmovn_high_s32(vqmovn_s32(first[0]), first[1]);
        let second = vqmovn_high_s32(vqmovn_s32(second[0]), second[1]);
        vreinterpretq_s32_s8(vqmovn_high_s16(vqmovn_s16(first), second))
    }
}
