//! Attention, one token and one head at a time. A position is stored as its keys, then its values.

use spillway_ops::{Attention, Norm, Picked, Rotation, Rows, State};

use crate::backend::Scalar;
use crate::math;

/// The shape of a layer's keys and values.
#[derive(Clone, Copy)]
struct Stored {
    heads: usize,
    head_width: usize,
    ring_positions: usize,
    seen_positions: usize,
}

impl Stored {
    fn floats(self, position: usize) -> std::ops::Range<usize> {
        let floats = 2 * self.heads * self.head_width;
        position % self.ring_positions * floats..(position % self.ring_positions + 1) * floats
    }
}

impl Scalar {
    pub(crate) fn attention(&mut self, out: Rows, attention: &Attention) {
        let (heads, head_width, ring_positions, seen_positions) = match self.manifest.states
            [attention.state.0]
        {
            State::KeyValues { heads, head_width } => (heads, head_width, usize::MAX, usize::MAX),
            State::Window(window) => {
                assert!(attention.causal || out.count <= window.mutual_rows);
                (window.heads, window.head_width, window.ring_positions(), window.positions)
            }
            _ => panic!("attention needs keys and values"),
        };
        let stored = Stored { heads, head_width, ring_positions, seen_positions };
        let end = attention.position + out.count;
        assert!(end <= self.shares.positions[attention.sequence.0], "too few positions");
        if !attention.causal {
            (0..out.count).for_each(|token| self.remember(attention, stored, token));
        }
        for token in 0..out.count {
            self.remember(attention, stored, token);
            let own_end = attention.position + token + 1;
            let start = own_end.saturating_sub(stored.seen_positions);
            let mut seen = Vec::from_iter(start..if attention.causal { own_end } else { end });
            if let Some(Picked { groups, group_positions }) = attention.picked {
                let groups = self.row(groups, token);
                let group = |position: usize| position / group_positions;
                seen.retain(|&at| {
                    groups.contains(&(group(at) as f32)) || group(at) == group(own_end)
                });
            }
            let result = self.recall(attention, stored, token, &seen);
            self.row_mut(out, token).copy_from_slice(&result);
        }
    }

    fn remember(&mut self, attention: &Attention, stored: Stored, token: usize) {
        let angles = self.row(attention.angles, token);
        let mut entry = self.row(attention.keys, token);
        for key in entry.chunks_mut(stored.head_width) {
            self.prepare(key, attention.key_norm, &angles, attention.rotation);
        }
        entry.extend(self.row(attention.values, token));
        self.states[attention.sequence.0][attention.state.0]
            [stored.floats(attention.position + token)]
        .copy_from_slice(&math::halves(&entry));
    }

    fn recall(
        &self,
        attention: &Attention,
        stored: Stored,
        token: usize,
        seen: &[usize],
    ) -> Vec<f32> {
        let Stored { heads, head_width, .. } = stored;
        let state = &self.states[attention.sequence.0][attention.state.0];
        let past = || seen.iter().map(|&position| &state[stored.floats(position)]);
        let (mut queries, angles) =
            (self.row(attention.queries, token), self.row(attention.angles, token));
        let stride = if attention.gated { 2 * head_width } else { head_width };
        let mut result = Vec::new();
        for (head, query) in queries.chunks_mut(stride).enumerate() {
            let (query, gate) = query.split_at_mut(head_width);
            self.prepare(query, attention.query_norm, &angles, attention.rotation);
            let key_start = head / (attention.heads / heads) * head_width;
            let value_start = key_start + heads * head_width;
            let scores: Vec<f64> = past()
                .map(|entry| math::dot(query, &entry[key_start..][..head_width]))
                .zip(seen)
                .map(|(score, &at)| {
                    score * f64::from(attention.scale) + self.bias(attention, (token, head), at)
                })
                .chain(attention.sinks.map(|sinks| self.vectors[sinks.0][head].into()))
                .chain(attention.biases.map(|biases| self.row(biases.sinks, token)[head].into()))
                .collect();
            let mut sums = vec![0.0; head_width];
            for (entry, weight) in past().zip(math::softmax(&scores)) {
                for (sum, &value) in sums.iter_mut().zip(&entry[value_start..]) {
                    *sum += weight * f64::from(value);
                }
            }
            let gate = |index: usize| gate.get(index).map_or(1.0, |&gate| math::sigmoid(gate));
            result.extend(sums.iter().enumerate().map(|(index, &sum)| sum as f32 * gate(index)));
        }
        result
    }

    /// What a token's head adds to its score for a position.
    fn bias(&self, attention: &Attention, (token, head): (usize, usize), position: usize) -> f64 {
        let Some(biases) = attention.biases else { return 0.0 };
        let (profiles, rank) = (&self.vectors[biases.profiles.0], biases.rank());
        let weights = &self.scratch[biases.weights.slice(token..token + 1).floats()][head * rank..];
        let distance = attention.position + token - position;
        let terms = profiles.chunks(profiles.len() / rank).zip(weights);
        terms.filter_map(|(profile, weight)| Some(f64::from(profile.get(distance)? * weight))).sum()
    }

    pub(crate) fn prepare(
        &self,
        head: &mut [f32],
        norm: Option<Norm>,
        angles: &[f32],
        rotation: Rotation,
    ) {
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
