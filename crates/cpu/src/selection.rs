//! The choice of the positions that sparse attention sees, with a task for each token.

use std::ops::Range;

use spillway_ops::{Rotation, Selection};

use crate::attention::rotate;
use crate::grid::Grid;
use crate::highest::{Highest, write_all};
use crate::kernels::attention::SPAN;
use crate::kernels::elementwise::scale;
use crate::kernels::selection::{add_halves, score, to_halves};
use crate::kernels::simd::Isa;
use crate::pool::Pool;
use crate::weights::Dense;

const MOST_WIDTH: usize = 256;

/// Where one layer's keys lie among the spans of the key/value cache, in 16-bit words.
#[derive(Clone, Copy)]
pub struct Index {
    pub width: usize,
    /// From the start of the cache to this layer, and from span to span.
    pub offset: usize,
    pub stride: usize,
}

impl Index {
    pub fn words(&self, position: usize) -> Range<usize> {
        let start = self.offset + position / SPAN * self.stride + position % SPAN * self.width;
        start..start + self.width
    }

    pub fn select<S: Isa>(
        &self,
        (isa, pool, dense): (S, &mut Pool, &Dense),
        operation: &Selection,
        cache: &mut [u16],
        [out, queries, keys, angles, group_angles]: [&mut [f32]; 5],
    ) {
        let Selection { position, group_positions, query_norm, key_norm, .. } = *operation;
        let (tokens, angle_floats) = (operation.keys.count, operation.angles.width);
        for (token, key) in keys.chunks_exact(self.width).enumerate() {
            let end = position + token + 1;
            to_halves(isa, &mut cache[self.words(end - 1)], key);
            if end.is_multiple_of(group_positions) {
                let key = &mut [0.0; MOST_WIDTH][..self.width];
                (end - group_positions..end)
                    .for_each(|at| add_halves(isa, key, &cache[self.words(at)]));
                scale(key, (group_positions as f32).recip());
                dense.normalize(isa, key, key_norm);
                rotate(
                    key,
                    &group_angles[token * angle_floats..][..angle_floats],
                    Rotation::Halves,
                );
                to_halves(isa, &mut cache[self.words(end - 1)], key);
            }
        }
        let query_floats = operation.queries.width;
        for (row, angles) in
            queries.chunks_exact_mut(query_floats).zip(angles.chunks_exact(angle_floats))
        {
            for query in row.chunks_exact_mut(self.width) {
                dense.normalize(isa, query, query_norm);
                rotate(query, angles, Rotation::Halves);
            }
        }
        let picks = out.len() / tokens;
        pool.for_each_row(Grid::new(out, picks), position + tokens, |token, out| {
            let queries = &queries[token * query_floats..][..query_floats];
            let key = |group: usize| &cache[self.words((group + 1) * group_positions - 1)];
            pick_highest(out, (position + token + 1) / group_positions, |group| {
                score(isa, queries, key(group))
            });
        });
    }
}

fn pick_highest(out: &mut [f32], groups: usize, score: impl Fn(usize) -> f32) {
    if groups <= out.len() {
        return write_all(out, 0..groups);
    }
    let mut highest = Highest::new(out.len());
    (0..groups).for_each(|group| highest.add(group, score(group)));
    highest.write(out);
}
