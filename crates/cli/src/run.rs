//! `spillway run`: one answer, streamed.

use anyhow::Result;
use spillway_engine::{FinishReason, Sampling};

use crate::answer::{chat_prompt, fills_context, options, stream};
use crate::arguments::Run;
use crate::interrupt::Interrupted;
use crate::question::Question;
use crate::{chat, images, input, load, output};

pub fn run(arguments: &Run) -> Result<()> {
    // Checked against neutral defaults first, so that a slip does not wait for a download.
    arguments.sampling.over(Sampling::default())?;
    let images = images::read_all(&arguments.image, arguments.load.budget_bytes())?;
    let Some(question) = Question::read(arguments)? else { return chat::chat(arguments, images) };
    let model = load::open_for(&arguments.load, options(arguments, &images))?;
    input::check_length(&model, question.text_bytes())?;
    let prompt = if arguments.raw {
        model.raw_prompt(&question.into_raw())?
    } else {
        chat_prompt(&model, arguments, &[question.into_message(&images)])?
    };
    let mut session = load::start_for(&model, options(arguments, &images), &prompt)?;
    let answer = stream(&mut session, arguments, &prompt)?;
    if arguments.json {
        return output::json(&serde_json::to_value(answer)?);
    }
    if answer.finish_reason == FinishReason::Cancelled {
        return Err(Interrupted.into());
    }
    if fills_context(arguments, &answer) {
        output::note("The answer was cut short by the end of the context. Use a larger --context.");
    }
    Ok(())
}
