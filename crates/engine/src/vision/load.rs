//! The memory that images borrow from the expert cache: to be decoded, to go through the tower, and
//! to go through the decoder whole.

use spillway_images::MAXIMUM_DECODING_BYTES;
use spillway_models::Tower;

use super::Shown;
use super::shown::CHUNK_TOKENS;

/// Reading the tower's files takes a buffer or two.
const FILES_BYTES: usize = 6 << 20;

/// The most that any of some images needs of each thing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// The rows of a chunk's images, between the tower and the decoder.
    pub rows_bytes: u64,
    pub scratch_floats: usize,
    pub decoding_bytes: u64,
    pub tower_bytes: u64,
    pub tokens: usize,
    /// Where the last of them ends.
    pub end: usize,
}

impl Load {
    pub fn of(tower: &Tower, images: &[Shown]) -> Self {
        let Some(last) = images.last() else { return Self::default() };
        let tokens = images.iter().map(|shown| shown.grid.tokens());
        let decoding = images.iter().map(|each| each.image.decoding_bytes(each.size));
        let longest = tokens.clone().fold(0, usize::max);
        Self {
            decoding_bytes: decoding.fold(0, usize::max) as u64,
            end: last.positions.end,
            ..Self::of_tokens(tower, longest, tokens.sum())
        }
    }

    pub fn most(tower: &Tower, tokens: Option<usize>) -> Self {
        let most = Self::of_tokens(tower, tower.most_tokens(tokens), usize::MAX);
        Self { decoding_bytes: MAXIMUM_DECODING_BYTES as u64, ..most }
    }

    fn of_tokens(tower: &Tower, longest: usize, all: usize) -> Self {
        let (footprint, pixels) = (tower.footprint(longest), tower.token_pixels().pow(2));
        Self {
            rows_bytes: (all.min(CHUNK_TOKENS).max(longest) * 4 * tower.width()) as u64,
            scratch_floats: footprint.scratch_floats,
            tower_bytes: (footprint.host_bytes + 3 * longest * pixels + FILES_BYTES) as u64,
            tokens: longest,
            ..Self::default()
        }
    }

    pub fn host_bytes(&self) -> u64 {
        self.rows_bytes + self.decoding_bytes.max(self.tower_bytes)
    }
}
