//! What saved state belongs to: one model's files, under one back end's arithmetic.

use std::path::Path;

use blake3::{Hash, Hasher};
use spillway_formats::Extent;
use spillway_store::Files;

use crate::{Model, Result};

/// Hashing 20 GB would take longer than most prompts, so the files' version stands for their bytes.
/// Samples of some matrices are a second guard, against a file system whose times cannot be trusted.
const SAMPLES: usize = 64;
const SAMPLE_BYTES: usize = 4096;

/// Writing to a file changes it, and so does moving one, which looks the same afterwards.
pub fn identity(model: &Model, files: &Files, numerics: &str) -> Result<Hash> {
    let mut hasher = Hasher::new_derive_key("spillway checkpoint identity 2");
    let mut add =
        |bytes: &[u8]| _ = hasher.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
    add(env!("CARGO_PKG_VERSION").as_bytes());
    add(numerics.as_bytes());
    add(model.configuration().as_bytes());
    add(model.files().version().as_bytes());
    let manifest = model.network().manifest();
    // With and without its draft head, one model has two layouts.
    add(&manifest.states.iter().flat_map(|state| state.bytes(1).to_le_bytes()).collect::<Vec<_>>());
    let dense = manifest.matrices.iter().step_by(manifest.matrices.len().div_ceil(SAMPLES).max(1));
    let routed = manifest.mixtures.iter().take(SAMPLES).map(|mixture| &mixture.experts[0].down);
    for matrix in dense.chain(routed) {
        let extent = Extent { bytes: matrix.planes[0].bytes.min(SAMPLE_BYTES), ..matrix.planes[0] };
        let sample = &mut [0; SAMPLE_BYTES][..extent.bytes];
        files.read(extent, sample)?;
        add(sample);
    }
    Ok(hasher.finalize())
}

/// What the names of its files start with. All that a model has left, on any back end, can be found
/// from its path.
pub fn owner(model: &Model, identity: &Hash) -> u64 {
    let first_file = model.files().opened().next().and_then(|(path, _)| path);
    u64::from(model_mark(first_file)) << 32 | u64::from(first_word(identity))
}

pub fn model_of(owner: u64) -> u32 {
    (owner >> 32) as u32
}

/// The path is that of the first weight file, without symbolic links.
pub fn model_mark(path: Option<&Path>) -> u32 {
    first_word(&blake3::hash(path.map_or(&[], |path| path.as_os_str().as_encoded_bytes())))
}

fn first_word(hash: &Hash) -> u32 {
    u32::from_be_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer"))
}
