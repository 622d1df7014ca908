//! Attention to latents, one token and one head at a time.

use std::ops::Range;

use spillway_ops::{LatentAttention, Latents, Picked, Rotation, Rows, StateId};

use crate::backend::Scalar;
use crate::math;

impl Scalar {
    pub(crate) fn remember_latents(&mut self, latents: &Latents) {
        let Latents { rows, state, sequence, position, .. } = *latents;
        assert!(position + rows.count <= self.shares.positions[sequence.0], "too few positions");
        let size = self.manifest.states[state.0].latents().group_positions;
        for token in (0..rows.count).filter(|token| (position + token + 1).is_multiple_of(size)) {
            let mut row = self.row(rows, token);
            if let Some(norm) = latents.norm {
                let weight = &self.vectors[norm.weight.0];
                math::rms_norm(&mut row[..weight.len()], weight, norm.epsilon);
            }
            self.turn_end(&mut row, latents.angles, token, 1.0);
            let floats = self.latent_floats(state, (position + token) / size);
            self.states[sequence.0][state.0][floats].copy_from_slice(&math::halves(&row));
        }
    }

    pub(crate) fn attend_latents(&mut self, out: Rows, whole: &LatentAttention) {
        for token in 0..out.count {
            let attention = whole.slice(token..token + 1);
            self.remember_latents(&attention.latents);
            let seen = self.seen_latents(&attention);
            let head = |head| self.attend_with_head(&attention, head, &seen);
            let result = Vec::from_iter((0..whole.heads).flat_map(head));
            self.row_mut(out, token).copy_from_slice(&result);
        }
    }

    /// The rows that the only token sees.
    fn seen_latents(&self, attention: &LatentAttention) -> Vec<&[f32]> {
        let Latents { state, sequence, position, .. } = attention.latents;
        let (end, shape) = (position + 1, |state: StateId| self.manifest.states[state.0]);
        let picks = attention.picked.map(|picked| self.row(picked.groups, 0));
        let is_picked = |group: usize| picks.as_ref().is_none_or(|it| it.contains(&(group as f32)));
        let mut own = Vec::from_iter(end.saturating_sub(shape(state).latents().window)..end);
        if let (Some(Picked { group_positions: size, .. }), None) =
            (attention.picked, attention.compressed)
        {
            own.retain(|at| is_picked(at / size) || at / size == end / size);
        }
        let compressed = attention.compressed.into_iter().flat_map(|state| {
            let complete = 0..end / shape(state).latents().group_positions;
            complete.filter(|&group| is_picked(group)).map(move |group| (state, group))
        });
        let rows = own.into_iter().map(|row| (state, row)).chain(compressed);
        let states = &self.states[sequence.0];
        rows.map(|(state, row)| &states[state.0][self.latent_floats(state, row)]).collect()
    }

    fn attend_with_head(
        &self,
        attention: &LatentAttention,
        head: usize,
        seen: &[&[f32]],
    ) -> Vec<f32> {
        let LatentAttention { latents, queries, query_tails, heads, .. } = *attention;
        let (width, value_width) = (latents.rows.width, queries.width / heads);
        let mut query = self.row(queries, 0)[head * value_width..][..value_width].to_vec();
        if value_width < width {
            let end = (head + 1) * query_tails.width / heads;
            query.extend(&self.row(query_tails, 0)[end - (width - value_width)..end]);
        }
        self.turn_end(&mut query, latents.angles, 0, 1.0);
        let scores = seen.iter().map(|row| math::dot(&query, row) * f64::from(attention.scale));
        let sink = attention.sinks.map(|sinks| self.vectors[sinks.0][head].into());
        let mut sums = vec![0.0; value_width];
        for (row, weight) in seen.iter().zip(math::softmax(&Vec::from_iter(scores.chain(sink)))) {
            sums.iter_mut().zip(*row).for_each(|(sum, &value)| *sum += weight * f64::from(value));
        }
        let mut result = Vec::from_iter(sums.into_iter().map(|sum| sum as f32));
        if value_width == width {
            self.turn_end(&mut result, latents.angles, 0, -1.0);
        }
        result
    }

    /// Turns the last floats forward, or with a `direction` of -1, back.
    fn turn_end(&self, floats: &mut [f32], angles: Rows, token: usize, direction: f32) {
        if angles != Rows::NONE {
            let (start, mut angles) = (floats.len() - angles.width, self.row(angles, token));
            let pairs = angles.len() / 2;
            angles[pairs..].iter_mut().for_each(|sine| *sine *= direction);
            self.prepare(&mut floats[start..], None, &angles, Rotation::Adjacent);
        }
    }

    fn latent_floats(&self, state: StateId, row: usize) -> Range<usize> {
        let rows = self.manifest.states[state.0].latents();
        let start = row % rows.ring_rows * rows.row_halves();
        start..start + rows.width
    }
}
