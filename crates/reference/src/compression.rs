//! Groups of positions as one row each, one token at a time.

use spillway_ops::{Blocks, Picking, Pooling, Rows, State};

use crate::backend::Scalar;
use crate::math;

impl Scalar {
    pub(crate) fn pool(&mut self, out: Rows, pooling: &Pooling) {
        let Pooling { values, gates, bias, group_positions, state, sequence, position } = *pooling;
        let State::History { rows, width } = self.manifest.states[state.0] else {
            panic!("pooling needs a ring");
        };
        let pooled_positions = group_positions * values.width / out.width;
        assert_eq!(self.manifest.states[state.0], Pooling::ring(values.width, pooled_positions));
        for token in 0..out.count {
            let (end, entry) =
                (position + token + 1, [self.row(values, token), self.row(gates, token)].concat());
            let ring = &mut self.states[sequence.0][state.0];
            ring[(end - 1) % rows * width..][..width].copy_from_slice(&entry);
            let pooled = |column: usize| {
                let (mut logits, mut taken) = (Vec::new(), Vec::new());
                for at in end.saturating_sub(pooled_positions)..end {
                    let is_own = at >= end - group_positions;
                    let column = if is_own { values.width - out.width + column } else { column };
                    let place = at % group_positions * values.width + column;
                    let bias = bias.map_or(0.0, |bias| self.vectors[bias.0][place]);
                    logits.push(f64::from(ring[at % rows * width + values.width + column] + bias));
                    taken.push(f64::from(ring[at % rows * width + column]));
                }
                math::softmax(&logits).iter().zip(taken).map(|(a, b)| a * b).sum::<f64>() as f32
            };
            let row = match end % group_positions {
                0 => (0..out.width).map(pooled).collect(),
                _ => vec![0.0; out.width],
            };
            self.row_mut(out, token).copy_from_slice(&row);
        }
    }

    pub(crate) fn pick(&mut self, out: Rows, picking: &Picking) {
        let Picking { queries, weights, blocks, state, sequence, position } = *picking;
        let shape = self.manifest.states[state.0].latents();
        for token in 0..out.count {
            let (queries, weights) = (self.row(queries, token), self.row(weights, token));
            let score = |group: usize| -> f64 {
                let row =
                    &self.states[sequence.0][state.0][group * shape.row_halves()..][..shape.width];
                let heads = queries.chunks(shape.width).zip(&weights);
                heads
                    .map(|(query, &weight)| math::dot(query, row).max(0.0) * f64::from(weight))
                    .sum()
            };
            let mut scores = Vec::from_iter((0..shape.visible(position + token)).map(score));
            if let Blocks::Pick { groups } = blocks {
                let highest = |block: &[f64]| block.iter().copied().fold(f64::MIN, f64::max);
                scores = scores.chunks(groups).map(highest).collect();
                scores.last_mut().into_iter().for_each(|newest| *newest = f64::INFINITY);
            }
            let mut best = Vec::from_iter(0..scores.len());
            if let Blocks::Within { groups, picked } = blocks {
                let picked = self.row(picked, token);
                best.retain(|group| picked.contains(&((group / groups) as f32)));
            }
            // Adding zero makes the two zeros tie.
            best.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
            best.truncate(out.width);
            best.sort_unstable();
            let row = self.row_mut(out, token);
            row.fill(-1.0);
            row.iter_mut().zip(best).for_each(|(float, number)| *float = number as f32);
        }
    }
}
