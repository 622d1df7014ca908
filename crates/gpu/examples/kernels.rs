//! Times each operation at the shapes of Qwen3.6-35B-A3B, on random weights.
//!
//!     cargo run --release -p spillway-gpu --example kernels [floats]
//!
//! A time includes the launch. Small matrices stay in the device's cache; the head does not.

use std::time::Instant;

use spillway_formats::{Encoding, Float};
use spillway_gpu::Gpu;
use spillway_ops::{
    Activation, Attention, Backend, DeltaHeads, Device, GatedDelta, HeadPairing, MOST_SEQUENCES,
    Mixture, Operation, Result, Rotation, Rows, SequenceId, Shares, State, Transform,
};
use spillway_reference::conformance::{Weights, usual_encodings};

const WIDTH: usize = 2048;
const EXPERTS: usize = 256;
const POSITION: usize = 3000;
const SHARES: Shares = Shares {
    positions: [4096; MOST_SEQUENCES],
    tokens: 1024,
    scratch_floats: 4 * OPERAND_FLOATS,
    slots: EXPERTS,
};
const OPERAND_FLOATS: usize = 1024 * 8192;

/// An operation on the given number of tokens.
type Work = Box<dyn Fn(&mut dyn Backend, usize) -> Result<()>>;

fn main() -> Result<()> {
    let mut gpu = Gpu::find(false)?;
    if std::env::args().any(|argument| argument == "floats") {
        gpu = gpu.like(|it| it.integers = false);
    }
    println!("{}", gpu.numerics());
    let mut weights = Weights::new(1);
    let mut works = products(&mut weights);
    works.push(("attention at 3,000".into(), true, attention(&mut weights)));
    works.push(("gated delta".into(), true, delta(&mut weights)));
    works.push(("8 of 256 experts".into(), true, mixture(&mut weights)));

    let mut backend = Box::new(gpu).load(&weights.manifest, weights.open(), SHARES, &mut |_| ())?;
    backend.reserve(SHARES)?;
    let floats = weights.floats(SHARES.scratch_floats, 1.0);
    println!(
        "{:52} {:>14} {:>14} {:>14}",
        "microseconds for", "1,024 tokens", "8 tokens", "1 token"
    );
    for (name, in_prefill, work) in works {
        backend.write(operand(0, 1, floats.len()), &floats);
        let prefill = if in_prefill { time(backend.as_mut(), &work, 1024, 50)? } else { f64::NAN };
        let [few, one] = [8, 1].map(|tokens| time(backend.as_mut(), &work, tokens, 200));
        println!("{name:52} {prefill:14.1} {:14.1} {:14.1}", few?, one?);
    }
    Ok(())
}

/// The best of a few rounds, so that compiling and reading are left out.
fn time(backend: &mut dyn Backend, work: &Work, tokens: usize, repeats: usize) -> Result<f64> {
    let mut seconds = f64::INFINITY;
    for _ in 0..4 {
        let start = Instant::now();
        (0..repeats).try_for_each(|_| work(backend, tokens))?;
        backend.read(operand(0, 1, 1), &mut [0.0])?;
        seconds = seconds.min(start.elapsed().as_secs_f64());
    }
    Ok(seconds * 1e6 / repeats as f64)
}

fn operand(index: usize, count: usize, width: usize) -> Rows {
    Rows { start: index * OPERAND_FLOATS, count, width }
}

/// The last operand's room, shared among several small ones.
fn small_operand(index: usize, count: usize, width: usize) -> Rows {
    Rows { start: 3 * OPERAND_FLOATS + index * OPERAND_FLOATS / 4, count, width }
}

