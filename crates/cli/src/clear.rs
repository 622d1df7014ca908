//! `spillway clear`, and what `list` says of the things that it deletes.

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde_json::{Value, json};
use spillway_engine::{Bytes, clear_state, state_bytes};

use crate::arguments::StateFolder;
use crate::output::note;
use crate::saved_chats::{chat_bytes, clear_chats};

#[derive(Args)]
pub struct Clear {
    /// What to delete
    #[arg(required = true)]
    what: Vec<Saved>,
    #[command(flatten)]
    state: StateFolder,
}

#[derive(Clone, Copy, ValueEnum)]
enum Saved {
    /// Every model's checkpoints. Prompts are then read again
    #[value(alias = "checkpoints")]
    State,
    /// The terminal's saved chats, and its input history
    Chats,
}

pub fn clear(arguments: &Clear) -> Result<()> {
    for saved in &arguments.what {
        let (name, bytes) = match (saved, arguments.state.path()) {
            (Saved::State, None) => ("state", 0),
            (Saved::State, Some(folder)) => ("state", clear_state(&folder, None)?),
            (Saved::Chats, _) => ("chats", clear_chats()?),
        };
        note(format_args!("Cleared the saved {name} ({}).", Bytes(bytes)));
    }
    Ok(())
}

pub struct Sizes([(&'static str, u64); 2]);

impl Sizes {
    pub fn measure(state: &StateFolder) -> Result<Self> {
        let state = state.path().map_or(Ok(0), |folder| state_bytes(&folder, None))?;
        Ok(Self([("state", state), ("chats", chat_bytes())]))
    }

    pub fn add_to(&self, object: &mut Value) {
        self.0.iter().for_each(|(name, bytes)| object[format!("{name}_bytes")] = json!(bytes));
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter(|(_, bytes)| *bytes > 0).map(|(name, bytes)| {
            format!("Saved {name}: {}, which `spillway clear {name}` deletes.", Bytes(*bytes))
        })
    }
}
