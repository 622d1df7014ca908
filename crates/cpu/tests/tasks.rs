//! How work is cut into tasks changes no bit, at sizes that the conformance suite does not reach.

use spillway_cpu::Cpu;
use spillway_formats::{Encoding, Float};
use spillway_ops::{
    Attention, Backend, Device, Operation, Rotation, Rows, SequenceId, Shares, State,
};
use spillway_reference::conformance::Weights;

/// Hands out the scratch memory.
#[derive(Default)]
struct Scratch {
    floats: usize,
}

impl Scratch {
    fn rows(&mut self, count: usize, width: usize) -> Rows {
        self.floats += count * width;
        Rows { start: self.floats - count * width, count, width }
    }
}

/// All the scratch memory after `work`, which finds random floats there.
fn outcome(
    weights: &Weights,
    threads: usize,
    shares: Shares,
    work: impl Fn(&mut dyn Backend),
) -> Vec<f32> {
    let cpu = Box::new(Cpu::new(threads).unwrap());
    let mut backend = cpu.load(&weights.manifest, weights.open(), shares, &mut |_| ()).unwrap();
    backend.reserve(shares).unwrap();
    let all = Rows { start: 0, count: 1, width: shares.scratch_floats };
    let before = Weights::new(7).floats(all.width, 1.0);
    backend.write(all, &before);
    work(&mut *backend);
    let mut after = vec![0.0; all.width];
    backend.read(all, &mut after).unwrap();
    assert!(after.iter().all(|float| float.is_finite()) && after != before);
    after
}

#[test]
fn joined_projections_give_the_bits_of_separate_ones() {
    use Encoding::{Q4K, Q6K, Q8_0};
    const F32: Encoding = Encoding::Float(Float::F32);
    let mut weights = Weights::new(1);
    let shapes = [(1, F32), (600, Q4K), (37, F32), (256, Q6K), (70, Q8_0), (33, Q8_0)];
    let matrices = shapes.map(|(rows, encoding)| weights.dense(rows, 256, encoding));
    for tokens in [1, 5, 300] {
        let mut scratch = Scratch::default();
        let x = scratch.rows(tokens, 256);
        let outs = shapes.map(|(rows, _)| scratch.rows(tokens, rows));
        let mut operations: Vec<_> = (outs.into_iter().zip(matrices))
            .map(|(out, matrix)| Operation::Project { out, x, matrix })
            .collect();
        // This one must see an earlier one's output, and must not change that one's input.
        operations.push(Operation::Project { out: x, x: outs[3], matrix: matrices[3] });
        let shares = Shares { tokens, scratch_floats: scratch.floats, ..Shares::default() };
        let apart = outcome(&weights, 1, shares, |backend| {
            for &operation in &operations {
                backend.run(operation).unwrap();
                backend.read(Rows { count: 1, width: 1, ..x }, &mut [0.0]).unwrap();
            }
        });
        for threads in [1, 2, 7] {
            let joined = outcome(&weights, threads, shares, |backend| {
                operations.iter().for_each(|&operation| backend.run(operation).unwrap());
            });
            assert!(joined == apart, "{tokens} tokens on {threads} threads");
        }
    }
}

/// So many wide heads take three spans in a round. One thread takes no rounds, since it has enough
/// heads to divide the work by those.
#[test]
fn attention_in_several_rounds_gives_the_bits_of_one_thread() {
    let (heads, width, position) = (128, 512, 900);
    let mut weights = Weights::new(2);
    let state = weights.state(State::KeyValues { heads: 1, head_width: width });
    let mut scratch = Scratch::default();
    let [out, queries, keys, values, angles] =
        [heads * width, heads * width, width, width, 8].map(|width| scratch.rows(1, width));
    let attention = Attention {
        queries,
        keys,
        values,
        angles,
        state,
        sequence: SequenceId(0),
        position,
        heads,
        gated: false,
        query_norm: None,
        key_norm: None,
        rotation: Rotation::Halves,
        scale: 0.3,
        causal: true,
        sinks: None,
        biases: None,
        picked: None,
    };
    // The upper half of a float under one is an `f16` under two.
    let floats = weights.floats(2 * position * width, 0.9);
    let saved: Vec<_> =
        floats.iter().flat_map(|float| ((float.to_bits() >> 16) as u16).to_ne_bytes()).collect();
    let positions = Shares::positions_for(1, 1024);
    let shares = Shares { positions, tokens: 1, scratch_floats: scratch.floats, slots: 0 };
    let [alone, together] = [1, 5].map(|threads| {
        outcome(&weights, threads, shares, |backend| {
            backend.restore(SequenceId(0), state, 0..position, &saved).unwrap();
            backend.run(Operation::Attend(out, attention)).unwrap();
        })
    });
    assert!(alone == together);
}
