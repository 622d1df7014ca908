//! Plain scalar decoding of every encoding: the definition that the kernels are tested against.

mod grids;

use half::{bf16, f16};

use crate::codebooks::{IQ4_VALUES, MXFP4_VALUES, e4m3, mxfp4_scale};
use crate::{Encoding, Float, TileScale, Tiles};

/// Decodes `out.len()` weights, a whole number of blocks, from the start of `planes`.
/// The bytes may have any alignment. Under [`Tiles`] the weights are one row.
///
/// # Panics
/// If `out` ends inside a block, or a plane is too short for it.
pub fn dequantize(encoding: Encoding, planes: [&[u8]; 3], out: &mut [f32]) {
    assert!(out.len().is_multiple_of(encoding.block_weights()), "{encoding} needs whole blocks");
    let block_bytes = encoding.block_bytes();
    for (index, out) in out.chunks_exact_mut(encoding.block_weights()).enumerate() {
        let plane =
            |plane: usize| &planes[plane][index * block_bytes[plane]..][..block_bytes[plane]];
        let block = plane(0);
        match encoding {
            Encoding::Float(kind) => out[0] = float(kind, block),
            Encoding::Fp8(tiles) => {
                out[0] = e4m3(block[0]) * tiles.map_or(1.0, |it| tile_scale(it, planes[1], index));
            }
            Encoding::Q8_0 => q8_0(block, out),
            Encoding::Q2_0 => each(q2_0, block, out),
            Encoding::Q4_0 => q4_0(block, out),
            Encoding::Q4_1 => q4_1(block, out),
            Encoding::Q5_0 => q5_0(block, out),
            Encoding::Q5_1 => q5_1(block, out),
            Encoding::Q2K => q2_k(block, out),
            Encoding::Q3K => q3_k(block, out),
            Encoding::Q4K => q4_or_q5_k(&block[..16], &[0; 32], &block[16..], out),
            Encoding::Q5K => q4_or_q5_k(&block[..16], &block[16..48], &block[48..], out),
            Encoding::Q6K => q6_k(block, out),
            Encoding::Iq1S => each(grids::iq1_s, block, out),
            Encoding::Iq1M => each(grids::iq1_m, block, out),
            Encoding::Iq2Xxs => each(grids::iq2_xxs, block, out),
            Encoding::Iq2Xs => each(grids::iq2_xs, block, out),
            Encoding::Iq2S => each(grids::iq2_s, block, out),
            Encoding::Iq3Xxs => each(grids::iq3_xxs, block, out),
            Encoding::Iq3S => each(grids::iq3_s, block, out),
            Encoding::Iq4Nl => coded(&IQ4_VALUES, half(block), &block[2..], out),
            Encoding::Iq4Xs => iq4_xs(block, out),
            Encoding::Mxfp4 => coded(&MXFP4_VALUES, mxfp4_scale(block[0]), &block[1..], out),
            Encoding::Mxfp4Planar => mxfp4_planar(block, plane(1)[0], out),
            Encoding::Nvfp4 => each(nvfp4, block, out),
            Encoding::Nvfp4Planar => nvfp4_planar(block, plane(1), out),
            Encoding::Affine { bits, float: kind, .. } => {
                affine(bits.into(), block, float(kind, plane(1)), float(kind, plane(2)), out);
            }
        }
    }
}

fn each(weight: impl Fn(&[u8], usize) -> f32, block: &[u8], out: &mut [f32]) {
    for (index, out) in out.iter_mut().enumerate() {
        *out = weight(block, index);
    }
}

fn float(kind: Float, bytes: &[u8]) -> f32 {
    match kind {
        Float::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        Float::F16 => half(bytes),
        Float::Bf16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
    }
}

fn tile_scale(tiles: Tiles, scales: &[u8], column: usize) -> f32 {
    let bytes = &scales[(column >> tiles.column_shift) * tiles.scale.bytes()..];
    match tiles.scale {
        TileScale::Float(kind) => float(kind, bytes),
        TileScale::Exponent => 2.0 * mxfp4_scale(bytes[0]),
    }
}

fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Sixteen bytes hold the first 16 quants in their low nibbles, and the rest in their high ones.
fn four_bits(nibbles: &[u8], index: usize) -> u8 {
    nibbles[index % 16] >> (index / 16 * 4) & 15
}

