//! PNG, JPEG and WebP files to the pixels that a model sees.
//!
//! Files are untrusted. An [`Image`] is made from the header alone, which also tells how much memory
//! decoding will take. So an image that a conversation has already read is never decoded again.

mod allocator;
mod codec;
mod error;
mod orientation;
mod resize;
mod size;

use std::fmt;
use std::sync::Arc;

use crate::codec::{Format, Header};

pub use error::{Error, MAXIMUM_DECODING_BYTES, MAXIMUM_PIXELS, MAXIMUM_RATIO};
pub use size::Size;

/// Resizing takes less than this, for as many pixels as a model sees.
const RESIZING_BYTES: usize = 128 << 20;

/// A PNG, JPEG or WebP file whose header is sound. It is cheap to clone.
#[derive(Clone)]
pub struct Image(Arc<Parts>);

struct Parts {
    file: Box<dyn AsRef<[u8]> + Send + Sync>,
    header: Header,
    digest: [u8; 32],
}

impl Image {
    /// Takes a file's bytes, such as a `Vec<u8>`, and reads the header.
    pub fn new(file: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self, Error> {
        allocator::return_large_blocks();
        let header = Header::read(file.as_ref())?;
        let size = header.orientation.upright(header.size);
        if size.pixels() > MAXIMUM_PIXELS {
            return Err(Error::TooLarge(size));
        }
        let (short, long) = (size.width.min(size.height), size.width.max(size.height));
        if short == 0 || long > short * MAXIMUM_RATIO {
            return Err(Error::TooNarrow(size));
        }
        if header.decoding_bytes(file.as_ref().len()) > MAXIMUM_DECODING_BYTES - RESIZING_BYTES {
            return Err(Error::TooCostly(size));
        }
        let digest = blake3::hash(file.as_ref()).into();
        Ok(Self(Arc::new(Parts { file: Box::new(file), header, digest })))
    }

    /// Whether a file that starts with these bytes, twelve or more, is in one of the formats.
    pub fn is_format(start: &[u8]) -> bool {
        Format::of(start).is_ok()
    }

    /// Its size when it is turned upright.
    pub fn size(&self) -> Size {
        self.0.header.orientation.upright(self.0.header.size)
    }

    /// The length of the file.
    pub fn file_bytes(&self) -> usize {
        self.file().len()
    }

    /// The BLAKE3 hash of the file.
    pub fn digest(&self) -> &[u8; 32] {
        &self.0.digest
    }

    /// The most memory that [`Self::pixels`] takes, with its result.
    pub fn decoding_bytes(&self, size: Size) -> usize {
        let header = self.0.header;
        let decoded = header.orientation.upright(header.decoded_size());
        header.decoding_bytes(self.file_bytes()) + resize::bytes(decoded, size)
    }

    /// Red, green and blue, row after row: upright, on white where it is transparent, and resized.
    /// Of an animation, it is the first frame.
    pub fn pixels(&self, size: Size) -> Result<Vec<u8>, Error> {
        let (stored, orientation) = (self.0.header.decoded_size(), self.0.header.orientation);
        let raster = self.0.header.decode(self.file())?;
        Ok(resize::bicubic(orientation.upright(stored), size, |y, line| {
            for (x, pixel) in line.as_chunks_mut().0.iter_mut().enumerate() {
                *pixel = raster.on_white(orientation.stored_index(stored, x, y));
            }
        }))
    }

    fn file(&self) -> &[u8] {
        (*self.0.file).as_ref()
    }
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.digest() == other.digest()
    }
}

impl Eq for Image {}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Image({:?}, {})", self.0.header.format, self.size())
    }
}
