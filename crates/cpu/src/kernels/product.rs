//! The product of some rows of weights and some tokens: the checks, and the choice of kernel.

use std::ops::Range;

use spillway_formats::{Encoding, Float, Matrix};

use super::blocks::{self, Blocks, Decoder, PerDecoder, Shape};
use super::floats::float_product;
use super::matmul::{matmul, panel_rows};
use super::matvec::matvec;
use super::quantize::Stretch;
use super::simd::Isa;
use crate::grid::Grid;

/// From this many tokens on, rearranging the weights for the tiled kernel pays for itself.
const TILED_TOKENS: usize = 7;

/// A matrix in memory, in its file encoding.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub rows: usize,
    pub columns: usize,
    pub encoding: Encoding,
    planes: [&'a [u8]; 3],
    strides: [usize; 3],
}

impl<'a> Weights<'a> {
    pub fn new(matrix: &Matrix, planes: [&'a [u8]; 3]) -> Self {
        let Matrix { rows, columns, encoding, .. } = *matrix;
        let strides = encoding.row_bytes(columns);
        assert!(columns.is_multiple_of(encoding.block_weights().max(32)));
        assert!(planes.iter().zip(strides).all(|(plane, stride)| plane.len() == rows * stride));
        Self { rows, columns, encoding, planes, strides }
    }

    pub fn bytes(&self) -> usize {
        self.planes.iter().map(|plane| plane.len()).sum()
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        let planes = std::array::from_fn(|plane| {
            &self.planes[plane][rows.start * self.strides[plane]..rows.end * self.strides[plane]]
        });
        Self { rows: rows.len(), planes, ..*self }
    }

    /// The first blocks of the rows from `row` on.
    #[inline(always)]
    pub(super) fn blocks(&self, row: usize) -> Blocks {
        let float = match self.encoding {
            Encoding::Affine { float, .. } | Encoding::Float(float) => float,
            _ => Float::F16,
        };
        let (mut planes, mut ends) = ([std::ptr::null(); 3], [std::ptr::null(); 3]);
        for plane in 0..3 {
            let rest = self.planes[plane][row * self.strides[plane]..].as_ptr_range();
            (planes[plane], ends[plane]) = (rest.start, rest.end);
        }
        Blocks { planes, strides: self.strides, ends, float, is_transposed: true }
    }
}

/// Rows of activations, in both forms. Quantized weights read `stretches`, which must have their
/// [`super::quantize::Grain`]; float weights read `floats`.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub floats: &'a [f32],
    pub stretches: &'a [Stretch],
}

/// Row `n` of `out` becomes the products of the weights with input row `tokens[n]`.
pub fn product<S: Isa>(isa: S, out: &mut Grid, weights: Weights, input: Input, tokens: &[u32]) {
    assert!(out.rows() == tokens.len() && out.width() == weights.rows);
    if let Encoding::Float(_) = weights.encoding {
        return float_product(isa, out, weights, input.floats, tokens);
    }
    let Kernel(kernel) = blocks::find(weights.encoding).expect("the device checked the encodings");
    kernel(isa, out, weights, input.stretches, tokens);
}

struct Kernel<S>(fn(S, &mut Grid, Weights, &[Stretch], &[u32]));

impl<S: Isa> PerDecoder for Kernel<S> {
    fn new<B: Decoder>() -> Self {
        Self(quantized::<S, B>)
    }
}

fn quantized<S: Isa, B: Decoder>(
    isa: S,
    out: &mut Grid,
    weights: Weights,
    input: &[Stretch],
    tokens: &[u32],
) {
    assert!(B::Shape::WEIGHTS == weights.encoding.block_weights());
    assert!(B::steps(weights.blocks(0).float) == weights.encoding.block_bytes());
    let tiled_rows = if tokens.len() < TILED_TOKENS {
        0
    } else {
        weights.rows - weights.rows % panel_rows::<S>()
    };
    if tiled_rows > 0 {
        matmul::<S, B>(isa, out, weights.slice(0..tiled_rows), input, tokens);
    }
    matvec::<S, B>(isa, out, (weights, tiled_rows), input, tokens);
}
