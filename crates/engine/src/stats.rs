//! What a call cost.

/// What one call cost.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// `cpu`, `gpu` or `cuda`.
    pub backend: &'static str,
    /// All the prompt's tokens.
    pub prompt_tokens: usize,
    /// Those of them that did not have to be read again. A chunk that an earlier call had begun
    /// counts by the share of its layers that were done.
    pub cached_tokens: usize,
    /// The position of the first token at which the prompt differed from the closest saved
    /// conversation. `None` if it only repeated or extended one, or if nothing was saved.
    pub first_difference: Option<usize>,
    /// The answer's tokens.
    pub generated_tokens: usize,
    /// The time that reading the dense weights took, once for the session.
    pub load_seconds: f64,
    /// Prompt tokens read, over the time until the first logits.
    pub prefill_tokens_per_second: f64,
    /// Tokens decoded, over the time after the first logits.
    pub decode_tokens_per_second: f64,
    /// Experts that decoding found in the cache.
    pub expert_hits: u64,
    /// Experts that decoding had to read.
    pub expert_misses: u64,
    /// Bytes read from the model's files, in prefill and decode.
    pub disk_bytes_read: u64,
    /// The part of them that was read in decode.
    pub decode_disk_bytes_read: u64,
    /// Tokens that were guessed, from the context or by the draft head.
    pub drafted_tokens: u64,
    /// Those of them that the answer then drew.
    pub accepted_drafts: u64,
    /// The time that guessing them took.
    pub draft_seconds: f64,
    /// The most memory that the process has had resident.
    pub peak_memory_bytes: u64,
}
