//! How much of a file of weights is its header, for a caller that has only the file's start.

use std::ops::Range;
use std::path::Path;

use crate::{gguf, safetensors};

#[derive(Debug, Default)]
pub struct Reach {
    /// Where the header ends, or where it was found to be damaged. If zeros stand in for some of
    /// these bytes, the real header may go further.
    pub bytes: u64,
    /// From a GGUF's list of tokens to its merges, which is nearly all of its header.
    pub vocabulary: Option<Range<u64>>,
}

impl Reach {
    /// It is empty for what is no GGUF or safetensors file. Opening that gives the reason.
    pub fn of(path: &Path) -> Self {
        let is_gguf = path.extension().is_some_and(|extension| extension == "gguf");
        if is_gguf { gguf::reach(path) } else { safetensors::reach(path) }.unwrap_or_default()
    }
}
