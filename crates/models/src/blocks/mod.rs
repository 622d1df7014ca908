//! The parts that families share. Each has a configuration, which the family reads once, and
//! loads one layer's tensors by it.

mod attention;
mod channel_delta;
mod compressed;
mod compressor;
mod decoder;
mod delta_rule;
mod depth;
mod draft;
mod engrams;
mod expert_tensors;
mod experts;
mod gated_delta;
mod indexer;
mod latent;
mod layer;
mod mlp;
mod ngrams;
mod pooled_indexer;
mod recurrence;
mod relative_attention;
mod rotary;
mod short_convolution;
mod sinkhorn;
mod streams;
mod token_classes;
mod token_routes;
mod yarn;

use spillway_ops::{MatrixId, VectorId};

pub use attention::{Attention, AttentionConfig, KEY_NORM, KEYS, VALUES};
pub use channel_delta::{ChannelDelta, ChannelDeltaConfig};
pub use compressed::{AttentionInputs, CompressedAttention, CompressedConfig, Compressor, Picker};
pub use compressor::{CompressedRows, Pooler};
pub use decoder::{Decoder, FINAL_NORM, Logits, MAXIMUM_LAYERS, Output, layer_count};
pub use depth::{DepthOutput, MessageGate, Place, Schedule};
pub use draft::DraftHead;
pub use engrams::{EngramBlock, load_engrams};
pub use expert_tensors::ExpertTensors;
pub use experts::{EXPERTS_PER_TOKEN, ExpertNames, Experts, ExpertsConfig, SharedExpert};
pub use gated_delta::{CONVOLUTION, DeltaConfig, GatedDelta};
pub use indexer::IndexerConfig;
pub use latent::{LatentAttention, LatentConfig};
pub use layer::{
    FEED_FORWARD_NORM, FeedForward, Layer, MIXER_NORM, Mixer, POST_MIXER_NORM, PreNorm,
};
pub use mlp::{MLP, Mlp, swiglu_limit};
pub use ngrams::{NgramBlock, Ngrams};
pub use pooled_indexer::{PooledIndexer, PooledIndexerConfig};
pub use relative_attention::{LogScale, RelativeAttention, RelativeConfig, RelativeState};
pub use rotary::{Rotary, refuse_scaling};
pub use short_convolution::{History, ShortConvolution};
pub use sinkhorn::{Merge, Merged, Sinkhorn, SinkhornConfig};
pub use streams::{Connection, StreamsConfig};
pub use token_routes::TokenRoutes;
pub use yarn::Yarn;

/// A resident matrix, and the width of its results.
#[derive(Clone, Copy, Debug)]
pub struct Projection {
    pub matrix: MatrixId,
    pub bias: Option<VectorId>,
    pub outputs: usize,
}
