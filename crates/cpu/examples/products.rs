//! Sets each encoding's matrix products beside a plain read of memory, on random weights.
//!
//!     cargo run --release -p spillway-cpu --example products

use std::num::NonZero;
use std::time::Instant;

use spillway_cpu::{Cpu, memory_bytes_per_second};
use spillway_formats::Encoding;
use spillway_ops::{Device, MatrixId, Operation, Result, Rows, Shares};
use spillway_reference::conformance::{Weights, usual_encodings};
use spillway_store::Region;

const ROWS: usize = 4096;
const COLUMNS: usize = 2816;
/// Of each encoding: far more than a processor's caches.
const WEIGHT_BYTES: usize = 256 << 20;
const PROMPT_TOKENS: usize = 128;
const ROUNDS: usize = 7;

fn main() -> Result<()> {
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
    let mut memory = Region::new(WEIGHT_BYTES)?;
    memory.fill(1);
    println!("{ROWS} x {COLUMNS} on {threads} threads, medians of {ROUNDS} rounds");
    println!("read GB/s | 1 token, share of read | 3 tokens, times 1 | prompt, G multiply-adds/s");
    for encoding in usual_encodings() {
        let [read, share, three, prompt] = measure(encoding, threads, &memory)?;
        let (read, share, prompt) = (read / 1e9, share * 100.0, prompt / 1e9);
        println!("{read:9.1} | {share:21.0}% | {three:17.2} | {prompt:25.0} | {encoding}");
    }
    Ok(())
}

fn measure(encoding: Encoding, threads: usize, memory: &[u8]) -> Result<[f64; 4]> {
    let mut weights = Weights::new(1);
    weights.dense(ROWS, COLUMNS, encoding);
    let matrix = weights.manifest.matrices[0];
    let copies = WEIGHT_BYTES / matrix.bytes();
    weights.manifest.matrices = vec![matrix; copies];
    let shares = Shares {
        positions: Shares::positions_for(1, PROMPT_TOKENS),
        tokens: PROMPT_TOKENS,
        scratch_floats: PROMPT_TOKENS * (COLUMNS + ROWS),
        slots: 0,
    };
    let device = Box::new(Cpu::new(threads)?);
    let mut backend = device.load(&weights.manifest, weights.open(), shares, &mut |_| ())?;
    backend.reserve(shares)?;
    let x = |count| Rows { start: 0, count, width: COLUMNS };
    let out = |count| Rows { start: PROMPT_TOKENS * COLUMNS, count, width: ROWS };
    backend.write(x(PROMPT_TOKENS), &weights.floats(PROMPT_TOKENS * COLUMNS, 1.0));
    let mut seconds_each = |tokens, matrices| {
        let start = Instant::now();
        for matrix in (0..matrices).map(MatrixId) {
            let product = Operation::Project { out: out(tokens), x: x(tokens), matrix };
            backend.run(product).expect("a product cannot fail");
        }
        start.elapsed().as_secs_f64() / matrices as f64
    };
    let mut rounds = [(); ROUNDS].map(|()| {
        let read = memory_bytes_per_second(threads, memory);
        let (one, three) = (seconds_each(1, copies), seconds_each(3, copies));
        let prompt = (PROMPT_TOKENS * ROWS * COLUMNS) as f64 / seconds_each(PROMPT_TOKENS, 1);
        [read, matrix.bytes() as f64 / one / read, three / one, prompt]
    });
    Ok(std::array::from_fn(|figure| {
        rounds.sort_by(|a, b| a[figure].total_cmp(&b[figure]));
        rounds[ROUNDS / 2][figure]
    }))
}
