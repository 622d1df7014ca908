//! One function for each test of the suite.

use std::ops::Range;

use spillway_formats::Encoding::{self, Affine, Q4_0, Q4K, Q5_1, Q5K, Q6K, Q8_0};
use spillway_formats::Float;
use spillway_ops::{
    DeltaHeads, Error, Gating, Groups, HeadPairing, MixtureId, Operation, Rotation, Router, Score,
    SequenceId, StateId,
};

use super::latent::{COMPRESSED, LATENT};
use super::rig::{self, Subject, assert_identical};
use super::scenes::{MixtureShape, Scene};
use super::token_mixers::{AttentionShape, Sight};

const F32: Encoding = Encoding::Float(Float::F32);
const BF16: Encoding = Encoding::Float(Float::Bf16);

pub(super) const ATTENTION: AttentionShape = AttentionShape {
    key_heads: 2,
    group: 2,
    head_width: 16,
    angles: 8,
    gated: false,
    normed: false,
    rotation: Rotation::Halves,
    sinks: false,
    sight: Sight::All,
    biases: None,
};
const DELTA: DeltaHeads = DeltaHeads {
    key_heads: 2,
    value_heads: 4,
    key_width: 16,
    value_width: 32,
    taps: 4,
    decays_by_channel: false,
};
pub(super) const MIXTURE: MixtureShape = MixtureShape {
    experts: 12,
    picks: 3,
    width: 96,
    hidden: 32,
    encodings: [BF16; 3],
    router: Router::softmax(true),
    selection_bias: false,
    expert_scales: false,
    gating: Gating::Silu,
    interleaved: false,
    biased: false,
};

pub fn elementwise_operations_match_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(1);
    for width in [1, 17, 100, 1056] {
        scene.elementwise(23, width);
    }
    for width in [32, 96, 1056] {
        scene.rms_norm(70, width);
    }
    subject.check(&scene);
}

fn check_products(subject: &Subject, wanted: fn(&Encoding) -> bool, shapes: &[(usize, usize)]) {
    let mut scene = Scene::new(2);
    for encoding in Encoding::all().filter(wanted) {
        for &(rows, blocks) in shapes {
            scene.product(70, rows, blocks * encoding.block_weights().max(32), encoding);
        }
    }
    subject.check(&scene);
}

/// Rows, and blocks in a row.
const PRODUCTS: [(usize, usize); 5] = [(1, 5), (3, 19), (17, 1), (33, 7), (100, 3)];

pub fn float_products_match_the_reference_in_any_pieces(subject: &Subject) {
    check_products(subject, |encoding| matches!(encoding, Encoding::Float(_)), &PRODUCTS);
}

pub fn block_products_match_the_reference_in_any_pieces(subject: &Subject) {
    check_products(subject, |encoding| Encoding::BLOCKS.contains(encoding), &PRODUCTS);
}

pub fn affine_products_match_the_reference_in_any_pieces(subject: &Subject) {
    check_products(subject, |encoding| matches!(encoding, Affine { .. }), &[(3, 11), (33, 3)]);
}

pub fn a_product_may_take_only_the_first_rows(subject: &Subject) {
    let mut scene = Scene::new(31);
    for encoding in [BF16, Encoding::Q6K, Affine { bits: 4, group: 64, float: Float::Bf16 }] {
        scene.product_of_first(20, 37, [100, 256], encoding);
    }
    subject.check(&scene);
}

pub fn encodings_without_a_decoder_are_refused(subject: &Subject) {
    let mut scene = Scene::new(15);
    scene.mixture(1, MIXTURE);
    let device = subject.device();
    // Widths and group sizes that no decoder should take for its own.
    for (bits, group) in [(1, 64), (7, 32), (4, 16), (8, 96)] {
        let encoding = Affine { bits, group, float: Float::Bf16 };
        let [mut dense, mut routed] = [(); 2].map(|()| scene.weights.manifest.clone());
        dense.matrices[0].encoding = encoding;
        routed.mixtures[0].experts.iter_mut().for_each(|expert| expert.up.encoding = encoding);
        for manifest in [dense, routed] {
            let Err(Error::Device(error)) = device.costs(&manifest) else {
                panic!("{encoding} was not refused");
            };
            let names = [&encoding.to_string(), device.backend()];
            assert!(names.iter().all(|name| error.cause.contains(name)), "{error:?}");
            assert!(!error.remedies.is_empty());
        }
    }
}

