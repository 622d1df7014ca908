//! The three formats: their headers, their pixels, and the memory that their decoders take.

use std::fmt::Display;
use std::io::Cursor;
use std::panic::{UnwindSafe, catch_unwind};

use image_webp::WebPDecoder;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::{DecoderOptions, JpegScale};

use crate::orientation::Orientation;
use crate::{Error, Size};

/// The most of a PNG's or a WebP's metadata that is read.
const METADATA_BYTES: usize = 4 << 20;
/// A decoder's tables, and its buffers for a few of the widest rows.
const DECODER_BYTES: usize = 8 << 20;
/// A JPEG with more pixels is decoded at a quarter of its width and height. That leaves at least
/// the four million that a model sees at most.
const MOST_UNREDUCED_PIXELS: usize = 1 << 26;
const END_OF_JPEG: [u8; 2] = [0xff, 0xd9];

#[derive(Clone, Copy, Debug)]
pub enum Format {
    Png,
    Jpeg,
    WebP,
}

impl Format {
    pub fn of(file: &[u8]) -> Result<Self, Error> {
        match file {
            [0x89, b'P', b'N', b'G', ..] => Ok(Self::Png),
            [0xff, 0xd8, 0xff, ..] => Ok(Self::Jpeg),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Ok(Self::WebP),
            [_, _, _, _, b'f', b't', b'y', b'p', brands @ ..] => {
                Err(heif_name(brands).map_or(Error::Format, Error::Unsupported))
            }
            _ => Err(Error::Format),
        }
    }
}

/// What phones save starts with a list of brands, of four bytes each. The first may be a generic one.
fn heif_name(brands: &[u8]) -> Option<&'static str> {
    brands.as_chunks().0.iter().take(8).find_map(|brand| match brand {
        b"heic" | b"heix" | b"heim" | b"heis" | b"hevc" | b"hevx" => Some("HEIC"),
        b"avif" | b"avis" => Some("AVIF"),
        _ => None,
    })
}

#[derive(Clone, Copy)]
pub struct Header {
    pub format: Format,
    /// As it is stored.
    pub size: Size,
    pub orientation: Orientation,
    /// Bytes in a decoded pixel: grey or red, green and blue, and then perhaps alpha.
    channels: usize,
    /// What the decoder holds for each pixel besides those.
    working_bytes: usize,
}

impl Header {
    pub fn read(file: &[u8]) -> Result<Self, Error> {
        let format = Format::of(file)?;
        let header = |(width, height): (u32, u32), exif: Option<&[u8]>, channels, working_bytes| {
            let size = Size { width: width as usize, height: height as usize };
            Self {
                format,
                size,
                orientation: Orientation::from_exif(exif),
                channels,
                working_bytes,
            }
        };
        without_panics(|| match format {
            Format::Png => {
                let reader = png(file)?;
                let (info, channels) = (reader.info(), reader.output_color_type().0.samples());
                Ok(header(info.size(), info.exif_metadata.as_deref(), channels, 0))
            }
            Format::Jpeg => {
                let mut decoder = jpeg(file, None)?;
                // The decoder would fill the rest with grey, and its strict mode refuses more than this.
                let scans = decoder.inner_reader().position().map_or(0, |at| at as usize);
                if !file[scans.min(file.len())..].windows(2).any(|pair| pair == END_OF_JPEG) {
                    return Err(damaged("it has no end marker"));
                }
                let (width, height) = decoder.dimensions().unwrap_or_default();
                // A 16-bit coefficient for each component, and a bit to mark it.
                let working_bytes = match decoder.buffers_all_coefficients() {
                    Some(false) => 0,
                    _ => 2 * decoder.info().map_or(4, |info| usize::from(info.components)) + 1,
                };
                let exif = decoder.exif().map(Vec::as_slice);
                Ok(header((width as u32, height as u32), exif, 3, working_bytes))
            }
            Format::WebP => {
                let mut decoder = webp(file)?;
                let exif = decoder.exif_metadata().unwrap_or_default();
                // Its planes or a copy with alpha; a lossless image for the alpha; a frame and a canvas.
                let working_bytes = match (decoder.is_animated(), decoder.has_alpha()) {
                    (false, false) => 5,
                    (false, true) => 8,
                    (true, _) => 16,
                };
                let channels = 3 + usize::from(decoder.has_alpha());
                Ok(header(decoder.dimensions(), exif.as_deref(), channels, working_bytes))
            }
        })
    }

