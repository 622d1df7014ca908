//! Images: a model's tower, an image's place in a prompt, and the memory to encode it.

mod damaged;
mod load;
mod placer;
mod projectors;
mod shown;

use std::path::PathBuf;
use std::sync::Arc;

use spillway_formats::Catalog;
use spillway_models::Tower;
use spillway_store::FileSet;
use spillway_tokenizer::Tokenizer;

use self::damaged::Damaged;
use self::placer::Placer;
use self::projectors::projectors;
use crate::{Error, ErrorKind, Fix, Result, Setting};

pub use load::Load;
pub use shown::{Shown, whole_images};

/// The range of [`VisionOptions::image_tokens`]. An image goes through the decoder in one pass.
const FEWEST_TOKENS: usize = 64;
const MOST_TOKENS: usize = 4096;

/// How a model reads images. By default it does if it has a vision tower.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct VisionOptions {
    /// Images are refused, and no memory is planned for them.
    pub off: bool,
    /// The tower's file. By default it is in the model's own files, or an `mmproj` file beside its GGUF.
    pub mmproj: Option<PathBuf>,
    /// About the most tokens that an image becomes, from 64 to 4,096. By default its processor's:
    /// 280 for Gemma, and at most 1,024 for Qwen.
    pub image_tokens: Option<usize>,
}

pub struct Vision {
    pub tower: Tower,
    pub files: Arc<FileSet>,
    pub placer: Placer,
    /// The most that any one prompt asks of the memory.
    pub most: Load,
    pub damaged: Damaged,
}

impl Vision {
    /// The inner error is why this model reads no images, which need not keep it from reading text.
    pub fn open(
        (catalog, files): (&Catalog, &Arc<FileSet>),
        tokenizer: &Result<Tokenizer>,
        options: &VisionOptions,
    ) -> Result<Result<Self>> {
        let refusal = |message: &str| Error::new(ErrorKind::Request, message);
        if options.image_tokens.is_some_and(|most| !(FEWEST_TOKENS..=MOST_TOKENS).contains(&most)) {
            let message = format!("is out of range. Use {FEWEST_TOKENS} to {MOST_TOKENS}.");
            return Err(Error::about(Setting::ImageTokens, ErrorKind::Request, message));
        }
        let from = |tower, files| {
            Self::new(tower, files, tokenizer.as_ref().map_err(Error::clone)?, options)
        };
        let from_file = |path: &PathBuf| {
            let source = Catalog::open(path)?;
            let files = FileSet::of(&source)?;
            from(Tower::new(catalog, &source)?, files)
        };
        Ok(match &options.mmproj {
            _ if options.off => {
                Err(refusal("images are turned off.").fixed_by([Fix::Unset(Setting::VisionOff)]))
            }
            Some(path) => Ok(from_file(path)?),
            _ if !Tower::is_possible(catalog) => {
                Err(refusal("this model reads no images. Send text."))
            }
            None if Tower::is_inside(catalog) => Tower::new(catalog, catalog)
                .map_err(|cause| Error::from(cause).or(Fix::Path(Setting::Mmproj)))
                .and_then(|tower| from(tower, files.clone())),
            None => {
                let fixes = [Fix::other("put it beside the model"), Fix::Path(Setting::Mmproj)];
                let mut vision = Err(
                    refusal("this model needs its mmproj file to read images.").fixed_by(fixes)
                );
                let listed = catalog.ollama().and_then(|files| files.projector.clone());
                for path in listed.into_iter().chain(projectors(catalog.path())) {
                    vision = vision.or_else(|_| from_file(&path));
                }
                vision
            }
        })
    }

    fn new(
        tower: Tower,
        files: Arc<FileSet>,
        tokenizer: &Tokenizer,
        options: &VisionOptions,
    ) -> Result<Self> {
        Ok(Self {
            placer: Placer::new(&tower, &files, tokenizer, options.image_tokens)?,
            most: Load::most(&tower, options.image_tokens),
            tower,
            files,
            damaged: Damaged::default(),
        })
    }
}
