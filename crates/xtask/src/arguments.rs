//! The flags of `cargo xtask bench`, and the cases that they ask for.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use spillway_engine::Size;

use crate::case::{Case, Engine, Program, Workload};

#[derive(Args)]
pub struct Bench {
    /// A single GGUF file or, without --llama, a model's folder
    pub model: PathBuf,

    #[arg(long, value_name = "FILE", default_value = "target/release/spillway")]
    pub spillway: PathBuf,
    /// Another build of Spillway, which runs the prompts and the conversation in turns with it
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// The folder of llama-batched-bench and llama-server, which then do the same
    #[arg(long, value_name = "DIR")]
    pub llama: Option<PathBuf>,
    /// ik_llama.cpp's llama-bench, which runs the prompts with and without repacked weights
    #[arg(long, value_name = "FILE", conflicts_with = "card")]
    pub ik: Option<PathBuf>,
    /// Spillway's back ends, or gpu-as-metal for Metal's kernels [default: cpu, or with --card cuda]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    backend: Vec<String>,
    /// Spillway's budgets
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',')]
    #[arg(value_parser = bytes, default_value = "2.5GB,6GB,16GB")]
    memory: Vec<u64>,
    /// Also run llama.cpp on its mapped file, with all of the machine's memory but so much taken away
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',')]
    #[arg(value_parser = bytes, requires = "llama")]
    llama_memory: Vec<u64>,
    /// Run on a card instead, warm, with this budget there and the last of --memory on the host.
    /// FLAGS are a way to hold llama.cpp to it, as in '6GB:-cmoe --moe-cache-mib 2900'.
    /// Repeatable: a ratio is to the best way that kept to the budget
    #[arg(long, value_name = "SIZE[:FLAGS]", value_parser = card)]
    #[arg(conflicts_with_all = ["llama_memory", "pressure"])]
    pub card: Vec<Card>,
    /// Pace the card's bus to so much a second, such as 12GB. Only Spillway's prompts are then run
    #[arg(long, value_name = "SIZE", value_parser = bytes, requires = "card")]
    #[arg(conflicts_with_all = ["llama", "baseline", "serve", "streams"])]
    bus: Option<u64>,
    /// Run Spillway's prompts with each of these shares of the card's misses for the CPU
    #[arg(long, value_name = "SHARE,...", value_delimiter = ',', requires = "card")]
    #[arg(value_parser = ["auto", "none", "half", "all"], conflicts_with_all = ["baseline", "serve", "streams"])]
    cpu_share: Vec<String>,
    /// Fill the caches first, with other tokens of the same lengths
    #[arg(long)]
    warm_up: bool,
    /// Let Spillway fill its caches as an idle server does, and read no other tokens first
    #[arg(long, conflicts_with = "warm_up")]
    idle_start: bool,
    /// [default: all the cores]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// One more word for Spillway's command line, such as --kv-bits=8 or --context=32768. Repeatable
    #[arg(long, value_name = "WORD", allow_hyphen_values = true)]
    spillway_flag: Vec<String>,
    /// The same for llama.cpp's
    #[arg(long, value_name = "WORD", allow_hyphen_values = true)]
    llama_flag: Vec<String>,

    /// The prompts' lengths; 0 leaves them out
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    #[arg(default_value = "900,3000,12000,24000")]
    prompt_tokens: Vec<usize>,
    #[arg(long, value_name = "N", default_value_t = 128)]
    #[arg(value_parser = count(1, 65_535))]
    pub decode_tokens: usize,
    /// Also decode after each prompt through `spillway serve`
    #[arg(long)]
    serve: bool,
    /// The first prompt of the replayed ten-turn conversation; 0 leaves it out
    #[arg(long, value_name = "N", default_value_t = 8000)]
    conversation_tokens: usize,
    /// Also decode so many answers at once, beside one alone
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    #[arg(value_parser = count(2, 16))]
    streams: Vec<usize>,
    /// Also time steps with so many drafts, beside plain ones. The model needs a draft head
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    #[arg(value_parser = count(1, 4))]
    drafts: Vec<usize>,
    /// Also take all of the machine's memory but so much from a server, and watch it give way
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    pressure: Option<u64>,

    /// How often every case is run. The tables have the medians
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub rounds: usize,
    /// A run is discarded if the controls before and after it differ by more than this share
    #[arg(long, value_name = "SHARE", default_value_t = 0.15)]
    pub drift: f64,
    /// How often a discarded run is repeated
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub retries: usize,
    /// Leave out the controls, which take nine seconds a run. A card never has them
    #[arg(long)]
    pub no_controls: bool,
    /// A run that takes longer is stopped, and reported as such
    #[arg(long, value_name = "N", default_value_t = 7200)]
    pub timeout_seconds: u64,
    /// What --spillway was built from [default: what `git describe` says]
    #[arg(long)]
    pub commit: Option<String>,
    /// Where the results go
    #[arg(long, value_name = "DIR", default_value = "target/bench")]
    pub out: PathBuf,
}

/// A budget on the card, and perhaps one way to hold llama.cpp to it.
#[derive(Clone)]
pub struct Card {
    bytes: u64,
    llama_flags: Option<String>,
}

fn card(text: &str) -> Result<Card> {
    let (size, flags) =
        text.split_once(':').map_or((text, None), |(size, flags)| (size, Some(flags)));
    Ok(Card { bytes: bytes(size)?, llama_flags: flags.map(str::to_owned) })
}

