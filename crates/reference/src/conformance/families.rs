//! The tests of what only some families use.

use spillway_formats::Encoding::{Q4_0, Q5_1, Q8_0};
use spillway_ops::{Ending, Gating, Groups, MOST_EXPERTS, MOST_GROUPS, Router, Score};

use super::behaviours::{ATTENTION, MIXTURE};
use super::rig::Subject;
use super::scenes::{MixtureShape, Scene};
use super::token_mixers::{AttentionShape, Sight};

pub fn rowwise_operations_match_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(20);
    scene.all_rowwise(9, 3, 17);
    scene.all_rowwise(3, 4, 320);
    // Longer than a GPU's threads load at once.
    scene.all_rowwise(2, 2, 2400);
    subject.check(&scene);
}

pub fn products_in_scratch_match_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(21);
    scene.scratch_product(70, 37, 96);
    scene.scratch_product(3, 1, 32);
    subject.check(&scene);
}

pub fn windows_and_sinks_match_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(22);
    let shape = |positions| AttentionShape {
        key_heads: 1,
        sight: Sight::Window { positions },
        ..ATTENTION
    };
    scene.attention(40, AttentionShape { sinks: true, ..ATTENTION });
    // Both go round their rings.
    scene.attention(300, AttentionShape { sinks: true, ..shape(7) });
    scene.attention(420, shape(130));
    subject.check(&scene);
}

pub fn biased_attention_matches_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(40);
    let shape = AttentionShape { angles: 0, key_heads: 1, group: 3, ..ATTENTION };
    // The profiles end inside the context, and then with the window, which goes round its ring.
    scene.attention(150, AttentionShape { key_heads: 2, biases: Some([5, 70]), ..shape });
    let sight = Sight::Window { positions: 37 };
    scene.attention(270, AttentionShape { sight, biases: Some([16, 37]), ..shape });
    subject.check(&scene);
}

pub fn rows_of_one_call_can_see_each_other(subject: &Subject) {
    let mut scene = Scene::new(23);
    let sight = Sight::Mutual { positions: 100, rows: 150 };
    scene.attention(400, AttentionShape { key_heads: 1, sight, ..ATTENTION });
    subject.check_calls(&scene, &[200, 150, 1, 3, 46]);
}

pub fn sparse_attention_matches_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(24);
    scene.selection(70, [2, 16], [5, 2]);
    scene.selection(60, [4, 128], [3, 4]);
    let shape = |groups, group_positions| AttentionShape {
        sight: Sight::Picked { groups, group_positions },
        ..ATTENTION
    };
    scene.attention(50, AttentionShape { group: 12, gated: true, ..shape(3, 2) });
    scene.attention(290, AttentionShape { key_heads: 1, ..shape(33, 4) });
    subject.check(&scene);
}

pub fn convolutions_match_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(25);
    scene.convolution(40, 96, 3);
    scene.convolution(23, 1056, 1);
    for (groups, adds) in [(0, true), (3, false)] {
        scene.convolution_with(70, [288, 1], groups, Ending::Residual { scale: 0.4, adds });
    }
    subject.check(&scene);
}

pub fn other_kinds_of_experts_match_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(26);
    let shape = MixtureShape { experts: 5, hidden: 96, ..MIXTURE };
    let encodings = [Q8_0, Q4_0, Q5_1];
    scene.mixture(
        23,
        MixtureShape { gating: Gating::Gelu, expert_scales: true, encodings, ..shape },
    );
    scene.mixture(23, MixtureShape { gating: Gating::ClampedSilu { limit: 0.5 }, ..shape });
    let gating = Gating::Softcapped { gate_cap: 0.4, up_cap: 1.5 };
    scene.mixture(23, MixtureShape { gating, ..shape });
    let shape =
        MixtureShape { gating: Gating::Clamped { slope: 1.7, limit: 1.5 }, biased: true, ..shape };
    scene.mixture(23, shape);
    scene.mixture(23, MixtureShape { interleaved: true, ..shape });
    scene.mixture(23, MixtureShape { interleaved: true, encodings: [Q8_0; 3], ..shape });
    subject.check(&scene);
}

pub fn other_routers_match_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(27);
    let groups = |count, kept, summed| Some(Groups { count, kept, summed });
    for (experts, score, selection_bias, groups, normalize) in [
        (24, Score::Sigmoid, true, groups(6, 2, 2), true),
        (12, Score::Sigmoid, false, None, false),
        (20, Score::SqrtSoftplus, true, None, true),
        (12, Score::Softmax, true, None, true),
        (36, Score::Softmax, false, groups(3, 1, 1), false),
        (MOST_EXPERTS, Score::Sigmoid, true, groups(MOST_GROUPS, 3, 2), true),
    ] {
        let router = Router { score, groups, scale: 2.5, ..Router::softmax(normalize) };
        let shape =
            MixtureShape { experts, picks: 5, width: 32, router, selection_bias, ..MIXTURE };
        scene.mixture(if experts == MOST_EXPERTS { 3 } else { 19 }, shape);
    }
    subject.check(&scene);
}
