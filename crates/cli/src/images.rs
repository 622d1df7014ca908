//! The files that `--image` and `/image` name.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use base64::Engine;
use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use spillway_engine::{Image, ImageError};

/// The largest image, stored without compression.
const MAXIMUM_BYTES: u64 = 256 << 20;

/// An image whose file can be passed on. As JSON it is the file's base64.
#[derive(Clone)]
pub struct ImageFile {
    pub image: Image,
    bytes: Shared,
}

#[derive(Clone)]
struct Shared(Arc<Vec<u8>>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl ImageFile {
    fn new(bytes: Vec<u8>) -> Result<Self, ImageError> {
        let bytes = Shared(Arc::new(bytes));
        Ok(Self { image: Image::new(bytes.clone())?, bytes })
    }
}

impl Serialize for ImageFile {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&Base64Display::new(self.bytes.as_ref(), &BASE64))
    }
}

impl<'de> Deserialize<'de> for ImageFile {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = BASE64.decode(<&str>::deserialize(deserializer)?).map_err(Error::custom)?;
        Self::new(bytes).map_err(Error::custom)
    }
}

pub fn total_bytes(files: &[ImageFile]) -> u64 {
    files.iter().map(|file| file.image.file_bytes() as u64).sum()
}

/// The files are read before there is a plan, so together they are held to half of any budget.
pub fn read_all(paths: &[PathBuf], budget_bytes: Option<u64>) -> Result<Vec<ImageFile>> {
    let bound = "half of the memory budget. Scale them down, or use a larger --memory";
    read_within(paths, budget_bytes.map_or(u64::MAX, |bytes| bytes / 2), bound)
}

/// `bound` is the room in words, and the way round it.
pub fn read_within(paths: &[PathBuf], mut room_bytes: u64, bound: &str) -> Result<Vec<ImageFile>> {
    let mut read_next = |path| {
        read(path, room_bytes, bound).inspect(|file| room_bytes -= file.image.file_bytes() as u64)
    };
    paths.iter().map(|path| read_next(path)).collect()
}

fn read(path: &Path, room_bytes: u64, bound: &str) -> Result<ImageFile> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAXIMUM_BYTES.min(room_bytes) + 1).read_to_end(&mut bytes))
        .map_err(|cause| {
            anyhow!("cannot read {path:?}: {cause}. Check that it is a readable file.")
        })?;
    if bytes.len() as u64 > MAXIMUM_BYTES {
        bail!("{path:?} is longer than {} MiB. Scale the image down.", MAXIMUM_BYTES >> 20);
    }
    if bytes.len() as u64 > room_bytes {
        bail!("with {path:?}, the images' files take over {bound}.");
    }
    ImageFile::new(bytes).map_err(|cause| anyhow!("{path:?}: {cause}"))
}