/// Four bytes with each quant's fifth bit, then the nibbles.
fn five_bits(bytes: &[u8], index: usize) -> u8 {
    (bytes[index / 8] >> (index % 8) & 1) << 4 | four_bits(&bytes[4..], index)
}

fn q8_0(block: &[u8], out: &mut [f32]) {
    let scale = half(block);
    for (weight, &quant) in out.iter_mut().zip(&block[2..]) {
        *weight = scale * f32::from(quant as i8);
    }
}

/// The scale, then 64 pairs of bits in order.
fn q2_0(block: &[u8], index: usize) -> f32 {
    half(block) * (bits(&block[2..], 2 * index, 2) as f32 - 1.0)
}

fn q4_0(block: &[u8], out: &mut [f32]) {
    let scale = half(block);
    for (index, weight) in out.iter_mut().enumerate() {
        *weight = scale * (f32::from(four_bits(&block[2..], index)) - 8.0);
    }
}

fn q4_1(block: &[u8], out: &mut [f32]) {
    let (scale, minimum) = (half(block), half(&block[2..]));
    for (index, weight) in out.iter_mut().enumerate() {
        *weight = scale * f32::from(four_bits(&block[4..], index)) + minimum;
    }
}

fn q5_0(block: &[u8], out: &mut [f32]) {
    let scale = half(block);
    for (index, weight) in out.iter_mut().enumerate() {
        *weight = scale * (f32::from(five_bits(&block[2..], index)) - 16.0);
    }
}

fn q5_1(block: &[u8], out: &mut [f32]) {
    let (scale, minimum) = (half(block), half(&block[2..]));
    for (index, weight) in out.iter_mut().enumerate() {
        *weight = scale * f32::from(five_bits(&block[4..], index)) + minimum;
    }
}

/// 64 bytes hold 256 pairs of bits. Four runs of 32 weights share 32 bytes, the first run lowest.
fn two_bits(pairs: &[u8], index: usize) -> u8 {
    pairs[index / 128 * 32 + index % 32] >> (index / 32 % 4 * 2) & 3
}

/// A byte for every 16 weights, with their scale in its low nibble and their minimum in its high
/// one; the bit pairs; then an `f16` factor for the scales and one for the minimums.
fn q2_k(block: &[u8], out: &mut [f32]) {
    for (index, weight) in out.iter_mut().enumerate() {
        let scale = half(&block[80..]) * f32::from(block[index / 16] & 15);
        let minimum = half(&block[82..]) * f32::from(block[index / 16] >> 4);
        *weight = scale * f32::from(two_bits(&block[16..], index)) - minimum;
    }
}

/// 32 bytes whose bit `r` is the third bit of run `r`; the bit pairs; a six-bit scale for every 16
/// weights, as 8 bytes of nibbles and 4 of upper bit pairs; an `f16` factor.
fn q3_k(block: &[u8], out: &mut [f32]) {
    for (index, weight) in out.iter_mut().enumerate() {
        let group = index / 16;
        let low = block[96 + group % 8] >> (group / 8 * 4) & 15;
        let high = block[104 + group % 4] >> (group / 4 * 2) & 3;
        let scale = half(&block[108..]) * (f32::from(high << 4 | low) - 32.0);
        let third_bit = block[index % 32] >> (index / 32) & 1;
        *weight = scale * (f32::from(third_bit << 2 | two_bits(&block[32..], index)) - 4.0);
    }
}

/// Eight runs of 32 weights. The header has two `f16` factors, then a six-bit scale and minimum
/// for each run. Two runs share 32 bytes of nibbles; run `r` has its fifth bits in bit `r`.
fn q4_or_q5_k(header: &[u8], fifth_bits: &[u8], nibbles: &[u8], out: &mut [f32]) {
    let packed = &header[4..];
    for (run, out) in out.chunks_exact_mut(32).enumerate() {
        let (scale, minimum) = if run < 4 {
            (packed[run] & 63, packed[run + 4] & 63)
        } else {
            (
                packed[run + 4] & 15 | packed[run - 4] >> 6 << 4,
                packed[run + 4] >> 4 | packed[run] >> 6 << 4,
            )
        };
        let scale = half(header) * f32::from(scale);
        let minimum = half(&header[2..]) * f32::from(minimum);
        for (index, weight) in out.iter_mut().enumerate() {
            let low = nibbles[run / 2 * 32 + index] >> (run % 2 * 4) & 15;
            let high = fifth_bits[index] >> run & 1;
            *weight = scale * f32::from(high << 4 | low) - minimum;
        }
    }
}

