//! Bicubic resizing with antialiasing, rounded as PyTorch rounds it for bytes: along the rows and
//! then down the columns, with 16-bit weights, and bytes in between.

use crate::Size;

const CHANNELS: usize = 3;
/// Half the width of the kernel, in pixels of the smaller image.
const SUPPORT: f64 = 2.0;

/// The memory that [`bicubic`] takes, with its result.
pub fn bytes(from: Size, to: Size) -> usize {
    // For a pixel of each side: four weights as floats and as integers, their lists, and a line.
    const BYTES_PER_SIDE_PIXEL: usize = 256;
    let sides = from.width + from.height + to.width + to.height;
    (from.height + to.height) * to.width * CHANNELS + sides * BYTES_PER_SIDE_PIXEL
}

/// `read` fills a line with the row of that number.
pub fn bicubic(from: Size, to: Size, read: impl Fn(usize, &mut [u8])) -> Vec<u8> {
    let (across, down) = (Filter::new(from.width, to.width), Filter::new(from.height, to.height));
    let row_bytes = to.width * CHANNELS;
    let mut line = vec![0; from.width * CHANNELS];
    let mut narrowed = vec![0; from.height * row_bytes];
    for (y, row) in narrowed.chunks_exact_mut(row_bytes).enumerate() {
        read(y, &mut line);
        for (at, value) in row.iter_mut().enumerate() {
            *value = across.apply(at / CHANNELS, &line[at % CHANNELS..], CHANNELS);
        }
    }
    let value = |at: usize| down.apply(at / row_bytes, &narrowed[at % row_bytes..], row_bytes);
    (0..to.height * row_bytes).map(value).collect()
}

struct Filter {
    /// For each output, its first input and the weights from there on.
    taps: Vec<(usize, Vec<i16>)>,
    /// The weights' bits after the point.
    precision: u32,
}

impl Filter {
    fn new(inputs: usize, outputs: usize) -> Self {
        let scale = inputs as f64 / outputs as f64;
        let (support, step) = (SUPPORT * scale.max(1.0), scale.max(1.0).recip());
        let exact = |output: usize| {
            let centre = scale * (output as f64 + 0.5);
            let first = (centre - support + 0.5) as usize;
            let end = inputs.min((centre + support + 0.5) as usize);
            let mut weights: Vec<_> =
                (first..end).map(|input| cubic((input as f64 - centre + 0.5) * step)).collect();
            let total: f64 = weights.iter().sum();
            weights.iter_mut().for_each(|weight| *weight /= total);
            (first, weights)
        };
        let exact: Vec<_> = (0..outputs).map(exact).collect();
        let largest = exact.iter().flat_map(|(_, weights)| weights).fold(0.0, |a, &b| b.max(a));
        let scaled = |weight: f64, bits: u32| (weight * f64::from(1 << bits)).round();
        let precision = (0..22).find(|bits| scaled(largest, bits + 1) >= 32768.0).unwrap_or(22);
        let rounded = |(first, weights): (usize, Vec<f64>)| {
            (first, weights.iter().map(|&weight| scaled(weight, precision) as i16).collect())
        };
        Self { taps: exact.into_iter().map(rounded).collect(), precision }
    }

    fn apply(&self, output: usize, inputs: &[u8], stride: usize) -> u8 {
        let (first, weights) = &self.taps[output];
        let terms = weights.iter().zip(inputs[first * stride..].iter().step_by(stride));
        let sum: i32 = terms.map(|(&weight, &input)| i32::from(weight) * i32::from(input)).sum();
        ((sum + (1 << (self.precision - 1))) >> self.precision).clamp(0, 255) as u8
    }
}

/// Keys' kernel, with `a = -0.5`.
fn cubic(distance: f64) -> f64 {
    match distance.abs() {
        x @ ..1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x @ ..2.0 => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
        _ => 0.0,
    }
}
