//! The order in which a product with a few tokens reads a matrix. No result depends on it.
//!
//! A tile has a row for each lane. Most cores read several long streams from memory much faster than
//! one, so the matrix is cut into bands, and each lane works down its own. A Zen 5 is slower with
//! that many streams. There a tile's rows are adjacent, and the tiles after it are prefetched as one
//! stream, which runs on into the thread's next task.

use std::ops::Range;
use std::sync::LazyLock;

use super::simd::{prefetch_bytes, prefetch_far};

/// How far each band is prefetched. Sixteen streams would crowd the first-level cache, so they go
/// further ahead, to the second.
const LEAD_BYTES: usize = 448;
const FAR_LEAD_BYTES: usize = 896;

/// The one stream is prefetched a tile ahead, and at least this far.
const STREAM_LEAD_BYTES: usize = 16 << 10;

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
    lanes: usize,
    is_one_stream: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Bands,
    OneStream,
    /// For many tokens, which go through a tile again and again. Each row is a stream.
    Adjacent,
}

impl Order {
    /// For a few tokens, on this processor.
    pub fn fastest() -> Self {
        if *PREFERS_ONE_STREAM { Self::OneStream } else { Self::Bands }
    }
}

impl Walk {
    /// The walks that together take all of `rows`.
    pub fn over(mut rows: Range<usize>, lanes: usize, order: Order) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let (tiles, tile_rows, lane_rows) = match rows.len() / lanes {
                _ if rows.is_empty() => return None,
                // Every lane takes the same row.
                0 => (rows.len(), 1, 0),
                // Bands of an odd height do not compete for the same sets of a cache.
                most if order == Order::Bands => ((most - 1) | 1, 1, (most - 1) | 1),
                tiles => (tiles, lanes, 1),
            };
            let (first_row, is_one_stream) =
                (rows.start, order == Order::OneStream && lane_rows > 0);
            let walk = Self { first_row, tiles, tile_rows, lane_rows, lanes, is_one_stream };
            rows.start = walk.end();
            Some(walk)
        })
    }

    #[inline(always)]
    pub fn row(&self, tile: usize, lane: usize) -> usize {
        self.first_row + tile * self.tile_rows + lane * self.lane_rows
    }

    pub fn part(self, tiles: Range<usize>) -> Self {
        Self { first_row: self.row(tiles.start, 0), tiles: tiles.len(), ..self }
    }

    /// The row after its last.
    pub fn end(&self) -> usize {
        self.row(self.tiles - 1, self.lanes - 1) + 1
    }

    /// Asks for the start of each band, which its [`Prefetcher`] is already beyond.
    pub fn prefetch_start(&self, start: *const u8, row_bytes: usize) {
        let lead_bytes = if self.is_one_stream { 0 } else { self.band_lead_bytes() };
        for offset in (0..lead_bytes).step_by(64) {
            for lane in 0..self.lanes {
                prefetch_far(start.wrapping_add(lane * self.lane_rows * row_bytes + offset), 64);
            }
        }
    }

    #[inline(always)]
    fn band_lead_bytes(&self) -> usize {
        if self.lanes > 8 { FAR_LEAD_BYTES } else { LEAD_BYTES }
    }

    /// For the tile whose first row is at `start`, and those after it.
    #[inline(always)]
    pub fn prefetcher(&self, start: *const u8, row_bytes: usize) -> Prefetcher {
        let (streams, lead_bytes) = if self.is_one_stream {
            (1, (self.tile_rows * row_bytes).max(STREAM_LEAD_BYTES))
        } else {
            (self.lanes, self.band_lead_bytes())
        };
        let (start, pitch_bytes) = (start.wrapping_add(lead_bytes), self.lane_rows * row_bytes);
        Prefetcher { start, stream_bits: streams.ilog2(), pitch_bytes, turn: 0 }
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
    /// Asks for the next `bytes` of a stream, which are the same number each time.
    #[inline(always)]
    pub fn fetch(&mut self, bytes: usize, lanes: usize) {
        let (round, stream) =
            (self.turn >> self.stream_bits, self.turn & !(!0 << self.stream_bits));
        let next = self.start.wrapping_add(stream * self.pitch_bytes + round * bytes);
        if lanes > 8 && self.stream_bits > 0 {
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
    fn every_order_takes_every_row_and_no_other() {
        for order in [Order::Bands, Order::OneStream, Order::Adjacent] {
            for (lanes, end) in (3..200).flat_map(|end| [4, 8, 16].map(|lanes| (lanes, end))) {
                let mut rows = Vec::new();
                for whole in Walk::over(3..end, lanes, order) {
                    for walk in [whole.part(0..1), whole.part(1..whole.tiles)] {
                        for tile in 0..walk.tiles {
                            rows.extend((0..lanes).map(|lane| walk.row(tile, lane)));
                        }
                    }
                }
                rows.sort_unstable();
                rows.dedup();
                assert_eq!(rows, (3..end).collect::<Vec<_>>(), "{lanes} lanes, {order:?}");
            }
        }
    }
}
