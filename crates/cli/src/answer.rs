//! One answer of `spillway run`, from its flags to the terminal.

use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;

use anyhow::Result;
use spillway_engine::{
    Answer, ChatOptions, Event, FinishReason, Image, Message, Model, Options, Prompt, Role, Session,
};

use crate::arguments::Run;
use crate::interrupt::Interrupt;
use crate::output::{self, Bar};

/// Whether an answer was ended by the context, and not by the model or the user.
pub fn fills_context(arguments: &Run, answer: &Answer) -> bool {
    answer.finish_reason == FinishReason::Length
        && arguments.sampling.max_tokens != Some(answer.tokens.len())
}

pub fn options(arguments: &Run, images: &[Image]) -> Options {
    let mut options = arguments.state.add_to(arguments.load.options());
    options.image_file_bytes = images.iter().map(|image| image.file_bytes() as u64).sum();
    options
}

pub fn chat_prompt(model: &Model, arguments: &Run, turns: &[Message]) -> Result<Prompt> {
    let system = arguments.system.as_ref().map(|text| Message::new(Role::System, text));
    let mut options = ChatOptions::default();
    options.reasoning = arguments.no_reasoning.then_some(false);
    options.effort = arguments.reasoning_effort;
    options.reasoning_budget = arguments.reasoning_budget;
    Ok(model.chat_prompt(&[system.as_slice(), turns].concat(), &options)?)
}

/// Streams the answer to standard output and the reasoning to standard error, unless JSON is wanted.
pub fn stream(session: &mut Session, arguments: &Run, prompt: &Prompt) -> Result<Answer> {
    let sampling = arguments.sampling.over(session.model().sampling())?;
    let (interrupt, mut bar) = (Interrupt::listen(), Bar::of_tokens("Reading the prompt"));
    let (mut text, mut reasoning) =
        (Stream::new(io::stdout(), false), Stream::new(io::stderr(), true));
    let mut written = Ok(());
    let answer = session.generate(prompt, &sampling, |event| {
        match event {
            Event::Prefill { done_tokens, total_tokens, .. } => {
                bar.set(done_tokens as u64, total_tokens as u64)
            }
            Event::Token(_) => bar.clear(),
            Event::Reasoning(piece) if !arguments.json => _ = reasoning.write(piece),
            Event::Text(piece) if !arguments.json && written.is_ok() => {
                let _ = reasoning.end("\n\n");
                written = text.write(piece);
            }
            _ => {}
        }
        if written.is_ok() { interrupt.flow() } else { ControlFlow::Break(()) }
    });
    bar.clear();
    let _ = reasoning.end("\n");
    written.and_then(|()| text.end("\n"))?;
    let answer = answer?;
    if !arguments.json && reasoning.is_terminal {
        if answer.finish_reason == FinishReason::Length && !fills_context(arguments, &answer) {
            output::note("The answer was cut short by --max-tokens.");
        }
        let _ = reasoning.write(&output::summary(&answer.stats)).and_then(|()| reasoning.end("\n"));
    }
    Ok(answer)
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
