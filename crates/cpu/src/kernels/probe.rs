//! Loops that do one thing as fast as a core can, to set a kernel's speed against.

use super::simd::{ByteKernel, Isa, Lanes, prefetch};
use super::walk::PREFERS_ONE_STREAM;

/// Independent sums, which cover the multipliers' latency.
const CHAINS: usize = 10;

struct Chains {
    rounds: usize,
}

impl ByteKernel for Chains {
    #[inline(always)]
    unsafe fn run<L: Lanes>(self) {
        let input = std::hint::black_box(L::splat_int(0x0102_0304));
        let mut sums = std::hint::black_box([input; CHAINS]);
        for _ in 0..self.rounds {
            for chain in 0..CHAINS {
                // Each product depends on its sum, so none can be lifted out of the loop.
                sums[chain] = L::dot_add(sums[chain], sums[chain], input);
            }
        }
        std::hint::black_box(sums);
    }
}

/// Runs so many rounds of byte products, and returns how many multiply-adds that was.
pub fn multiply<S: Isa>(isa: S, rounds: usize) -> usize {
    // SAFETY: it touches no memory.
    unsafe { isa.enter_extended(Chains { rounds }) };
    rounds * CHAINS * 4 * S::Wide::COUNT
}

/// Brings every cache line of `bytes` in, in as many streams as the products read.
pub fn read(bytes: &[u8]) {
    let (bands, lead_bytes) = if *PREFERS_ONE_STREAM { (1, 8192) } else { (8, 512) };
    let lines = bytes.as_chunks::<64>().0;
    let (band_lines, mut all) = (lines.len().div_ceil(bands), 0);
    for first in 0..band_lines {
        for line in lines[first..].iter().step_by(band_lines) {
            prefetch(line.as_ptr().wrapping_add(lead_bytes));
            all ^= line[0];
        }
    }
    std::hint::black_box(all);
}
