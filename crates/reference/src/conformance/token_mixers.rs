//! The scenes of the operations that have state.

use spillway_ops::{
    Activation, Attention, Backend, Biases, Convolution, DeltaHeads, Ending, GatedDelta,
    HeadPairing, MOST_TENTATIVE_CALL, Operation, Picked, Result, Rotation, Rows, Selection,
    SequenceId, State, Transform, Window,
};

use super::scenes::{Case, OUTPUT, Precision, Scene};

#[derive(Clone, Copy, Debug)]
pub struct AttentionShape {
    pub key_heads: usize,
    pub group: usize,
    pub head_width: usize,
    pub angles: usize,
    pub gated: bool,
    pub normed: bool,
    pub rotation: Rotation,
    pub sinks: bool,
    pub sight: Sight,
    /// The number of profiles of its biases, and their length.
    pub biases: Option<[usize; 2]>,
}

/// Which positions a token sees.
#[derive(Clone, Copy, Debug)]
pub enum Sight {
    All,
    Window {
        positions: usize,
    },
    /// The tokens of a call see each other, unless the call is at position zero.
    Mutual {
        positions: usize,
        rows: usize,
    },
    Picked {
        groups: usize,
        group_positions: usize,
    },
}

impl Scene {
    /// Adds a case on recurrent state. `apply` is also told how many rows are tentative.
    fn add_recurrent(
        &mut self,
        name: String,
        tokens: usize,
        operands: &[(usize, f32)],
        apply: impl Fn(&mut dyn Backend, &[Rows], (SequenceId, usize), usize) -> Result<()> + 'static,
    ) -> &mut Case {
        // One more output takes the results of the second time.
        let (operands, is_tentative) = ([operands, &operands[..1]].concat(), self.is_tentative);
        self.add(name, tokens, &operands, Precision::Float, move |backend, rows, place| {
            let count = rows[0].count;
            let tentative =
                if is_tentative && count <= MOST_TENTATIVE_CALL { count - 1 } else { 0 };
            apply(backend, rows, place, tentative)?;
            if tentative > 0 {
                let mut again: Vec<_> = rows.iter().map(|rows| rows.slice(1..count)).collect();
                again.swap_remove(0);
                apply(backend, &again, (place.0, place.1 + 1), 0)?;
            }
            Ok(())
        })
    }

    pub fn attention(&mut self, tokens: usize, shape: AttentionShape) {
        let AttentionShape { key_heads, group, head_width, angles, gated, normed, sight, .. } =
            shape;
        let window = |positions, mutual_rows| {
            State::Window(Window { heads: key_heads, head_width, positions, mutual_rows })
        };
        let state = self.weights.state(match sight {
            Sight::Window { positions } => window(positions, 0),
            Sight::Mutual { positions, rows } => window(positions, rows),
            _ => State::KeyValues { heads: key_heads, head_width },
        });
        let sinks =
            shape.sinks.then(|| self.weights.vector(key_heads * group, 1, Transform::PlusOne));
        let profiles =
            shape.biases.map(|[rank, extent]| self.weights.vector(rank, extent, Transform::None));
        let (groups, group_positions) = match sight {
            Sight::Picked { groups, group_positions } => (groups, Some(group_positions)),
            _ => (1, None),
        };
        let query_norm = normed.then(|| self.weights.norm(head_width));
        let key_norm = normed.then(|| self.weights.norm(head_width));
        let (heads, key_floats) = (key_heads * group, key_heads * head_width);
        let operands = [
            (heads * head_width, OUTPUT),
            (heads * head_width * if gated { 2 } else { 1 }, 2.0),
            (key_floats, 2.0),
            (key_floats, 1.0),
            (2 * angles, 3.0),
            (groups, 1.0),
            (heads * shape.biases.map_or(0, |[rank, _]| rank), 3.0),
            (heads, 6.0),
        ];
        let name = format!("{shape:?}");
        let case = self.add(
            name,
            tokens,
            &operands,
            Precision::Half,
            move |backend, rows, (sequence, position)| {
                let attention = Attention {
                    queries: rows[1],
                    keys: rows[2],
                    values: rows[3],
                    angles: rows[4],
                    state,
                    sequence,
                    position,
                    heads,
                    gated,
                    query_norm,
                    key_norm,
                    rotation: shape.rotation,
                    scale: 1.5 / (head_width as f32).sqrt(),
                    causal: position == 0 || !matches!(sight, Sight::Mutual { .. }),
                    sinks,
                    biases: profiles.map(|profiles| Biases {
                        weights: rows[6],
                        profiles,
                        sinks: rows[7],
                    }),
                    picked: group_positions
                        .map(|group_positions| Picked { groups: rows[5], group_positions }),
                };
                backend.run(Operation::Attend(rows[0], attention))
            },
        );
        make_angles(&mut case.operands[4], angles);
        make_picks(&mut case.operands[5], groups, group_positions);
    }

