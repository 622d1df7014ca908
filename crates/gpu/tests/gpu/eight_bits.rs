//! Keys and values as bytes.

use spillway_ops::{
    Attention, Backend, Device, KeyValueBits, Operation, Rotation, Rows, SequenceId, Shares, State,
    Window,
};
use spillway_reference::Reference;
use spillway_reference::conformance::Weights;

use crate::gpu;

const TOKENS: usize = 300;
const HEADS: usize = 2;
const WIDTH: usize = 48;

fn narrow() -> Box<dyn Device> {
    let mut gpu = Box::new(gpu());
    assert!(gpu.set_key_value_bits(KeyValueBits::Eight));
    gpu
}

#[test]
#[ignore = "needs a GPU adapter"]
fn they_are_near_the_reference_and_continue_exactly_when_restored() {
    let window = Window { heads: HEADS, head_width: WIDTH, positions: 100, mutual_rows: 0 };
    let shapes = [State::KeyValues { heads: HEADS, head_width: WIDTH }, State::Window(window)];
    let mut weights = Weights::new(8);
    let states = shapes.map(|shape| weights.state(shape));
    let mut end = 0;
    let [queries, keys, values, angles, out] =
        [3 * HEADS * WIDTH, HEADS * WIDTH, HEADS * WIDTH, 8, 3 * HEADS * WIDTH].map(|width| {
            end += TOKENS * width;
            Rows { start: end - TOKENS * width, count: TOKENS, width }
        });
    let floats = weights.floats(out.start, 1.0);
    let positions = Shares::positions_for(2, 512);
    let shares = Shares { positions, tokens: TOKENS, scratch_floats: end, slots: 0 };
    let [mut gpu, mut reference] = [narrow(), Box::new(Reference)].map(|device| {
        let loaded = device.load(&weights.manifest, weights.open(), shares, &mut |_| ());
        let mut backend = loaded.unwrap();
        backend.reserve(shares).unwrap();
        backend
    });

    for (state, shape) in states.into_iter().zip(shapes) {
        let attend = |backend: &mut dyn Backend, sequence, tokens: std::ops::Range<usize>| {
            let [queries, keys, values, angles, out] =
                [queries, keys, values, angles, out].map(|rows| rows.slice(tokens.clone()));
            let attention = Attention {
                queries,
                keys,
                values,
                angles,
                state,
                sequence: SequenceId(sequence),
                position: tokens.start,
                heads: 3 * HEADS,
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
            backend.write(Rows { start: 0, count: 1, width: floats.len() }, &floats);
            backend.run(Operation::Attend(out, attention)).unwrap();
            let mut result = vec![0.0; out.floats().len()];
            backend.read(out, &mut result).unwrap();
            result
        };
        let [found, expected] =
            [&mut gpu, &mut reference].map(|it| attend(&mut **it, 0, 0..TOKENS));
        let squares: f32 = expected.iter().map(|float| float * float).sum();
        let errors: f32 = found.iter().zip(expected).map(|(a, b)| (a - b) * (a - b)).sum();
        // Much less would mean that sixteen bits were used.
        assert!((0.002..0.02).contains(&(errors / squares).sqrt()), "{errors} of {squares}");

        // The last token again, in another sequence, from state that is saved in two pieces.
        attend(&mut *gpu, 0, 0..TOKENS - 1);
        for positions in [0..77, 77..TOKENS - 1] {
            let mut saved = vec![0xff; shape.bytes(positions.len())];
            gpu.save(SequenceId(0), state, positions.clone(), &mut saved).unwrap();
            assert!(saved.ends_with(&[0; WIDTH]));
            gpu.restore(SequenceId(1), state, positions, &saved).unwrap();
        }
        assert!(found.ends_with(&attend(&mut *gpu, 1, TOKENS - 1..TOKENS)));
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn they_take_about_half_the_memory_and_have_numerics_of_their_own() {
    let mut weights = Weights::new(0);
    weights.state(State::KeyValues { heads: 8, head_width: 128 });
    let devices = [narrow(), Box::new(gpu())];
    assert_ne!(devices[0].numerics(), devices[1].numerics());
    let [narrow, wide] = devices.map(|it| it.costs(&weights.manifest).unwrap().position_bytes);
    assert_eq!(narrow * 256, wide * 132);
}
