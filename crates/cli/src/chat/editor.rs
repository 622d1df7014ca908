//! What the user types: several lines at once, and the history of earlier chats.

use std::path::PathBuf;

use anyhow::Result;
use rustyline::completion::Completer;
use rustyline::error::ReadlineError;
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::history::FileHistory;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{Cmd, Config, Helper, KeyCode, KeyEvent, Modifiers};

use crate::{folders, saved_chats};

const QUOTES: &str = r#"""""#;
const HISTORY_FILE: &str = "input-history";
const HISTORY_ENTRIES: usize = 1000;
/// A longer entry is a pasted document, and is not kept.
const ENTRY_BYTES: usize = 8192;

pub enum Typed {
    Message(String),
    /// Its name, with the slash, and the text after it.
    Command(String, String),
    Nothing,
    CtrlC,
    End,
}

pub struct Editor {
    lines: rustyline::Editor<Quoting, FileHistory>,
    history: Option<PathBuf>,
}

impl Editor {
    pub fn new(has_history: bool) -> Result<Self> {
        let config = Config::builder().max_history_size(HISTORY_ENTRIES)?.build();
        let mut lines = rustyline::Editor::with_config(config)?;
        lines.set_helper(Some(Quoting));
        lines.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        let folder = has_history.then(|| folders::make_private(saved_chats::FOLDER).ok()).flatten();
        let history = folder.map(|folder| folder.join(HISTORY_FILE));
        // The chat works without its history, and says so itself if the folder is of no use.
        let _ = history.as_ref().map(|path| lines.load_history(path));
        Ok(Self { lines, history })
    }

    pub fn read(&mut self, prompt: &str) -> Result<Typed> {
        let text = match self.lines.readline(prompt) {
            Ok(text) => text,
            Err(ReadlineError::Interrupted) => return Ok(Typed::CtrlC),
            Err(ReadlineError::Eof) => return Ok(Typed::End),
            Err(error) => return Err(error.into()),
        };
        if text.len() <= ENTRY_BYTES && self.lines.add_history_entry(&text)? {
            let _ = self.history.as_ref().map(|path| self.lines.append_history(path));
        }
        Ok(match text.trim() {
            command if command.starts_with('/') => {
                let (name, rest) = first_word(command);
                Typed::Command(name.into(), unquoted(rest).into())
            }
            _ if unquoted(&text).trim().is_empty() => Typed::Nothing,
            _ => Typed::Message(unquoted(&text).into()),
        })
    }
}

pub fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

fn unquoted(text: &str) -> &str {
    let inner = text.trim().strip_prefix(QUOTES).and_then(|rest| rest.strip_suffix(QUOTES));
    inner.filter(|inner| !inner.contains(QUOTES)).map_or(text, |inner| inner.trim_matches('\n'))
}

/// After opening quotes, Enter starts a new line until the closing ones.
struct Quoting;

impl Validator for Quoting {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        let text = context.input().trim_start();
        let text = if text.starts_with('/') { first_word(text).1 } else { text };
        Ok(match text.strip_prefix(QUOTES) {
            Some(rest) if !rest.contains(QUOTES) => ValidationResult::Incomplete,
            _ => ValidationResult::Valid(None),
        })
    }
}

impl Completer for Quoting {
    type Candidate = String;
}

impl Hinter for Quoting {
    type Hint = String;
}

impl Highlighter for Quoting {}

impl Helper for Quoting {}