    pub fn delta(&mut self, tokens: usize, heads: DeltaHeads, pairing: HeadPairing) {
        // The two kinds of each come together, to keep the cases few.
        let activation = match pairing {
            HeadPairing::Grouped => Activation::Silu,
            HeadPairing::Tiled => Activation::Sigmoid,
        };
        let state = self.weights.state(State::Delta(heads));
        let convolution = self.weights.vector(heads.channels(), heads.taps, Transform::None);
        let decay_rate = self.weights.vector(heads.value_heads, 1, Transform::NegativeExp);
        let decay_bias = self.weights.vector(heads.decays(), 1, Transform::None);
        let norm = self.weights.norm(heads.value_width);
        let width = heads.value_heads * heads.value_width;
        let operands = [
            (width, OUTPUT),
            (heads.channels(), 2.0),
            (width, 3.0),
            (heads.decays(), 3.0),
            (heads.value_heads, 3.0),
        ];
        let name = format!("{heads:?}, {pairing:?}");
        let case =
            self.add_recurrent(name, tokens, &operands, move |backend, rows, place, tentative| {
                let delta = GatedDelta {
                    mixed: rows[1],
                    gate: rows[2],
                    alpha: rows[3],
                    beta: rows[4],
                    state,
                    sequence: place.0,
                    position: place.1,
                    tentative,
                    convolution,
                    decay_rate,
                    decay_bias,
                    decay_floor: -3.0,
                    norm,
                    pairing,
                    activation,
                };
                backend.run(Operation::GatedDelta(rows[0], delta))
            });
        // Slow decay, so that old tokens matter; and two steps that overflow a careless softplus.
        case.operands[3].iter_mut().for_each(|alpha| *alpha -= 4.0);
        case.operands[3][heads.decays()] = 100.0;
        case.operands[3][2 * heads.decays()] = -100.0;
    }

    pub fn convolution(&mut self, tokens: usize, width: usize, dilation: usize) {
        self.convolution_with(tokens, [width, dilation], 0, Ending::Silu);
    }

    /// Each token has weights of its own for so many `groups` of channels.
    pub fn convolution_with(
        &mut self,
        tokens: usize,
        [width, dilation]: [usize; 2],
        groups: usize,
        ending: Ending,
    ) {
        const TAPS: usize = 4;
        let state = self.weights.state(State::History { rows: (TAPS - 1) * dilation, width });
        let weights = self.weights.vector(width, TAPS, Transform::Transposed);
        let adds = matches!(ending, Ending::Residual { adds: true, .. });
        let operands =
            [(width, if adds { 1.0 } else { OUTPUT }), (width, 2.0), (groups * TAPS, 1.0)];
        let name = format!("convolution of {width} in {groups}, dilated by {dilation}, {ending:?}");
        self.add_recurrent(name, tokens, &operands, move |backend, rows, place, tentative| {
            let (input, own_weights, (sequence, position)) = (rows[1], rows[2], place);
            let convolution = Convolution {
                input,
                weights,
                own_weights,
                ending,
                dilation,
                state,
                sequence,
                position,
                tentative,
            };
            backend.run(Operation::Convolve(rows[0], convolution))
        });
    }

    /// `heads` heads of `width` pick so many `groups` of so many positions.
    pub fn selection(&mut self, tokens: usize, [heads, width]: [usize; 2], groups: [usize; 2]) {
        let ([picks, group_positions], angles) = (groups, width / 4);
        let state = self.weights.state(State::Index { width });
        let [query_norm, key_norm] = [(); 2].map(|()| self.weights.norm(width));
        let operands = [
            (picks, OUTPUT),
            (heads * width, 2.0),
            (width, 2.0),
            (2 * angles, 3.0),
            (2 * angles, 3.0),
        ];
        let name = format!("selection of {groups:?} by {heads} heads of {width}");
        let case = self.add(name, tokens, &operands, Precision::Float, move |backend, rows, at| {
            let selection = Selection {
                queries: rows[1],
                keys: rows[2],
                angles: rows[3],
                group_angles: rows[4],
                state,
                sequence: at.0,
                position: at.1,
                query_norm,
                key_norm,
                group_positions,
            };
            backend.run(Operation::Select(rows[0], selection))
        });
        case.operands[3..].iter_mut().for_each(|rows| make_angles(rows, angles));
    }
}

/// Fills each row with so many of its token's complete `groups`, drawn at random.
pub(super) fn make_picks(rows: &mut [f32], groups: usize, group_positions: Option<usize>) {
    let mut random = fastrand::Rng::with_seed(0);
    for (token, row) in rows.chunks_mut(groups).enumerate() {
        let complete = group_positions.map_or(0, |positions| (token + 1) / positions);
        let mut picked = random.choose_multiple(0..complete, groups);
        picked.sort_unstable();
        row.fill(-1.0);
        row.iter_mut().zip(picked).for_each(|(float, group)| *float = group as f32);
    }
}

/// Turns the first half of each row into cosines and sines.
pub(super) fn make_angles(rows: &mut [f32], angles: usize) {
    for row in rows.chunks_mut(2 * angles.max(1)) {
        for index in 0..angles {
            (row[angles + index], row[index]) = row[index].sin_cos();
        }
    }
}
