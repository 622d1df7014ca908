//! What a model's files hold, in sum.

use std::collections::HashMap;
use std::time::SystemTime;

use spillway_formats::{Catalog, Source};

/// What a model's files hold, in sum.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Weights {
    /// `gguf` or `safetensors`.
    pub format: &'static str,
    /// The number of weights, without those of a vision tower.
    pub parameters: u64,
    /// The encoding that most of them have, such as `Q4_K`.
    pub encoding: String,
    /// The size of the files.
    pub file_bytes: u64,
    /// When the last of those was written.
    pub modified: Option<SystemTime>,
}

impl Weights {
    pub(crate) fn of(catalog: &Catalog, network: &spillway_models::Model) -> Self {
        let (manifest, embedding) = (network.manifest(), network.embedding());
        let experts = manifest.mixtures.iter().flat_map(|mixture| &mixture.experts);
        let is_tied = manifest.matrices.iter().any(|head| head.planes == embedding.planes);
        let matrices = experts
            .flat_map(|expert| [expert.gate, expert.up, expert.down])
            .chain(manifest.matrices.iter().copied())
            .chain(manifest.vectors.iter().flat_map(|vector| vector.sources.iter().copied()))
            .chain((!is_tied).then_some(embedding))
            .chain(network.ngrams().into_iter().flat_map(|ngrams| ngrams.shards.iter().copied()));
        let mut counts = HashMap::<_, u64>::new();
        for matrix in matrices {
            *counts.entry(matrix.encoding).or_default() += (matrix.rows * matrix.columns) as u64;
        }
        let commonest = counts.iter().map(|(encoding, count)| (count, encoding.to_string())).max();
        Self {
            format: match catalog.source() {
                Source::Gguf(_) => "gguf",
                Source::Folder(_) => "safetensors",
            },
            parameters: counts.values().sum(),
            encoding: commonest.map(|(_, name)| name).unwrap_or_default(),
            file_bytes: catalog.stamps().iter().map(|stamp| stamp.bytes).sum(),
            modified: catalog.stamps().iter().filter_map(|stamp| stamp.modified).max(),
        }
    }
}
