//! Everything that a model keeps in memory or streams, as plain data.

use spillway_formats::{Extent, Matrix};
use spillway_store::Layout;

use crate::DeltaHeads;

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
/// at most 512 and 256; a convolution has 2 to 8 taps; a mixture has at most 1,024 experts and
/// picks at most 32.
#[derive(Clone, Debug, Default)]
pub struct Manifest {
    /// Dense weights, kept in memory in their file encoding.
    pub matrices: Vec<Matrix>,
    pub vectors: Vec<Vector>,
    pub mixtures: Vec<Mixture>,
    pub states: Vec<State>,
}

impl Manifest {
    /// The experts as the store sees them: nine parts each, in the order of [`Expert::parts`].
    pub fn layout(&self) -> Layout {
        Layout::new(self.mixtures.iter().map(|mixture| mixture.experts.iter().map(Expert::parts)))
    }
}

/// Small parameters, kept in memory as `f32`: every element of `source`, transformed.
#[derive(Clone, Copy, Debug)]
pub struct Vector {
    pub source: Matrix,
    pub transform: Transform,
}

impl Vector {
    pub fn floats(&self) -> usize {
        self.source.rows * self.source.columns
    }
}

/// Brings a parameter from one file format's convention to the one that the operations use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transform {
    None,
    PlusOne,
    NegativeExp,
}

impl Transform {
    pub fn apply(self, value: f32) -> f32 {
        match self {
            Self::None => value,
            Self::PlusOne => value + 1.0,
            Self::NegativeExp => -value.exp(),
        }
    }
}

/// One layer's routed experts. They share their shapes, and each projection's encoding.
#[derive(Clone, Debug)]
pub struct Mixture {
    pub experts: Vec<Expert>,
    pub experts_per_token: usize,
    /// Whether the picked experts' probabilities are scaled to sum to one.
    pub normalize: bool,
}

/// `down(silu(gate(x)) * up(x))`.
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

/// What one layer remembers of the conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// 16-bit keys and values for every position. Going back needs no work.
    KeyValues { heads: usize, head_width: usize },
    /// A convolution's last inputs and each value head's matrix, in `f32`. It cannot be rewound.
    Delta(DeltaHeads),
}

impl State {
    /// The size of the state of so many positions, as [`crate::Backend::save`] writes it.
    pub fn bytes(&self, positions: usize) -> usize {
        match *self {
            Self::KeyValues { heads, head_width } => positions * 2 * heads * head_width * 2,
            Self::Delta(heads) => (heads.history_floats() + heads.matrix_floats()) * 4,
        }
    }
}