fn bytes(text: &str) -> Result<u64> {
    match text.parse()? {
        Size::Bytes(bytes) => Ok(bytes),
        _ => bail!("write a size such as 2.5GB"),
    }
}

fn count(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    (least..=most).into()
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, Into::into)
}

impl Bench {
    pub fn threads(&self) -> usize {
        self.threads.unwrap_or_else(cores)
    }

    /// Cases that are compared lie close together, so that they meet the machine in the same state.
    pub fn cases(&self) -> Vec<Case> {
        let name = self.model.file_name().unwrap_or_default().to_string_lossy();
        let model = name.trim_end_matches(".gguf");
        let mut cases = Vec::new();
        for workload in self.workloads() {
            for engine in self.engines() {
                let is_ours = engine.program == Program::Spillway;
                let is_shared = match workload {
                    Workload::Prompt(_) => true,
                    Workload::Conversation(_) => engine.program != Program::Ik,
                    _ => false,
                };
                let case = Case { model: model.into(), workload, engine };
                if cases.contains(&case) || !(is_ours || is_shared) {
                    continue;
                }
                if let Workload::Prompt(tokens) = workload
                    && self.serve
                    && is_ours
                {
                    cases.push(Case { workload: Workload::Served(tokens), ..case.clone() });
                }
                cases.push(case);
            }
        }
        cases
    }

    fn workloads(&self) -> impl Iterator<Item = Workload> {
        let prompts = self.prompt_tokens.iter().copied().filter(|&tokens| tokens > 0);
        // A server has neither flag.
        let can_serve = self.bus.is_none() && self.cpu_share.is_empty();
        let conversation = Some(self.conversation_tokens).filter(|&tokens| tokens > 0 && can_serve);
        (prompts.map(Workload::Prompt))
            .chain(conversation.map(Workload::Conversation))
            .chain(self.streams.iter().copied().map(Workload::Streams))
            .chain(self.drafts.iter().copied().map(Workload::Drafts))
            .chain(self.pressure.map(Workload::Pressure))
    }

    fn engines(&self) -> Vec<Engine> {
        let mut engines = Vec::new();
        if self.card.is_empty() {
            engines.extend(self.llama(None, None, ""));
            // It reads prompts best without repacking, and decodes best with it.
            let ik = |repacks: &str| Engine {
                program: Program::Ik,
                flags: vec!["-rtr".into(), repacks.into()],
                ..Engine::default()
            };
            engines.extend(self.ik.iter().flat_map(|_| ["0", "1"].map(ik)));
            engines.extend(self.memory.iter().flat_map(|&bytes| self.ours(None, Some(bytes))));
            let mapped = |&bytes| self.llama(None, Some(bytes), "");
            engines.extend(self.llama_memory.iter().filter_map(mapped));
        }
        for Card { bytes, llama_flags } in &self.card {
            let ours = self.ours(Some(*bytes), self.memory.last().copied());
            engines.extend(ours.into_iter().flat_map(|engine| self.with_each_share(engine)));
            let held = |flags: &String| self.llama(Some(*bytes), None, flags);
            engines.extend(llama_flags.as_ref().and_then(held));
        }
        engines
    }

    fn ours(&self, card_bytes: Option<u64>, memory_bytes: Option<u64>) -> Vec<Engine> {
        let default = [if card_bytes.is_some() { "cuda" } else { "cpu" }.to_owned()];
        let backends = if self.backend.is_empty() { &default[..] } else { &self.backend };
        let baseline = self.baseline.as_ref().map(|_| Program::Baseline);
        let builds = |backend: &String| {
            let engine = Engine {
                card_bytes,
                memory_bytes,
                backend: Some(backend.clone()),
                program: Program::Spillway,
                is_warm: self.warm_up || card_bytes.is_some(),
                starts_idle: false,
                flags: self.spillway_flag.clone(),
            };
            let is_warm = engine.is_warm && !self.idle_start;
            let own = Engine { is_warm, starts_idle: self.idle_start, ..engine.clone() };
            [Some(own), baseline.map(|program| Engine { program, ..engine })]
        };
        backends.iter().flat_map(builds).flatten().collect()
    }

    fn with_each_share(&self, mut engine: Engine) -> Vec<Engine> {
        engine.flags.extend(self.bus.map(|bytes| format!("--bus={}GB", bytes as f64 / 1e9)));
        let with = |share: &String| {
            let flag = (share != "auto").then(|| format!("--cpu-share={share}"));
            Engine { flags: engine.flags.iter().cloned().chain(flag).collect(), ..engine.clone() }
        };
        if self.cpu_share.is_empty() {
            vec![engine]
        } else {
            self.cpu_share.iter().map(with).collect()
        }
    }

    fn llama(
        &self,
        card_bytes: Option<u64>,
        memory_bytes: Option<u64>,
        flags: &str,
    ) -> Option<Engine> {
        self.llama.as_ref().map(|_| Engine {
            card_bytes,
            memory_bytes,
            backend: None,
            program: Program::Llama,
            is_warm: self.warm_up || card_bytes.is_some(),
            starts_idle: false,
            flags: flags
                .split_whitespace()
                .map(Into::into)
                .chain(self.llama_flag.clone())
                .collect(),
        })
    }
}
