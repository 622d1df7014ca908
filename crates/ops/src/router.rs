//! How a token's logits become its picks and their weights.

use crate::VectorId;

/// The most [`Groups`]. Published models have up to eight.
pub const MOST_GROUPS: usize = 64;

/// ```text
/// priority = score(logits) + selection_bias
/// picks    = the experts of the highest priority in the kept groups
/// weight   = score / (Σ the picks' scores, if normalized) * scale * expert_scale
/// ```
///
/// Router order is by falling priority. In a tie the lower expert, or group, comes first. A logit or
/// a priority that is NaN counts as minus infinity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Router {
    pub score: Score,
    /// One float for each expert. It changes the picks, but not their weights.
    pub selection_bias: Option<VectorId>,
    pub groups: Option<Groups>,
    pub normalize: bool,
    pub scale: f32,
    /// One float for each expert.
    pub expert_scales: Option<VectorId>,
}

impl Router {
    /// Added to the sum of the picks' scores, which may all be zero. It is transformers' constant.
    pub const EPSILON: f32 = 1e-20;

    pub const fn softmax(normalize: bool) -> Self {
        Self {
            score: Score::Softmax,
            selection_bias: None,
            groups: None,
            normalize,
            scale: 1.0,
            expert_scales: None,
        }
    }

    /// Whether the logits serve as the priorities. They have the order of their softmax, which then
    /// only the picks need.
    pub fn ranks_logits(&self) -> bool {
        self.score == Score::Softmax && self.selection_bias.is_none() && self.groups.is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Score {
    /// Over all the experts.
    Softmax,
    Sigmoid,
    /// `sqrt(ln(1 + exp(logit)))`.
    SqrtSoftplus,
}

/// Equal runs of experts, of which only the best may be picked from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Groups {
    pub count: usize,
    /// Together they have at least as many experts as a token picks.
    pub kept: usize,
    /// A group is ranked by the sum of its highest priorities: so many of them, either 1 or 2.
    pub summed: usize,
}
