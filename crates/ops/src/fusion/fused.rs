//! A group of operations, as a back end launches it.

use std::ops::Range;

use crate::{
    Attention, Convolution, Factor, GatedDelta, MatrixId, Norm, Operation, Rows, SequenceId,
};

/// The most matrices in one launch.
pub const MOST_PRODUCTS: usize = 4;

/// Operations that share a launch, in their order: often only one. A back end matches on
/// [`Self::main`], and asks for the rest as its patterns require.
#[derive(Clone, Copy, Debug)]
pub struct Fused<'a>(pub(super) &'a [Operation]);

impl Fused<'_> {
    /// The operation whose launch the others join.
    pub fn main(self) -> Operation {
        match *self.0 {
            [.., mix @ Operation::Mix { .. }] => mix,
            _ => self.0[0],
        }
    }

    /// All of a group whose main operation is a norm or a projection.
    pub fn products(self) -> Products {
        let (x, norm) = match self.0[0] {
            Operation::RmsNorm { out, x, norm } => (out, Some((x, norm))),
            Operation::Project { x, .. } => (x, None),
            other => panic!("{other:?} begins no products"),
        };
        let mut outputs = self.outputs();
        let outputs = std::array::from_fn(|_| outputs.next());
        let sum = match *self.0 {
            [.., Operation::Add { x, factor, .. }] => Some((x, factor)),
            _ => None,
        };
        Products { x, norm, outputs, sum }
    }

    /// The gate and up of a SwiGLU that rides with a route.
    pub fn swiglu(self) -> Option<[Rows; 2]> {
        let [_, Operation::Swiglu { gate, up }] = *self.0 else { return None };
        Some([gate, up])
    }

    /// What has joined a mix.
    pub fn shared_expert(self) -> SharedExpert {
        let down = self.outputs().next().map(|_| Fused(&self.0[..1]).products());
        let gated = match *self.0 {
            [.., Operation::Add { y, factor: Factor::Gate(gate), .. }, _] => Some((y, gate)),
            _ => None,
        };
        SharedExpert { down, gated }
    }

    /// The sequence and position of each token mixer. The rows of each follow those of the last.
    pub fn places(self) -> impl Iterator<Item = (SequenceId, usize)> + Clone {
        self.0.iter().filter_map(|operation| match *operation {
            Operation::Attend(_, Attention { sequence, position, .. })
            | Operation::Convolve(_, Convolution { sequence, position, .. })
            | Operation::GatedDelta(_, GatedDelta { sequence, position, .. }) => {
                Some((sequence, position))
            }
            Operation::AttendLatents(_, attention) => {
                Some((attention.latents.sequence, attention.latents.position))
            }
            _ => None,
        })
    }

    pub(super) fn outputs(self) -> impl Iterator<Item = (Rows, MatrixId)> {
        self.0.iter().filter_map(|operation| match *operation {
            Operation::Project { out, matrix, .. } => Some((out, matrix)),
            _ => None,
        })
    }
}

/// Up to three steps in one launch.
#[derive(Clone, Copy, Debug)]
pub struct Products {
    pub x: Rows,
    /// First, the norm of these rows becomes `x`.
    pub norm: Option<(Rows, Norm)>,
    /// Then `x` goes through some matrices.
    pub outputs: [Option<(Rows, MatrixId)>; MOST_PRODUCTS],
    /// Last, the only output is added to these rows.
    pub sum: Option<(Rows, Factor)>,
}

impl Products {
    /// Whether any step writes to these rows.
    pub fn changes(&self, rows: Rows) -> bool {
        let outputs = self.outputs.iter().flatten().map(|output| output.0);
        let others = [self.norm.map(|_| self.x), self.sum.map(|sum| sum.0)];
        outputs.chain(others.into_iter().flatten()).any(|written| written.overlaps(rows))
    }

    /// The same steps for some of the tokens.
    pub fn slice(&self, tokens: Range<usize>) -> Self {
        let slice = |rows: Rows| rows.slice(tokens.clone());
        let factor = |factor| match factor {
            Factor::Gate(gate) => Factor::Gate(slice(gate)),
            scale => scale,
        };
        Self {
            x: slice(self.x),
            norm: self.norm.map(|(source, norm)| (slice(source), norm)),
            outputs: self.outputs.map(|output| output.map(|(out, matrix)| (slice(out), matrix))),
            sum: self.sum.map(|(target, by)| (slice(target), factor(by))),
        }
    }
}

/// What a mix takes over from the shared expert before it.
#[derive(Clone, Copy, Debug)]
pub struct SharedExpert {
    /// A product that can wait for the routed experts' last one.
    pub down: Option<Products>,
    /// Rows and their gate, to be added to the residual first.
    pub gated: Option<(Rows, Rows)>,
}
