//! Why an image is refused, and the limits behind that.

use crate::Size;

/// The most pixels in an image: 8,192 by 8,192, which holds a photograph of 64 megapixels.
pub const MAXIMUM_PIXELS: usize = 1 << 26;
/// The most that one side may be, as a multiple of the other. It is the limit of Qwen's processor.
pub const MAXIMUM_RATIO: usize = 200;

/// Why a file cannot be shown to a model.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("the image is not a PNG, JPEG or WebP file. Convert it to one of these.")]
    Format,
    #[error("the image is damaged or cut short ({0}). Save it again.")]
    Damaged(String),
    #[error("the image is {0} pixels, over the limit of {MAXIMUM_PIXELS} in all. Scale it down.")]
    TooLarge(Size),
    #[error(
        "the image is {0} pixels, so one side is over {MAXIMUM_RATIO} times the other. Crop it."
    )]
    TooNarrow(Size),
}
