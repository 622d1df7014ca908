//! The operations under test, with their weights and inputs.

use spillway_formats::{Encoding, Float};
use spillway_ops::{
    Activation, Attention, Backend, DeltaHeads, ExpertBiases, Factor, GatedDelta, Gating,
    HeadPairing, MOST_TENTATIVE_CALL, Mixture, Operation, Picked, Result, Rotation, Rows,
    SequenceId, State, Transform, Window,
};

use super::Weights;

/// Runs an operation on its operands' rows, the first of which is at a position of a sequence.
type Apply = dyn Fn(&mut dyn Backend, &[Rows], (SequenceId, usize)) -> Result<()>;

/// What limits the agreement of two correct back ends.
#[derive(Clone, Copy)]
pub enum Precision {
    Float,
    /// A key or value may round to the neighbouring `f16`.
    Half,
    /// The error of this many products with quantized matrices.
    Quantized {
        products: f32,
    },
}

/// One operation over a run of tokens.
pub struct Case {
    pub name: String,
    pub tokens: usize,
    /// One row a token. The result is left in the first.
    pub operands: Vec<Vec<f32>>,
    pub precision: Precision,
    pub apply: Box<Apply>,
}

impl Case {
    pub fn width(&self) -> usize {
        self.operands[0].len() / self.tokens
    }

    pub fn locate(&self, index: usize) -> String {
        format!("float {} of row {}", index % self.width(), index / self.width())
    }
}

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

#[derive(Clone, Copy, Debug)]
pub struct MixtureShape {
    pub experts: usize,
    pub picks: usize,
    pub width: usize,
    pub hidden: usize,
    pub encodings: [Encoding; 3],
    pub normalize: bool,
    pub scaled: bool,
    pub gating: Gating,
    pub interleaved: bool,
    pub biased: bool,
}

/// Cases that are loaded together, as one model.
pub struct Scene {
    pub weights: Weights,
    pub cases: Vec<Case>,
    /// Whether short calls to recurrent state take all but their first row tentatively, and then again.
    pub is_tentative: bool,
}

impl Scene {
    pub fn new(seed: u64) -> Self {
        Self { weights: Weights::new(seed), cases: Vec::new(), is_tentative: false }
    }

    /// Adds a case whose operands have the given widths and bounds. A bound of NaN makes an output.
    pub(super) fn add(
        &mut self,
        name: String,
        tokens: usize,
        operands: &[(usize, f32)],
        precision: Precision,
        apply: impl Fn(&mut dyn Backend, &[Rows], (SequenceId, usize)) -> Result<()> + 'static,
    ) -> &mut Case {
        let floats = |&(width, bound): &(usize, f32)| self.weights.floats(tokens * width, bound);
        let operands = operands.iter().map(floats).collect();
        self.cases.push(Case { name, tokens, operands, precision, apply: Box::new(apply) });
        self.cases.last_mut().expect("a case was just added")
    }