pub fn attention_matches_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(3);
    let rotation = Rotation::Adjacent;
    scene.attention(70, AttentionShape { group: 1, key_heads: 3, ..ATTENTION });
    scene.attention(70, AttentionShape { head_width: 64, angles: 32, rotation, ..ATTENTION });
    scene.attention(70, AttentionShape { group: 3, head_width: 48, normed: true, ..ATTENTION });
    scene.attention(70, AttentionShape { group: 8, angles: 3, gated: true, rotation, ..ATTENTION });
    scene.attention(21, AttentionShape { group: 11, key_heads: 1, ..ATTENTION });
    scene.attention(21, AttentionShape { key_heads: 1, head_width: 512, ..ATTENTION });
    subject.check(&scene);
}

pub fn long_attention_matches_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(4);
    scene.attention(1100, AttentionShape { key_heads: 1, ..ATTENTION });
    subject.check(&scene);
}

pub fn the_delta_rule_matches_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(5);
    scene.delta(70, DELTA, HeadPairing::Grouped);
    let odd = DeltaHeads { value_heads: 6, key_width: 48, value_width: 16, taps: 2, ..DELTA };
    scene.delta(70, odd, HeadPairing::Tiled);
    let wide = DeltaHeads {
        key_heads: 1,
        value_heads: 1,
        key_width: 256,
        value_width: 80,
        taps: 8,
        decays_by_channel: false,
    };
    scene.delta(23, wide, HeadPairing::Grouped);
    scene.delta(40, DeltaHeads { decays_by_channel: true, ..odd }, HeadPairing::Grouped);
    subject.check(&scene);
}

pub fn tentative_rows_stay_out_of_the_state(subject: &Subject) {
    let mut scene = Scene::new(14);
    scene.is_tentative = true;
    scene.delta(50, DELTA, HeadPairing::Grouped);
    scene.delta(50, DeltaHeads { key_width: 256, taps: 8, ..DELTA }, HeadPairing::Tiled);
    let by_channel = DeltaHeads { key_width: 128, decays_by_channel: true, ..DELTA };
    scene.delta(50, DeltaHeads { value_heads: 2, ..by_channel }, HeadPairing::Tiled);
    scene.convolution(50, 96, 3);
    let mut rig = subject.load(&scene);
    for case in &scene.cases {
        let expected = rig.whole(case);
        assert_identical(
            case,
            "tentatively",
            &rig.pieces(case, &[3, 2, 8, 16, 5, 9, 4]),
            &expected,
        );
    }
}

/// Those of Qwen3.6-35B-A3B.
pub fn real_head_shapes_match_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(6);
    let shape = AttentionShape { group: 8, head_width: 256, angles: 32, ..ATTENTION };
    scene.attention(19, AttentionShape { gated: true, normed: true, ..shape });
    let heads = DeltaHeads {
        key_heads: 16,
        value_heads: 32,
        key_width: 128,
        value_width: 128,
        taps: 4,
        decays_by_channel: false,
    };
    scene.delta(9, heads, HeadPairing::Tiled);
    subject.check(&scene);
}

/// Layers whose experts differ in size, as they do in a GGUF.
fn mixtures() -> Scene {
    let mut scene = Scene::new(7);
    let affine = |bits, group| Affine { bits, group, float: Float::Bf16 };
    scene.mixture(70, MIXTURE);
    let shape = MixtureShape { experts: 33, picks: 8, router: Router::softmax(false), ..MIXTURE };
    scene.mixture(40, MixtureShape { encodings: [Q8_0, Q4_0, Q5_1], ..shape });
    let shape = MixtureShape { experts: 5, picks: 2, width: 256, hidden: 256, ..MIXTURE };
    scene.mixture(23, MixtureShape { encodings: [Q4K, Q5K, Q6K], ..shape });
    let shape = MixtureShape { experts: 3, picks: 1, width: 192, hidden: 96, ..MIXTURE };
    let encodings = [affine(4, 64), affine(4, 64), affine(8, 32)];
    scene.mixture(23, MixtureShape { encodings, ..shape });
    scene
}

