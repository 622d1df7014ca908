//! Groups of positions as one row each: pooling them, and picking among them.

use std::ops::Range;

use spillway_ops::{Blocks, Picking, Pooling, batches};

use crate::grid::Grid;
use crate::highest::{Highest, write_all};
use crate::kernels::compression::{self as kernels, SCORED_ROWS, Scorer};
use crate::kernels::simd::Isa;
use crate::latent::LatentCache;
use crate::pool::Pool;

/// The candidates whose scores lie on the stack at a time, and those of one task among them.
const SLAB: usize = 4096;
const TASK: usize = 64;

/// `bias` may be empty.
pub fn pool<S: Isa>(
    (isa, pool): (S, &mut Pool),
    operation: &Pooling,
    (bias, ring): (&[f32], &mut [f32]),
    [out, values, gates]: [&mut [f32]; 3],
) {
    let Pooling { position, group_positions, .. } = *operation;
    let (tokens, inputs) = (operation.values.count, operation.values.width);
    let (width, ring_rows) = (out.len() / tokens, ring.len() / (2 * inputs));
    pool.for_each_row(Grid::new(out, width), 4 * inputs, |token, out| {
        let end = position + token + 1;
        if !end.is_multiple_of(group_positions) {
            return out.fill(0.0);
        }
        let start = end.saturating_sub(group_positions * inputs / width);
        kernels::pool(isa, out, end - start, |index| {
            let at = start + index;
            let column = if at < end - group_positions { 0 } else { inputs - width };
            let (values, gates) = match at.checked_sub(position) {
                Some(token) => (&values[token * inputs..], &gates[token * inputs..]),
                None => ring[at % ring_rows * 2 * inputs..].split_at(inputs),
            };
            let bias = bias.get(at % group_positions * inputs + column..).unwrap_or_default();
            [&values[column..], &gates[column..], bias]
        });
    });
    for token in tokens.saturating_sub(ring_rows)..tokens {
        let row = &mut ring[(position + token) % ring_rows * 2 * inputs..];
        row[..inputs].copy_from_slice(&values[token * inputs..][..inputs]);
        row[inputs..2 * inputs].copy_from_slice(&gates[token * inputs..][..inputs]);
    }
}

/// A prompt has a task for each token, and a few tokens share out their candidates.
pub fn pick<S: Isa>(
    (isa, pool): (S, &mut Pool),
    operation: &Picking,
    (stored, cache): (LatentCache, &[u16]),
    [out, queries, weights, picked]: [&mut [f32]; 4],
) {
    let (tokens, blocks) = (operation.queries.count, operation.blocks);
    let choice = |token: usize| {
        let [queries, weights, picked] = [&*queries, &*weights, &*picked]
            .map(|all| &all[token * (all.len() / tokens)..][..all.len() / tokens]);
        let visible = stored.rows.visible(operation.position + token);
        Choice { isa, stored, cache, blocks, visible, queries, weights, picked }
    };
    let picks = out.len() / tokens;
    if tokens >= 2 * pool.threads() {
        let work = operation.queries.width * stored.rows.visible(operation.position + tokens);
        return pool.for_each_row(Grid::new(out, picks), work, |token, out| {
            choice(token).make(out, None);
        });
    }
    for (token, out) in out.chunks_exact_mut(picks).enumerate() {
        choice(token).make(out, Some(pool));
    }
}

/// What one token picks from.
struct Choice<'a, S> {
    isa: S,
    stored: LatentCache,
    cache: &'a [u16],
    blocks: Blocks,
    visible: usize,
    queries: &'a [f32],
    weights: &'a [f32],
    picked: &'a [f32],
}

impl<S: Isa> Choice<'_, S> {
    /// What a candidate is called in the result.
    fn number(&self, candidate: usize) -> usize {
        let Blocks::Within { groups, .. } = self.blocks else { return candidate };
        self.picked[candidate / groups] as usize * groups + candidate % groups
    }

    fn make(&self, out: &mut [f32], mut pool: Option<&mut Pool>) {
        let candidates = self.blocks.candidates(self.visible);
        if candidates <= out.len() {
            return write_all(out, (0..candidates).map(|candidate| self.number(candidate)));
        }
        let scorer = Scorer::new::<S>(self.queries, self.weights);
        let (mut highest, mut scores) = (Highest::new(out.len()), [0.0; SLAB]);
        for slab in batches(candidates, SLAB) {
            let score = |task: usize, scores: &mut [f32]| {
                let first = slab.start + task * TASK;
                self.score(&scorer, first..slab.end.min(first + TASK), scores);
            };
            let tasks = &mut scores[..slab.len().next_multiple_of(TASK)];
            match &mut pool {
                Some(pool) => {
                    pool.for_each_row(Grid::new(tasks, TASK), TASK * self.queries.len(), score)
                }
                None => tasks.chunks_mut(TASK).enumerate().for_each(|(task, it)| score(task, it)),
            }
            if matches!(self.blocks, Blocks::Pick { .. }) && slab.end == candidates {
                scores[slab.len() - 1] = f32::INFINITY;
            }
            slab.zip(&scores).for_each(|(at, &score)| highest.add(self.number(at), score));
        }
        highest.write(out);
    }

    fn score(&self, scorer: &Scorer, candidates: Range<usize>, scores: &mut [f32]) {
        let [groups, _] = self.blocks.sizes();
        scores.fill(f32::MIN);
        for (first, scores) in
            candidates.clone().step_by(SCORED_ROWS).zip(scores.chunks_mut(SCORED_ROWS))
        {
            for within in 0..groups {
                // Past the end, the last row is scored again.
                let rows = std::array::from_fn(|row| {
                    let group =
                        self.number((first + row).min(candidates.end - 1)) * groups + within;
                    &self.cache[self.stored.words(group.min(self.visible - 1))]
                });
                let scored = scorer.score(self.isa, rows);
                scores.iter_mut().zip(scored).for_each(|(best, score)| *best = best.max(score));
            }
        }
    }
}
