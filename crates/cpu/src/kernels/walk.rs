//! The order in which a product with a few tokens reads a matrix. No result depends on it.
//!
//! A tile has a row for each lane. Most cores read several long streams from memory much faster than
//! one, so the matrix is cut into bands, and each lane works down its own. A Zen 5 is a fifth slower
//! with that many streams. There a tile's rows are adjacent, and the tiles after it are prefetched
//! as one stream.

use std::ops::Range;
use std::sync::LazyLock;

use super::simd::{prefetch_bytes, prefetch_far};

/// How far each band is prefetched. Sixteen streams would crowd the first-level cache, so they go
/// further ahead, to the second.
const LEAD_BYTES: usize = 448;
const FAR_LEAD_BYTES: usize = 896;

/// How far the one stream is prefetched beyond the current tile, which may be small.
const STREAM_LEAD_BYTES: usize = 4096;

pub static PREFERS_ONE_STREAM: LazyLock<bool> = LazyLock::new(is_zen5_or_later);

#[cfg(target_arch = "x86_64")]
fn is_zen5_or_later() -> bool {
    use std::arch::x86_64::__cpuid;
    let (vendor, version) = (__cpuid(0).ebx, __cpuid(1).eax);
    let family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
    vendor.to_le_bytes() == *b"Auth" && family >= 0x1a
}

#[cfg(not(target_arch = "x86_64"))]
fn is_zen5_or_later() -> bool {
    false
}

/// Lane `l` of tile `t` has row `first_row + t * tile_rows + l * lane_rows`.
#[derive(Clone, Copy, Debug)]
pub struct Walk {
    pub first_row: usize,
    pub tiles: usize,
    pub tile_rows: usize,
    pub lane_rows: usize,
}

impl Walk {
    /// Takes the first of `rows`, and as many more as it can.
    pub fn over(rows: Range<usize>, lanes: usize) -> Self {
        Self::new(rows, lanes, *PREFERS_ONE_STREAM)
    }

    fn new(rows: Range<usize>, lanes: usize, is_adjacent: bool) -> Self {
        let (tiles, tile_rows, lane_rows) = match rows.len() / lanes {
            // Every lane takes the same row.
            0 => (rows.len(), 1, 0),
            tiles if is_adjacent => (tiles, lanes, 1),
            // Bands of an odd height do not compete for the same sets of a cache.
            most => ((most - 1) | 1, 1, (most - 1) | 1),
        };
        Self { first_row: rows.start, tiles, tile_rows, lane_rows }
    }

    pub fn part(self, tiles: Range<usize>) -> Self {
        Self {
            first_row: self.first_row + tiles.start * self.tile_rows,
            tiles: tiles.len(),
            ..self
        }
    }

    /// The row after its last.
    pub fn end(&self, lanes: usize) -> usize {
        self.first_row + (self.tiles - 1) * self.tile_rows + (lanes - 1) * self.lane_rows + 1
    }
}

/// Streams of memory, `pitch_bytes` apart, that take turns to be prefetched.
pub struct Prefetcher {
    start: *const u8,
    stream_bits: u32,
    pitch_bytes: usize,
    turn: usize,
}

impl Prefetcher {
    /// For a tile of `lanes` rows from `first_row` on, and the tiles after it.
    #[inline(always)]
    pub fn new(
        first_row: *const u8,
        pitch_bytes: usize,
        lanes: usize,
        is_one_stream: bool,
    ) -> Self {
        let (streams, lead_bytes) = if is_one_stream {
            (1, lanes * pitch_bytes + STREAM_LEAD_BYTES)
        } else {
            (lanes, if lanes > 8 { FAR_LEAD_BYTES } else { LEAD_BYTES })
        };
        let start = first_row.wrapping_add(lead_bytes);
        Self { start, stream_bits: streams.ilog2(), pitch_bytes, turn: 0 }
    }

    /// Asks for the next `bytes` of a stream, which are the same number each time.
    #[inline(always)]
    pub fn fetch(&mut self, bytes: usize, lanes: usize) {
        let (round, stream) =
            (self.turn >> self.stream_bits, self.turn & !(!0 << self.stream_bits));
        let next = self.start.wrapping_add(stream * self.pitch_bytes + round * bytes);
        if lanes > 8 {
            prefetch_far(next, bytes)
        } else {
            prefetch_bytes(next, bytes)
        }
        self.turn += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_walk_takes_every_row_and_no_other() {
        for (lanes, is_adjacent) in [(8, false), (8, true), (16, false), (16, true)] {
            for end in 4..200 {
                let (mut rows, mut first) = (Vec::new(), 3);
                while first < end {
                    let whole = Walk::new(first..end, lanes, is_adjacent);
                    for walk in [whole.part(0..1), whole.part(1..whole.tiles)] {
                        for tile in 0..walk.tiles {
                            let row = walk.first_row + tile * walk.tile_rows;
                            rows.extend((0..lanes).map(|lane| row + lane * walk.lane_rows));
                        }
                    }
                    first = whole.end(lanes);
                }
                rows.sort_unstable();
                rows.dedup();
                assert_eq!(rows, (3..end).collect::<Vec<_>>(), "{lanes} lanes, {is_adjacent}");
            }
        }
    }
}
