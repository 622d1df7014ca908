//! Loops that do one thing as fast as a core can, to set a kernel's speed against.

use super::simd::{Isa, Lanes, prefetch};

/// Independent sums, which cover the multipliers' latency.
const CHAINS: usize = 10;

/// Runs so many rounds of byte products, and returns how many multiply-adds that was.
pub fn multiply<S: Isa>(isa: S, rounds: usize) -> usize {
    #[inline(always)]
    unsafe fn chains<L: Lanes>(rounds: usize) {
        let input = std::hint::black_box(L::splat_int(0x0102_0304));
        let mut sums = std::hint::black_box([input; CHAINS]);
        for _ in 0..rounds {
            for chain in 0..CHAINS {
                // Each product depends on its sum, so none can be lifted out of the loop.
                sums[chain] = L::dot_add(sums[chain], sums[chain], input);
            }
        }
        std::hint::black_box(sums);
    }
    isa.enter(
        #[inline(always)]
        // SAFETY: `isa` vouches for the instructions.
        || unsafe { chains::<S::Wide>(rounds) },
    );
    rounds * CHAINS * 4 * S::Wide::COUNT
}

/// Brings every cache line of `bytes` in.
pub fn read(bytes: &[u8]) {
    const AHEAD_BYTES: usize = 2048;
    let touch = |all, line: &[u8; 64]| {
        prefetch(line.as_ptr().wrapping_add(AHEAD_BYTES));
        all ^ line[0]
    };
    std::hint::black_box(bytes.as_chunks().0.iter().fold(0, touch));
}