fn products(weights: &mut Weights) -> Vec<(String, bool, Work)> {
    let norm = weights.norm(WIDTH);
    let rms_norm: Work = Box::new(move |backend, tokens| {
        backend.run(Operation::RmsNorm {
            out: operand(0, tokens, WIDTH),
            x: operand(1, tokens, WIDTH),
            norm,
        })
    });
    let wait: Work = Box::new(|backend, _| backend.read(operand(0, 1, 1), &mut [0.0]));
    let mut works = vec![("a wait".into(), false, wait), ("rms_norm".into(), true, rms_norm)];
    let shapes = [
        (32, WIDTH, Encoding::Float(Float::F32)),
        (EXPERTS, WIDTH, Encoding::Float(Float::F32)),
        (512, WIDTH, Encoding::Q4K),
        (WIDTH, 512, Encoding::Q4K),
        (WIDTH, 4096, Encoding::Q4K),
        (248_320, WIDTH, Encoding::Q4K),
        (248_320, WIDTH, Encoding::Q6K),
    ];
    let encodings = usual_encodings().map(|encoding| (8192, WIDTH, encoding));
    for (rows, columns, encoding) in shapes.into_iter().chain(encodings) {
        let matrix = weights.dense(rows, columns, encoding);
        let work: Work = Box::new(move |backend, tokens| {
            backend.run(Operation::Project {
                out: operand(0, tokens, rows),
                x: operand(1, tokens, columns),
                matrix,
            })
        });
        works.push((format!("{rows} x {columns} {encoding}"), rows <= 8192, work));
    }
    works
}

fn attention(weights: &mut Weights) -> Work {
    let state = weights.state(State::KeyValues { heads: 2, head_width: 256 });
    let norm = Some(weights.norm(256));
    Box::new(move |backend, tokens| {
        let attention = Attention {
            queries: operand(1, tokens, 8192),
            keys: small_operand(0, tokens, 512),
            values: small_operand(1, tokens, 512),
            angles: small_operand(2, tokens, 64),
            state,
            sequence: SequenceId(0),
            position: POSITION - tokens,
            heads: 16,
            gated: true,
            query_norm: norm,
            key_norm: norm,
            rotation: Rotation::Halves,
            scale: 1.0 / 16.0,
            causal: true,
            sinks: None,
            biases: None,
            picked: None,
        };
        backend.run(Operation::Attend(operand(0, tokens, 4096), attention))
    })
}

fn delta(weights: &mut Weights) -> Work {
    let heads = DeltaHeads {
        key_heads: 16,
        value_heads: 32,
        key_width: 128,
        value_width: 128,
        taps: 4,
        decays_by_channel: false,
    };
    let state = weights.state(State::Delta(heads));
    let convolution = weights.vector(heads.channels(), heads.taps, Transform::None);
    let decay_rate = weights.vector(32, 1, Transform::NegativeExp);
    let decay_bias = weights.vector(32, 1, Transform::None);
    let norm = weights.norm(128);
    Box::new(move |backend, tokens| {
        let delta = GatedDelta {
            mixed: operand(1, tokens, 8192),
            gate: operand(2, tokens, 4096),
            alpha: small_operand(0, tokens, 32),
            beta: small_operand(1, tokens, 32),
            state,
            sequence: SequenceId(0),
            position: usize::from(tokens == 1),
            tentative: 0,
            convolution,
            decay_rate,
            decay_bias,
            decay_floor: 0.0,
            norm,
            pairing: HeadPairing::Tiled,
            activation: Activation::Silu,
        };
        backend.run(Operation::GatedDelta(operand(0, tokens, 4096), delta))
    })
}

fn mixture(weights: &mut Weights) -> Work {
    let experts = (0..EXPERTS).map(|_| weights.expert(WIDTH, 512, [Encoding::Q4K; 3])).collect();
    let mixture = weights.mixture(Mixture::plain(experts, 8, true));
    Box::new(move |backend, tokens| {
        backend.run(Operation::BeginPass { tokens })?;
        backend.run(Operation::Route { mixture, logits: operand(2, tokens, EXPERTS) })?;
        backend.run(Operation::Mix {
            residual: operand(0, tokens, WIDTH),
            x: operand(1, tokens, WIDTH),
            scale: 1.0,
        })?;
        backend.run(Operation::EndPass)
    })
}
