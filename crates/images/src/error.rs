//! Why an image is refused, and the limits behind that.

use crate::Size;

/// The most pixels in an image: 16,384 by 16,384, which holds a photograph of 200 megapixels.
pub const MAXIMUM_PIXELS: usize = 1 << 28;
/// The most that [`Image::decoding_bytes`](crate::Image::decoding_bytes) can be.
pub const MAXIMUM_DECODING_BYTES: usize = 1 << 30;
/// The most that one side may be, as a multiple of the other. It is the limit of Qwen's processor.
pub const MAXIMUM_RATIO: usize = 200;

/// Why a file cannot be shown to a model.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("the image is not a PNG, JPEG or WebP file. Convert it to one of these.")]
    Format,
    #[error(
        "the image is {0}, which is not supported. Convert it to JPEG: `sips -s format jpeg FILE \
         --out photo.jpg` on a Mac, or `magick FILE photo.jpg` with ImageMagick."
    )]
    Unsupported(&'static str),
    #[error("the image is damaged or cut short ({0}). Save it again.")]
    Damaged(String),
    #[error("the image is {0} pixels, over the limit of {MAXIMUM_PIXELS} in all. Scale it down.")]
    TooLarge(Size),
    #[error(
        "the image is {0} pixels, and in its format would take over 1 GiB to decode. Scale it \
         down, or save it as a JPEG that is not progressive."
    )]
    TooCostly(Size),
    #[error(
        "the image is {0} pixels, so one side is over {MAXIMUM_RATIO} times the other. Crop it."
    )]
    TooNarrow(Size),
}
