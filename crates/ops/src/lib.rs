//! The operations that models are made of and back ends implement.
//!
//! A model describes its weights and state in a [`Manifest`]. A [`Device`] says what that would
//! cost, and loads it as a [`Backend`], to which the model then gives [`Operation`]s on handles.
//! So a model names no back end, and a back end names no model.

mod backend;
mod compression;
mod device;
mod error;
mod fusion;
mod grouped;
mod grouping;
mod latent;
mod layers;
mod manifest;
mod operation;
mod prefetch;
mod router;
mod rows;
mod rowwise;
pub mod shortlist;
mod state;

pub use backend::{Backend, Operations};
pub use compression::{Blocks, Picking, Pooling};
pub use device::{Costs, CpuShare, Device, KeyValueBits, MOST_SEQUENCES, SequenceId, Shares};
pub use error::{DeviceError, Error, Remedy, Result};
pub use fusion::{Fused, Fuser, MOST_PRODUCTS, Pattern, Products, SharedExpert};
pub use grouped::{Gathered, Grouped, MOST_MATRIX_GROUPS};
pub use grouping::Grouping;
pub use latent::{
    LatentAttention, LatentRows, Latents, MOST_LATENT_HEADS, MOST_LATENT_VALUES, MOST_LATENT_WIDTH,
};
pub use layers::{
    Attention, Biases, Convolution, DeltaHeads, Ending, GatedDelta, HeadPairing,
    MOST_TENTATIVE_CALL, Norm, Picked, Rotation, Selection,
};
pub use manifest::{
    Expert, ExpertBiases, Gating, Loop, MOST_EXPERTS, MOST_PICKS, Manifest, MatrixId, Mixture,
    MixtureId, MixtureShape, StateId, Transform, Vector, VectorId,
};
pub use operation::{Factor, Operation};
pub use prefetch::PrefetchTrial;
pub use router::{Groups, MOST_GROUPS, Router, Score};
pub use rows::{Rows, batches};
pub use rowwise::{Activation, MIXED_STREAMS, MOST_ATTENDED_STREAMS, Rowwise, STREAM_WEIGHTS};
pub use state::{State, Window};
