//! Residual streams under Sinkhorn mixing, for one token.

use spillway_ops::MIXED_STREAMS as STREAMS;

use crate::math;

pub fn weigh(
    x: &[f32],
    [scales, biases]: [&[f32]; 2],
    iterations: usize,
    epsilon: f64,
) -> Vec<f32> {
    let z = |at: usize| scales[(at / STREAMS).min(2)] * x[at] + biases[at];
    let mut weights = Vec::from_iter((0..STREAMS).map(|at| math::sigmoid(z(at)) + epsilon as f32));
    if x.len() == STREAMS {
        return weights;
    }
    weights.extend((STREAMS..2 * STREAMS).map(|at| 2.0 * math::sigmoid(z(at))));
    let logits = Vec::from_iter((2 * STREAMS..x.len()).map(|at| f64::from(z(at))));
    let mut mix = Vec::from_iter(logits.chunks(STREAMS).flat_map(math::softmax));
    mix.iter_mut().for_each(|share| *share += epsilon);
    let mut normalize = |line_step: usize, step: usize| {
        for line in 0..STREAMS {
            let places = (0..STREAMS).map(|place| line * line_step + place * step);
            let sum: f64 = places.clone().map(|at| mix[at]).sum();
            places.for_each(|at| mix[at] /= sum + epsilon);
        }
    };
    for iteration in 0..iterations {
        if iteration > 0 {
            normalize(STREAMS, 1);
        }
        normalize(1, STREAMS);
    }
    weights.into_iter().chain(mix.into_iter().map(|share| share as f32)).collect()
}

pub fn sum(streams: &[f32], weights: &[f32]) -> Vec<f32> {
    let width = streams.len() / STREAMS;
    let column = |at: usize| Vec::from_iter(streams[at..].iter().step_by(width).copied());
    (0..width).map(|at| math::dot(&column(at), &weights[..STREAMS]) as f32).collect()
}

pub fn mix(streams: &[f32], from: &[f32], weights: &[f32]) -> Vec<f32> {
    let stream = |to: usize| {
        let shares = Vec::from_iter(weights[2 * STREAMS + to..].iter().step_by(STREAMS).copied());
        sum(streams, &shares).into_iter().zip(from).map(move |(x, y)| x + weights[STREAMS + to] * y)
    };
    (0..STREAMS).flat_map(stream).collect()
}
