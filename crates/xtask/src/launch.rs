//! How each program is asked for the same work.

use std::path::Path;
use std::process::Command;

use crate::arguments::Bench;
use crate::case::{AS_METAL, Engine, Program};

/// Reads a prompt of random tokens, decodes after it, and prints its speeds as JSON.
pub fn timing(bench: &Bench, engine: &Engine, prompt_tokens: usize) -> Command {
    let context = context(prompt_tokens + bench.decode_tokens);
    // Unlike llama-bench, this decodes after its prompt, and can use llama.cpp's cache of experts.
    let mut command = command(bench, engine, ["bench", "llama-batched-bench"], context);
    let [prompt, decode] = [prompt_tokens, bench.decode_tokens].map(|tokens| tokens.to_string());
    if engine.program == Program::Llama {
        let rounds = if engine.is_warm { format!("{prompt},{prompt}") } else { prompt };
        command.args(["-npp", &rounds, "-ntg", &decode, "-npl", "1", "--output-format", "jsonl"]);
    } else {
        command.args(["--prompt-tokens", &prompt, "--decode-tokens", &decode, "--json"]);
        command.args(engine.is_warm.then_some("--warm-up"));
        command.args(engine.starts_idle.then_some("--idle-start"));
        // A profile slows a GPU.
        command.args((engine.backend.as_deref() == Some("cpu")).then_some("--profile"));
    }
    command
}

/// The same for ik_llama.cpp, which logs its speeds. Its llama-batched-bench would repeat one token,
/// and so pick the same experts.
pub fn ik_timing(program: &Path, bench: &Bench, engine: &Engine, prompt_tokens: usize) -> Command {
    let mut command = Command::new(program);
    command.arg("-m").arg(&bench.model).args(["-t", &bench.threads().to_string()]);
    command.args([
        "-p",
        "0",
        "-n",
        "0",
        "-gp",
        &format!("{prompt_tokens},{}", bench.decode_tokens),
    ]);
    command.args(["-r", "1", "-ub", "1024", "-mmp", "0", "-v"]).args(&engine.flags);
    command
}

/// A server with room for `tokens`, which saves nothing.
pub fn serving(bench: &Bench, engine: &Engine, tokens: usize, streams: usize) -> Command {
    let mut command = command(bench, engine, ["serve", "llama-server"], context(tokens));
    command.args(["--parallel", &streams.to_string(), "--host", crate::server::HOST]);
    command.args((engine.program != Program::Llama).then_some("--no-state"));
    command.env_remove("SPILLWAY_API_KEY");
    command
}

pub fn size(flag: &str, bytes: u64) -> String {
    format!("--{flag}={bytes}B")
}

fn context(tokens: usize) -> usize {
    tokens.next_multiple_of(1024).max(4096)
}

fn command(bench: &Bench, engine: &Engine, [ours, theirs]: [&str; 2], context: usize) -> Command {
    let mut command = match (engine.program, &bench.llama, &bench.baseline) {
        (Program::Llama, Some(folder), _) => llama(&folder.join(theirs), engine, context),
        (Program::Baseline, _, Some(baseline)) => spillway(baseline, ours, engine, context),
        _ => spillway(&bench.spillway, ours, engine, context),
    };
    command.arg(&bench.model).args(["--threads", &bench.threads().to_string()]).args(&engine.flags);
    command
}

/// The model's path comes next.
fn spillway(program: &Path, subcommand: &str, engine: &Engine, context: usize) -> Command {
    let mut command = Command::new(program);
    let backend = engine.backend.as_deref().map(|name| name.trim_end_matches(AS_METAL));
    command.arg(subcommand).args(backend.into_iter().flat_map(|name| ["--backend", name]));
    command.envs((backend != engine.backend.as_deref()).then_some(("SPILLWAY_GPU_AS_METAL", "1")));
    command.args(engine.memory_bytes.map(|bytes| size("memory", bytes)));
    command.args(engine.card_bytes.map(|bytes| size("gpu-memory", bytes)));
    // The user's settings would change what is measured, and their commands would find its servers.
    let apart = std::env::current_exe().unwrap_or_default().with_file_name("bench-home");
    command.env("XDG_CONFIG_HOME", &apart).env("XDG_STATE_HOME", &apart);
    // As a variable, it gives way to a flag of the user's.
    command.env("SPILLWAY_CONTEXT", context.to_string());
    command
}

/// The model's path comes next.
fn llama(program: &Path, engine: &Engine, context: usize) -> Command {
    let mut command = Command::new(program);
    if engine.memory_bytes.is_some() {
        // Rearranged weights would be a copy that cannot be paged out.
        command.arg("--no-repack");
    } else {
        // llama.cpp has renamed this flag, and refuses the other name. Variables it ignores.
        command.env("LLAMA_ARG_LOAD_MODE", "none").env("LLAMA_ARG_MMAP", "0");
    }
    command.args(["--ctx-size", &context.to_string(), "--model"]);
    command
}
