//! Sweeps over a whole vocabulary, in a form that the compiler turns into vector code. A GPU waits
//! for them after every token, and a plain loop over 250,000 logits takes a good part of its time.

use crate::TokenId;

/// The values that are tested at once, and those that are summed in single precision.
const BLOCK: usize = 64;
const SUMMED: usize = 256;
const LANES: usize = 16;

/// Adds the values above `floor` to `found`, with their tokens. The first value is token `first`'s.
pub fn gather(values: &[f32], first: TokenId, floor: f32, found: &mut Vec<(f32, TokenId)>) {
    let mut take = |values: &[f32], first: TokenId| {
        found.extend(values.iter().copied().zip(first..).filter(|&(value, _)| value > floor));
    };
    let (blocks, rest) = values.as_chunks::<BLOCK>();
    for (block, first) in blocks.iter().zip((first..).step_by(BLOCK)) {
        if block.iter().fold(false, |any, &value| any | (value > floor)) {
            take(block, first);
        }
    }
    take(rest, first + (values.len() - rest.len()) as TokenId);
}

/// Turns logits into weights, of which the highest is 1, and gives their sum.
pub fn weigh(logits: &mut [f32], temperature: f32) -> f64 {
    let top = fold(logits, f32::NEG_INFINITY, |top, logit| if logit > top { logit } else { top });
    let weigh_block = |block: &mut [f32]| {
        for value in &mut *block {
            *value = exp(if *value == top { 0.0 } else { (*value - top) / temperature });
        }
        sum(block)
    };
    logits.chunks_mut(SUMMED).map(weigh_block).sum()
}

/// The first token that has a weight, and at which their running sum reaches `left`.
pub fn first_reaching(weights: &[f32], mut left: f64) -> TokenId {
    let mut first = 0;
    for block in weights.chunks(SUMMED) {
        let weight = sum(block);
        if weight >= left {
            break;
        }
        (left, first) = (left - weight, first + block.len());
    }
    let reached = (first..weights.len()).find(|&token| {
        left -= f64::from(weights[token]);
        left <= 0.0 && weights[token] > 0.0
    });
    // Rounding may leave a little over.
    reached.or_else(|| weights.iter().rposition(|&weight| weight > 0.0)).unwrap_or(0) as TokenId
}

fn sum(values: &[f32]) -> f64 {
    fold(values, 0.0, |sum, value| sum + value).into()
}

fn fold(values: &[f32], start: f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let ((rows, rest), mut lanes) = (values.as_chunks::<LANES>(), [start; LANES]);
    for row in rows {
        lanes = std::array::from_fn(|lane| join(lanes[lane], row[lane]));
    }
    lanes.iter().chain(rest).copied().fold(start, join)
}

/// `e` to a power of at most zero, within a millionth. The system's is a call for each value.
fn exp(power: f32) -> f32 {
    /// Below this the result is zero, since subnormal numbers are slow.
    const LOWEST: f32 = -80.0;
    /// Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// The logarithm of 2, in two parts of which the first has exact multiples.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

    let rounded = power * std::f32::consts::LOG2_E + ROUNDER;
    let doublings = rounded - ROUNDER;
    let rest = power - doublings * LN_2[0] - doublings * LN_2[1];
    let terms = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let series = terms.iter().fold(1.0 / 720.0_f32, |sum, term| sum * rest + term);
    let scaled = f32::from_bits(series.to_bits().wrapping_add(rounded.to_bits() << 23));
    if power < LOWEST { 0.0 } else { scaled }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_and_draws_are_those_of_a_plain_loop() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut logits: Vec<f32> = (0..5003).map(|_| 30.0 - 50.0 * random.f32()).collect();
        logits.iter_mut().step_by(7).for_each(|logit| *logit = f32::NEG_INFINITY);
        let top = logits.iter().copied().fold(f32::MIN, f32::max);
        let plain: Vec<_> =
            logits.iter().map(|logit| f64::from((logit - top) / 0.7).exp()).collect();
        let total = weigh(&mut logits, 0.7);
        assert!((total / plain.iter().sum::<f64>() - 1.0).abs() < 1e-6);
        let mut before = 0.0;
        for (token, (&weight, &exact)) in logits.iter().zip(&plain).enumerate() {
            assert!((f64::from(weight) - exact).abs() <= 1e-6 * exact, "{weight} for {exact}");
            if exact > 1e-3 {
                assert_eq!(first_reaching(&logits, before + exact / 2.0), token as TokenId);
            }
            before += exact;
        }
        for left in [0.0, 2.0 * total] {
            assert!(logits[first_reaching(&logits, left) as usize] > 0.0);
        }
    }
}
