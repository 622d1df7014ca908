//! Writing to the terminal. Unlike `println!`, none of this panics when a pipe closes.

use std::cell::OnceCell;
use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use spillway_engine::Bytes;

use crate::log;

pub fn line(text: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub fn json(value: &serde_json::Value) -> Result<()> {
    line(value)
}

/// A list of numbers, which may be too long to hold as a [`serde_json::Value`].
pub fn json_list(numbers: &[u32]) -> Result<()> {
    line(serde_json::to_string(numbers)?)
}

/// A line on standard error.
pub fn note(text: impl Display) {
    log::write(text.to_string());
}

pub fn warn(text: &str) {
    note(format_args!("warning: {}", one_line(text)));
}

/// An error as one line, with flags for the settings that it names.
pub fn explain(error: &anyhow::Error) -> String {
    one_line(&error.downcast_ref().map_or_else(|| error.to_string(), spillway_server::with_flags))
}

/// Names from a model's files may be in an error's text.
pub fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Model output without the control characters that could drive a terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "")
}

/// A bar on standard error, if that is a terminal. It appears with its first position.
pub struct Bar {
    label: &'static str,
    counts: &'static str,
    bar: Option<ProgressBar>,
}

impl Bar {
    pub fn of_bytes(label: &'static str) -> Self {
        Self { label, counts: "{decimal_bytes} of {decimal_total_bytes}", bar: None }
    }

    pub fn of_transfer() -> Self {
        let counts = "{decimal_bytes} of {decimal_total_bytes} at {decimal_bytes_per_sec}";
        Self { label: "Fetching", counts, bar: None }
    }

    pub fn of_tokens(label: &'static str) -> Self {
        Self { label, counts: "{pos} of {len} tokens", bar: None }
    }

    pub fn set(&mut self, done: u64, total: u64) {
        if log::is_on() {
            return;
        }
        let bar = self.bar.get_or_insert_with(|| {
            let template = format!("{} [{{bar:30}}] {}, {{eta}} left", self.label, self.counts);
            let style = ProgressStyle::with_template(&template).expect("the template is ours");
            let bar = ProgressBar::new(total)
                .with_style(style.progress_chars("=> "))
                .with_position(done)
                .with_finish(ProgressFinish::AndClear);
            // What was done before the bar appeared says nothing about the speed.
            bar.tick();
            bar.reset_eta();
            bar
        });
        bar.set_length(total);
        bar.set_position(done);
    }

    pub fn clear(&mut self) {
        self.bar = None;
    }
}

/// Words on standard error, if that is a terminal, until they are replaced or this is dropped.
pub struct Wait(OnceCell<ProgressBar>);

impl Wait {
    pub fn new() -> Self {
        Self(OnceCell::new())
    }

    pub fn show(&self, words: &str) {
        if log::is_on() {
            return;
        }
        let bar = self.0.get_or_init(|| {
            let style = ProgressStyle::with_template("{wide_msg}").expect("the template is ours");
            ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear)
        });
        bar.set_message(format!("{}...", one_line(words)));
    }
}

/// `stats` is the JSON of [`spillway_engine::Stats`], which may have come from a server.
pub fn summary(stats: &serde_json::Value) -> String {
    let count = |field| stats[field].as_u64().unwrap_or_default();
    let rate = |field| stats[field].as_f64().unwrap_or_default();
    let picks = (count("expert_hits") + count("expert_misses")).max(1);
    let drafts = match count("drafted_tokens") {
        0 => String::new(),
        drafted => format!(" ({} of {drafted} drafts were right)", count("accepted_drafts")),
    };
    format!(
        "{} prompt tokens ({} reused) at {:.1}/s, {} generated at {:.1}/s{drafts}, {}% of experts cached, {} read, peak {}",
        count("prompt_tokens"),
        count("cached_tokens"),
        rate("prefill_tokens_per_second"),
        count("generated_tokens"),
        rate("decode_tokens_per_second"),
        100 * count("expert_hits") / picks,
        Bytes(count("disk_bytes_read")),
        Bytes(count("peak_memory_bytes")),
    )
}
