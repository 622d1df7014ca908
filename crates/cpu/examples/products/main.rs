//! Sets each encoding's matrix products beside a plain read of memory, and beside llama.cpp's, on
//! random weights.
//!
//!     cargo run --release -p spillway-cpu --example products -- --help

mod peer;

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Instant;

use clap::Parser;
use peer::Peer;
use spillway_cpu::{Cpu, InstructionSet, memory_bytes_per_second};
use spillway_formats::Encoding;
use spillway_ops::{Device, MatrixId, Operation, Result, Rows, Shares};
use spillway_reference::conformance::{Weights, usual_encodings};
use spillway_store::Region;

const PROMPT_TOKENS: usize = 128;

#[derive(Parser)]
struct Arguments {
    /// Only these encodings, such as `q4_k` or `affine4`
    encodings: Vec<String>,
    /// A build of tools/llama_products.cpp
    #[arg(long)]
    peer: Option<PathBuf>,
    /// Such as AVX2 [default: the fastest]
    #[arg(long, value_parser = instruction_set)]
    instructions: Option<InstructionSet>,
    #[arg(long, default_value_t = std::thread::available_parallelism().map_or(1, NonZero::get))]
    threads: usize,
    #[arg(long, default_value_t = 4096)]
    rows: usize,
    #[arg(long, default_value_t = 2816)]
    columns: usize,
    /// Copies of the matrix fill this much, which should be far more than the processor's caches
    #[arg(long, default_value_t = 256)]
    mebibytes: usize,
    #[arg(long, default_value_t = 7)]
    rounds: usize,
}

fn instruction_set(name: &str) -> Result<InstructionSet, String> {
    let here = InstructionSet::ALL.into_iter().filter(|&set| Cpu::with(set, 1).is_some());
    here.clone().find(|set| set.to_string() == name).ok_or_else(|| {
        format!("this processor has {:?}", here.map(|set| set.to_string()).collect::<Vec<_>>())
    })
}

impl Arguments {
    fn cpu(&self) -> Result<Cpu> {
        let chosen = self.instructions.and_then(|set| Cpu::with(set, self.threads));
        chosen.map_or_else(|| Cpu::new(self.threads), Ok)
    }
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let Arguments { rows, columns, rounds, ref encodings, .. } = arguments;
    let mut memory = Region::new(arguments.mebibytes << 20)?;
    memory.fill(1);
    println!(
        "{rows} x {columns} on {}, medians of {rounds} rounds",
        arguments.cpu()?.description()
    );
    println!("Read and 1 token in GB/s, 3 tokens in times 1, a prompt in G multiply-adds/s");
    println!(" read | 1 token | share of read | times llama.cpp | 3 tokens | prompt");
    for encoding in usual_encodings() {
        if encodings.is_empty() || encodings.contains(&encoding.file_stem()) {
            let [read, one, share, lead, three, prompt] = measure(&arguments, encoding, &memory)?;
            let lead = if lead.is_nan() { String::new() } else { format!("{lead:.2}") };
            println!(
                "{read:5.1} | {one:7.1} | {share:12.0}% | {lead:>15} | {three:8.2} | {prompt:6.0} | {encoding}"
            );
        }
    }
    Ok(())
}

fn measure(arguments: &Arguments, encoding: Encoding, memory: &[u8]) -> Result<[f64; 6]> {
    let Arguments { rows, columns, threads, .. } = *arguments;
    let mut weights = Weights::new(1);
    weights.dense(rows, columns, encoding);
    let matrix = weights.manifest.matrices[0];
    let copies = memory.len().div_ceil(matrix.bytes());
    weights.manifest.matrices = vec![matrix; copies];
    let shares = Shares {
        positions: Shares::positions_for(1, PROMPT_TOKENS),
        tokens: PROMPT_TOKENS,
        scratch_floats: PROMPT_TOKENS * (columns + rows),
        slots: 0,
    };
    let (device, files) = (Box::new(arguments.cpu()?), weights.open());
    let program = arguments.peer.as_ref();
    let mut peer =
        program.and_then(|program| Peer::start(program, &files, &matrix, copies, threads));
    let mut backend = device.load(&weights.manifest, files, shares, &mut |_| ())?;
    backend.reserve(shares)?;
    let x = |count| Rows { start: 0, count, width: columns };
    let out = |count| Rows { start: PROMPT_TOKENS * columns, count, width: rows };
    backend.write(x(PROMPT_TOKENS), &weights.floats(PROMPT_TOKENS * columns, 1.0));
    let mut seconds_each = |tokens, matrices| {
        let start = Instant::now();
        for matrix in (0..matrices).map(MatrixId) {
            let product = Operation::Project { out: out(tokens), x: x(tokens), matrix };
            backend.run(product).expect("a product cannot fail");
        }
        backend.read(Rows { width: 1, ..out(1) }, &mut [0.0]).expect("nor can a read");
        start.elapsed().as_secs_f64() / matrices as f64
    };
    let round = |_| {
        let read = memory_bytes_per_second(threads, memory) / 1e9;
        let theirs = peer.as_mut().map_or(f64::NAN, Peer::seconds_each);
        let (one, three) = (seconds_each(1, copies), seconds_each(3, copies));
        let prompt = (PROMPT_TOKENS * rows * columns) as f64 / seconds_each(PROMPT_TOKENS, 1) / 1e9;
        let rate = matrix.bytes() as f64 / one / 1e9;
        [read, rate, 100.0 * rate / read, theirs / one, three / one, prompt]
    };
    let mut rounds: Vec<_> = (0..arguments.rounds).map(round).collect();
    Ok(std::array::from_fn(|figure| {
        rounds.sort_by(|a, b| a[figure].total_cmp(&b[figure]));
        rounds[rounds.len() / 2][figure]
    }))
}
