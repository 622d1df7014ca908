//! Attention, one token and one head at a time. A position is stored as its keys, then its values.

use half::f16;
use spillway_ops::{Attention, Norm, Rotation, Rows, State};

use crate::backend::Scalar;
use crate::math;

impl Scalar {
    pub(crate) fn attention(&mut self, out: Rows, attention: &Attention) {
        let State::KeyValues { heads, head_width } = self.manifest.states[attention.state.0] else {
            panic!("attention needs keys and values");
        };
        let position_floats = 2 * heads * head_width;
        assert!(
            attention.position + out.count <= self.shares.positions[attention.sequence.0],
            "too few positions"
        );
        for token in 0..out.count {
            let position = attention.position + token;
            let angles = self.row(attention.angles, token);
            let mut entry = self.row(attention.keys, token);
            for key in entry.chunks_mut(head_width) {
                self.prepare(key, attention.key_norm, &angles, attention.rotation);
            }
            entry.extend(self.row(attention.values, token));
            let stored = &mut self.states[attention.sequence.0][attention.state.0]
                [position * position_floats..];
            for (stored, float) in stored.iter_mut().zip(entry) {
                *stored = f16::from_f32(float).to_f32();
            }

            let past = &self.states[attention.sequence.0][attention.state.0]
                [..(position + 1) * position_floats];
            let mut queries = self.row(attention.queries, token);
            let stride = if attention.gated { 2 * head_width } else { head_width };
            let mut result = Vec::new();
            for (head, query) in queries.chunks_mut(stride).enumerate() {
                let (query, gate) = query.split_at_mut(head_width);
                self.prepare(query, attention.query_norm, &angles, attention.rotation);
                let key_start = head / (attention.heads / heads) * head_width;
                let value_start = key_start + heads * head_width;
                let scores: Vec<f64> = past
                    .chunks(position_floats)
                    .map(|entry| math::dot(query, &entry[key_start..][..head_width]))
                    .map(|score| score * f64::from(attention.scale))
                    .collect();
                let mut sums = vec![0.0; head_width];
                for (entry, weight) in past.chunks(position_floats).zip(math::softmax(&scores)) {
                    for (sum, &value) in sums.iter_mut().zip(&entry[value_start..]) {
                        *sum += weight * f64::from(value);
                    }
                }
                let gate = |index: usize| gate.get(index).map_or(1.0, |&gate| math::sigmoid(gate));
                result
                    .extend(sums.iter().enumerate().map(|(index, &sum)| sum as f32 * gate(index)));
            }
            self.row_mut(out, token).copy_from_slice(&result);
        }
    }

    fn prepare(&self, head: &mut [f32], norm: Option<Norm>, angles: &[f32], rotation: Rotation) {
        if let Some(norm) = norm {
            math::rms_norm(head, &self.vectors[norm.weight.0], norm.epsilon);
        }
        let (cosines, sines) = angles.split_at(angles.len() / 2);
        for (angle, (cosine, sine)) in cosines.iter().zip(sines).enumerate() {
            let (a, b) = match rotation {
                Rotation::Halves => (angle, angle + sines.len()),
                Rotation::Adjacent => (2 * angle, 2 * angle + 1),
            };
            (head[a], head[b]) =
                (head[a] * cosine - head[b] * sine, head[a] * sine + head[b] * cosine);
        }
    }
}
