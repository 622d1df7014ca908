//! Ollama's manifests. `manifests/HOST/OWNER/NAME/TAG` lists a model's files, which lie in `blobs`.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::{Error, Result, read_text};

const MAXIMUM_MANIFEST_BYTES: usize = 1 << 20;

/// The files of one of Ollama's models.
#[derive(Debug)]
pub struct OllamaFiles {
    /// A GGUF.
    pub model: PathBuf,
    pub model_bytes: u64,
    /// An `mmproj` file.
    pub projector: Option<PathBuf>,
    /// The `PARAMETER`s of its Modelfile, as JSON.
    pub parameters: Option<PathBuf>,
    /// Whether Ollama applies a LoRA adapter to it.
    pub(crate) has_adapter: bool,
}

#[derive(Deserialize)]
struct Manifest {
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
struct Layer {
    #[serde(rename = "mediaType")]
    kind: String,
    digest: String,
    size: u64,
}

impl OllamaFiles {
    /// `None` unless the file at `path` lies where manifests do.
    pub fn listed_in(path: &Path) -> Result<Option<Self>> {
        let manifests = path.ancestors().nth(4).filter(|folder| folder.ends_with("manifests"));
        let blobs = manifests.map(|manifests| manifests.with_file_name("blobs"));
        let Some(blobs) = blobs.filter(|blobs| blobs.is_dir()) else { return Ok(None) };
        let Manifest { layers } = serde_json::from_str(&read_text(path, MAXIMUM_MANIFEST_BYTES)?)
            .map_err(|cause| Error::damaged(path, cause))?;
        let find = |kind| {
            let is_it = |layer: &&Layer| {
                layer.kind.strip_prefix("application/vnd.ollama.image.") == Some(kind)
            };
            layers.iter().find(is_it)
        };
        let blob = |layer: &Layer| match layer.digest.strip_prefix("sha256:") {
            Some(sum) if sum.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
                Ok(blobs.join(format!("sha256-{sum}")))
            }
            _ => Err(Error::damaged(path, "has a digest that is not SHA-256")),
        };
        let model = find("model").ok_or_else(|| {
            Error::unsupported(
                path,
                "lists no GGUF",
                "Use a tag that is neither for MLX nor for the cloud",
            )
        })?;
        Ok(Some(Self {
            model: blob(model)?,
            model_bytes: model.size,
            projector: find("projector").map(blob).transpose()?,
            parameters: find("params").map(blob).transpose()?,
            has_adapter: find("adapter").is_some(),
        }))
    }
}
