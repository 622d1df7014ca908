//! The scenes and the tests of groups of positions that are kept as one row each.

use spillway_ops::{
    Blocks, Latents, MOST_TENTATIVE_CALL, Operation, Picking, Pooling, Rows, Rowwise, State,
    Transform,
};

use super::rig::{Subject, assert_identical};
use super::scenes::{OUTPUT, Precision, Scene};

impl Scene {
    /// `shape` is a row's width and a group's positions. `parts` is two if the groups overlap, and otherwise one.
    pub fn pooling(&mut self, tokens: usize, shape: [usize; 2], parts: usize, biased: bool) {
        let ([width, group_positions], inputs) = (shape, parts * shape[0]);
        let state = self.weights.state(Pooling::ring(inputs, parts * group_positions));
        let bias = biased.then(|| self.weights.vector(group_positions, inputs, Transform::None));
        let name = format!("pooling {parts} of {shape:?}");
        let operands = [(width, OUTPUT), (inputs, 2.0), (inputs, 3.0)];
        let case = self.add(name, tokens, &operands, Precision::Float, move |backend, rows, at| {
            let (values, gates, (sequence, position)) = (rows[1], rows[2], at);
            let pooling =
                Pooling { values, gates, bias, group_positions, state, sequence, position };
            backend.run(Operation::Pool(rows[0], pooling))
        });
        // Gates that overflow a careless exponential.
        case.operands[2][inputs..3 * inputs].iter_mut().for_each(|gate| *gate *= 40.0);
    }

    /// Stores rows, and has `heads` heads pick so many. With `blocks`, they first pick so many blocks
    /// of so many groups, and the result has those too.
    pub fn picking(
        &mut self,
        tokens: usize,
        shape: [usize; 2],
        [heads, picks]: [usize; 2],
        blocks: Option<[usize; 2]>,
    ) {
        let [width, group_positions] = shape;
        let state = self.weights.state(State::Latents { width, group_positions });
        let name = format!("{picks} of {shape:?} by {heads} heads, in {blocks:?}");
        let coarse = blocks.map_or(0, |[count, _]| count);
        let operands = [
            (picks + coarse, OUTPUT),
            (width, 2.0),
            (heads * width, 2.0),
            (heads, 2.0),
            (picks, OUTPUT),
            (coarse.max(1), OUTPUT),
        ];
        let case = self.add(name, tokens, &operands, Precision::Float, move |backend, rows, at| {
            let (queries, weights, (sequence, position)) = (rows[2], rows[3], at);
            let latents = Latents {
                rows: rows[1],
                norm: None,
                angles: Rows::NONE,
                state,
                sequence,
                position,
            };
            backend.run(Operation::Remember(latents))?;
            let mut pick = |from: Rows, blocks, to_column| {
                let picking = Picking { queries, weights, blocks, state, sequence, position };
                backend.run(Operation::Pick(from, picking))?;
                let copy = Rowwise::Copy {
                    from,
                    parts: 1,
                    from_column: 0,
                    to_column,
                    columns: from.width,
                };
                backend.run(Operation::Rowwise(rows[0], copy))
            };
            let Some([_, groups]) = blocks else { return pick(rows[4], Blocks::None, 0) };
            pick(rows[5], Blocks::Pick { groups }, picks)?;
            pick(rows[4], Blocks::Within { groups, picked: rows[5] }, 0)
        });
        // Quarters make every sum exact, so scores tie on all back ends or on none.
        case.operands[1..4].iter_mut().flatten().for_each(|x| *x = (4.0 * *x).round() / 4.0);
    }
}

pub fn pooling_matches_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(40);
    scene.pooling(70, [48, 4], 2, true);
    scene.pooling(41, [272, 2], 1, false);
    scene.pooling(260, [16, 128], 1, true);
    subject.check(&scene);
}

pub fn pooling_forgets_tentative_tokens(subject: &Subject) {
    let mut scene = Scene::new(41);
    scene.pooling(48, [16, 4], 2, true);
    let (mut rig, case) = (subject.load(&scene), &mut scene.cases[0]);
    let (expected, mut actual) = (rig.whole(case), Vec::new());
    for first in (0..32).step_by(3) {
        case.operands.iter_mut().for_each(|operand| operand.reverse());
        rig.run(case, first..first + MOST_TENTATIVE_CALL).unwrap();
        case.operands.iter_mut().for_each(|operand| operand.reverse());
        actual.extend(rig.run(case, first..first + 3).unwrap());
    }
    assert_identical(case, "after other tokens", &actual, &expected[..actual.len()]);
}

pub fn picks_match_the_reference_in_any_pieces(subject: &Subject) {
    let mut scene = Scene::new(42);
    scene.picking(50, [128, 4], [Picking::MOST_HEADS, 5], None);
    scene.picking(270, [16, 1], [3, 7], None);
    scene.picking(60, [48, 2], [19, 4], Some([3, 3]));
    scene.picking(70, [16, 16], [2, 2], None);
    subject.check(&scene);
}
