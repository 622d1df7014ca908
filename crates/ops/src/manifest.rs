//! Everything that a model keeps in memory or streams, as plain data.

use std::ops::Range;

use spillway_formats::{Encoding, Extent, Matrix};
use spillway_store::{Files, Layout};

use crate::{Gathered, Grouped, Result, Router, State};

/// The most experts in a mixture, and the most that a token picks.
pub const MOST_EXPERTS: usize = 1024;
pub const MOST_PICKS: usize = 32;

/// An index into [`Manifest::matrices`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixId(pub usize);

/// An index into [`Manifest::vectors`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VectorId(pub usize);

/// An index into [`Manifest::mixtures`], and the store's number for that layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MixtureId(pub usize);

/// An index into [`Manifest::states`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateId(pub usize);

/// A model's weights and state. Making one reads no weights.
///
/// Back ends may rely on these limits, which the models check: a matrix has a multiple of 32
/// columns (and any number of rows); attention heads and delta heads are a multiple of 16 wide, and
/// at most 512 and 256; a convolution has 2 to 8 taps; a mixture keeps to [`MOST_EXPERTS`] and
/// [`MOST_PICKS`]; a selection picks at most 1,024 groups of 2, 4, 8 or 16 positions, with at most
/// 16 heads that are a multiple of 16 wide, up to 256. There may be no mixture at all.
#[derive(Clone, Debug, Default)]
pub struct Manifest {
    /// Dense weights, kept in memory in their file encoding.
    pub matrices: Vec<Matrix>,
    /// Those of them whose rows are in groups.
    pub grouped: Vec<Grouped>,
    pub vectors: Vec<Vector>,
    pub mixtures: Vec<Mixture>,
    pub states: Vec<State>,
    pub looped: Loop,
}

/// Layers that a pass goes through several times in a row, with the same weights. Most models have none.
#[derive(Clone, Debug, Default)]
pub struct Loop {
    pub matrices: Range<usize>,
    pub mixtures: Range<usize>,
    /// The rounds after the first.
    pub repeats: usize,
}

impl Manifest {
    /// Those of the dense matrices and of the experts, with repeats.
    pub fn encodings(&self) -> impl Iterator<Item = Encoding> {
        let experts = self.mixtures.iter().map(|mixture| mixture.experts[0]);
        let matrices = experts.flat_map(|expert| [expert.gate, expert.up, expert.down]);
        matrices.chain(self.matrices.iter().copied()).map(|matrix| matrix.encoding)
    }

    /// Where a dense matrix comes from, unless its planes are in the files.
    pub fn gathered(&self, matrix: MatrixId) -> Option<Gathered> {
        self.grouped.iter().find(|grouped| grouped.matrix == matrix)?.gathered
    }

    /// The host's memory for loading any of those.
    pub fn gathering_bytes(&self) -> usize {
        let gathered = self.grouped.iter().filter_map(|grouped| grouped.gathered);
        gathered.map(|gathered| gathered.loading_bytes()).fold(0, usize::max)
    }

    /// The groups and the columns of each matrix that has groups.
    pub fn grouped_inputs(&self) -> impl Iterator<Item = (usize, usize)> {
        self.grouped.iter().map(|it| (it.groups, self.matrices[it.matrix.0].columns))
    }

    /// The one that stands for the model when a back end is timed. There must be a mixture.
    pub fn typical_encoding(&self) -> Encoding {
        self.mixtures[0].experts[0].gate.encoding
    }

    /// The experts as the store sees them: nine parts each, in the order of [`Expert::parts`].
    pub fn layout(&self) -> Layout {
        Layout::new(self.mixtures.iter().map(|mixture| mixture.experts.iter().map(Expert::parts)))
            .visited_in(self.order())
    }

    /// The numbers of the mixtures, as a pass comes to them.
    pub fn order(&self) -> impl Iterator<Item = usize> + use<> {
        let Loop { mixtures, repeats, .. } = self.looped.clone();
        let (before, after) = (0..mixtures.end, mixtures.end..self.mixtures.len());
        before.chain(std::iter::repeat_n(mixtures, repeats).flatten()).chain(after)
    }
}

/// Small parameters, kept in memory as `f32`: every element of the `sources` in turn, transformed.
#[derive(Clone, Debug)]
pub struct Vector {
    pub sources: Vec<Matrix>,
    pub transform: Transform,
}

impl Vector {
    pub fn floats(&self) -> usize {
        self.sources.iter().map(|source| source.rows * source.columns).sum()
    }

