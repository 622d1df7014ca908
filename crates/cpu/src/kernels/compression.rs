//! Pooling a group's rows, and scoring stored ones. Every row is a run of whole vectors.

use spillway_ops::Picking;

use super::elementwise::exp;
use super::simd::{Isa, Lanes, MOST_LANES};

/// The rows that share one reading of the queries. Their sums fill half of AVX2's registers.
pub const SCORED_ROWS: usize = 8;

/// `out = Σ softmax(gates + bias) * values`, column by column. `token` gives those three for each
/// of `tokens`, and the bias may be empty.
pub fn pool<'a, S: Isa>(
    isa: S,
    out: &mut [f32],
    tokens: usize,
    token: impl Fn(usize) -> [&'a [f32]; 3],
) {
    #[inline(always)]
    unsafe fn load<L: Lanes>(floats: &[f32], at: usize) -> L::F {
        L::load(floats[at..][..L::COUNT].as_ptr())
    }
    #[inline(always)]
    unsafe fn logits<L: Lanes>([_, gates, bias]: [&[f32]; 3], at: usize) -> L::F {
        let gates = load::<L>(gates, at);
        if bias.is_empty() { gates } else { L::add(gates, load::<L>(bias, at)) }
    }
    #[inline(always)]
    unsafe fn columns<'a, L: Lanes>(
        out: &mut [f32],
        tokens: usize,
        token: impl Fn(usize) -> [&'a [f32]; 3],
    ) {
        for (vector, out) in out.chunks_exact_mut(L::COUNT).enumerate() {
            let (at, mut top) = (vector * L::COUNT, L::splat(f32::MIN));
            for index in 0..tokens {
                top = L::max(top, logits::<L>(token(index), at));
            }
            let (mut sum, mut total) = (L::splat(0.0), L::splat(0.0));
            for index in 0..tokens {
                let rows = token(index);
                let weight = exp::<L>(L::sub(logits::<L>(rows, at), top));
                (sum, total) = (L::fma(weight, load::<L>(rows[0], at), sum), L::add(total, weight));
            }
            L::store(out.as_mut_ptr(), L::div(sum, total));
        }
    }
    isa.enter(
        #[inline(always)]
        // SAFETY: `isa` vouches for the instructions, and every load's bounds are checked.
        || unsafe { columns::<S::Wide>(out, tokens, token) },
    );
}

/// One token's queries with a head in each lane, `[vector of heads][element][lane]`, so that only a
/// row's last sum crosses the lanes. Heads that fill up a vector are zeros.
#[repr(align(64))]
pub struct Scorer {
    queries: [f32; Picking::MOST_HEADS * Picking::MOST_WIDTH],
    weights: [f32; Picking::MOST_HEADS.next_multiple_of(MOST_LANES)],
    heads: usize,
    width: usize,
}

impl Scorer {
    pub fn new<S: Isa>(queries: &[f32], weights: &[f32]) -> Self {
        let (heads, width, lanes) = (weights.len(), queries.len() / weights.len(), S::Wide::COUNT);
        let mut scorer = Self { queries: [0.0; _], weights: [0.0; _], heads, width };
        scorer.weights[..heads].copy_from_slice(weights);
        for (head, query) in queries.chunks_exact(width).enumerate() {
            let start = head / lanes * width * lanes + head % lanes;
            let places = scorer.queries[start..].iter_mut().step_by(lanes);
            places.zip(query).for_each(|(place, &x)| *place = x);
        }
        scorer
    }

    /// `Σ weight * max(0, query · row)` over the heads, for each of these rows of `f16`.
    pub fn score<S: Isa>(&self, isa: S, rows: [&[u16]; SCORED_ROWS]) -> [f32; SCORED_ROWS] {
        assert!(
            rows.iter().all(|row| row.len() == self.width) && self.width <= Picking::MOST_WIDTH
        );
        isa.enter(
            #[inline(always)]
            // SAFETY: `isa` vouches for the instructions. The rows have the width, and `new` has
            // put as many vectors of queries within their array.
            || unsafe { self.sums::<S::Wide>(rows) },
        )
    }

    #[inline(always)]
    unsafe fn sums<L: Lanes>(&self, rows: [&[u16]; SCORED_ROWS]) -> [f32; SCORED_ROWS] {
        let mut floats = [[0.0; Picking::MOST_WIDTH]; SCORED_ROWS];
        for row in 0..SCORED_ROWS {
            for vector in 0..self.width / L::COUNT {
                let at = vector * L::COUNT;
                L::store(floats[row].as_mut_ptr().add(at), L::load_f16(rows[row].as_ptr().add(at)));
            }
        }
        let (zero, mut scores) = (L::splat(0.0), [0.0; SCORED_ROWS]);
        let mut totals = [zero; SCORED_ROWS];
        for vector in 0..self.heads.div_ceil(L::COUNT) {
            let queries = self.queries.as_ptr().add(vector * self.width * L::COUNT);
            let mut dots = [zero; SCORED_ROWS];
            for at in 0..self.width {
                let queries = L::load(queries.add(at * L::COUNT));
                for row in 0..SCORED_ROWS {
                    dots[row] = L::fma(queries, L::splat(floats[row][at]), dots[row]);
                }
            }
            let weights = L::load(self.weights.as_ptr().add(vector * L::COUNT));
            for row in 0..SCORED_ROWS {
                totals[row] = L::fma(weights, L::max(zero, dots[row]), totals[row]);
            }
        }
        for row in 0..SCORED_ROWS {
            scores[row] = L::sum(totals[row]);
        }
        scores
    }
}
