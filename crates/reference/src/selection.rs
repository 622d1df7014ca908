//! The choice of the positions that sparse attention sees.

use spillway_ops::{Rotation, Rows, Selection};

use crate::backend::Scalar;
use crate::math;

impl Scalar {
    pub(crate) fn selection(&mut self, out: Rows, selection: &Selection) {
        let Selection { state, sequence, group_positions, query_norm, key_norm, .. } = *selection;
        let width = selection.keys.width;
        let mut stored = std::mem::take(&mut self.states[sequence.0][state.0]);
        for token in 0..out.count {
            let end = selection.position + token + 1;
            let mut key = math::halves(&self.row(selection.keys, token));
            if end.is_multiple_of(group_positions) {
                for earlier in
                    stored[(end - group_positions) * width..(end - 1) * width].chunks(width)
                {
                    key.iter_mut().zip(earlier).for_each(|(sum, x)| *sum += x);
                }
                key.iter_mut().for_each(|sum| *sum /= group_positions as f32);
                let angles = self.row(selection.group_angles, token);
                self.prepare(&mut key, Some(key_norm), &angles, Rotation::Halves);
            }
            stored[(end - 1) * width..end * width].copy_from_slice(&math::halves(&key));

            let (mut queries, angles) =
                (self.row(selection.queries, token), self.row(selection.angles, token));
            for query in queries.chunks_mut(width) {
                self.prepare(query, Some(query_norm), &angles, Rotation::Halves);
            }
            let score = |group: &[f32]| -> f64 {
                let key = &group[group.len() - width..];
                queries.chunks(width).map(|query| math::dot(query, key).max(0.0) + 0.0).sum()
            };
            let scores = Vec::from_iter(
                stored[..end * width].chunks_exact(group_positions * width).map(score),
            );
            let mut groups = Vec::from_iter(0..scores.len());
            groups.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            groups.truncate(out.width);
            groups.sort_unstable();
            let row = self.row_mut(out, token);
            row.fill(-1.0);
            row.iter_mut().zip(groups).for_each(|(float, group)| *float = group as f32);
        }
        self.states[sequence.0][state.0] = stored;
    }
}
