//! The vector operations that kernels are made of.

/// Marks each function `unsafe`, and inlines it into the caller that enables the instructions.
macro_rules! inlined {
    ($(fn $name:ident $(<const $flag:ident: $kind:ty>)? ($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {
        $(#[inline(always)] unsafe fn $name $(<const $flag: $kind>)? ($($argument: $type),*) $(-> $result)? $body)*
    };
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

/// An instruction set. A value is proof that this processor has it.
pub trait Isa: Copy + Send + Sync + 'static {
    /// The widest vectors.
    type Wide: Shuffles;
    /// Vectors of 32 bytes, the unit in which activations are quantized.
    type Narrow: Octet;

    /// With the faster byte products that later processors add, or without. They give the same
    /// integers. `None` if this processor lacks the instructions.
    fn detect(is_extended: bool) -> Option<Self>;

    /// Runs `kernel`, which must be `#[inline(always)]`, compiled for this instruction set.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Runs `kernel` with [`Self::Wide`], or with the extension's lanes, which have the same vectors.
    ///
    /// # Safety
    /// That of [`ByteKernel::run`], but for the instructions.
    #[inline(always)]
    unsafe fn enter_extended(self, kernel: impl ByteKernel) {
        enter_wide(self, kernel);
    }
}

/// A kernel that is bound by byte products, and so is compiled for an extension too.
pub trait ByteKernel {
    /// Must be `#[inline(always)]`. Unsafe as [`Lanes`] is.
    unsafe fn run<L: Lanes>(self);
}

/// [`Isa::enter_extended`] where there is no extension.
#[inline(always)]
unsafe fn enter_wide<S: Isa>(isa: S, kernel: impl ByteKernel) {
    isa.enter(
        #[inline(always)]
        || kernel.run::<S::Wide>(),
    );
}

/// The most that [`Lanes::COUNT`] can be.
pub const MOST_LANES: usize = 16;

/// Vectors of 32-bit lanes.
///
/// Every function is unsafe on the same terms: the processor has the instruction set, and a pointer
/// is valid for what is loaded or stored. No pointer needs to be aligned.
pub trait Lanes {
    /// 8 or 16.
    const COUNT: usize;
    /// Whether [`Self::dot_add`] sums in 16 bits, so that it must be finished every few steps.
    const SHORT_SUMS: bool;
    /// Whether [`Self::dot_add_signed`] adds 128 to each weight.
    const SHIFTS_SIGNED: bool;
    /// Whether tiles take two tokens at once, with [`Self::dot_add_pairs`].
    const PAIRS_TOKENS: bool = false;

    type F: Copy;
    type I: Copy;

    unsafe fn splat(value: f32) -> Self::F;
    unsafe fn load(from: *const f32) -> Self::F;
    unsafe fn load_f16(from: *const u16) -> Self::F;
    unsafe fn load_bf16(from: *const u16) -> Self::F;
    /// E4M3 values over 256, which makes them `f16`s with the same bits. NaN reads as 480.
    unsafe fn load_e4m3(from: *const u8) -> Self::F;
    unsafe fn load_i8(from: *const i8) -> Self::F;
    unsafe fn store(to: *mut f32, value: Self::F);
    unsafe fn store_f16(to: *mut u16, value: Self::F);
    unsafe fn add(a: Self::F, b: Self::F) -> Self::F;
    unsafe fn sub(a: Self::F, b: Self::F) -> Self::F;
    unsafe fn mul(a: Self::F, b: Self::F) -> Self::F;
    unsafe fn div(a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`, rounded once.
    unsafe fn fma(a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// A NaN in `b` is passed on, by this and by [`Self::min`].
    unsafe fn max(a: Self::F, b: Self::F) -> Self::F;
    unsafe fn min(a: Self::F, b: Self::F) -> Self::F;
    unsafe fn sum(a: Self::F) -> f32;
    unsafe fn largest(a: Self::F) -> f32;
    /// To the nearest, ties to even.
    unsafe fn round(a: Self::F) -> Self::I;
    unsafe fn to_float(a: Self::I) -> Self::F;
    /// The same bits.
    unsafe fn as_float(a: Self::I) -> Self::F;
    unsafe fn as_int(a: Self::F) -> Self::I;
    /// `2^n` for `n` in -126 to 127, and zero for -127.
    unsafe fn power_of_two(n: Self::I) -> Self::F;

    unsafe fn splat_int(value: i32) -> Self::I;
    unsafe fn store_int(to: *mut u8, value: Self::I);
    unsafe fn add_int(a: Self::I, b: Self::I) -> Self::I;
    /// Adds to each lane of `total` the products of its two signed 16-bit halves in `a` and `b`.
    unsafe fn pair_dot(total: Self::I, a: Self::I, b: Self::I) -> Self::I;

    /// Adds to each lane of a partial sum the products of its four `weights`, which are under 128,
    /// and its four signed `inputs`. A partial sum starts at zero, and only `dot_finish` reads it.
    unsafe fn dot_add(partial: Self::I, weights: Self::I, inputs: Self::I) -> Self::I;
    /// The same for signed weights of any size.
    unsafe fn dot_add_signed(partial: Self::I, weights: Self::I, inputs: Self::I) -> Self::I;
    /// `total + partial`.
    unsafe fn dot_finish(total: Self::I, partial: Self::I) -> Self::I;
    /// `total + partial * multiplier`, for a multiplier that went through [`Self::multiplier`].
    unsafe fn dot_finish_scaled(total: Self::I, partial: Self::I, multiplier: Self::I) -> Self::I;
    /// `partial` itself, hidden from the optimiser where it would regroup a tile's sums and run out
    /// of registers.
    #[inline(always)]
    unsafe fn settled(partial: Self::I) -> Self::I {
        partial
    }
    /// Prepares lanes that hold the same signed number in both their halves.
    unsafe fn multiplier(value: Self::I) -> Self::I;

    /// Two adjacent words of each row, arranged for [`Self::dot_add_pairs`].
    #[inline(always)]
    unsafe fn pair_words(words: [Self::I; 2]) -> [Self::I; 2] {
        words
    }
    /// Adds the products of those words and of eight inputs of each of two tokens.
    #[inline(always)]
    unsafe fn dot_add_pairs(_: [Self::I; 2], _: [Self::I; 2], _: [*const i32; 2]) -> [Self::I; 2] {
        unreachable!("only where tokens are paired")
    }
    /// Each token's own partial sums.
    #[inline(always)]
    unsafe fn unpair(partials: [Self::I; 2]) -> [Self::I; 2] {
        partials
    }
}

/// What takes blocks apart, a row to a lane. Unsafe as [`Lanes`] is.
pub trait Shuffles: Lanes {
    unsafe fn and(a: Self::I, mask: u32) -> Self::I;
    unsafe fn or(a: Self::I, b: Self::I) -> Self::I;
    unsafe fn xor(a: Self::I, b: Self::I) -> Self::I;
    unsafe fn shift_left(a: Self::I, bits: usize) -> Self::I;
    unsafe fn shift_right(a: Self::I, bits: usize) -> Self::I;
    /// The high byte of each half of a lane, widened with its sign to fill that half.
    unsafe fn high_bytes(a: Self::I) -> Self::I;
    /// The `f16` in each lane's low half, and the one in its high half.
    unsafe fn split_f16(a: Self::I) -> [Self::F; 2];

    /// In each lane, byte `b` is the lane's byte number `order[b]`.
    unsafe fn pick_bytes(a: Self::I, order: [u8; 4]) -> Self::I;
    /// In each lane, byte `b` is `value`, which is at most 16, if bit `b` of the lane's nibble
    /// number `nibble` is set, and otherwise zero.
    unsafe fn spread_nibble(a: Self::I, nibble: usize, value: u8) -> Self::I;
    /// The table's entry for each byte, which is under 16.
    unsafe fn look_up_bytes(table: &[i8; 16], indices: Self::I) -> Self::I;
    /// Replaces both halves of each lane with their entries. They must be in the table, and the
    /// vectors come in pairs.
    #[inline(always)]
    unsafe fn look_up_halves<const ENTRIES: usize>(
        table: &Table<ENTRIES>,
        indices: &mut [Self::I],
    ) {
        look_up_each(table, indices);
    }

    /// The same 16 bytes in every four lanes.
    unsafe fn load_repeated(from: *const u8) -> Self::I;
    /// 16 bytes from a row for each lane. Result `r` has rows `r`, `r + 4` and so on.
    unsafe fn load_rows(from: *const u8, stride: usize) -> [Self::I; 4];
    /// The same for those bytes and for the next 16.
    #[inline(always)]
    unsafe fn load_long_rows(from: *const u8, stride: usize) -> [[Self::I; 4]; 2] {
        [Self::load_rows(from, stride), Self::load_rows(from.add(16), stride)]
    }
    /// Lane `r` of result `w` is word `w` of row `r`.
    unsafe fn transpose(rows: [Self::I; 4]) -> [Self::I; 4];
    /// Lane `r` is the sum of row `r`'s words.
    unsafe fn sum_rows(rows: [Self::I; 4]) -> Self::I;
}

/// A multiple of 256 entries, aligned for vectors.
#[repr(C, align(64))]
pub struct Table<const ENTRIES: usize>(pub [u16; ENTRIES]);

/// [`Shuffles::look_up_halves`] with a load for each entry. A gather is slower on many processors.
#[inline(always)]
unsafe fn look_up_each<I, const ENTRIES: usize>(table: &Table<ENTRIES>, indices: &mut [I]) {
    #[cfg(target_arch = "aarch64")]
    use std::arch::aarch64::uint16x8_t as Eight;
    #[cfg(target_arch = "x86_64")]
    use std::arch::x86_64::__m128i as Eight;
    let places = indices.as_mut_ptr().cast::<Eight>();
    for some in 0..size_of_val(indices) / 64 {
        for part in 0..4 {
            let (place, mut entries) = (places.add(4 * some + part), [0_u16; 8]);
            for half in 0..8 {
                // Volatile, or the compiler takes each index out of a vector register.
                let index = place.cast::<u16>().add(half).read_volatile();
                entries[half] = *table.0.as_ptr().add(index.into());
            }
            place.write_volatile(std::mem::transmute::<[u16; 8], Eight>(entries));
        }
    }
}

/// Eight lanes, and what packs them into bytes. Unsafe as [`Lanes`] is.
pub trait Octet: Lanes {
    /// The 16 even bytes, then the 16 odd ones.
    unsafe fn evens_first(a: Self::I) -> Self::I;
    /// In each 16 bytes, byte `b` becomes the one that was number `order[b]`.
    unsafe fn reorder(a: Self::I, order: &[u8; 16]) -> Self::I;
    /// 32 lanes as 32 saturated bytes.
    unsafe fn pack_bytes(lanes: [Self::I; 4]) -> Self::I;
    unsafe fn sum_int(a: Self::I) -> i32;
}

/// How many steps of weights of `bits` bits a partial sum can take. Two products of 15 and 127,
/// eight times over, just fit in 16 bits.
pub const fn dot_steps<L: Lanes>(bits: usize) -> usize {
    match (L::SHORT_SUMS, bits) {
        (false, _) => usize::MAX,
        (true, 8) => 1,
        (true, _) => 128 >> bits,
    }
}

/// `step` itself. Where the optimiser sees a pointer's step, it makes a pointer of its own for each
/// row, and runs out of registers.
#[inline(always)]
pub fn hidden(mut step: usize) -> usize {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) step, options(nomem, nostack, preserves_flags))
    };
    step
}

/// Asks for the cache line of an address, which need not be valid. `NEAR` brings it to the
/// first-level cache, and otherwise to the second.
#[inline(always)]
fn prefetch_line<const NEAR: bool>(address: *const u8) {
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if NEAR {
            _mm_prefetch::<_MM_HINT_T0>(address.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T1>(address.cast())
        }
    };
    // SAFETY: a prefetch never faults.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        if NEAR {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        } else {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        }
    };
}

#[inline(always)]
pub fn prefetch(address: *const u8) {
    prefetch_line::<true>(address);
}

#[inline(always)]
pub fn prefetch_bytes(start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(64) {
        prefetch(start.wrapping_add(64 * line));
    }
}

/// The same, to the second-level cache.
#[inline(always)]
pub fn prefetch_far(start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(64) {
        prefetch_line::<false>(start.wrapping_add(64 * line));
    }
}
