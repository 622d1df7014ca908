//! What a server has, and what a command asks for, in the same terms.

use std::fmt::Debug;
use std::path::Path;

use serde::{Deserialize, Serialize};
use spillway_engine::doctor::Machine;
use spillway_engine::{Backend, Bytes, Drafts, KeyValueBits, Options, Size, VisionOptions};

use super::files::fingerprint;

/// A model that a server has loaded, or would load for a request that names it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    pub name: String,
    path: String,
    fingerprint: Option<String>,
    pub resources: Resources,
}

impl Offer {
    pub fn new(name: &str, path: &Path, resources: Resources) -> Self {
        let whole = std::path::absolute(path).unwrap_or_default().to_string_lossy().into();
        Self { name: name.into(), path: whole, fingerprint: fingerprint(path), resources }
    }

    /// The server may load the model again, so its path must still lead to those files.
    pub fn is_of(&self, files: &str) -> bool {
        self.fingerprint.as_deref() == Some(files)
            && fingerprint(Path::new(&self.path)) == self.fingerprint
    }
}

/// Each has its words for the user.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Resources {
    /// A server must have the very same.
    choices: Vec<(String, String)>,
    /// A server must have as much, or else have set no bound.
    amounts: Vec<(String, u64)>,
}

impl Resources {
    /// The limit of `--memory-limit` is not among them, since it asks for nothing.
    pub fn of(options: &Options) -> Self {
        let mut resources = Self::default();
        resources.add_flag(format!("version {}", env!("CARGO_PKG_VERSION")));
        let bits = if options.key_value_bits == KeyValueBits::Eight { 8 } else { 16 };
        resources.add_flag(format!("--kv-bits {bits}"));
        if options.backend != Backend::Auto {
            resources.add_flag(format!("--backend {:?}", options.backend).to_lowercase());
        }
        if let Drafts::Fixed(drafts @ 1..) = options.drafts {
            resources.add_flag(format!("--drafts {drafts}"));
        }
        if options.state.is_none() {
            resources.add_flag("--no-state".into());
        }
        for copy in &options.copies {
            resources.add_choice(&format!("--copy {}", copy.display()), fingerprint(copy));
        }
        // A share of a card's free memory has no size until the card is asked.
        let card = options.gpu_memory.filter(|size| matches!(size, Size::Bytes(_)));
        for (flag, amount) in [
            ("--memory", options.memory.map(bytes)),
            ("--gpu-memory", card.map(bytes)),
            ("--context", options.context.map(|tokens| tokens as u64)),
            ("--threads", options.threads.map(|threads| threads as u64)),
            ("--parallel", options.parallel.map(|answers| answers as u64)),
        ] {
            amount.into_iter().for_each(|amount| resources.add_amount(flag, amount));
        }
        resources
    }

    pub fn add_images(&mut self, VisionOptions { off, mmproj, image_tokens, .. }: &VisionOptions) {
        let tower = mmproj.as_deref().map(fingerprint);
        self.add_choice("the same flags for images", (off, tower, image_tokens));
    }

    pub fn add_flag(&mut self, words: String) {
        self.choices.push((words, String::new()));
    }

    pub fn add_choice(&mut self, words: &str, value: impl Debug) {
        self.choices.push((words.into(), format!("{value:?}")));
    }

    pub fn add_amount(&mut self, flag: &str, amount: u64) {
        self.amounts.push((flag.into(), amount));
    }

    /// The first of `wanted` that is not among these.
    pub fn lacking(&self, wanted: &Self) -> Option<String> {
        let is_short = |(flag, amount): &&(String, u64)| {
            let own = self.amounts.iter().filter(|(other, _)| other == flag);
            own.map(|(_, own)| own).max().is_some_and(|own| own < amount)
        };
        let words = |(flag, amount): &(String, u64)| match flag.ends_with("memory") {
            true => format!("{flag} {}", Bytes(*amount)),
            false => format!("{flag} {amount}"),
        };
        let choice = wanted.choices.iter().find(|choice| !self.choices.contains(choice));
        let choice = choice.map(|(words, _)| words.clone());
        choice.or_else(|| wanted.amounts.iter().find(is_short).map(words))
    }
}

fn bytes(size: Size) -> u64 {
    match size {
        Size::Bytes(bytes) => bytes,
        Size::Percent(share) => (Machine::detect().total_bytes as f64 * share / 100.0) as u64,
        _ => u64::MAX,
    }
}
