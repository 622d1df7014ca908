//! Times a product in each encoding, on random weights that are larger than the card's cache.
//!
//!     cargo run --release -p spillway-cuda --example encodings [without-matrix-units]

use std::time::Instant;

use spillway_cuda::Cuda;
use spillway_ops::{Device, Operation, Result, Rows, Shares};
use spillway_reference::conformance::{Weights, usual_encodings};

const ROWS: usize = 65_536;
const COLUMNS: usize = 2048;
/// A token, a token with its drafts, and a prompt; and how often each is repeated in a round.
const PASSES: [(usize, usize); 3] = [(1, 100), (4, 100), (512, 4)];

fn main() -> Result<()> {
    let tokens = PASSES[2].0;
    let shares = Shares { tokens, scratch_floats: tokens * (ROWS + COLUMNS), ..Shares::default() };
    // Keeps the context between the encodings.
    let first = Cuda::find()?;
    println!("{ROWS} x {COLUMNS} on {}", first.description());
    println!("{:40} {:>10} {:>10} {:>10}", "microseconds for tokens:", 1, PASSES[1].0, tokens);
    for encoding in usual_encodings() {
        let mut device = Cuda::find()?;
        if std::env::args().any(|argument| argument == "without-matrix-units") {
            device = device.without_matrix_units();
        }
        let mut weights = Weights::new(1);
        let matrix = weights.dense(ROWS, COLUMNS, encoding);
        let mut backend =
            Box::new(device).load(&weights.manifest, weights.open(), shares, &mut |_| ())?;
        backend.reserve(shares)?;
        print!("{encoding:40}");
        for (count, repeats) in PASSES {
            let x = Rows { start: 0, count, width: COLUMNS };
            let out = Rows { start: x.floats().end, count, width: ROWS };
            backend.write(x, &weights.floats(count * COLUMNS, 1.0));
            let mut seconds = f64::INFINITY;
            for _ in 0..5 {
                let start = Instant::now();
                (0..repeats)
                    .try_for_each(|_| backend.run(Operation::Project { out, x, matrix }))?;
                backend.read(Rows { count: 1, width: 1, ..out }, &mut [0.0])?;
                seconds = seconds.min(start.elapsed().as_secs_f64());
            }
            print!(" {:10.1}", seconds * 1e6 / repeats as f64);
        }
        println!();
    }
    Ok(())
}
