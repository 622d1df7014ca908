//! The files that `--image` names.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use spillway_engine::Image;

/// The largest image, stored without compression.
const MAXIMUM_BYTES: u64 = 256 << 20;

/// The files are read before there is a plan, so together they are held to half of any budget.
pub fn read_all(paths: &[PathBuf], budget_bytes: Option<u64>) -> Result<Vec<Image>> {
    let mut room_bytes = budget_bytes.map_or(u64::MAX, |bytes| bytes / 2);
    let mut read_next =
        |path| read(path, room_bytes).inspect(|image| room_bytes -= image.file_bytes() as u64);
    paths.iter().map(|path| read_next(path)).collect()
}

fn read(path: &Path, room_bytes: u64) -> Result<Image> {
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
        bail!(
            "with {path:?}, the images' files take over half of the memory budget. Scale them down, or use a larger --memory."
        );
    }
    Image::new(bytes).map_err(|cause| anyhow!("{path:?}: {cause}"))
}
