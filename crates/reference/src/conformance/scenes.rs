//! The operations under test, with their weights and inputs, and the scenes of those with matrices.

use spillway_formats::{Encoding, Float};
use spillway_ops::{
    Backend, ExpertBiases, Factor, Gating, Mixture, Operation, Result, Router, Rows, Rowwise,
    SequenceId, Transform,
};

use super::Weights;

/// Runs an operation on its operands' rows, the first of which is at a position of a sequence.
type Apply = dyn Fn(&mut dyn Backend, &[Rows], (SequenceId, usize)) -> Result<()>;

/// The bound of an operand that is only written.
pub const OUTPUT: f32 = f32::NAN;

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
pub struct MixtureShape {
    pub experts: usize,
    pub picks: usize,
    pub width: usize,
    pub hidden: usize,
    pub encodings: [Encoding; 3],
    /// Without its vectors, which the next two ask for.
    pub router: Router,
    pub selection_bias: bool,
    pub expert_scales: bool,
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

    /// Adds a case whose operands have the given widths and bounds.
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

    pub fn product(&mut self, tokens: usize, outputs: usize, columns: usize, encoding: Encoding) {
        self.product_of_first(tokens, outputs, [outputs, columns], encoding);
    }

    /// Only the first `outputs` rows of the matrix are wanted.
    pub fn product_of_first(
        &mut self,
        tokens: usize,
        outputs: usize,
        [rows, columns]: [usize; 2],
        encoding: Encoding,
    ) {
        let matrix = self.weights.dense(rows, columns, encoding);
        let name = format!("{outputs} x {columns} of {encoding:?}");
        let operands = [(outputs, OUTPUT), (columns, 1.0)];
        let precision = precision(&[encoding], 1.0);
        let case = self.add(name, tokens, &operands, precision, move |backend, rows, _| {
            backend.run(Operation::Project { out: rows[0], x: rows[1], matrix })
        });
        // Zeros have no scale, which a back end that quantizes them must survive.
        case.operands[1][3 * columns..4 * columns].fill(0.0);
    }

    /// The last operand only makes room: the input and the weights are put there, aligned.
    pub fn scratch_product(&mut self, tokens: usize, outputs: usize, columns: usize) {
        let floats = self.weights.floats(outputs * columns, 0.2);
        let operands = [(outputs, OUTPUT), (columns, 1.0), ((outputs + 1) * columns + 16, 1.0)];
        let name = format!("{outputs} x {columns} in scratch");
        self.add(name, tokens, &operands, Precision::Float, move |backend, rows, _| {
            let x = Rows { start: rows[2].start.next_multiple_of(16), ..rows[1] };
            let weights = Rows { start: x.floats().end, count: outputs, width: columns };
            backend.run(Operation::Rowwise(x, Rowwise::Repeat(rows[1])))?;
            backend.write(weights, &floats);
            backend.run(Operation::Product { out: rows[0], x, weights })
        });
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
        let router = Router {
            expert_scales: shape.expert_scales.then(|| vector(experts)),
            selection_bias: (shape.selection_bias)
                .then(|| self.weights.vector(experts / 4, 4, Transform::None)),
            ..shape.router
        };
        let mixture = Mixture {
            experts: (0..experts).map(|_| self.weights.expert(width, hidden, encodings)).collect(),
            experts_per_token: picks,
            router,
            gating: shape.gating,
            interleaved,
            biases,
        };
        let mixture = self.weights.mixture(mixture);
        let shared = self.weights.dense(width, width, Encoding::Float(Float::F32));
        let operands = [(width, 0.1), (width, 2.0), (experts, 2.0), (width, OUTPUT)];
        let (name, precision) = (format!("{shape:?}"), precision(&encodings, 2.5));
        self.add(name, tokens, &operands, precision, move |backend, rows, _| {
            backend.run(Operation::Route { mixture, logits: rows[2] })?;
            backend.run(Operation::Project { out: rows[3], x: rows[1], matrix: shared })?;
            backend.run(Operation::Add { x: rows[0], y: rows[3], factor: Factor::Scale(0.05) })?;
            backend.run(Operation::Mix { residual: rows[0], x: rows[1], scale: 0.7 })
        })
    }
}

pub(super) fn precision(encodings: &[Encoding], products: f32) -> Precision {
    let floats = encodings.iter().all(|encoding| encoding.is_float());
    if floats { Precision::Float } else { Precision::Quantized { products } }
}
