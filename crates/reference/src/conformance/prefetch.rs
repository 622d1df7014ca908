//! Experts that are fetched before they are picked.

use spillway_formats::{Encoding, Float};
use spillway_ops::{Mixture, Operation, Rows, Shares};

use super::{Subject, Weights};

const LAYERS: usize = 4;
const EXPERTS: usize = 12;
const WIDTH: usize = 32;

/// The bits of the results of some decoded tokens, and the misses. All the routers take the same
/// input, so a prediction is right, unless a prefetch names the router so many layers on.
fn decode(subject: &Subject, router_shift: Option<usize>) -> (Vec<u32>, u64) {
    let (mut device, mut weights) = (subject.device(), Weights::new(0));
    let float = Encoding::Float(Float::F32);
    let layers = [(); LAYERS].map(|()| {
        let experts = (0..EXPERTS).map(|_| weights.expert(WIDTH, WIDTH, [float; 3])).collect();
        (weights.mixture(Mixture::plain(experts, 3, true)), weights.dense(EXPERTS, WIDTH, float))
    });
    let norm = weights.norm(WIDTH);
    let shares = Shares { tokens: 1, scratch_floats: 4 * WIDTH, slots: 16, ..Shares::default() };
    device.set_host_slots(LAYERS * EXPERTS);
    let mut backend = device.load(&weights.manifest, weights.open(), shares, &mut |_| ()).unwrap();
    backend.reserve(shares).unwrap();
    let all = Vec::from_iter(0..EXPERTS as u16);
    layers.iter().for_each(|layer| backend.preload(layer.0, &all).unwrap());

    let [sum, x, normed, logits] = [(0, WIDTH), (1, WIDTH), (2, WIDTH), (3, EXPERTS)]
        .map(|(number, width)| Rows { start: number * WIDTH, count: 1, width });
    let mut results = Vec::new();
    // Too few for the timed trials to turn predictions off.
    for _ in 0..12 {
        let mut floats = weights.floats(WIDTH, 1.0);
        [sum, x].into_iter().for_each(|rows| backend.write(rows, &floats));
        backend.run(Operation::BeginPass { tokens: 1 }).unwrap();
        for (index, &(mixture, router)) in layers.iter().enumerate() {
            let norm = Some(norm).filter(|_| index % 2 == 1);
            if let Some(shift) = router_shift {
                let router = layers[(index + shift) % LAYERS].1;
                backend.run(Operation::Prefetch { mixture, x, norm, router }).unwrap();
            }
            norm.inspect(|&norm| backend.run(Operation::RmsNorm { out: normed, x, norm }).unwrap());
            let input = norm.map_or(x, |_| normed);
            backend.run(Operation::Project { out: logits, x: input, matrix: router }).unwrap();
            backend.run(Operation::Route { mixture, logits }).unwrap();
            backend.run(Operation::Mix { residual: sum, x, scale: 1.0 }).unwrap();
        }
        backend.run(Operation::EndPass).unwrap();
        backend.read(sum, &mut floats).unwrap();
        assert!(floats.iter().all(|float| float.is_finite()));
        results.extend(floats.into_iter().map(f32::to_bits));
    }
    (results, backend.index().counters().misses)
}

/// For a back end that caches experts, which the reference does not.
pub fn right_predictions_save_misses_and_none_changes_a_result(subject: &Subject) {
    let [plain, right, wrong] = [None, Some(0), Some(1)].map(|shift| decode(subject, shift));
    assert!(right.0 == plain.0 && wrong.0 == plain.0);
    assert!(10 * right.1 < 9 * plain.1, "{} misses, and {} without predictions", right.1, plain.1);
}