pub fn mixtures_match_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = mixtures();
    // The most experts and picks; then every expert for every token, with mixed kinds of weights.
    scene.mixture(4, MixtureShape { experts: 1024, picks: 32, width: 32, ..MIXTURE });
    let encodings = [F32, Q8_0, BF16];
    scene.mixture(150, MixtureShape { experts: 2, picks: 2, encodings, ..MIXTURE });
    subject.check(&scene);
}

pub fn mixtures_do_not_depend_on_the_slots_or_on_what_is_cached(subject: &Subject) {
    let scene = mixtures();
    let mut rig = subject.load(&scene);
    let expected: Vec<_> = scene.cases.iter().map(|case| rig.whole(case)).collect();
    let (fewest, all) = (rig.costs.minimum_slots, rig.ceiling.slots);
    for slots in [all, fewest, all.min(fewest + 9), all] {
        for (case, expected) in scene.cases.iter().zip(&expected) {
            rig.reserve_for(case, 0..case.tokens, slots);
            let how = format!("with {slots} slots");
            assert_identical(case, &how, &rig.pieces(case, &[1, 1, 1, 2, 30]), expected);
            assert_identical(case, &how, &rig.whole(case), expected);
        }
    }
}

pub fn ties_and_nan_logits_follow_router_order(subject: &Subject) {
    let mut scene = Scene::new(8);
    let groups = Some(Groups { count: 4, kept: 2, summed: 1 });
    let sigmoid = Router { score: Score::Sigmoid, groups, ..Router::softmax(true) };
    for router in [Router::softmax(true), Router::softmax(false), sigmoid] {
        let logits = &mut scene.mixture(23, MixtureShape { router, ..MIXTURE }).operands[2];
        for (index, logit) in logits.iter_mut().enumerate() {
            // Rounding makes ties, and both zeros.
            *logit = if index % 5 == 0 { f32::NAN.copysign(*logit) } else { logit.round() };
        }
        // A row with fewer numbers than picks, and one that overflows a careless softmax.
        logits[2..MIXTURE.experts].fill(f32::NAN);
        logits[MIXTURE.experts..][..MIXTURE.experts].iter_mut().for_each(|logit| *logit += 200.0);
    }
    subject.check(&scene);
}

pub fn logits_that_are_all_nan_spoil_only_their_token(subject: &Subject) {
    let mut scene = Scene::new(9);
    scene.mixture(7, MIXTURE);
    let mut rig = subject.load(&scene);
    let case = &mut scene.cases[0];
    let expected = rig.whole(case);
    case.operands[2][..MIXTURE.experts].fill(f32::NAN);
    case.operands[2][MIXTURE.experts..][..MIXTURE.experts].fill(f32::INFINITY);
    let rest = 2 * case.width()..;
    assert_identical(case, "beside NaN", &rig.whole(case)[rest.clone()], &expected[rest]);
}

/// One layer of each kind of state. Case `i` has state `i`, and the last also the one after it.
fn stateful(tokens: usize) -> Scene {
    let mut scene = Scene::new(10);
    scene.attention(tokens, ATTENTION);
    scene.delta(tokens, DELTA, HeadPairing::Grouped);
    let sight = Sight::Window { positions: 20 };
    scene.attention(tokens, AttentionShape { key_heads: 1, sight, ..ATTENTION });
    scene.selection(tokens, [2, 16], [4, 4]);
    scene.convolution(tokens, 32, 3);
    scene.pooling(tokens, [16, 2], 2, true);
    scene.latent_attention(tokens, LATENT);
    scene.latent_attention(tokens, COMPRESSED);
    scene
}

