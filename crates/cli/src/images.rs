//! The flags for images, and the files that they name.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use clap::Args;
use spillway_engine::{Image, Message, Role, VisionOptions};

use crate::arguments::count;

/// The largest image, stored without compression.
const MAXIMUM_BYTES: u64 = 256 << 20;

#[derive(Args)]
pub struct Vision {
    /// Refuse images, and plan no memory for them
    #[arg(long, conflicts_with_all = ["mmproj", "image_tokens"], help_heading = "Images")]
    pub no_vision: bool,
    /// The vision tower of a GGUF [default: the mmproj file beside it]
    #[arg(long, value_name = "FILE", help_heading = "Images")]
    mmproj: Option<PathBuf>,
    /// The most tokens that an image becomes [default: 1024 for Qwen, 280 for Gemma]
    #[arg(long, value_name = "N", value_parser = count(64, 4096), help_heading = "Images")]
    image_tokens: Option<usize>,
}

impl Vision {
    pub fn options(&self) -> VisionOptions {
        let mut options = VisionOptions::default();
        (options.off, options.image_tokens) = (self.no_vision, self.image_tokens);
        options.mmproj.clone_from(&self.mmproj);
        options
    }
}

pub fn read_all(paths: &[PathBuf]) -> Result<Vec<Image>> {
    paths.iter().map(|path| read(path)).collect()
}

fn read(path: &Path) -> Result<Image> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAXIMUM_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| {
            anyhow!("cannot read {path:?}: {cause}. Check that it is a readable file.")
        })?;
    if bytes.len() as u64 > MAXIMUM_BYTES {
        bail!("{path:?} is longer than {} MiB. Scale the image down.", MAXIMUM_BYTES >> 20);
    }
    Image::new(bytes).map_err(|cause| anyhow!("{path:?}: {cause}"))
}

/// A user's message, with the images before the text, as the models were trained.
pub fn question(images: &[Image], text: &str) -> Message {
    let mut message = Message::new(Role::User, "");
    images.iter().for_each(|image| message.push_image(image.clone()));
    message.content.push_str(text);
    message
}
