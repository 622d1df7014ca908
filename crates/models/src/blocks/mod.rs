//! The parts that families share. Each has a configuration, which the family reads once, and
//! loads one layer's tensors by it.

mod attention;
mod decoder;
mod experts;
mod gated_delta;
mod rotary;

use spillway_ops::MatrixId;

pub use attention::AttentionConfig;
pub use decoder::{Decoder, EXPERTS_NORM, Layer, Mixer, layer_count};
pub use experts::{ExpertsConfig, SharedExpert};
pub use gated_delta::{CONVOLUTION, GatedDelta, delta_heads};
pub use rotary::Rotary;

/// A resident matrix, and the width of its results.
#[derive(Clone, Copy, Debug)]
pub struct Projection {
    pub matrix: MatrixId,
    pub outputs: usize,
}