pub fn growing_and_shrinking_keeps_state(subject: &Subject) {
    let scene = stateful(600);
    let expected: Vec<_> = {
        let mut rig = subject.load(&scene);
        scene.cases.iter().map(|case| rig.whole(case)).collect()
    };
    let mut rig = subject.load(&scene);
    for (case, expected) in scene.cases.iter().zip(&expected) {
        let mut actual = Vec::new();
        for tokens in [0..5, 5..6, 6..300, 300..301, 301..590, 590..600] {
            if tokens.start == 5 || tokens.start == 300 {
                rig.backend.reserve(rig.ceiling).unwrap();
            }
            rig.reserve_for(case, tokens.clone(), rig.costs.minimum_slots);
            actual.extend(rig.run(case, tokens).unwrap());
        }
        assert_identical(case, "across reservations", &actual, expected);
    }
}

pub fn restored_state_continues_exactly(subject: &Subject) {
    let scene = stateful(300);
    let (mut first, mut second) = (subject.load(&scene), subject.load(&scene));
    second.sequence = SequenceId(2);
    let shapes = &scene.weights.manifest.states;
    for (number, case) in scene.cases.iter().enumerate() {
        let end = if number + 1 == scene.cases.len() { shapes.len() } else { number + 1 };
        for positions in [2, 271] {
            first.backend.reserve(first.ceiling).unwrap();
            first.run(case, 0..positions).unwrap();
            let mut pieces = Vec::new();
            for (state, shape) in shapes.iter().enumerate().take(end).skip(number) {
                let mut save = |positions: Range<usize>| {
                    let mut saved = vec![0; shape.bytes_in(positions.clone())];
                    first
                        .backend
                        .save(SequenceId(0), StateId(state), positions, &mut saved)
                        .unwrap();
                    saved
                };
                let (mut start, end) = (save(0..positions), save(positions / 2..positions));
                assert!(start.ends_with(&end), "{}: saved pieces can be cut", case.name);
                start.truncate(shape.bytes(positions / 2));
                pieces.push((StateId(state), 0..positions / 2, start));
                pieces.push((StateId(state), positions / 2..positions, end));
            }
            let rest = positions..positions + 20;
            let expected = first.run(case, rest.clone()).unwrap();
            for rig in [&mut first, &mut second] {
                rig.reserve_for(case, rest.clone(), rig.costs.minimum_slots);
                for (state, positions, bytes) in &pieces {
                    rig.backend.restore(rig.sequence, *state, positions.clone(), bytes).unwrap();
                }
                assert_identical(
                    case,
                    "restored",
                    &rig.run(case, rest.clone()).unwrap(),
                    &expected,
                );
            }
        }
    }
}

pub fn sequences_keep_apart_and_outlive_each_other(subject: &Subject) {
    let mut scene = stateful(160);
    let mut rig = subject.load(&scene);
    for case in &mut scene.cases {
        rig.backend.reserve(rig.ceiling).unwrap();
        rig.sequence = SequenceId(1);
        let expected = rig.whole(case);
        let mut actual = Vec::new();
        for tokens in [0..130, 130..131, 131..150] {
            rig.sequence = SequenceId(2);
            actual.extend(rig.run(case, tokens.clone()).unwrap());
            rig.sequence = SequenceId(0);
            case.operands.iter_mut().for_each(|operand| operand.reverse());
            rig.run(case, tokens).unwrap();
            case.operands.iter_mut().for_each(|operand| operand.reverse());
        }
        let mut alone = rig.ceiling;
        alone.positions[..2].fill(0);
        rig.backend.reserve(alone).unwrap();
        rig.sequence = SequenceId(2);
        actual.extend(rig.run(case, 150..160).unwrap());
        assert_identical(case, "beside another sequence", &actual, &expected);
    }
}

pub fn preloaded_experts_change_nothing(subject: &Subject) {
    let mut scene = Scene::new(12);
    scene.mixture(3, MixtureShape { experts: 40, picks: 12, ..MIXTURE });
    let case = &scene.cases[0];
    let expected = subject.load(&scene).whole(case);
    let mut rig = subject.load(&scene);
    let all: Vec<_> = (0..40).collect();
    for slots in [rig.costs.minimum_slots, rig.ceiling.slots] {
        rig.reserve_for(case, 0..case.tokens, slots);
        rig.backend.preload(MixtureId(0), &all).unwrap();
        let misses = rig.backend.index().counters().misses;
        assert_identical(case, "after preloading", &rig.whole(case), &expected);
        assert!(slots < all.len() || rig.backend.index().counters().misses == misses);
    }
}

