//! The arithmetic of a forward pass, as data.

use crate::{
    Attention, Convolution, GatedDelta, LatentAttention, Latents, MatrixId, MixtureId, Norm,
    Picking, Pooling, Rows, Rowwise, Selection,
};

/// One step of a pass. The `Rows` of an operation never overlap each other.
///
/// A token's result must not depend on the thread count, on the [`crate::Shares`], on what is
/// cached, or on how many other tokens are in the operation, be it one or thousands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    /// Begins a pass of so many tokens through the layers, and abandons one that has not ended.
    /// Experts are used only within a pass, for all its tokens, and in the order of
    /// [`crate::Manifest::order`].
    BeginPass { tokens: usize },
    /// Follows the last layer, and does not wait for the device. The output head may come after it.
    EndPass,
    /// `out = norm(x)`.
    RmsNorm { out: Rows, x: Rows, norm: Norm },
    /// `out = x · matrixᵀ`, with as many of its first rows as `out` is wide.
    Project { out: Rows, x: Rows, matrix: MatrixId },
    /// The same for a [`crate::Grouped`] matrix. Rows of `x` and of `out` have a part for each group,
    /// which meets only that group's rows.
    ProjectGroups { out: Rows, x: Rows, matrix: MatrixId },
    /// `out = x · weightsᵀ`, in `f32`. The width of both is a multiple of 32, and they start at a
    /// multiple of 16 floats. Their rows, and those of [`Self::Rowwise`], may exceed
    /// [`crate::Shares::tokens`].
    Product { out: Rows, x: Rows, weights: Rows },
    /// `x += factor * y`.
    Add { x: Rows, y: Rows, factor: Factor },
    /// `gate = silu(gate) * up`.
    Swiglu { gate: Rows, up: Rows },
    /// Changes the rows, each by itself.
    Rowwise(Rows, Rowwise),
    /// Puts the groups of positions that each token attends to in the rows.
    Select(Rows, Selection),
    /// Puts the row of the group that each token ends in the rows.
    Pool(Rows, Pooling),
    /// Puts the stored rows that each token attends to in the rows.
    Pick(Rows, Picking),
    /// Puts attention's result in the rows.
    Attend(Rows, Attention),
    /// Stores latents that any later attention may see.
    Remember(Latents),
    /// Puts the result of attention to latents in the rows.
    AttendLatents(Rows, LatentAttention),
    /// Puts the delta rule's result in the rows.
    GatedDelta(Rows, GatedDelta),
    /// Puts a convolution's result in the rows.
    Convolve(Rows, Convolution),
    /// Says that `mixture` is routed next, by `router` after any `norm`, from rows much like `x`. A
    /// back end may start reading the experts that it expects. This changes no result. With a norm,
    /// `x` must be the residual stream, since the next layer is predicted from what it later holds.
    Prefetch { mixture: MixtureId, x: Rows, norm: Option<Norm>, router: MatrixId },
    /// Picks each token's experts from its `logits`, by the mixture's [`crate::Router`]. The work
    /// between this and [`Self::Mix`] overlaps with the reads of the missing experts.
    Route { mixture: MixtureId, logits: Rows },
    /// `residual += scale * Σ weight * expert(x)` over the experts that [`Self::Route`] last picked.
    /// The sum runs in router order, so it does not depend on which read finished first.
    Mix { residual: Rows, x: Rows, scale: f32 },
}

/// What multiplies rows as they are added to others.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Factor {
    Scale(f32),
    /// The sigmoid of one float for each row.
    Gate(Rows),
}

