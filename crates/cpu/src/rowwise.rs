//! The operations on one row at a time, cut into tasks by rows.

use spillway_ops::{Gating, MOST_ATTENDED_STREAMS, Rows, Rowwise, shortlist};

use crate::grid::Grid;
use crate::kernels::elementwise::{
    activate, add_gated, add_scaled, blend_pair, dot, gate_by_sigmoid, join, multiply, scale,
    sigmoid, softmax, sum_of_squares,
};
use crate::kernels::simd::Isa;
use crate::kernels::streams;
use crate::memory::Share;
use crate::pool::Pool;
use crate::weights::Dense;

pub fn run<S: Isa>(
    (isa, pool, dense): (S, &mut Pool, &Dense),
    scratch: &mut Share,
    x: Rows,
    operation: Rowwise,
) {
    let inputs = operation.inputs().map(|rows| rows.unwrap_or(Rows::NONE));
    let [out, first, second] = scratch.split([x, inputs[0], inputs[1]]);
    let floats = [&*first, &*second];
    pool.for_each_row(Grid::new(out, x.width), x.width.max(inputs[0].width), |token, x| {
        let rows = [0, 1].map(|input| {
            let Rows { count, width, .. } = inputs[input];
            &floats[input][if count == 1 { 0 } else { token * width }..][..width]
        });
        change(isa, dense, x, rows, operation);
    });
}

fn change<S: Isa>(
    isa: S,
    dense: &Dense,
    x: &mut [f32],
    [first, second]: [&[f32]; 2],
    operation: Rowwise,
) {
    let multiply_along = |x: &mut [f32], vector: &[f32]| match *vector {
        [factor] => scale(x, factor),
        _ => x.chunks_exact_mut(vector.len()).for_each(|x| multiply(isa, x, vector, 1.0)),
    };
    match operation {
        Rowwise::Fill(value) => x.fill(value),
        Rowwise::Scale(factor) => scale(x, factor),
        Rowwise::AddVector(vector) => {
            let vector = dense.vector(vector);
            x.chunks_exact_mut(vector.len()).for_each(|x| add_scaled(isa, x, vector, 1.0));
        }
        Rowwise::MultiplyVector(vector) => multiply_along(x, dense.vector(vector)),
        Rowwise::Add(_) => add_scaled(isa, x, first, 1.0),
        Rowwise::Multiply(_) => multiply(isa, x, first, 1.0),
        Rowwise::Gate(_) => gate_by_sigmoid(isa, x, first),
        Rowwise::Clip { group, limit, weight, .. } => {
            weight.inspect(|&weight| multiply_along(x, dense.vector(weight)));
            for x in x.chunks_exact_mut(group) {
                let shrink = (limit / (sum_of_squares(isa, x).sqrt() + 1e-6)).min(1.0);
                scale(x, shrink * first.first().unwrap_or(&1.0));
            }
        }
        Rowwise::Softmax { columns } => {
            x[columns..].fill(0.0);
            softmax(isa, &mut x[..columns]);
        }
        Rowwise::Activate { activation, scale } => activate(isa, x, activation, scale),
        Rowwise::ClampedSwiglu { limit, .. } => join(isa, x, first, Gating::ClampedSilu { limit }),
        Rowwise::Copy { parts, from_column, to_column, columns, .. } => {
            let sources = first.chunks_exact(first.len() / parts);
            for (part, source) in x.chunks_exact_mut(x.len() / parts).zip(sources) {
                part[to_column..][..columns].copy_from_slice(&source[from_column..][..columns]);
            }
        }
        Rowwise::Rotate { head_width, .. } => {
            let (cosines, sines) = first.split_at(first.len() / 2);
            for head in x.chunks_exact_mut(head_width) {
                let pairs = head[head_width - first.len()..].as_chunks_mut().0;
                for (([a, b], cosine), sine) in pairs.iter_mut().zip(cosines).zip(sines) {
                    (*a, *b) = (*a * cosine - *b * sine, *a * sine + *b * cosine);
                }
            }
        }
        Rowwise::Repeat(_) => {
            x.chunks_exact_mut(first.len()).for_each(|x| x.copy_from_slice(first))
        }
        Rowwise::Normalize { group, centered, weight, epsilon, .. } => {
            x.copy_from_slice(first);
            for x in x.chunks_exact_mut(group) {
                if centered {
                    let mean = x.iter().sum::<f32>() / group as f32;
                    x.iter_mut().for_each(|x| *x -= mean);
                }
                scale(x, (sum_of_squares(isa, x) / group as f32 + epsilon).sqrt().recip());
            }
            weight.inspect(|&weight| multiply_along(x, dense.vector(weight)));
        }
        Rowwise::MergeStreams { .. } => {
            x.fill(0.0);
            let streams = first.chunks_exact(x.len()).zip(second.chunks_exact(x.len()));
            streams.for_each(|(stream, gates)| add_gated(isa, x, stream, gates));
            scale(x, x.len() as f32 / first.len() as f32);
        }
        Rowwise::AddToStreams { gate_scale, scale, .. } => {
            for (stream, gate) in x.chunks_exact_mut(first.len()).zip(second) {
                add_scaled(isa, stream, first, scale * sigmoid(gate_scale * gate));
            }
        }
        Rowwise::WeighStreams { scales, biases, iterations, epsilon } => {
            streams::weigh(x, [scales, biases].map(|id| dense.vector(id)), iterations, epsilon);
        }
        Rowwise::SumStreams { .. } => streams::sum(isa, x, first, second),
        Rowwise::MixStreams { .. } => streams::mix(isa, x, first, second),
        Rowwise::AttendStreams { chosen, query, to, .. } => {
            let query = dense.vector(query);
            let streams = first.chunks_exact(query.len()).enumerate();
            let streams = streams.filter_map(|(at, it)| (chosen >> at & 1 == 1).then_some(it));
            let seen = streams.chain(second.chunks_exact(query.len()));
            attend_streams(isa, &mut x[to * query.len()..][..query.len()], seen, query);
        }
        Rowwise::BlendPair { .. } => blend_pair(isa, x, first.split_at(x.len()).into(), second),
        Rowwise::Shortlist(_) => shortlist::make(x, first),
        Rowwise::MatchStreams { .. } => {
            let width = first.len() / x.len();
            let streams = first.chunks_exact(width).zip(second.chunks_exact(width));
            for (x, (key, query)) in x.iter_mut().zip(streams) {
                let dot = dot(isa, key, query) / (width as f32).sqrt();
                *x = if dot == 0.0 { 0.0 } else { dot.abs().max(1e-6).sqrt() * dot.signum() };
            }
        }
    }
}

fn attend_streams<'a, S: Isa>(
    isa: S,
    out: &mut [f32],
    streams: impl Iterator<Item = &'a [f32]> + Clone,
    query: &[f32],
) {
    let ([mut factors, mut shares], width) =
        ([[0.0; MOST_ATTENDED_STREAMS + 1]; 2], out.len() as f32);
    for (at, stream) in streams.clone().enumerate() {
        factors[at] = (sum_of_squares(isa, stream) / width + 1e-6).sqrt().recip();
        shares[at] = dot(isa, stream, query) * factors[at] / width.sqrt();
    }
    softmax(isa, &mut shares[..streams.clone().count()]);
    out.fill(0.0);
    for (at, stream) in streams.enumerate() {
        add_scaled(isa, out, stream, shares[at] * factors[at]);
    }
}