/// 128 bytes of nibbles, 64 of bit pairs, a signed scale for every 16 weights, an `f16` factor.
/// Each half of the block is four runs of 32 weights.
fn q6_k(block: &[u8], out: &mut [f32]) {
    let factor = half(&block[208..]);
    for (index, weight) in out.iter_mut().enumerate() {
        let (part, run, lane) = (index / 128, index / 32 % 4, index % 32);
        let low = block[part * 64 + run % 2 * 32 + lane] >> (run / 2 * 4) & 15;
        let high = block[128 + part * 32 + lane] >> (run * 2) & 3;
        let scale = factor * f32::from(block[192 + index / 16] as i8);
        *weight = scale * (f32::from(high << 4 | low) - 32.0);
    }
}

/// An `f16` factor; a six-bit scale for every 32 weights, as 2 bytes of upper bit pairs and 4 of
/// nibbles; then each run's nibbles.
fn iq4_xs(block: &[u8], out: &mut [f32]) {
    for (run, out) in out.chunks_exact_mut(32).enumerate() {
        let high = block[2 + run / 4] >> (run % 4 * 2) & 3;
        let scale = f32::from(high << 4 | nibble_in_order(&block[4..], run)) - 32.0;
        coded(&IQ4_VALUES, half(block) * scale, &block[8 + 16 * run..], out);
    }
}

/// 32 nibbles that stand for `values`.
fn coded(values: &[i8; 16], scale: f32, nibbles: &[u8], out: &mut [f32]) {
    for (index, weight) in out.iter_mut().enumerate() {
        *weight = scale * f32::from(values[usize::from(four_bits(nibbles, index))]);
    }
}

fn mxfp4_planar(nibbles: &[u8], exponent: u8, out: &mut [f32]) {
    for (index, weight) in out.iter_mut().enumerate() {
        let value = MXFP4_VALUES[usize::from(nibble_in_order(nibbles, index))];
        *weight = mxfp4_scale(exponent) * f32::from(value);
    }
}

/// Four E4M3 scales without a sign, each for 16 weights: eight low nibbles, then the high ones.
/// The code that is NaN elsewhere is a scale of zero.
fn nvfp4(block: &[u8], index: usize) -> f32 {
    let scale = match block[index / 16] {
        0x7f => 0.0,
        0xff => 480.0,
        byte => e4m3(byte & 0x7f),
    };
    let nibble = block[4 + index / 16 * 8 + index % 8] >> (index / 8 % 2 * 4) & 15;
    scale / 2.0 * f32::from(MXFP4_VALUES[usize::from(nibble)])
}

fn nvfp4_planar(nibbles: &[u8], scales: &[u8], out: &mut [f32]) {
    for (index, weight) in out.iter_mut().enumerate() {
        let value = MXFP4_VALUES[usize::from(nibble_in_order(nibbles, index))];
        *weight = e4m3(scales[index / 16]) / 2.0 * f32::from(value);
    }
}

/// `count` bits, at most nine, from bit `start` on. Bits count from the lowest of the first byte.
fn bits(bytes: &[u8], start: usize, count: usize) -> usize {
    let pair = [bytes[start / 8], bytes[(start + count - 1) / 8]];
    usize::from(u16::from_le_bytes(pair)) >> (start % 8) & ((1 << count) - 1)
}

fn nibble_in_order(nibbles: &[u8], index: usize) -> u8 {
    nibbles[index / 2] >> (index % 2 * 4) & 15
}

/// Quants lie in order, from the lowest bits of each byte up.
fn affine(width: usize, quants: &[u8], scale: f32, bias: f32, out: &mut [f32]) {
    for (index, weight) in out.iter_mut().enumerate() {
        *weight = scale * bits(quants, index * width, width) as f32 + bias;
    }
}
