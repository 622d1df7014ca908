//! An answer on its way to the user, who may stop it.

use std::io::{self, IsTerminal, Stderr, Stdout, Write};
use std::ops::ControlFlow;

use anyhow::Result;

use super::request::{Answer, Ending};
use crate::interrupt::Interrupt;
use crate::output::{self, Bar};
use crate::platform::TypeAhead;

/// Streams the answer to standard output and the reasoning to standard error, unless JSON is wanted.
pub struct Screen {
    is_json: bool,
    bar: Bar,
    text: Stream<Stdout>,
    reasoning: Stream<Stderr>,
    written: io::Result<()>,
    interrupt: Interrupt,
    _type_ahead: Option<TypeAhead>,
}

impl Screen {
    pub fn new(is_json: bool, is_chat: bool) -> Self {
        Self {
            is_json,
            bar: Bar::of_tokens("Reading the prompt"),
            text: Stream::new(io::stdout(), false),
            reasoning: Stream::new(io::stderr(), true),
            written: Ok(()),
            interrupt: Interrupt::listen(),
            _type_ahead: is_chat.then(TypeAhead::keep).flatten(),
        }
    }

    pub fn prefill(&mut self, done_tokens: usize, total_tokens: usize) {
        match done_tokens < total_tokens {
            true => self.bar.set(done_tokens as u64, total_tokens as u64),
            false => self.bar.clear(),
        }
    }

    pub fn reasoning(&mut self, piece: &str) {
        self.bar.clear();
        if !self.is_json {
            let _ = self.reasoning.write(piece);
        }
    }

    pub fn text(&mut self, piece: &str) {
        self.bar.clear();
        if !self.is_json && self.written.is_ok() {
            let _ = self.reasoning.end("\n\n");
            self.written = self.text.write(piece);
        }
    }

    /// Whether anyone still wants the answer.
    pub fn flow(&self) -> ControlFlow<()> {
        if self.written.is_ok() { self.interrupt.flow() } else { ControlFlow::Break(()) }
    }

    pub fn finish(mut self, answer: Result<Answer>) -> Result<Answer> {
        self.bar.clear();
        let _ = self.reasoning.end("\n");
        self.written.and_then(|()| self.text.end("\n"))?;
        let answer = answer?;
        if !self.is_json && self.reasoning.is_terminal {
            if answer.ending == Ending::MaxTokens {
                output::note("The answer was cut short by --max-tokens.");
            }
            let summary = output::summary(&answer.json["stats"]);
            let _ = self.reasoning.write(&summary).and_then(|()| self.reasoning.end("\n"));
        }
        Ok(answer)
    }
}

/// Text that is shown as it comes.
struct Stream<W> {
    writer: W,
    is_terminal: bool,
    dim: bool,
    open: bool,
}

impl<W: Write + IsTerminal> Stream<W> {
    fn new(writer: W, dim: bool) -> Self {
        let is_terminal = writer.is_terminal();
        let colour = is_terminal
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
            && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
        Self { writer, is_terminal, dim: dim && colour, open: false }
    }

    fn write(&mut self, piece: &str) -> io::Result<()> {
        self.open = true;
        match (self.is_terminal, self.dim) {
            (false, _) => self.writer.write_all(piece.as_bytes()),
            (true, false) => self.writer.write_all(output::printable(piece).as_bytes()),
            (true, true) => write!(self.writer, "\x1b[2m{}\x1b[0m", output::printable(piece)),
        }?;
        self.writer.flush()
    }

    /// Writes `ending`, if anything has been written since the last one.
    fn end(&mut self, ending: &str) -> io::Result<()> {
        if std::mem::take(&mut self.open) {
            self.writer.write_all(ending.as_bytes())
        } else {
            Ok(())
        }
    }
}
