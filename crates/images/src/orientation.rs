//! Which way up a camera says that its picture is.

use crate::Size;

/// How the stored pixels are read to give the upright image.
#[derive(Clone, Copy, Debug, Default)]
pub struct Orientation {
    /// An upright row is a stored column.
    transposed: bool,
    right_to_left: bool,
    bottom_to_top: bool,
}

impl Orientation {
    /// Exif data that is absent or damaged leaves the image as it is stored.
    pub fn from_exif(exif: Option<&[u8]>) -> Self {
        let value = exif.and_then(tag_value).unwrap_or(1);
        Self {
            transposed: matches!(value, 5..=8),
            right_to_left: matches!(value, 2 | 3 | 7 | 8),
            bottom_to_top: matches!(value, 3 | 4 | 6 | 7),
        }
    }

    pub fn upright(self, stored: Size) -> Size {
        if self.transposed { Size { width: stored.height, height: stored.width } } else { stored }
    }

    /// The number of the stored pixel that is upright at `x`, `y`.
    pub fn stored_index(self, stored: Size, x: usize, y: usize) -> usize {
        let (x, y) = if self.transposed { (y, x) } else { (x, y) };
        let x = if self.right_to_left { stored.width - 1 - x } else { x };
        let y = if self.bottom_to_top { stored.height - 1 - y } else { y };
        y * stored.width + x
    }
}

/// Exif is a TIFF file: a byte order, 42, and the offset of a directory. That has a count, and
/// entries of a tag, a type, a count and a value.
fn tag_value(exif: &[u8]) -> Option<usize> {
    const ORIENTATION: usize = 0x112;
    const ENTRY_BYTES: usize = 12;
    let tiff = exif.strip_prefix(b"Exif\0\0").unwrap_or(exif);
    let number = |at: usize, bytes: usize| {
        let digits = tiff.get(at..)?.get(..bytes)?.iter();
        let push = |number: usize, &digit: &u8| number << 8 | usize::from(digit);
        Some(if tiff.starts_with(b"MM") { digits.fold(0, push) } else { digits.rfold(0, push) })
    };
    let directory = number(4, 4)?;
    let mut entries = (0..number(directory, 2)?).map(|entry| directory + 2 + entry * ENTRY_BYTES);
    number(entries.find(|&entry| number(entry, 2) == Some(ORIENTATION))? + 8, 2)
}
