//! Scales and biases that have planes of their own. They are read 16 bytes of a row at a time.

use std::mem::MaybeUninit;

use super::{Blocks, Header, Words};
use crate::kernels::simd::{Shuffles, prefetch};

/// These planes are read slowly, so two cache lines ahead is far.
const LEAD_BYTES: usize = 128;

pub struct Scales<N: Shuffles> {
    /// The scale and the offset of some blocks in a row.
    floats: MaybeUninit<[[N::F; 2]; 16]>,
    taken: usize,
    filled: usize,
}

impl<N: Shuffles> Scales<N> {
    #[inline(always)]
    pub fn new() -> Self {
        Self { floats: MaybeUninit::uninit(), taken: 0, filled: 0 }
    }

    /// The next header. When there is none left, `fill` writes some and says how many.
    #[inline(always)]
    pub(super) unsafe fn next(&mut self, fill: impl FnOnce(*mut [N::F; 2]) -> usize) -> Header<N> {
        let floats = self.floats.as_mut_ptr().cast::<[N::F; 2]>();
        if self.taken == self.filled {
            (self.taken, self.filled) = (0, fill(floats));
        }
        let [scale, offset] = floats.add(self.taken).read();
        self.taken += 1;
        Header::plain(scale, offset)
    }
}

impl Blocks {
    /// The next bytes of one of those planes.
    #[inline(always)]
    pub(super) unsafe fn scale_words<N: Shuffles>(&self, plane: usize) -> Words<N> {
        let (from, stride) = (self.planes[plane], self.strides[plane]);
        for row in 0..N::COUNT {
            prefetch(from.wrapping_add(row * stride + self.tile_bytes[plane].max(LEAD_BYTES)));
        }
        self.loose_words::<N>(plane, 0)
    }
}
