//! Shows how far a long prompt has been read. The screen is the agent's, so this goes to the
//! terminal's title.

use std::env;
use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::output::note;
use crate::servers::{Client, Progress, requests};

/// Between two looks at the server, for a terminal and for a log.
const TITLE_PERIOD: Duration = Duration::from_secs(1);
const LINE_PERIOD: Duration = Duration::from_secs(15);
/// A prompt that is read sooner is not shown.
const SHORT_SECONDS: f64 = 1.0;

const SAVE_TITLE: &str = "\x1b[22;2t";
/// A terminal that saves no titles is left with an empty one.
const RESTORE_TITLE: &str = "\x1b]2;\x07\x1b[23;2t";

/// It watches until it is dropped.
pub struct Watcher(Option<(Sender<()>, JoinHandle<()>)>);

impl Watcher {
    pub fn start(client: Client) -> Self {
        let (running, ended) = mpsc::channel();
        let thread = match io::stderr().is_terminal() {
            true if env::var_os("TERM").is_some_and(|name| name == "dumb") => return Self(None),
            true => {
                note("The terminal's title will show how far a long prompt has been read.");
                thread::spawn(move || set_titles(&client, &ended))
            }
            false => thread::spawn(move || {
                let long = watch(&client, &ended, LINE_PERIOD).flatten();
                long.for_each(|prompt| note(words(&prompt)))
            }),
        };
        Self(Some((running, thread)))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.0.take() {
            drop(running);
            let _ = thread.join();
        }
    }
}

/// After each period, the oldest long prompt that is being read.
fn watch(
    client: &Client,
    ended: &Receiver<()>,
    period: Duration,
) -> impl Iterator<Item = Option<Progress>> {
    let is_long = |each: &Progress| each.percent().is_some() && each.seconds > SHORT_SECONDS;
    std::iter::from_fn(move || {
        let goes_on = ended.recv_timeout(period) == Err(RecvTimeoutError::Timeout);
        goes_on.then(|| requests(&client.status().ok()?).into_iter().find(is_long))
    })
}

fn words(prompt: &Progress) -> String {
    format!("Spillway: {prompt}")
}

fn set_titles(client: &Client, ended: &Receiver<()>) {
    let mut is_shown = false;
    for prompt in watch(client, ended, TITLE_PERIOD).chain([None]) {
        let mut sequences = match (&prompt, std::mem::replace(&mut is_shown, prompt.is_some())) {
            (None, false) => continue,
            (None, true) => RESTORE_TITLE.into(),
            (Some(prompt), was_shown) => {
                format!("{}\x1b]2;{}\x07", if was_shown { "" } else { SAVE_TITLE }, words(prompt))
            }
        };
        if has_progress_bar() {
            let percent = prompt.and_then(|prompt| prompt.percent());
            sequences += &format!("\x1b]9;4;{};{}\x07", u8::from(is_shown), percent.unwrap_or(0));
        }
        // In one write, which the agent's own cannot split.
        let _ = io::stderr().write_all(sequences.as_bytes());
    }
}

/// Some other terminals would take the sequence for a notification.
fn has_progress_bar() -> bool {
    ["WT_SESSION", "ConEmuPID", "GHOSTTY_RESOURCES_DIR"]
        .iter()
        .any(|name| env::var_os(name).is_some())
}
