//! Plain scalar decoding of every encoding: the definition that the kernels are tested against.

use half::{bf16, f16};

use crate::{Encoding, Float};

/// Decodes `out.len()` weights, a whole number of blocks, from the start of `planes`.
/// The bytes may have any alignment.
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
            Encoding::Q8_0 => q8_0(block, out),
            Encoding::Q4_0 => q4_0(block, out),
            Encoding::Q5_0 => q5_0(block, out),
            Encoding::Q5_1 => q5_1(block, out),
            Encoding::Q4K => q4_or_q5_k(&block[..16], &[0; 32], &block[16..], out),
            Encoding::Q5K => q4_or_q5_k(&block[..16], &block[16..48], &block[48..], out),
            Encoding::Q6K => q6_k(block, out),
            Encoding::Affine { bits, float: kind, .. } => {
                affine(bits.into(), block, float(kind, plane(1)), float(kind, plane(2)), out);
            }
        }
    }
}

fn float(kind: Float, bytes: &[u8]) -> f32 {
    match kind {
        Float::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        Float::F16 => half(bytes),
        Float::Bf16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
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

fn q4_0(block: &[u8], out: &mut [f32]) {
    let scale = half(block);
    for (index, weight) in out.iter_mut().enumerate() {
        *weight = scale * (f32::from(four_bits(&block[2..], index)) - 8.0);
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

/// Quants lie in order, from the lowest bits of each byte up.
fn affine(bits: usize, quants: &[u8], scale: f32, bias: f32, out: &mut [f32]) {
    for (index, weight) in out.iter_mut().enumerate() {
        let quant = quants[index * bits / 8] >> (index * bits % 8) & u8::MAX >> (8 - bits);
        *weight = scale * f32::from(quant) + bias;
    }
}
