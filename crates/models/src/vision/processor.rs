//! How a model wants its images prepared: from its processor's settings, or from a GGUF.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use spillway_formats::{Error, ErrorKind, Metadata, Result, Source, read_text};

const MAXIMUM_CONFIG_BYTES: usize = 1 << 20;
/// Pillow's number for it.
const BICUBIC: u32 = 3;

/// A tower's input is `byte / divisor - offset`, for red, green and blue.
#[derive(Clone, Copy, Debug)]
pub struct Levels {
    pub divisors: [f32; 3],
    pub offsets: [f32; 3],
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "a mean or a deviation is neither a number nor three")]
pub enum Channels {
    All(f64),
    Each([f64; 3]),
}

impl Channels {
    fn get(self, channel: usize) -> f64 {
        match self {
            Self::All(value) => value,
            Self::Each(values) => values[channel],
        }
    }
}

#[derive(Clone, Copy, Default, Deserialize)]
pub struct Size {
    /// In spite of their names, these are areas.
    pub shortest_edge: Option<u32>,
    pub longest_edge: Option<u32>,
}

/// The settings under transformers' names. What the files leave out is `None`.
#[derive(Default, Deserialize)]
pub struct Processor {
    /// Where they come from, if the model has them.
    #[serde(skip)]
    pub path: Option<PathBuf>,
    pub do_normalize: Option<bool>,
    pub image_mean: Option<Channels>,
    pub image_std: Option<Channels>,
    pub size: Option<Size>,
    pub min_pixels: Option<u32>,
    pub max_pixels: Option<u32>,
    pub max_soft_tokens: Option<usize>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f64>,
    do_resize: Option<bool>,
    resample: Option<u32>,
    patch_size: Option<usize>,
    merge_size: Option<usize>,
    pooling_kernel_size: Option<usize>,
}

impl Processor {
    pub fn read(source: &Source) -> Result<Self> {
        match source {
            Source::Gguf(gguf) => Self::from_gguf(gguf),
            Source::Folder(folder) => Self::from_folder(&folder.path),
        }
    }

    /// The files are tried in the order that transformers prefers them.
    fn from_folder(folder: &Path) -> Result<Self> {
        for (name, pointer) in
            [("processor_config.json", "/image_processor"), ("preprocessor_config.json", "")]
        {
            let path = folder.join(name);
            let text = match read_text(&path, MAXIMUM_CONFIG_BYTES) {
                Err(error) if error.kind() == ErrorKind::Missing => continue,
                text => text?,
            };
            let file: Value =
                serde_json::from_str(&text).map_err(|cause| Error::damaged(&path, cause))?;
            if let Some(section) = file.pointer(pointer) {
                let processor =
                    Self::deserialize(section).map_err(|cause| Error::unexpected(&path, cause))?;
                return Ok(Self { path: Some(path), ..processor });
            }
        }
        Ok(Self::default())
    }

    fn from_gguf(gguf: &Metadata) -> Result<Self> {
        let wrong =
            |key: &str| Error::unexpected(gguf.path(), format!("`{key}` has the wrong type"));
        let channels = |key: &str| match gguf.floats(key).as_deref() {
            Some(&[red, green, blue]) => {
                Ok(Some(Channels::Each([red, green, blue].map(f64::from))))
            }
            _ if gguf.contains(key) => Err(wrong(key)),
            _ => Ok(None),
        };
        let pixels = |key: &str| match gguf.integer(key).and_then(|it| it.try_into().ok()) {
            None if gguf.contains(key) => Err(wrong(key)),
            pixels => Ok(pixels),
        };
        let architecture = gguf.string("general.architecture").unwrap_or_default();
        let key = |name: &str| format!("{architecture}.vision.{name}");
        Ok(Self {
            path: Some(gguf.path().to_owned()),
            do_normalize: Some(true),
            image_mean: channels(&key("image_mean"))?,
            image_std: channels(&key("image_std"))?,
            min_pixels: pixels(&key("image_min_pixels"))?.or(pixels(&key("shortest_edge"))?),
            max_pixels: pixels(&key("image_max_pixels"))?.or(pixels(&key("longest_edge"))?),
            ..Self::default()
        })
    }

    /// Refuses a way of cutting images into patches that is not the tower's, or not implemented.
    pub fn check(&self, patch_pixels: usize, merge: usize) -> Result<()> {
        let conditions = [
            ("do_resize", self.do_resize != Some(false)),
            ("resample", self.resample.is_none_or(|filter| filter == BICUBIC)),
            ("patch_size", self.patch_size.is_none_or(|side| side == patch_pixels)),
            ("merge_size", self.merge_size.is_none_or(|side| side == merge)),
            ("pooling_kernel_size", self.pooling_kernel_size.is_none_or(|side| side == merge)),
        ];
        conditions
            .into_iter()
            .find(|(_, holds)| !holds)
            .map_or(Ok(()), |(key, _)| Err(self.unsupported(key)))
    }

    /// The levels of `(x - mean) / deviation`, where `x` is a byte after rescaling.
    pub fn levels(&self, normal: Option<(Channels, Channels)>) -> Result<Levels> {
        let factor = if self.do_rescale == Some(false) {
            1.0
        } else {
            self.rescale_factor.unwrap_or(1.0 / 255.0)
        };
        let (mean, deviation) = normal.unwrap_or((Channels::All(0.0), Channels::All(1.0)));
        let divisors = [0, 1, 2].map(|channel| (deviation.get(channel) / factor) as f32);
        let offsets = [0, 1, 2].map(|channel| (mean.get(channel) / deviation.get(channel)) as f32);
        if !divisors.iter().all(|divisor| divisor.is_normal()) {
            return Err(self.unsupported("image_std` or `rescale_factor"));
        }
        Ok(Levels { divisors, offsets })
    }

    pub fn unsupported(&self, key: &str) -> Error {
        let cause = format!("has a value of `{key}` that is not supported");
        let fix = "Use the file that was published with the model, or use the model with text";
        Error::unsupported(self.path.as_deref().unwrap_or(Path::new("")), cause, fix)
    }
}
