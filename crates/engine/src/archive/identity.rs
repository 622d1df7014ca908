//! What saved state belongs to: one model's files, under one back end's arithmetic.

use std::fs;
use std::time::UNIX_EPOCH;

use blake3::{Hash, Hasher};
use spillway_formats::Extent;
use spillway_store::Files;

use crate::{Model, Result};

/// Hashing 20 GB would take longer than most prompts, so some matrices stand for the rest.
const SAMPLES: usize = 64;
const SAMPLE_BYTES: usize = 4096;

/// It does not depend on where the files are. Writing to one changes it, through the time.
pub fn identity(model: &Model, files: &Files, numerics: &str) -> Result<Hash> {
    let mut hasher = Hasher::new_derive_key("spillway checkpoint identity 1");
    let mut add =
        |bytes: &[u8]| _ = hasher.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
    add(numerics.as_bytes());
    add(model.configuration().as_bytes());
    for facts in model.files().iter().filter_map(|path| fs::metadata(path).ok()) {
        let changed = facts.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        add(&facts.len().to_le_bytes());
        add(&changed.unwrap_or_default().as_nanos().to_le_bytes());
    }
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
