//! An image in a prompt, and the chunks that hold it.

use std::ops::Range;

use spillway_images::{Image, Size};
use spillway_models::Grid;

/// A chunk ends before its images pass so many tokens, since their rows wait on the host.
pub const CHUNK_TOKENS: usize = 2048;

#[derive(Clone, Debug)]
pub struct Shown {
    pub image: Image,
    pub grid: Grid,
    /// What the image is resized to.
    pub size: Size,
    pub positions: Range<usize>,
}

/// The end of a chunk that is about at `positions`, and has each of its images whole. `unread` are
/// those from its start on.
pub fn whole_images(unread: &[Shown], positions: Range<usize>) -> usize {
    let mut tokens = 0;
    for Shown { positions: image, .. } in unread {
        tokens += image.len();
        if image.end > positions.end || tokens > CHUNK_TOKENS {
            let is_first = image.start == positions.start;
            return if is_first { image.end } else { image.start.min(positions.end) };
        }
    }
    positions.end
}
