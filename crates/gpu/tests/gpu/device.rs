//! What only the GPU back end has: adapters, residency, and limits.

use spillway_formats::{Encoding, Float};
use spillway_gpu::{Abilities, Gpu};
use spillway_ops::{
    Backend, Device, Error, Mixture, MixtureId, Operation, Remedy, Rows, Selection, SequenceId,
    Shares, State, batches,
};
use spillway_reference::Reference;
use spillway_reference::conformance::Weights;
use spillway_store::Counters;

use crate::{gpu, is_lavapipe};

const F32: Encoding = Encoding::Float(Float::F32);

fn remedies(error: Error) -> Vec<Remedy> {
    let Error::Device(error) = error else { panic!("{error}") };
    error.remedies
}

#[test]
fn a_software_adapter_is_taken_only_when_allowed() {
    match Gpu::find(false) {
        Ok(gpu) => assert!(!is_lavapipe(&gpu)),
        Err(error) => assert!(remedies(error).contains(&Remedy::Backend("cpu"))),
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn unified_memory_is_read_into_directly_and_has_no_budget_of_its_own() {
    let gpu = gpu();
    let card_bytes = gpu.costs(&Weights::new(0).manifest).unwrap().card_bytes;
    assert!(!(card_bytes.is_some() && gpu.hardware().imports));
    assert!(!is_lavapipe(&gpu) || gpu.hardware().imports);
}

#[test]
#[ignore = "needs a GPU adapter"]
fn a_context_that_cannot_be_bound_is_refused_before_loading() {
    let gpu = gpu();
    let mut weights = Weights::new(0);
    weights.state(State::KeyValues { heads: 8, head_width: 512 });
    let ceiling = Shares { positions: Shares::positions_for(1, 1 << 20), ..Shares::default() };
    let loaded = Box::new(gpu).load(&weights.manifest, weights.open(), ceiling, &mut |_| ());
    let error = loaded.err().expect("sixteen gigabytes in one binding");
    assert!(matches!(remedies(error)[..], [Remedy::Context(_), ..]));
}

#[test]
#[ignore = "needs a GPU adapter"]
fn a_matrix_split_over_banks_gives_the_same_bits() {
    let mut weights = Weights::new(1);
    let matrix = weights.dense(301, 96, Encoding::Affine { bits: 8, group: 32, float: Float::F16 });
    let x = Rows { start: 0, count: 11, width: 96 };
    let out = Rows { start: x.floats().end, count: 11, width: 301 };
    let floats = weights.floats(x.floats().len(), 1.0);
    let shares = Shares { tokens: 11, scratch_floats: out.floats().end, ..Shares::default() };
    let results = [usize::MAX, 9000].map(|limit| {
        let gpu = Box::new(gpu().like(|it| it.bank_bytes = it.bank_bytes.min(limit)));
        let mut backend = gpu.load(&weights.manifest, weights.open(), shares, &mut |_| ()).unwrap();
        backend.reserve(shares).unwrap();
        backend.write(x, &floats);
        backend.run(Operation::Project { out, x, matrix }).unwrap();
        let mut result = vec![0.0; out.floats().len()];
        backend.read(out, &mut result).unwrap();
        result
    });
    assert_eq!(results[0], results[1]);
}

#[test]
#[ignore = "needs a GPU adapter"]
fn the_two_kinds_of_products_have_different_numerics() {
    let numerics = |integers| gpu().like(|it| it.integers = integers).numerics();
    assert_ne!(numerics(true), numerics(false));
}

/// Both have biases, and Q2_K has factors for each half of a run.
#[test]
#[ignore = "needs a GPU adapter"]
fn products_in_integers_are_near_the_reference_and_the_same_in_every_kernel() {
    let mut weights = Weights::new(5);
    let matrices = [Encoding::Q4K, Encoding::Q2K].map(|encoding| weights.dense(140, 768, encoding));
    let x = Rows { start: 1, count: 70, width: 768 };
    let out = Rows { start: x.floats().end, count: x.count, width: 140 };
    let floats = weights.floats(x.floats().len(), 1.0);
    let shares = Shares { tokens: x.count, scratch_floats: out.floats().end, ..Shares::default() };
    let load = |device: Box<dyn Device>| {
        device.load(&weights.manifest, weights.open(), shares, &mut |_| ()).unwrap()
    };
    // With sums in floats and any matrix units, and with byte products alone.
    let mut metal = load(Box::new(gpu().as_metal()));
    let mut bytes = load(Box::new(gpu().like(|it| {
        (it.integers, it.abilities) = (true, Abilities { byte_products: true, ..Abilities::NONE })
    })));
    let mut reference = load(Box::new(Reference));
    for matrix in matrices {
        let project = |backend: &mut dyn Backend, first: usize| {
            let [out, input] = [out, x].map(|rows| rows.slice(first..x.count));
            let mut result = vec![0.0; out.floats().len()];
            backend.reserve(shares).unwrap();
            backend.write(x, &floats);
            backend.run(Operation::Project { out, x: input, matrix }).unwrap();
            backend.read(out, &mut result).unwrap();
            result
        };
        let (found, expected) = (project(&mut *metal, 0), project(&mut *reference, 0));
        let squares: f32 = expected.iter().map(|float| float * float).sum();
        let errors: f32 = found.iter().zip(expected).map(|(a, b)| (a - b) * (a - b)).sum();
        // Rounding to bytes costs about 0.4%, so much less would mean that floats were used.
        assert!((0.001..0.01).contains(&(errors / squares).sqrt()), "{errors} of {squares}");
        assert!(found.ends_with(&project(&mut *metal, x.count - 1)));
        assert!(found == project(&mut *bytes, 0));
        assert!(found.ends_with(&project(&mut *bytes, x.count - 1)));
    }
}

/// The rows take more than one stretch, and each expert gets some of the tokens.
#[test]
#[ignore = "needs a GPU adapter"]
fn tokens_that_share_an_expert_get_the_bits_that_each_gets_alone() {
    const WIDTH: usize = 2080;
    const TOKENS: usize = 8;
    let mut weights = Weights::new(6);
    let experts = (0..4).map(|_| weights.expert(WIDTH, 32, [Encoding::Q8_0; 3])).collect();
    let mixture = weights.mixture(Mixture::plain(experts, 3, true));
    let rows = |column: usize, width| Rows { start: column * TOKENS, count: TOKENS, width };
    let (all, operands) =
        (rows(0, 2 * WIDTH + 4), [rows(0, WIDTH), rows(WIDTH, WIDTH), rows(2 * WIDTH, 4)]);
    let mut floats = weights.floats(all.floats().len(), 1.0);
    // Every token picks the first.
    floats[operands[2].floats()].iter_mut().step_by(4).for_each(|logit| *logit = 1.5);
    let shares =
        Shares { tokens: TOKENS, scratch_floats: floats.len(), slots: 4, ..Shares::default() };
    let gpu = Box::new(gpu().like(|it| it.integers = true));
    let mut backend = gpu.load(&weights.manifest, weights.open(), shares, &mut |_| ()).unwrap();
    let mut results = Vec::new();
    // With two slots the host sorts the picks, and with all of them the device does.
    for (slots, at_once) in [(2, 1), (2, TOKENS), (4, 1), (4, TOKENS), (4, 5)] {
        backend.reserve(Shares { slots, ..shares }).unwrap();
        backend.write(all, &floats);
        for tokens in batches(TOKENS, at_once) {
            let [residual, x, logits] = operands.map(|rows| rows.slice(tokens.clone()));
            backend.run(Operation::BeginPass { tokens: x.count }).unwrap();
            backend.run(Operation::Route { mixture, logits }).unwrap();
            backend.run(Operation::Mix { residual, x, scale: 1.0 }).unwrap();
            backend.run(Operation::EndPass).unwrap();
        }
        let mut result = vec![0.0; TOKENS * WIDTH];
        backend.read(operands[0], &mut result).unwrap();
        results.push(result);
    }
    assert!(!floats.starts_with(&results[0]) && results.iter().all(|it| *it == results[0]));
}

/// One head scores half of the groups zero, so the last picks are among ties.
#[test]
#[ignore = "needs a GPU adapter"]
fn a_selection_among_more_groups_than_threads_matches_the_reference() {
    const TOKENS: usize = 640;
    let gpu = gpu();
    let mut weights = Weights::new(4);
    let (state, norm) = (weights.state(State::Index { width: 16 }), weights.norm(16));
    let rows = |column: usize, width| Rows { start: column * TOKENS, count: TOKENS, width };
    let selection = Selection {
        queries: rows(0, 16),
        keys: rows(16, 16),
        angles: rows(32, 4),
        group_angles: rows(36, 4),
        state,
        sequence: SequenceId(0),
        position: 0,
        query_norm: norm,
        key_norm: norm,
        group_positions: 2,
    };
    let (floats, out) = (weights.floats(40 * TOKENS, 1.0), rows(40, 270));
    let shares = Shares {
        positions: Shares::positions_for(1, 768),
        tokens: TOKENS,
        scratch_floats: out.floats().end,
        slots: 0,
    };
    let [found, expected] = [Box::new(gpu) as Box<dyn Device>, Box::new(Reference)].map(|device| {
        let mut backend =
            device.load(&weights.manifest, weights.open(), shares, &mut |_| ()).unwrap();
        backend.reserve(shares).unwrap();
        backend.write(rows(0, 40), &floats);
        backend.run(Operation::Select(out, selection)).unwrap();
        let mut groups = vec![0.0; out.floats().len()];
        backend.read(out, &mut groups).unwrap();
        groups
    });
    assert!(found == expected);
}

/// One token that picks `expert`. Gives the output.
fn run_expert(backend: &mut dyn Backend, mixture: MixtureId, expert: usize) -> [f32; 32] {
    let rows = |start, width| Rows { start, count: 1, width };
    let mut floats = [0.5; 72];
    floats[64 + expert] = 1.0;
    backend.write(rows(0, 72), &floats);
    backend.run(Operation::BeginPass { tokens: 1 }).unwrap();
    backend.run(Operation::Route { mixture, logits: rows(64, 8) }).unwrap();
    backend.run(Operation::Mix { residual: rows(0, 32), x: rows(32, 32), scale: 1.0 }).unwrap();
    backend.run(Operation::EndPass).unwrap();
    let mut output = [0.0; 32];
    backend.read(rows(0, 32), &mut output).unwrap();
    output
}

#[test]
#[ignore = "needs a GPU adapter"]
fn a_layer_that_is_mostly_cached_becomes_resident_and_is_still_counted() {
    let mut weights = Weights::new(2);
    let experts = (0..8).map(|_| weights.expert(32, 32, [F32; 3])).collect();
    let mixture = weights.mixture(Mixture::plain(experts, 1, true));
    let shares = Shares { tokens: 1, scratch_floats: 72, slots: 8, ..Shares::default() };
    for variant in [|gpu| gpu, |gpu: Gpu| gpu.like(|it| it.imports = false)] {
        let gpu = Box::new(variant(gpu()).like(|it| it.bank_bytes = it.bank_bytes.min(100_000)));
        let mut backend = gpu.load(&weights.manifest, weights.open(), shares, &mut |_| ()).unwrap();
        // With too few slots first, so that what the back end knew of its experts goes stale.
        backend.reserve(Shares { slots: 2, ..shares }).unwrap();
        let expected: Vec<_> = (0..8).map(|it| run_expert(backend.as_mut(), mixture, it)).collect();
        backend.reserve(shares).unwrap();
        for (expert, expected) in expected.iter().enumerate().take(6) {
            assert_eq!(&run_expert(backend.as_mut(), mixture, expert), expected);
        }

        weights.write_files(0);
        let before = backend.index().counters();
        for (expert, expected) in expected.iter().enumerate().cycle().take(40) {
            assert_eq!(&run_expert(backend.as_mut(), mixture, expert), expected);
        }
        assert_eq!(backend.index().counters(), Counters { hits: before.hits + 40, ..before });
    }
}