    fn is_reduced(&self) -> bool {
        matches!(self.format, Format::Jpeg) && self.size.pixels() > MOST_UNREDUCED_PIXELS
    }

    /// The size of the [`Raster`].
    pub fn decoded_size(&self) -> Size {
        let side = |pixels: usize| if self.is_reduced() { pixels.div_ceil(4) } else { pixels };
        Size { width: side(self.size.width), height: side(self.size.height) }
    }

    pub fn decoding_bytes(&self, file_bytes: usize) -> usize {
        // Decoders work in whole blocks, of up to 32 pixels each way.
        let pixels =
            |size: Size| size.width.next_multiple_of(32) * size.height.next_multiple_of(32);
        // A reduced JPEG is first made as up to four planes, and then as a copy of the raster.
        let staged = if self.is_reduced() { 7 } else { 0 };
        let raster_bytes = pixels(self.decoded_size()) * (self.channels + staged);
        raster_bytes + pixels(self.size) * self.working_bytes + 2 * file_bytes + DECODER_BYTES
    }

    pub fn decode(&self, file: &[u8]) -> Result<Raster, Error> {
        without_panics(|| {
            let mut samples = vec![0; self.decoded_size().pixels() * self.channels];
            let scale = self.is_reduced().then_some(JpegScale::Quarter);
            match self.format {
                Format::Png => png(file)?.next_frame(&mut samples).map(drop).map_err(damaged),
                Format::Jpeg => jpeg(file, scale)?.decode_into(&mut samples).map_err(damaged),
                Format::WebP => webp(file)?.read_image(&mut samples).map_err(damaged),
            }?;
            Ok(Raster { samples, channels: self.channels })
        })
    }
}

pub struct Raster {
    samples: Vec<u8>,
    channels: usize,
}

impl Raster {
    pub fn on_white(&self, pixel: usize) -> [u8; 3] {
        let (colour, alpha) = match self.samples[pixel * self.channels..][..self.channels] {
            [grey] => return [grey; 3],
            [red, green, blue] => return [red, green, blue],
            [grey, alpha] => ([grey; 3], alpha),
            [red, green, blue, alpha] => ([red, green, blue], alpha),
            _ => unreachable!("a pixel has one to four channels"),
        };
        colour.map(|value| 255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8)
    }
}

fn png(file: &[u8]) -> Result<png::Reader<Cursor<&[u8]>>, Error> {
    let limits = png::Limits { bytes: METADATA_BYTES };
    let mut decoder = png::Decoder::new_with_limits(Cursor::new(file), limits);
    decoder.set_transformations(png::Transformations::normalize_to_color8());
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    decoder.read_info().map_err(damaged)
}

fn jpeg(file: &[u8], scale: Option<JpegScale>) -> Result<JpegDecoder<ZCursor<&[u8]>>, Error> {
    let options = DecoderOptions::default()
        .jpeg_set_out_colorspace(ColorSpace::RGB)
        .jpeg_set_scale(scale)
        .set_max_width(u16::MAX.into())
        .set_max_height(u16::MAX.into());
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options);
    decoder.decode_headers().map_err(damaged)?;
    Ok(decoder)
}

fn webp(file: &[u8]) -> Result<WebPDecoder<Cursor<&[u8]>>, Error> {
    let mut decoder = WebPDecoder::new(Cursor::new(file)).map_err(damaged)?;
    decoder.set_memory_limit(METADATA_BYTES);
    Ok(decoder)
}

fn damaged(cause: impl Display) -> Error {
    let cause = cause.to_string();
    let words: Vec<_> = cause.trim_end_matches(['.', '\n']).split_whitespace().collect();
    Error::Damaged(words.join(" ").chars().filter(|c| !c.is_control()).take(200).collect())
}

/// A fault in a decoder must not take the engine's thread with it.
fn without_panics<T>(work: impl FnOnce() -> Result<T, Error> + UnwindSafe) -> Result<T, Error> {
    catch_unwind(work).unwrap_or_else(|_| Err(damaged("the decoder failed")))
}