    pub fn stored_bytes(&self) -> usize {
        self.sources.iter().map(Matrix::bytes).sum()
    }

    pub fn read(&self, files: &Files) -> Result<Vec<f32>> {
        let mut floats = vec![0.0; self.floats()];
        self.read_into(files, &mut Vec::new(), &mut floats).map(|()| floats)
    }

    pub fn read_into(
        &self,
        files: &Files,
        staging: &mut Vec<u8>,
        floats: &mut [f32],
    ) -> Result<()> {
        let mut start = 0;
        for source in &self.sources {
            let count = source.rows * source.columns;
            files.read_floats(source, staging, &mut floats[start..][..count])?;
            start += count;
        }
        self.transform.apply(floats, self.sources[0].columns);
        Ok(())
    }
}

/// Brings a parameter from one file format's convention to the one that the operations use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transform {
    None,
    PlusOne,
    NegativeExp,
    Transposed,
    RowsReversed,
}

impl Transform {
    pub fn apply(self, floats: &mut [f32], columns: usize) {
        match self {
            Self::None => {}
            Self::PlusOne => floats.iter_mut().for_each(|float| *float += 1.0),
            Self::NegativeExp => floats.iter_mut().for_each(|float| *float = -float.exp()),
            Self::Transposed => {
                let (rows, stored) = (floats.len() / columns, floats.to_vec());
                for (at, float) in floats.iter_mut().enumerate() {
                    *float = stored[at % rows * columns + at / rows];
                }
            }
            Self::RowsReversed => {
                floats.reverse();
                floats.chunks_exact_mut(columns).for_each(<[f32]>::reverse);
            }
        }
    }
}

/// One layer's routed experts. They share their shapes, and each projection's encoding.
#[derive(Clone, Debug)]
pub struct Mixture {
    pub experts: Vec<Expert>,
    pub experts_per_token: usize,
    pub router: Router,
    pub gating: Gating,
    /// Whether an expert's `gate` and `up` are the first and the second half of one matrix whose
    /// rows alternate: a row of the gate, a row of up, and so on.
    pub interleaved: bool,
    pub biases: Option<ExpertBiases>,
}

impl Mixture {
    /// Experts with nothing but matrices and SiLU, under a softmax.
    pub fn plain(experts: Vec<Expert>, experts_per_token: usize, normalize: bool) -> Self {
        Self {
            experts,
            experts_per_token,
            router: Router::softmax(normalize),
            gating: Gating::Silu,
            interleaved: false,
            biases: None,
        }
    }

    pub fn shape(&self) -> MixtureShape {
        let Self { experts_per_token: per_token, router, gating, interleaved, biases, .. } = *self;
        let (expert, experts) = (self.experts[0], self.experts.len());
        MixtureShape { expert, experts, per_token, router, gating, interleaved, biases }
    }
}

/// What a layer's experts have in common, which is all that a back end keeps of a [`Mixture`].
#[derive(Clone, Copy, Debug)]
pub struct MixtureShape {
    /// The first, for its sizes and encodings.
    pub expert: Expert,
    pub experts: usize,
    pub per_token: usize,
    pub router: Router,
    pub gating: Gating,
    pub interleaved: bool,
    pub biases: Option<ExpertBiases>,
}

/// How an expert joins the results of its first two matrices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gating {
    /// `silu(gate) * up`.
    Silu,
    /// [`crate::Activation::Gelu`] of the gate, times up.
    Gelu,
    /// `g * sigmoid(slope * g) * (u + 1)`, where `g = min(gate, limit)` and `u` is up within ±`limit`.
    Clamped { slope: f32, limit: f32 },
    /// `silu(g) * u`, with the same `g` and `u`.
    ClampedSilu { limit: f32 },
    /// `capped(gate) * sigmoid(gate) * capped(up)`, where `capped(x) = cap * tanh(x / cap)`.
    Softcapped { gate_cap: f32, up_cap: f32 },
}

/// What is added to the result of each matrix, as `[expert][row]`. In an interleaved mixture `gate`
/// and `up` are one vector, whose floats alternate as the rows do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertBiases {
    pub gate: VectorId,
    pub up: VectorId,
    pub down: VectorId,
}

/// `down(gating(gate(x), up(x)))`.
#[derive(Clone, Copy, Debug)]
pub struct Expert {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
}

impl Expert {
    /// The three planes of `gate`, then of `up`, then of `down`.
    pub fn parts(&self) -> [Extent; 9] {
        let planes = [self.gate.planes, self.up.planes, self.down.planes];
        std::array::from_fn(|part| planes[part / 3][part % 3])
    }
}
