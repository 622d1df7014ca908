//! How each engine is asked for the same work.

use std::fmt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use spillway_engine::Bytes;

use crate::watch::watched;
use crate::{Bench, ballast, card, conversation};

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Engine {
    /// With the whole file in memory before its clock starts.
    LlamaResident,
    Spillway(u64),
    /// With the file mapped, and only so many bytes free.
    LlamaHeld(u64),
    /// With so many bytes of a card: Spillway, or llama.cpp with the flags of one `--card`.
    OnCard {
        bytes: u64,
        llama: Option<usize>,
    },
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Workload {
    /// So many random tokens, and then some more decoded.
    Prompt(usize),
    /// Ten turns, of which the first has so many tokens.
    Conversation(usize),
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Measured {
    pub prefill_tokens_per_second: Option<f64>,
    pub decode_tokens_per_second: Option<f64>,
    pub turn_seconds: Vec<f64>,
    pub footprint_bytes: u64,
    pub card_bytes: Option<u64>,
    /// What the engine printed.
    pub output: Value,
}

impl fmt::Display for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::LlamaResident => write!(formatter, "llama.cpp, resident"),
            Self::Spillway(bytes) => write!(formatter, "Spillway, {}", Bytes(bytes)),
            Self::LlamaHeld(bytes) => write!(formatter, "llama.cpp, mapped in {}", Bytes(bytes)),
            Self::OnCard { bytes, llama } => {
                let name = if llama.is_some() { "llama.cpp" } else { "Spillway" };
                write!(formatter, "{name}, {} of card", Bytes(bytes))
            }
        }
    }
}

impl Engine {
    pub fn run(self, bench: &Bench, workload: Workload) -> Result<Measured> {
        if !matches!(self, Self::OnCard { .. }) {
            return self.run_process(bench, workload);
        }
        let (measured, card_bytes) = card::watched(|| self.run_process(bench, workload))?;
        Ok(Measured { card_bytes: Some(card_bytes), ..measured })
    }

    pub fn is_ours(self) -> bool {
        matches!(self, Self::Spillway(_) | Self::OnCard { llama: None, .. })
    }

    fn run_process(self, bench: &Bench, workload: Workload) -> Result<Measured> {
        let _ballast = match self {
            Self::LlamaHeld(bytes) => Some(ballast::leave_only(bytes)?),
            _ => None,
        };
        // A resident engine does not need the page cache that its load leaves behind.
        let counts_cache = matches!(self, Self::Spillway(_) | Self::LlamaHeld(_));
        let within =
            (counts_cache.then_some(&*bench.model), Duration::from_secs(bench.timeout_seconds));
        let (measured, footprint_bytes) = match workload {
            Workload::Prompt(tokens) => {
                let mut command = self.timing(bench, tokens);
                watched(command.stdout(Stdio::piped()), within, |child| self.speeds(child))?
            }
            Workload::Conversation(tokens) => {
                let port = conversation::free_port()?;
                let mut command = self.serving(bench, conversation::context(tokens));
                command.args(["--port", &port.to_string()]).stderr(Stdio::null());
                watched(&mut command, within, |child| {
                    let turn_seconds = conversation::replay(child, port, tokens)?;
                    Ok(Measured { turn_seconds, ..Measured::default() })
                })?
            }
        };
        Ok(Measured { footprint_bytes, ..measured })
    }

    fn command(self, bench: &Bench, [ours, theirs]: [&str; 2]) -> Command {
        let threads = ["--threads", &bench.threads().to_string()];
        if self.is_ours() {
            let mut command = Command::new(&bench.spillway);
            command.arg(ours).arg(&bench.model).args(threads).args(["--backend", bench.backend()]);
            let size = |flag: &str, bytes: u64| format!("--{flag}={}MB", bytes as f64 / 1e6);
            if let Self::Spillway(bytes) = self {
                command.arg(size("memory", bytes));
            } else if let Self::OnCard { bytes, .. } = self {
                command.arg(size("gpu-memory", bytes));
                command.args(bench.memory.last().map(|&bytes| size("memory", bytes)));
            }
            command.args(&bench.spillway_flag);
            return command;
        }
        let mut command = Command::new(bench.llama.clone().unwrap_or_default().join(theirs));
        let mode = if matches!(self, Self::LlamaHeld(_)) { "mmap" } else { "none" };
        command.arg("--model").arg(&bench.model).args(threads).args(["--load-mode", mode]);
        if let Self::OnCard { llama: Some(index), .. } = self {
            command.args(
                bench.card[index].llama_flags.iter().flat_map(|flags| flags.split_whitespace()),
            );
        } else {
            command.arg("--no-warmup");
        }
        command.args(&bench.llama_flag);
        command
    }

    fn timing(self, bench: &Bench, tokens: usize) -> Command {
        // llama-bench cannot use llama.cpp's cache of experts.
        let on_card = matches!(self, Self::OnCard { .. });
        let theirs = if on_card { "llama-batched-bench" } else { "llama-bench" };
        let (mut command, decoded) = (self.command(bench, ["bench", theirs]), bench.decode_tokens);
        let context = (tokens + usize::from(decoded)).next_multiple_of(1024).max(4096);
        let flags = match self {
            _ if self.is_ours() => {
                let warm_up = if on_card { " --warm-up" } else { "" };
                let profile = if bench.backend() == "cpu" { " --profile" } else { "" };
                format!(
                    "--prompt-tokens {tokens} --decode-tokens {decoded} --context {context} --json{warm_up}{profile}"
                )
            }
            // The first of the two rounds is its warm-up.
            Self::OnCard { .. } => format!(
                "-npp {tokens},{tokens} -ntg {decoded} -npl 1 --ctx-size {context} --output-format jsonl"
            ),
            // It decodes from an empty context, which favours it. Rearranged weights would be a
            // copy that cannot be paged out.
            _ => {
                let repack = u8::from(self == Self::LlamaResident);
                format!(
                    "--n-prompt {tokens} --n-gen {decoded} --repack {repack} --repetitions 1 --output json"
                )
            }
        };
        command.args(flags.split(' '));
        command
    }

    fn serving(self, bench: &Bench, context: usize) -> Command {
        let mut command = self.command(bench, ["serve", "llama-server"]);
        let flags: &[&str] = match self {
            _ if self.is_ours() => &["--no-state", "--context"],
            Self::LlamaHeld(_) => &["--parallel", "1", "--no-repack", "--ctx-size"],
            _ => &["--parallel", "1", "--ctx-size"],
        };
        command.args(flags).arg(context.to_string()).env_remove("SPILLWAY_API_KEY");
        command
    }

    fn speeds(self, child: &mut Child) -> Result<Measured> {
        let printed = child.stdout.take().expect("it is piped");
        let last =
            serde_json::Deserializer::from_reader(printed).into_iter().map_while(Result::ok).last();
        let output: Value = last.context("it ended without a result")?;
        let [prefill, decode] = match self {
            _ if self.is_ours() => ["prefill_tokens_per_second", "decode_tokens_per_second"]
                .map(|name| output["stats"][name].as_f64()),
            Self::OnCard { .. } => ["speed_pp", "speed_tg"].map(|name| output[name].as_f64()),
            _ => [0, 1].map(|test| output[test]["avg_ts"].as_f64()),
        };
        // llama.cpp's names the model's path, which is of no use to a reader.
        let output = if self.is_ours() { output } else { Value::Null };
        Ok(Measured {
            prefill_tokens_per_second: Some(prefill.context("it gave no prefill speed")?),
            decode_tokens_per_second: Some(decode.context("it gave no decode speed")?),
            output,
            ..Measured::default()
        })
    }
}
