//! Experts that are copied before they are picked.

use spillway_formats::{Encoding, Float};
use spillway_ops::{Device, Mixture, Operation, Rows, Shares};
use spillway_reference::conformance::Weights;

const LAYERS: usize = 4;
const EXPERTS: usize = 12;
const WIDTH: usize = 32;

/// The bits of the results of some decoded tokens, and the misses. All the routers take the same
/// input, so a guess is right, unless a prefetch names the router so many layers on.
fn decode(router_shift: Option<usize>) -> (Vec<u32>, u64) {
    let (mut cuda, mut weights) = (crate::cuda(), Weights::new(0));
    let float = Encoding::Float(Float::F32);
    let layers = [(); LAYERS].map(|()| {
        let experts = (0..EXPERTS).map(|_| weights.expert(WIDTH, WIDTH, [float; 3])).collect();
        (weights.mixture(Mixture::plain(experts, 3, true)), weights.dense(EXPERTS, WIDTH, float))
    });
    let shares = Shares { tokens: 1, scratch_floats: 3 * WIDTH, slots: 16, ..Shares::default() };
    cuda.set_host_slots(LAYERS * EXPERTS);
    let mut backend =
        Box::new(cuda).load(&weights.manifest, weights.open(), shares, &mut |_| ()).unwrap();
    backend.reserve(shares).unwrap();
    let all = Vec::from_iter(0..EXPERTS as u16);
    layers.iter().for_each(|layer| backend.preload(layer.0, &all).unwrap());

    let [sum, x, logits] = [(0, WIDTH), (1, WIDTH), (2, EXPERTS)].map(|(number, width)| Rows {
        start: number * WIDTH,
        count: 1,
        width,
    });
    let mut results = Vec::new();
    // Too few for the timed trials to turn guessing off.
    for _ in 0..12 {
        let mut floats = weights.floats(WIDTH, 1.0);
        [sum, x].into_iter().for_each(|rows| backend.write(rows, &floats));
        backend.run(Operation::BeginPass { tokens: 1 }).unwrap();
        for (index, &(mixture, router)) in layers.iter().enumerate() {
            if let Some(shift) = router_shift {
                backend
                    .run(Operation::Prefetch {
                        mixture,
                        x,
                        norm: None,
                        router: layers[(index + shift) % LAYERS].1,
                    })
                    .unwrap();
            }
            backend.run(Operation::Project { out: logits, x, matrix: router }).unwrap();
            backend.run(Operation::Route { mixture, logits }).unwrap();
            backend.run(Operation::Mix { residual: sum, x, scale: 1.0 }).unwrap();
        }
        backend.run(Operation::EndPass).unwrap();
        backend.read(sum, &mut floats).unwrap();
        assert!(floats.iter().all(|float| float.is_finite()));
        results.extend(floats.into_iter().map(f32::to_bits));
    }
    (results, backend.store().counters().misses)
}

#[test]
#[ignore = "needs an NVIDIA card or the emulated driver"]
fn right_guesses_save_misses_and_no_guess_changes_a_result() {
    let [plain, right, wrong] = [None, Some(0), Some(1)].map(decode);
    assert!(right.0 == plain.0 && wrong.0 == plain.0);
    assert!(4 * right.1 < 3 * plain.1, "{} misses, and {} without guesses", right.1, plain.1);
}
