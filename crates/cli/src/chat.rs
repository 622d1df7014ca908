//! `spillway run` at a terminal: a conversation.

use anyhow::Result;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use spillway_engine::Image;

use crate::arguments::Run;
use crate::images::question;
use crate::output::{note, one_line};
use crate::{load, run};

const HELP: &str = "Ctrl-C stops an answer, /clear starts over, and /exit or Ctrl-D leaves.";

/// The images go with the first message.
pub fn chat(arguments: &Run, mut images: Vec<Image>) -> Result<()> {
    let model = load::open(&arguments.load)?;
    // A model without a template should say so before the wait for loading.
    let greeting = run::chat_prompt(&model, arguments, &[question(&images, "Hello")])?;
    let mut session = load::start_for(&model, run::options(arguments, &images), &greeting)?;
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
                turns.push(question(&images, &line));
                let prompt = run::chat_prompt(&model, arguments, &turns);
                match prompt.and_then(|prompt| run::answer(&mut session, arguments, &prompt)) {
                    Ok(answer) if answer.tokens.is_empty() => _ = turns.pop(),
                    Ok(answer) => {
                        images.clear();
                        turns.push(answer.message());
                    }
                    Err(error) if error.is::<std::io::Error>() => return Err(error),
                    // The conversation so far is worth more than the turn that failed.
                    Err(error) => {
                        turns.pop();
                        note(format_args!("error: {}", one_line(&error.to_string())));
                    }
                }
            }
        }
    }
}
