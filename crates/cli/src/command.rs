//! The commands. Outside scripts rely on these spellings.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::arguments::{Bench, MODEL_HELP, Plan, Replay, Run, Score};

/// Runs mixture-of-experts language models far larger than memory
#[derive(Parser)]
#[command(name = "spillway", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Answer piped input and PROMPT; with neither, chat
    Run(Run),
    /// Serve the OpenAI, Anthropic and Ollama APIs, and a chat page
    Serve(crate::serve::Serve),
    /// Start a server, and a coding agent that uses it
    Launch(crate::launch::Launch),
    /// Show your running servers, and their requests
    Ps(crate::servers::Ps),
    /// End a running server
    Stop(crate::servers::Stop),
    /// Download a model, or bring it up to date
    Pull(crate::downloads::Pull),
    /// Show the models on this machine, also those of other tools
    #[command(alias = "ls")]
    List(crate::downloads::List),
    /// Delete a model that Spillway downloaded, and its checkpoints
    #[command(alias = "rm")]
    Remove(crate::downloads::Remove),
    /// Delete the saved state, or the saved chats
    Clear(crate::clear::Clear),
    /// Show where every byte would go, and the expected speed
    Plan(Plan),
    /// Measure this machine, and say how fast the known models would run on it
    Doctor(crate::doctor::Doctor),
    /// Time prefill and decode on seeded random tokens
    Bench(Bench),
    /// Measure the perplexity of a text, and write its logits
    Score(Score),
    /// Turn the text on standard input into a JSON array of ids, adding no special tokens
    Tokenize {
        #[arg(help = MODEL_HELP)]
        model: PathBuf,
    },
    /// Count a route trace's misses by cache size and policy
    Replay(Replay),
    /// Print the script that completes these commands in a shell
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
    /// Print the manual page, in roff
    Manual,
}
