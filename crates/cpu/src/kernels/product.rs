//! The product of some rows of weights and some tokens: the checks, and the choice of kernel.

use std::ops::Range;

use spillway_formats::{Encoding, Float, Matrix};

use super::blocks::{self, Blocks, Decoder, PerDecoder, Shape};
use super::elementwise::scale;
use super::floats::float_product;
use super::fp8::fp8_product;
use super::matmul::{VECTORS, matmul, panel_rows};
use super::matvec::matvec;
use super::quantize::Stretch;
use super::simd::{Isa, MOST_LANES};
use crate::grid::Grid;

/// From this many tokens on, rearranging the weights for the tiled kernel pays for itself.
const TILED_TOKENS: usize = 7;

/// A number of rows that makes whole tiles on every instruction set.
pub fn tile_rows(tokens: usize) -> usize {
    if tokens < TILED_TOKENS { MOST_LANES } else { VECTORS * MOST_LANES }
}

/// A matrix in memory, in its file encoding.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub rows: usize,
    pub columns: usize,
    pub encoding: Encoding,
    planes: [&'a [u8]; 3],
    strides: [usize; 3],
    /// The tensor's scale, which is taken out of the planes.
    factor: Option<f32>,
}

impl<'a> Weights<'a> {
    pub fn new(matrix: &Matrix, mut planes: [&'a [u8]; 3]) -> Self {
        let Matrix { rows, columns, encoding, .. } = *matrix;
        let factor = matrix.factor(planes);
        if factor.is_some() {
            planes[2] = &[];
        }
        assert!(columns.is_multiple_of(encoding.block_weights().max(32)));
        assert!(planes.map(<[u8]>::len) == encoding.plane_bytes(rows, columns));
        let strides = match encoding {
            Encoding::Fp8(_) => [columns, 0, 0],
            _ => encoding.row_bytes(columns),
        };
        Self { rows, columns, encoding, planes, strides, factor }
    }

    pub fn bytes(&self) -> usize {
        self.planes.iter().map(|plane| plane.len()).sum()
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        let mut planes = std::array::from_fn(|plane| {
            &self.planes[plane][rows.start * self.strides[plane]..rows.end * self.strides[plane]]
        });
        let mut encoding = self.encoding;
        if let Encoding::Fp8(Some(tiles)) = &mut encoding {
            planes[1] = &self.planes[1][tiles.scale_bytes(rows.clone(), self.columns)];
            *tiles = tiles.starting_at(rows.start);
        }
        Self { rows: rows.len(), encoding, planes, ..*self }
    }

    /// One row's quants and scales.
    pub(super) fn row(&self, row: usize) -> [&'a [u8]; 2] {
        let [quants, scales, _] = self.slice(row..row + 1).planes;
        [quants, scales]
    }

    /// The first blocks of the rows from `row` on.
    #[inline(always)]
    pub fn blocks(&self, row: usize) -> Blocks {
        let float = match self.encoding {
            Encoding::Affine { float, .. } | Encoding::Float(float) => float,
            _ => Float::F16,
        };
        let (mut planes, mut ends) = ([std::ptr::null(); 3], [std::ptr::null(); 3]);
        for plane in 0..3 {
            let rest = self.planes[plane][row * self.strides[plane]..].as_ptr_range();
            (planes[plane], ends[plane]) = (rest.start, rest.end);
        }
        Blocks {
            planes,
            strides: self.strides,
            tile_bytes: self.strides,
            ends,
            float,
            is_transposed: true,
        }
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
    match weights.encoding {
        Encoding::Float(_) => float_product(isa, out, weights, input.floats, tokens),
        Encoding::Fp8(tiles) => fp8_product(isa, out, (weights, tiles), input.floats, tokens),
        encoding => {
            let Kernel(kernel) = blocks::find(encoding).expect("the device checked the encodings");
            kernel(isa, out, weights, input.stretches, tokens);
        }
    }
    if let Some(factor) = weights.factor {
        (0..tokens.len()).for_each(|token| scale(out.row(token), factor));
    }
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
