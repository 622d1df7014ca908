//! What a row of results is about: an engine with its budgets, and the work that it does.

use std::fmt;

use serde::{Deserialize, Serialize};
use spillway_engine::Bytes;

/// Ends the name of a back end that is made to run Metal's kernels.
pub const AS_METAL: &str = "-as-metal";

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Case {
    /// The name of the model's file, without `.gguf`.
    pub model: String,
    pub workload: Workload,
    pub engine: Engine,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Workload {
    /// So many random tokens, and then some more decoded.
    Prompt(usize),
    /// The same through the server.
    Served(usize),
    /// Ten turns, of which the first has so many tokens.
    Conversation(usize),
    /// So many answers at once, beside one alone.
    Streams(usize),
    /// Steps with so many drafts, beside plain ones.
    Drafts(usize),
    /// Answers while another program leaves only so many bytes of the machine free.
    Pressure(u64),
}

/// Tables are in the order of these fields.
#[derive(Clone, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(default)]
pub struct Engine {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub card_bytes: Option<u64>,
    /// With none, llama.cpp has the whole file in memory, and Spillway's budget is not known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
    /// Spillway's. llama.cpp has none here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend: Option<String>,
    pub program: Program,
    /// Whether other tokens of the same lengths fill the caches first.
    pub is_warm: bool,
    /// Whether Spillway fills them as an idle server does instead.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub starts_idle: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub flags: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    Llama,
    /// ik_llama.cpp.
    Ik,
    #[default]
    Spillway,
    /// Another build of Spillway.
    Baseline,
}

impl Case {
    /// Whether this measures what `old` did. A budget that `old` does not know matches any.
    pub fn replaces(&self, old: &Self) -> bool {
        let mut old = old.clone();
        if old.engine.program == Program::Spillway && old.engine.memory_bytes.is_none() {
            old.engine.memory_bytes = self.engine.memory_bytes;
            old.engine.card_bytes = old.engine.card_bytes.or(self.engine.card_bytes);
        }
        *self == old
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        use Workload::*;
        match *self {
            Prompt(count) | Served(count) | Conversation(count) | Streams(count)
            | Drafts(count) => formatter.write_str(&crate::figures::grouped(count as u64)),
            Pressure(bytes) => Bytes(bytes).fmt(formatter),
        }
    }
}

impl Engine {
    /// Without its budgets and flags.
    pub fn name(&self) -> String {
        match (self.program, self.backend.as_deref()) {
            (Program::Llama, _) if self.card_bytes.is_some() => "llama.cpp".into(),
            (Program::Llama, _) if self.memory_bytes.is_some() => "llama.cpp, mapped".into(),
            (Program::Llama, _) => "llama.cpp, resident".into(),
            (Program::Ik, _) => "ik_llama.cpp, resident".into(),
            (ours, None | Some("cpu")) => format!("{ours:?}"),
            (ours, Some(backend)) => format!("{ours:?} on `{backend}`"),
        }
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}", self.name())?;
        match (self.card_bytes.map(Bytes), self.memory_bytes.map(Bytes)) {
            (Some(card), Some(host)) => write!(formatter, ", {card} of card, {host} of host")?,
            (Some(card), None) => write!(formatter, ", {card} of card")?,
            (None, Some(memory)) => write!(formatter, ", {memory}")?,
            (None, None) => {}
        }
        // On a card, every engine is.
        if self.is_warm && self.card_bytes.is_none() {
            write!(formatter, ", warm")?;
        }
        if self.starts_idle {
            write!(formatter, ", after an idle start")?;
        }
        match self.flags.as_slice() {
            [] => Ok(()),
            flags => write!(formatter, ", `{}`", flags.join(" ")),
        }
    }
}
