//! Residual streams under Sinkhorn mixing, for one token. The streams lie one after another.

use spillway_ops::MIXED_STREAMS as STREAMS;

use super::elementwise::{PIECE, add_scaled, blend, sigmoid};
use super::simd::Isa;

pub fn weigh(x: &mut [f32], [scales, biases]: [&[f32]; 2], iterations: usize, epsilon: f32) {
    for (at, (x, bias)) in x.iter_mut().zip(biases).enumerate() {
        *x = scales[(at / STREAMS).min(2)] * *x + bias;
    }
    let [read, rest @ ..] = x.as_chunks_mut::<STREAMS>().0 else { return };
    *read = read.map(|z| sigmoid(z) + epsilon);
    let [write, mix @ ..] = rest else { return };
    *write = write.map(|z| 2.0 * sigmoid(z));
    let over_sum = |row: [f32; STREAMS], epsilon: f32| {
        let sum = row.iter().sum::<f32>() + epsilon;
        row.map(|share| share / sum)
    };
    for row in mix.iter_mut() {
        let top = row.iter().copied().fold(f32::MIN, f32::max);
        *row = over_sum(row.map(|z| (z - top).exp()), 0.0).map(|share| share + epsilon);
    }
    for iteration in 0..iterations {
        if iteration > 0 {
            mix.iter_mut().for_each(|row| *row = over_sum(*row, epsilon));
        }
        let sums: [f32; STREAMS] =
            std::array::from_fn(|to| mix.iter().map(|row| row[to]).sum::<f32>() + epsilon);
        mix.iter_mut().for_each(|row| *row = std::array::from_fn(|to| row[to] / sums[to]));
    }
}

pub fn sum<S: Isa>(isa: S, x: &mut [f32], streams: &[f32], weights: &[f32]) {
    x.fill(0.0);
    for (stream, &weight) in streams.chunks_exact(x.len()).zip(weights) {
        add_scaled(isa, x, stream, weight);
    }
}

pub fn mix<S: Isa>(isa: S, x: &mut [f32], from: &[f32], weights: &[f32]) {
    let (width, weights) = (from.len(), weights.as_chunks::<STREAMS>().0);
    let mut before = [[0.0; PIECE]; STREAMS];
    for (start, from) in (0..).step_by(PIECE).zip(from.chunks(PIECE)) {
        let columns = start..start + from.len();
        for (before, stream) in before.iter_mut().zip(x.chunks_exact(width)) {
            before[..from.len()].copy_from_slice(&stream[columns.clone()]);
        }
        for (to, stream) in x.chunks_exact_mut(width).enumerate() {
            let x = &mut stream[columns.clone()];
            blend(isa, x, from, weights[2 + to][to], weights[1][to]);
            for source in (0..STREAMS).filter(|&source| source != to) {
                add_scaled(isa, x, &before[source][..from.len()], weights[2 + source][to]);
            }
        }
    }
}