impl Operation {
    /// The rows that it may change. It may read them first.
    pub fn writes(&self) -> impl Iterator<Item = Rows> + Clone + use<> {
        match *self {
            Self::BeginPass { .. } | Self::EndPass | Self::Prefetch { .. } | Self::Route { .. } => {
                list([])
            }
            Self::Remember(_) => list([]),
            Self::ProjectGroups { out, .. } | Self::AttendLatents(out, _) => list([out]),
            Self::RmsNorm { out, .. }
            | Self::Project { out, .. }
            | Self::Product { out, .. }
            | Self::Add { x: out, .. }
            | Self::Swiglu { gate: out, .. }
            | Self::Rowwise(out, _)
            | Self::Pool(out, _)
            | Self::Pick(out, _)
            | Self::GatedDelta(out, _)
            | Self::Convolve(out, _)
            | Self::Mix { residual: out, .. } => list([out]),
            Self::Select(out, Selection { queries, keys, .. }) => list([out, queries, keys]),
            Self::Attend(out, Attention { queries, keys, values, .. }) => {
                list([out, queries, keys, values])
            }
        }
    }

    /// The rows that it only reads.
    pub fn reads(&self) -> impl Iterator<Item = Rows> + Clone + use<> {
        match *self {
            Self::BeginPass { .. } | Self::EndPass => list([]),
            Self::RmsNorm { x, .. }
            | Self::Project { x, .. }
            | Self::Add { y: x, factor: Factor::Scale(_), .. }
            | Self::Swiglu { up: x, .. }
            | Self::Prefetch { x, .. }
            | Self::Route { logits: x, .. }
            | Self::Mix { x, .. } => list([x]),
            Self::ProjectGroups { x, .. } => list([x]),
            Self::Remember(Latents { rows, angles, .. }) => list([rows, angles]),
            Self::AttendLatents(
                _,
                LatentAttention { latents, queries, query_tails, picked, .. },
            ) => {
                let groups = picked.map_or(Rows::NONE, |picked| picked.groups);
                list([latents.rows, latents.angles, queries, query_tails, groups])
            }
            Self::Product { x, weights, .. } => list([x, weights]),
            Self::Add { y, factor: Factor::Gate(gate), .. } => list([y, gate]),
            Self::Rowwise(_, rowwise) => list(rowwise.inputs().map(|it| it.unwrap_or(Rows::NONE))),
            Self::Select(_, Selection { angles, group_angles, .. }) => list([angles, group_angles]),
            Self::Pool(_, Pooling { values, gates, .. }) => list([values, gates]),
            Self::Pick(_, Picking { queries, weights, blocks, .. }) => {
                list([queries, weights, blocks.picked()])
            }
            Self::Attend(_, Attention { angles, picked, biases, .. }) => {
                let [weights, sinks] = biases.map_or([Rows::NONE; 2], |it| [it.weights, it.sinks]);
                list([angles, picked.map_or(Rows::NONE, |picked| picked.groups), weights, sinks])
            }
            Self::Convolve(_, Convolution { input, own_weights, .. }) => list([input, own_weights]),
            Self::GatedDelta(_, GatedDelta { mixed, gate, alpha, beta, .. }) => {
                list([mixed, gate, alpha, beta])
            }
        }
    }

    /// [`Self::writes`], and then [`Self::reads`].
    pub fn operands(&self) -> impl Iterator<Item = Rows> + Clone + use<> {
        self.writes().chain(self.reads())
    }

    /// Whether the host takes part in it. Any other operation is only queued, unless a loop goes round.
    pub fn involves_host(&self) -> bool {
        matches!(self, Self::BeginPass { .. } | Self::EndPass | Self::Mix { .. })
    }
}

/// The most rows that an operation writes, or that it only reads.
const MOST_LISTED: usize = 5;

/// Leaves out [`Rows::NONE`], and has one type for lists of any length.
fn list<const N: usize>(rows: [Rows; N]) -> std::iter::Flatten<Listed> {
    const { assert!(N <= MOST_LISTED) };
    let present = |index| rows.get(index).copied().filter(|&rows| rows != Rows::NONE);
    std::array::from_fn(present).into_iter().flatten()
}

type Listed = std::array::IntoIter<Option<Rows>, MOST_LISTED>;
