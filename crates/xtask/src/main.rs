//! `cargo xtask bench`: Spillway beside llama.cpp, in fresh processes on one file. Linux only.

#![forbid(unsafe_code)]

mod ballast;
mod card;
mod charts;
mod conversation;
mod engines;
mod limits;
mod report;
mod watch;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{Args, Parser};
use spillway_engine::Size;

use crate::card::Card;
use crate::engines::{Engine, Workload};
use crate::limits::Probe;
use crate::report::{Report, Run};

#[derive(Parser)]
enum Command {
    /// Time Spillway and llama.cpp in turns, and write the results as JSON, a table and charts
    Bench(Box<Bench>),
    /// Write the table and the charts of an earlier results.json again, beside it
    Report { results: PathBuf },
    /// Measure this machine's memory, arithmetic and disk
    Limits { file: PathBuf },
}

#[derive(Args)]
pub struct Bench {
    /// A single GGUF file
    pub model: PathBuf,
    /// The folder of llama-bench, llama-batched-bench and llama-server. Without it, only Spillway runs
    #[arg(long, value_name = "DIR")]
    pub llama: Option<PathBuf>,
    /// Spillway's budgets
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = bytes, default_value = "2.5GB,6GB,16GB")]
    pub memory: Vec<u64>,
    /// Also run llama.cpp on its mapped file, with all of the machine's memory but so much taken away
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = bytes, requires = "llama")]
    llama_memory: Vec<u64>,
    /// Run on an NVIDIA card instead, warm, with this budget there and the last of --memory on the
    /// host. FLAGS are a way to hold llama.cpp to it, as in '6GB:-cmoe --moe-cache-mib 2900'.
    /// Repeatable: a ratio is to the best way that kept to the budget
    #[arg(long, value_name = "SIZE[:FLAGS]", value_parser = Card::parse, conflicts_with = "llama_memory")]
    pub card: Vec<Card>,
    #[arg(
        long,
        value_name = "N,...",
        value_delimiter = ',',
        default_value = "900,3000,12000,24000"
    )]
    prompt_tokens: Vec<usize>,
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u16).range(1..))]
    pub decode_tokens: u16,
    /// The first prompt of the replayed ten-turn conversation; 0 leaves it out
    #[arg(long, value_name = "N", default_value_t = 8000)]
    conversation_tokens: usize,
    /// How often every case is run. The table has the medians
    #[arg(long, value_name = "N", default_value_t = 3)]
    rounds: usize,
    /// A run is discarded if the controls before and after it differ by more than this share
    #[arg(long, value_name = "SHARE", default_value_t = 0.15)]
    drift: f64,
    /// How often a discarded run is repeated
    #[arg(long, value_name = "N", default_value_t = 1)]
    retries: usize,
    /// A run that takes longer is stopped, and reported as such
    #[arg(long, value_name = "N", default_value_t = 7200)]
    pub timeout_seconds: u64,
    /// [default: all the cores]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Spillway's back end [default: cpu, or with --card cuda]
    #[arg(long)]
    backend: Option<String>,
    /// One more word for Spillway's command line, such as --kv-bits=8. Repeatable
    #[arg(long, value_name = "WORD", allow_hyphen_values = true)]
    pub spillway_flag: Vec<String>,
    /// The same for llama.cpp's
    #[arg(long, value_name = "WORD", allow_hyphen_values = true)]
    pub llama_flag: Vec<String>,
    #[arg(long, value_name = "FILE", default_value = "target/release/spillway")]
    pub spillway: PathBuf,
    /// Where the results go
    #[arg(long, value_name = "DIR", default_value = "target/bench")]
    out: PathBuf,
}

fn bytes(text: &str) -> Result<u64> {
    match text.parse()? {
        Size::Bytes(bytes) => Ok(bytes),
        _ => bail!("write a size such as 2.5GB"),
    }
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, Into::into)
}

impl Bench {
    pub fn threads(&self) -> usize {
        self.threads.unwrap_or_else(cores)
    }

    pub fn backend(&self) -> &str {
        self.backend.as_deref().unwrap_or(if self.card.is_empty() { "cpu" } else { "cuda" })
    }

    fn engines(&self) -> Vec<Engine> {
        if !self.card.is_empty() {
            let both = self.card.iter().enumerate().flat_map(|(index, card)| {
                let llama = card.llama_flags.as_ref().and(self.llama.as_ref()).map(|_| index);
                [None, llama].map(|llama| Engine::OnCard { bytes: card.bytes, llama })
            });
            return both.collect::<BTreeSet<_>>().into_iter().collect();
        }
        let resident = self.llama.iter().map(|_| Engine::LlamaResident);
        let ours = self.memory.iter().copied().map(Engine::Spillway);
        resident
            .chain(ours)
            .chain(self.llama_memory.iter().copied().map(Engine::LlamaHeld))
            .collect()
    }

    fn workloads(&self) -> Vec<Workload> {
        let conversation = Some(self.conversation_tokens).filter(|&tokens| tokens > 0);
        let prompts = self.prompt_tokens.iter().copied().map(Workload::Prompt);
        prompts.chain(conversation.map(Workload::Conversation)).collect()
    }
}

fn main() -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "the benchmark reads /proc, so it runs only on Linux.");
    match Command::parse() {
        Command::Bench(arguments) => bench(&arguments),
        Command::Report { results } => {
            let report = Report::read(&results)?;
            print!("{}", report.table());
            report.write(results.parent().unwrap_or(&results))
        }
        Command::Limits { file } => Probe::new(&file, cores())?.describe(),
    }
}

fn bench(arguments: &Bench) -> Result<()> {
    let hint = "Run `cargo build --release`, or give its path with --spillway.";
    ensure!(arguments.spillway.is_file(), "{} is missing. {hint}", arguments.spillway.display());
    let probe = Probe::new(&arguments.model, arguments.threads())?;
    let (mut report, mut engines) = (Report::new(arguments), arguments.engines());
    let mut before = probe.limits()?;
    for _ in 0..arguments.rounds {
        for workload in arguments.workloads() {
            for &engine in &engines {
                for _ in 0..=arguments.retries {
                    let outcome =
                        engine.run(arguments, workload).map_err(|error| format!("{error:#}"));
                    // The processor's speed says little about a card's.
                    let after = if arguments.card.is_empty() { probe.limits()? } else { before };
                    let controls = [before, after];
                    let is_drifted = limits::drift(controls) > arguments.drift;
                    let run = Run { engine, workload, controls, is_drifted, outcome };
                    eprintln!("{run}");
                    let repeats = run.is_drifted && run.outcome.is_ok();
                    before = controls[1];
                    report.runs.push(run);
                    report.write(&arguments.out)?;
                    if !repeats {
                        break;
                    }
                }
            }
        }
        // So that a machine which slows down favours no engine.
        engines.reverse();
    }
    print!("{}", report.table());
    Ok(())
}