pub fn going_back_forgets_what_came_later(subject: &Subject) {
    let mut scene = stateful(70);
    let mut rig = subject.load(&scene);
    // Recurrent state can go back only to the start.
    for (case, back_to) in scene.cases.iter_mut().zip([37, 0, 0, 37, 0, 0, 37, 0]) {
        let expected = rig.whole(case);
        let operands = case.operands.clone();
        case.operands.iter_mut().for_each(|operand| operand.fill(f32::NAN));
        rig.run(case, back_to..70).unwrap();
        case.operands = operands;
        let mut actual = rig.run(case, back_to..back_to + 1).unwrap();
        actual.extend(rig.run(case, back_to + 1..60).unwrap());
        let rows = back_to * case.width()..60 * case.width();
        assert_identical(case, "after going back", &actual, &expected[rows]);
    }
}

pub fn a_shrunken_file_is_an_error_until_it_is_whole_again(subject: &Subject) {
    let mut scene = Scene::new(11);
    scene.mixture(23, MixtureShape { experts: 40, picks: 12, ..MIXTURE });
    let case = &scene.cases[0];
    let expected = subject.load(&scene).whole(case);
    for (tokens, few_slots) in [(1, false), (1, true), (23, false), (23, true)] {
        let mut rig = subject.load(&scene);
        let slots = if few_slots { rig.costs.minimum_slots } else { rig.ceiling.slots };
        rig.reserve_for(case, 0..case.tokens, slots);
        // The first experts can still be read.
        if !scene.weights.cut_open_files(50_001) {
            continue;
        }
        for _ in 0..2 {
            let error = rig.run(case, 0..tokens).expect_err("the experts are gone");
            assert!(matches!(error, Error::Store(_)), "{error}");
        }
        scene.weights.write_files(usize::MAX);
        assert_identical(case, "after the error", &rig.whole(case), &expected);
    }
}

pub fn a_shrunken_file_fails_the_load(subject: &Subject) {
    let mut scene = Scene::new(12);
    scene.product(5, 100, 96, BF16);
    let (device, manifest) = (subject.device(), &scene.weights.manifest);
    let ceiling = rig::ceiling(&scene, &device.costs(manifest).unwrap());
    let files = scene.weights.open();
    let is_cut = scene.weights.cut_open_files(10_001);
    let loaded = device.load(manifest, files, ceiling, &mut |_| ());
    assert!(if is_cut { matches!(loaded, Err(Error::Store(_))) } else { loaded.is_ok() });
}

pub fn a_pass_dropped_after_routing_leaves_no_trace(subject: &Subject) {
    let mut scene = Scene::new(13);
    scene.mixture(23, MIXTURE);
    scene.mixture(23, MIXTURE);
    let (dropped, case) = (&scene.cases[0], &scene.cases[1]);
    let expected = subject.load(&scene).whole(case);
    let mut rig = subject.load(&scene);
    let drop_pass = |rig: &mut rig::Rig, tokens| {
        let logits = rig.stage(dropped, 0..tokens)[2];
        rig.backend.run(Operation::BeginPass { tokens }).unwrap();
        rig.backend.run(Operation::Route { mixture: MixtureId(0), logits }).unwrap();
        rig.backend.start();
    };
    for slots in [rig.costs.minimum_slots, rig.ceiling.slots] {
        // What follows the dropped pass: a reservation, a pass, and at last the back end's drop.
        for tokens in [1, 23] {
            rig.reserve_for(case, 0..case.tokens, slots);
            drop_pass(&mut rig, tokens);
            assert_identical(case, "after a dropped pass", &rig.whole(case), &expected);
            drop_pass(&mut rig, tokens);
        }
    }
}
