//! The operations on one row at a time.

use spillway_ops::{Gating, Rotation, Rows, Rowwise, shortlist};

use crate::backend::Scalar;
use crate::{math, streams};

impl Scalar {
    pub(crate) fn changed_row(&self, x: Rows, token: usize, operation: Rowwise) -> Vec<f32> {
        let mut row = self.row(x, token);
        let of = |rows: Rows| self.row(rows, if rows.count == 1 { 0 } else { token });
        let with = |row: &[f32], other: &[f32], change: fn(f32, f32) -> f32| {
            assert!(row.len().is_multiple_of(other.len()));
            Vec::from_iter(row.iter().zip(other.iter().cycle()).map(|(&x, &y)| change(x, y)))
        };
        match operation {
            Rowwise::Fill(value) => vec![value; x.width],
            Rowwise::Scale(factor) => with(&row, &[factor], |x, y| x * y),
            Rowwise::AddVector(vector) => with(&row, &self.vectors[vector.0], |x, y| x + y),
            Rowwise::MultiplyVector(vector) => with(&row, &self.vectors[vector.0], |x, y| x * y),
            Rowwise::Add(rows) => with(&row, &of(rows), |x, y| x + y),
            Rowwise::Multiply(rows) => with(&row, &of(rows), |x, y| x * y),
            Rowwise::Repeat(rows) => with(&row, &of(rows), |_, y| y),
            Rowwise::Gate(rows) => with(&row, &of(rows), |x, y| x * math::sigmoid(y)),
            Rowwise::Clip { group, limit, weight, factors } => {
                let weight = weight.map_or(&[1.0][..], |weight| &self.vectors[weight.0]);
                let mut row = with(&row, weight, |x, y| x * y);
                for floats in row.chunks_mut(group) {
                    let length = math::dot(floats, floats).sqrt() as f32;
                    floats.iter_mut().for_each(|x| *x *= (limit / (length + 1e-6)).min(1.0));
                }
                with(&row, &factors.map_or(vec![1.0], of), |x, y| x * y)
            }
            Rowwise::Softmax { columns } => {
                let logits = Vec::from_iter(row[..columns].iter().copied().map(f64::from));
                let shares = math::softmax(&logits).into_iter().map(|share| share as f32);
                shares.chain(std::iter::repeat(0.0)).take(x.width).collect()
            }
            Rowwise::Activate { activation, scale } => {
                row.iter().map(|x| math::activate(activation, scale * x)).collect()
            }
            Rowwise::ClampedSwiglu { up, limit } => {
                let join = |(&gate, up)| math::gate(Gating::ClampedSilu { limit }, gate, up);
                row.iter().zip(of(up)).map(join).collect()
            }
            Rowwise::Copy { from, parts, from_column, to_column, columns } => {
                let source = of(from);
                let sources = source.chunks(from.width / parts);
                for (part, source) in row.chunks_mut(x.width / parts).zip(sources) {
                    part[to_column..][..columns].copy_from_slice(&source[from_column..][..columns]);
                }
                row
            }
            Rowwise::Rotate { angles, head_width } => {
                let (angles, width) = (of(angles), angles.width);
                for head in row.chunks_mut(head_width) {
                    self.prepare(
                        &mut head[head_width - width..],
                        None,
                        &angles,
                        Rotation::Adjacent,
                    );
                }
                row
            }
            Rowwise::Normalize { from, group, centered, weight, epsilon } => {
                let mut row = of(from);
                for floats in row.chunks_mut(group) {
                    let ones = vec![1.0; group];
                    let mean = if centered { math::dot(floats, &ones) / group as f64 } else { 0.0 };
                    floats.iter_mut().for_each(|x| *x = (f64::from(*x) - mean) as f32);
                    math::rms_norm(floats, &ones, epsilon);
                }
                with(&row, weight.map_or(&[1.0], |weight| &self.vectors[weight.0]), |x, y| x * y)
            }
            Rowwise::MergeStreams { streams, gates } => {
                let gated = with(&of(streams), &of(gates), |x, gate| x * math::sigmoid(gate));
                let sum = |column: usize| gated[column..].iter().step_by(x.width).sum::<f32>();
                (0..x.width).map(|column| sum(column) / (streams.width / x.width) as f32).collect()
            }
            Rowwise::AddToStreams { from, gates, gate_scale, scale } => {
                assert_eq!(x.width, from.width * gates.width);
                for (stream, gate) in row.chunks_mut(from.width).zip(of(gates)) {
                    let weight = scale * math::sigmoid(gate_scale * gate);
                    stream.iter_mut().zip(of(from)).for_each(|(x, y)| *x += weight * y);
                }
                row
            }
            Rowwise::WeighStreams { scales, biases, iterations, epsilon } => {
                let [scales, biases] = [scales, biases].map(|vector| &self.vectors[vector.0][..]);
                streams::weigh(&row, [scales, biases], iterations, epsilon.into())
            }
            Rowwise::SumStreams { streams, weights } => streams::sum(&of(streams), &of(weights)),
            Rowwise::MixStreams { from, weights } => streams::mix(&row, &of(from), &of(weights)),
            Rowwise::AttendStreams { streams, chosen, last, query, to } => {
                let (streams, query) = (of(streams), &self.vectors[query.0]);
                let width = query.len();
                let seen = streams.chunks(width).enumerate().filter(|it| chosen >> it.0 & 1 == 1);
                let mut seen = Vec::from_iter(seen.map(|it| it.1.to_vec()).chain(last.map(of)));
                seen.iter_mut().for_each(|it| math::rms_norm(it, &vec![1.0; width], 1e-6));
                let scores = seen.iter().map(|key| math::dot(key, query) / (width as f64).sqrt());
                let shares = math::softmax(&Vec::from_iter(scores));
                for (column, x) in row[to * width..][..width].iter_mut().enumerate() {
                    let terms = seen.iter().zip(&shares);
                    *x = terms.map(|(it, share)| f64::from(it[column]) * share).sum::<f64>() as f32;
                }
                row
            }
            Rowwise::BlendPair { pair, gains } => {
                let pair = of(pair);
                let kept = with(&pair[..x.width], &row, |x, gate| (1.0 - gate.tanh()) * x);
                let added = with(&pair[x.width..], &of(gains), |x, gate| gate.tanh() * x);
                with(&kept, &added, |x, y| x + y)
            }
            Rowwise::Shortlist(from) => {
                let (from, classes) = (of(from), x.width / shortlist::ENTRY);
                let entry = |class: usize| {
                    let (mut ranked, others): (Vec<_>, Vec<_>) =
                        (class..from.len()).step_by(classes).partition(|&at| from[at].is_finite());
                    ranked.sort_by(|&a, &b| from[b].total_cmp(&from[a]));
                    let third = if others.is_empty() { from[ranked[2]] } else { f32::MAX };
                    [from[ranked[0]], from[ranked[1]], third, ranked[0] as f32, ranked[1] as f32]
                };
                (0..classes).flat_map(entry).collect()
            }
            Rowwise::MatchStreams { keys, queries } => {
                let (width, keys, queries) = (keys.width / x.width, of(keys), of(queries));
                let matched = |(key, query)| match math::dot(key, query) / (width as f64).sqrt() {
                    0.0 => 0.0,
                    dot => dot.abs().max(1e-6).sqrt().copysign(dot) as f32,
                };
                keys.chunks(width).zip(queries.chunks(width)).map(matched).collect()
            }
        }
    }
}
