//! `spillway run` at a terminal: a conversation.

use std::io;

use anyhow::Result;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use spillway_engine::{Answer, ErrorKind, FinishReason, Image, Message, Session};

use crate::answer::{chat_prompt, fills_context, options, stream};
use crate::arguments::Run;
use crate::output::{explain, note};
use crate::platform::TypeAhead;
use crate::{load, question};

const HELP: &str = "Ctrl-C stops an answer, /clear starts over, and /exit or Ctrl-D leaves.";
const FULL: &str = "To go on, start over with /clear, or restart with a larger --context.";

/// The images go with the first message of each conversation.
pub fn chat(arguments: &Run, images: Vec<Image>) -> Result<()> {
    let model = load::open_for(&arguments.load, options(arguments, &images))?;
    // A model without a template should say so before the wait for loading.
    let greeting = chat_prompt(&model, arguments, &[question::message(&images, "Hello")])?;
    let mut session = load::start_for(&model, options(arguments, &images), &greeting)?;
    let (mut editor, mut turns) = (DefaultEditor::new()?, Vec::new());
    note(HELP);
    loop {
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => {
                note(HELP);
                continue;
            }
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        editor.add_history_entry(&line)?;
        match line.trim() {
            "" => {}
            "/exit" => return Ok(()),
            "/help" => note(HELP),
            "/clear" => turns.clear(),
            _ => {
                turns.push(question::message(if turns.is_empty() { &images } else { &[] }, &line));
                match answer(&mut session, arguments, &turns)? {
                    Some(answer) => turns.push(answer.message()),
                    None => _ = turns.pop(),
                }
            }
        }
    }
}

/// None if the last message is to be taken back, which the user has been told.
fn answer(session: &mut Session, arguments: &Run, turns: &[Message]) -> Result<Option<Answer>> {
    const LEFT_OUT: &str = "That message is not part of the conversation.";
    let _type_ahead = TypeAhead::keep();
    let prompt = chat_prompt(session.model(), arguments, turns);
    match prompt.and_then(|prompt| stream(session, arguments, &prompt)) {
        Ok(answer)
            if answer.finish_reason == FinishReason::Cancelled && answer.tokens.is_empty() =>
        {
            note(LEFT_OUT)
        }
        Ok(answer) => {
            if fills_context(arguments, &answer) {
                note(format_args!("The answer was cut short by the end of the context. {FULL}"));
            }
            return Ok(Some(answer));
        }
        Err(error) if error.is::<io::Error>() => return Err(error),
        // The conversation so far is worth more than the turn that failed.
        Err(error) => {
            note(format_args!("error: {}", explain(&error)));
            match error.downcast_ref().map(spillway_engine::Error::kind) {
                Some(ErrorKind::Context) if turns.len() > 1 => {
                    note(format_args!("{LEFT_OUT} {FULL}"))
                }
                _ => note(LEFT_OUT),
            }
        }
    }
    Ok(None)
}