    /// Adds a case on recurrent state. `apply` is also told how many rows are tentative.
    pub(super) fn add_recurrent(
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

    pub fn elementwise(&mut self, tokens: usize, width: usize) {
        let name = |operation: &str| format!("{operation} of width {width}");
        let exact = Precision::Float;
        let operands = [(width, 1.0), (width, 1.0)];
        self.add(name("add_scaled"), tokens, &operands, exact, |backend, rows, _| {
            backend.run(Operation::Add { x: rows[0], y: rows[1], factor: Factor::Scale(0.22) })
        });
        // Gates of 100 overflow a careless exponential.
        for bound in [4.0, 100.0] {
            let operands = [(width, bound), (width, 1.0)];
            self.add(name("swiglu"), tokens, &operands, exact, |backend, rows, _| {
                backend.run(Operation::Swiglu { gate: rows[0], up: rows[1] })
            });
            let operands = [(width, 1.0), (width, 1.0), (1, bound)];
            self.add(name("add_gated"), tokens, &operands, exact, |backend, rows, _| {
                backend.run(Operation::Add {
                    x: rows[0],
                    y: rows[1],
                    factor: Factor::Gate(rows[2]),
                })
            });
        }
    }

    pub fn rms_norm(&mut self, tokens: usize, width: usize) {
        let norm = self.weights.norm(width);
        let (name, operands) = (format!("rms_norm of {width}"), [(width, f32::NAN), (width, 3.0)]);
        self.add(name, tokens, &operands, Precision::Float, move |backend, rows, _| {
            backend.run(Operation::RmsNorm { out: rows[0], x: rows[1], norm })
        });
    }

    pub fn product(&mut self, tokens: usize, outputs: usize, columns: usize, encoding: Encoding) {
        let matrix = self.weights.dense(outputs, columns, encoding);
        let name = format!("{outputs} x {columns} of {encoding:?}");
        let operands = [(outputs, f32::NAN), (columns, 1.0)];
        let precision = precision(&[encoding], 1.0);
        let case = self.add(name, tokens, &operands, precision, move |backend, rows, _| {
            backend.run(Operation::Project { out: rows[0], x: rows[1], matrix })
        });
        // Zeros have no scale, which a back end that quantizes them must survive.
        case.operands[1][3 * columns..4 * columns].fill(0.0);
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
        let (groups, group_positions) = match sight {
            Sight::Picked { groups, group_positions } => (groups, Some(group_positions)),
            _ => (1, None),
        };
        let query_norm = normed.then(|| self.weights.norm(head_width));
        let key_norm = normed.then(|| self.weights.norm(head_width));
        let (heads, key_floats) = (key_heads * group, key_heads * head_width);
        let operands = [
            (heads * head_width, f32::NAN),
            (heads * head_width * if gated { 2 } else { 1 }, 2.0),
            (key_floats, 2.0),
            (key_floats, 1.0),
            (2 * angles, 3.0),
            (groups, 1.0),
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
                    picked: group_positions
                        .map(|group_positions| Picked { groups: rows[5], group_positions }),
                };
                backend.run(Operation::Attend(rows[0], attention))
            },
        );
        make_angles(&mut case.operands[4], angles);
        let mut random = fastrand::Rng::with_seed(0);
        for (token, row) in case.operands[5].chunks_mut(groups).enumerate() {
            let complete = group_positions.map_or(0, |positions| (token + 1) / positions);
            let mut picked = random.choose_multiple(0..complete, groups);
            picked.sort_unstable();
            row.fill(-1.0);
            row.iter_mut().zip(picked).for_each(|(float, group)| *float = group as f32);
        }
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
        let decay_bias = self.weights.vector(heads.value_heads, 1, Transform::None);
        let norm = self.weights.norm(heads.value_width);
        let width = heads.value_heads * heads.value_width;
        let operands = [
            (width, f32::NAN),
            (heads.channels(), 2.0),
            (width, 3.0),
            (heads.value_heads, 3.0),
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
                    norm,
                    pairing,
                    activation,
                };
                backend.run(Operation::GatedDelta(rows[0], delta))
            });
        // Slow decay, so that old tokens matter; and two steps that overflow a careless softplus.
        case.operands[3].iter_mut().for_each(|alpha| *alpha -= 4.0);
        case.operands[3][heads.value_heads] = 100.0;
        case.operands[3][2 * heads.value_heads] = -100.0;
    }

    /// The operands are the residual, the input, the logits, and rows for work that overlaps.
    pub fn mixture(&mut self, tokens: usize, shape: MixtureShape) -> &mut Case {
        let MixtureShape { experts, picks, width, hidden, encodings, interleaved, .. } = shape;
        let mut vector = |floats: usize| self.weights.vector(floats, 1, Transform::None);
        let biases = shape.biased.then(|| {
            let gate = vector(experts * hidden * if interleaved { 2 } else { 1 });
            let up = if interleaved { gate } else { vector(experts * hidden) };
            ExpertBiases { gate, up, down: vector(experts * width) }
        });
        let mixture = Mixture {
            scales: shape.scaled.then(|| vector(experts)),
            experts: (0..experts).map(|_| self.weights.expert(width, hidden, encodings)).collect(),
            experts_per_token: picks,
            normalize: shape.normalize,
            gating: shape.gating,
            interleaved,
            biases,
        };
        let mixture = self.weights.mixture(mixture);
        let shared = self.weights.dense(width, width, Encoding::Float(Float::F32));
        let operands = [(width, 0.1), (width, 2.0), (experts, 2.0), (width, f32::NAN)];
        let (name, precision) = (format!("{shape:?}"), precision(&encodings, 2.5));
        self.add(name, tokens, &operands, precision, move |backend, rows, _| {
            backend.run(Operation::Route { mixture, logits: rows[2] })?;
            backend.run(Operation::Project { out: rows[3], x: rows[1], matrix: shared })?;
            backend.run(Operation::Add { x: rows[0], y: rows[3], factor: Factor::Scale(0.05) })?;
            backend.run(Operation::Mix { residual: rows[0], x: rows[1], scale: 0.7 })
        })
    }
}

/// Turns the first half of each row into cosines and sines.
pub fn make_angles(rows: &mut [f32], angles: usize) {
    for row in rows.chunks_mut(2 * angles) {
        for index in 0..angles {
            (row[angles + index], row[index]) = row[index].sin_cos();
        }
    }
}

fn precision(encodings: &[Encoding], products: f32) -> Precision {
    let floats = encodings.iter().all(|encoding| matches!(encoding, Encoding::Float(_)));
    if floats { Precision::Float } else { Precision::Quantized { products } }
}
