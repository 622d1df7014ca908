//! Which operations can share a launch.

use super::{Fused, MOST_PRODUCTS};
use crate::Operation::{self, Add, Attend, Mix, Project, RmsNorm, Route, Swiglu};
use crate::{Attention, Convolution, Factor, GatedDelta, LatentAttention, Latents, Rows};

/// A fusion that a device may have. One with `most_tokens` is for operations of up to so many rows.
#[derive(Clone, Copy, Debug)]
pub enum Pattern {
    /// Up to [`MOST_PRODUCTS`] products of the same rows, and the norm that makes those rows.
    NormAndProducts,
    /// A lone product, and the addition of a multiple of it to other rows.
    ProductAndSum,
    /// The same with a gate.
    ProductAndGatedSum,
    /// A product moves ahead of a route to join the router's. A long chunk's route should go first,
    /// so that the host sorts the picks while the products run.
    ProductBeforeRoute { most_tokens: usize },
    /// A SwiGLU of the same tokens rides in a route's launch.
    RouteAndSwiglu,
    /// The shared expert's gated sum joins the routed experts' sum, and its last product theirs.
    SharedExpertInMix { most_tokens: usize },
    /// A layer's token mixer, for one token of each of several sequences.
    TokenMixerBatch { most_tokens: usize },
}

impl Pattern {
    /// Whether two neighbouring groups can become one.
    pub(super) fn joins(self, earlier: &[Operation], later: &[Operation]) -> bool {
        match (self, earlier, later) {
            (
                Self::NormAndProducts,
                [RmsNorm { out: input, .. }, ..] | [Project { x: input, .. }, ..],
                [product @ Project { x, .. }],
            ) => {
                input == x
                    && matches!(earlier.last(), Some(RmsNorm { .. } | Project { .. }))
                    && Fused(earlier).outputs().count() < MOST_PRODUCTS
                    && shares_only(earlier, *x, product)
            }
            (
                Self::ProductAndSum,
                [Project { out, .. }] | [RmsNorm { .. }, Project { out, .. }],
                [sum @ Add { y, factor: Factor::Scale(_), .. }],
            )
            | (
                Self::ProductAndGatedSum,
                [Project { out, .. }] | [RmsNorm { .. }, Project { out, .. }],
                [sum @ Add { y, factor: Factor::Gate(_), .. }],
            ) => out == y && shares_only(earlier, *y, sum),
            (Self::RouteAndSwiglu, [Route { logits, .. }], [swiglu @ Swiglu { gate, .. }]) => {
                logits.count == gate.count && shares_only(earlier, Rows::NONE, swiglu)
            }
            (
                Self::SharedExpertInMix { .. },
                [Add { x, factor: Factor::Gate(_), .. }],
                [Mix { residual, .. }],
            ) => x == residual,
            (
                Self::SharedExpertInMix { most_tokens },
                [Project { out, .. }],
                [Mix { x, .. }] | [Add { .. }, Mix { x, .. }],
            ) => out.count <= most_tokens && !out.overlaps(*x),
            (Self::TokenMixerBatch { most_tokens }, [first, ..], [next]) => {
                earlier.len() < most_tokens
                    && is_same_layer(first, next)
                    && continues_batch(earlier, next)
            }
            _ => false,
        }
    }

    /// Whether `next` may go before `passed`, if it can join the group that it meets there.
    pub(super) fn overtakes(self, passed: &Operation, next: &Operation) -> bool {
        let (Self::ProductBeforeRoute { most_tokens }, Route { logits, .. }, Project { out, .. }) =
            (self, passed, next)
        else {
            return false;
        };
        out.count <= most_tokens && !out.overlaps(*logits)
    }
}

/// Whether `next` writes nothing that `group` uses, and reads none of its results but `handed_on`.
fn shares_only(group: &[Operation], handed_on: Rows, next: &Operation) -> bool {
    group.iter().all(|earlier| {
        let others = next.reads().filter(|&rows| rows != handed_on);
        !overlap(next.writes(), earlier.operands()) && !overlap(others, earlier.writes())
    })
}

fn overlap(
    mut these: impl Iterator<Item = Rows>,
    those: impl Iterator<Item = Rows> + Clone,
) -> bool {
    these.any(|this| those.clone().any(|that| this.overlaps(that)))
}

/// Whether two token mixers differ only in their rows, sequences and positions.
fn is_same_layer(first: &Operation, next: &Operation) -> bool {
    match (first, next) {
        (Attend(_, first @ Attention { picked: None, .. }), Attend(_, next)) => {
            let Attention { queries, keys, values, angles, sequence, position, .. } = *first;
            let [ours, theirs] = [first, next].map(|it| it.biases.map(|biases| biases.profiles));
            let next = Attention { biases: first.biases, ..*next };
            ours == theirs
                && *first == Attention { queries, keys, values, angles, sequence, position, ..next }
        }
        (Operation::Convolve(_, first), Operation::Convolve(_, next)) => {
            let Convolution { input, own_weights, sequence, position, .. } = *first;
            *first == Convolution { input, own_weights, sequence, position, ..*next }
        }
        (
            Operation::AttendLatents(_, first @ LatentAttention { picked: None, .. }),
            Operation::AttendLatents(_, next),
        ) => {
            let LatentAttention { latents, queries, query_tails, .. } = *first;
            let Latents { rows, angles, sequence, position, .. } = latents;
            let latents = Latents { rows, angles, sequence, position, ..next.latents };
            *first == LatentAttention { latents, queries, query_tails, ..*next }
        }
        (Operation::GatedDelta(_, first), Operation::GatedDelta(_, next)) => {
            let GatedDelta { mixed, gate, alpha, beta, sequence, position, .. } = *first;
            *first == GatedDelta { mixed, gate, alpha, beta, sequence, position, ..*next }
        }
        _ => false,
    }
}

/// Whether `next` is a token of another sequence, in the rows that follow those of `batch`.
fn continues_batch(batch: &[Operation], next: &Operation) -> bool {
    let (count, first) = (batch.len() + 1, batch[0].operands());
    let all = first.clone().map(|rows| Rows { count, ..rows });
    let sequence = Fused(std::slice::from_ref(next)).places().next().map(|place| place.0);
    first.clone().all(|rows| rows.count == 1)
        && all.clone().map(|rows| rows.slice(count - 1..count)).eq(next.operands())
        && all.clone().enumerate().all(|(n, rows)| !all.clone().take(n).any(|it| it.overlaps(rows)))
        && Fused(batch).places().all(|place| Some(place.0) != sequence)
}
