//! One token's picks and their weights.

use spillway_ops::{Groups, MOST_EXPERTS, MOST_GROUPS, MOST_PICKS, Router, Score};
use spillway_store::ExpertId;

use crate::weights::Dense;

/// Fills `picks` and `weights`, in router order. The experts' own scales are left to the sum.
pub fn pick(
    router: &Router,
    dense: &Dense,
    logits: &[f32],
    picks: &mut [ExpertId],
    weights: &mut [f32],
) {
    let total = if router.ranks_logits() {
        rank(logits, picks);
        let odds = |logit: f32| odds(logit, logits[usize::from(picks[0])]);
        for (weight, &expert) in weights.iter_mut().zip(&*picks) {
            *weight = odds(logits[usize::from(expert)]);
        }
        if router.normalize { weights.iter().sum() } else { logits.iter().copied().map(odds).sum() }
    } else {
        let [scores, priorities] = &mut [[0.0; MOST_EXPERTS]; 2];
        let (scores, priorities) = (&mut scores[..logits.len()], &mut priorities[..logits.len()]);
        score(router.score, logits, scores);
        priorities.copy_from_slice(scores);
        if let Some(bias) = router.selection_bias {
            priorities.iter_mut().zip(dense.vector(bias)).for_each(|(x, bias)| *x += bias);
        }
        if let Some(groups) = router.groups {
            keep_groups(groups, priorities);
        }
        rank(priorities, picks);
        for (weight, &expert) in weights.iter_mut().zip(&*picks) {
            *weight = scores[usize::from(expert)];
        }
        if router.normalize { weights.iter().sum::<f32>() + Router::EPSILON } else { 1.0 }
    };
    weights.iter_mut().for_each(|weight| *weight = *weight / total * router.scale);
}

fn odds(logit: f32, top: f32) -> f32 {
    if logit.is_nan() { 0.0 } else { (logit - top).exp() }
}

fn score(score: Score, logits: &[f32], scores: &mut [f32]) {
    let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    for (out, logit) in scores.iter_mut().zip(logits) {
        let logit = logit.max(f32::NEG_INFINITY);
        *out = match score {
            Score::Softmax => odds(logit, top),
            Score::Sigmoid => 1.0 / (1.0 + (-logit).exp()),
            Score::SqrtSoftplus => (logit.max(0.0) + (-logit.abs()).exp().ln_1p()).sqrt(),
        };
    }
    if score == Score::Softmax {
        let total: f32 = scores.iter().sum();
        scores.iter_mut().for_each(|score| *score /= total);
    }
}

/// Gives the experts of the other groups the lowest priority.
fn keep_groups(groups: Groups, priorities: &mut [f32]) {
    let (size, mut sums) = (priorities.len() / groups.count, [0.0; MOST_GROUPS]);
    for (sum, group) in sums.iter_mut().zip(priorities.chunks(size)) {
        let best = &mut [0; 2][..groups.summed];
        rank(group, best);
        *sum = best.iter().map(|&expert| group[usize::from(expert)]).sum();
    }
    let order = &mut [0; MOST_GROUPS][..groups.count];
    rank(&sums[..groups.count], order);
    for &group in &order[groups.kept..] {
        priorities[usize::from(group) * size..][..size].fill(f32::NEG_INFINITY);
    }
}

/// Fills `order` with the indices of the highest `values`, from the highest down.
fn rank(values: &[f32], order: &mut [ExpertId]) {
    const { assert!(MOST_PICKS <= MOST_GROUPS) };
    let mut best = [0.0; MOST_GROUPS];
    let mut held = 0;
    for (index, &value) in values.iter().enumerate() {
        let value = if value.is_nan() { f32::NEG_INFINITY } else { value };
        if held == order.len() && value <= best[held - 1] {
            continue;
        }
        held = order.len().min(held + 1);
        let mut rank = held - 1;
        while rank > 0 && value > best[rank - 1] {
            (best[rank], order[rank]) = (best[rank - 1], order[rank - 1]);
            rank -= 1;
        }
        (best[rank], order[rank]) = (value, index as ExpertId);
    }
}
