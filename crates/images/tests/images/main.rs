use std::fs;
use std::path::{Path, PathBuf};

use spillway_images::{Error, Image, Size};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/images").join(name)
}

/// Each file's name and bytes, and the size that transformers gave it.
fn cases() -> Vec<(String, Vec<u8>, Size)> {
    let index: Vec<(String, [usize; 2])> =
        serde_json::from_slice(&fs::read(fixture("pixels.json")).unwrap()).unwrap();
    assert!(index.len() >= 20);
    let case = |(name, [width, height]): (String, [usize; 2])| {
        let file = fs::read(fixture("files").join(&name)).unwrap();
        (name, file, Size { width, height })
    };
    index.into_iter().map(case).collect()
}

/// A PNG of one colour, which has no data after its first row unless it `is_whole`.
fn blank_png(width: u32, height: u32, is_whole: bool) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, width, height);
    encoder.set_color(png::ColorType::Rgba);
    encoder.set_compression(png::Compression::Fastest);
    let mut writer = encoder.write_header().unwrap();
    match is_whole {
        true => writer.write_image_data(&vec![7; 4 * (width * height) as usize]).unwrap(),
        false => writer.write_chunk(png::chunk::IDAT, &[0x78, 0x9c]).unwrap(),
    }
    drop(writer);
    file
}

#[test]
fn pixels_are_those_of_transformers() {
    let all = fs::read(fixture("pixels.bin")).unwrap();
    let mut rest = &all[..];
    for (name, file, size) in cases() {
        let found = Image::new(file).unwrap().pixels(size).unwrap();
        let expected = rest.split_off(..found.len()).unwrap();
        let error = found.iter().zip(expected).map(|(a, &b)| a.abs_diff(b)).max().unwrap();
        // The standard lets JPEG decoders round differently.
        let limit = if name.ends_with(".jpg") { 3 } else { 0 };
        assert!(error <= limit, "{name} is off by {error}");
    }
    assert!(rest.is_empty());
}

#[test]
fn decoding_stays_within_the_memory_that_it_announces() {
    let small = Size { width: 64, height: 32 };
    let large = ["jpg", "progressive.jpg", "webp", "lossless.webp", "alpha.webp"]
        .map(|kind| fs::read(fixture(&format!("large/blank.{kind}"))).unwrap());
    for file in large.into_iter().chain([blank_png(2000, 1500, true)]) {
        let image = Image::new(file).unwrap();
        let peak = allocation_counter::measure(|| _ = image.pixels(small).unwrap()).bytes_max;
        let announced = image.decoding_bytes(small) as u64;
        assert!((announced / 3..announced).contains(&peak), "{image:?}: {peak} of {announced}");
    }
}

#[test]
fn an_image_beyond_the_limits_is_refused_from_its_header() {
    let open = |width, height| Image::new(blank_png(width, height, false)).map(drop);
    assert_eq!((open(12_000, 9000), open(1, 200)), (Ok(()), Ok(())));
    assert_eq!(open(16_384, 16_384), Err(Error::TooCostly(Size { width: 16_384, height: 16_384 })));
    assert_eq!(open(16_385, 16_384), Err(Error::TooLarge(Size { width: 16_385, height: 16_384 })));
    assert_eq!(open(1, 201), Err(Error::TooNarrow(Size { width: 1, height: 201 })));
    assert_eq!(Image::new(b"GIF89a").map(drop), Err(Error::Format));
    assert_eq!(Image::new([]).map(drop), Err(Error::Format));
}

#[test]
fn a_photograph_of_108_megapixels_is_read_upright_in_a_fraction_of_its_size() {
    let image = Image::new(fs::read(fixture("large/phone.jpg")).unwrap()).unwrap();
    assert_eq!(image.size(), Size { width: 9000, height: 12_000 });
    let (size, mut pixels) = (Size { width: 48, height: 64 }, Vec::new());
    let peak = allocation_counter::measure(|| pixels = image.pixels(size).unwrap()).bytes_max;
    assert!((peak as usize..90 << 20).contains(&image.decoding_bytes(size)), "{peak}");
    let rows = Vec::from_iter(pixels.chunks(3 * size.width));
    assert!(rows[..30].concat().iter().all(|&value| value > 252));
    assert!(rows[34..].concat().iter().all(|&value| value < 3));
}

#[test]
fn the_formats_of_phones_are_named() {
    for (start, error) in [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", Error::Unsupported("HEIC")),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heix", Error::Unsupported("HEIC")),
        (b"\0\0\0\x18ftypavif\0\0\0\0mif1miaf", Error::Unsupported("AVIF")),
        (b"\0\0\0\x18ftypisom\0\0\0\0isommp41", Error::Format),
    ] {
        assert_eq!(Image::new(start).map(drop), Err(error));
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    for (name, mut file, size) in cases() {
        file.truncate(file.len() * 3 / 4);
        let pixels = Image::new(file).and_then(|image| image.pixels(size));
        // Its first frame is whole.
        assert!(matches!(pixels, Err(Error::Damaged(_))) || name == "animated.webp", "{name}");
    }
}

#[test]
fn a_damaged_file_gives_pixels_or_one_line() {
    let mut random = fastrand::Rng::with_seed(1);
    for (name, file, size) in cases() {
        for _ in 0..10 {
            let mut file = file.clone();
            let reach = if random.bool() { file.len() } else { file.len().min(200) };
            file[random.usize(..reach)] = random.u8(..);
            // A size that grew would only be slow.
            let pixels = Image::new(file).and_then(|image| match image.size() {
                Size { width: ..300, height: ..300 } => image.pixels(size).map(Some),
                _ => Ok(None),
            });
            match pixels {
                Ok(pixels) => {
                    assert!(pixels.is_none_or(|p| p.len() == 3 * size.width * size.height))
                }
                Err(error) => assert!(!error.to_string().contains('\n'), "{name}: {error}"),
            }
        }
    }
}
