//! `spillway run`: one answer, streamed.

use anyhow::Result;

use crate::answering::{Answerer, Ending, Input, Request};
use crate::arguments::Run;
use crate::chat::{self, Conversation};
use crate::interrupt::Interrupted;
use crate::question::Question;
use crate::settings::Invocation;
use crate::{images, output};

pub fn run(arguments: &Run, mut invocation: Invocation) -> Result<()> {
    arguments.answer.check()?;
    let images = images::read_all(&arguments.image, arguments.load.budget_bytes())?;
    let Some(question) = Question::read(arguments)? else {
        return chat::chat(arguments, invocation, images);
    };
    let mut conversation = Conversation::open(arguments, &mut invocation, false)?;
    let image_bytes = conversation.image_bytes() + images::total_bytes(&images);
    let mut answerer = Answerer::new(arguments, image_bytes, false);
    let answer = if arguments.raw {
        let (text, flags) = (question.into_raw(), &arguments.answer);
        answerer.answer(&Request { input: Input::Raw(&text), flags, schema: None }, &mut |_| {})
    } else {
        conversation.ask(&mut answerer, question.into_message(images))
    }?;
    if arguments.json {
        return output::json(&answer.json);
    }
    match (answer.ending, answer.server) {
        (Ending::Cancelled, _) => return Err(Interrupted.into()),
        (Ending::FullContext, None) => output::note(
            "The answer was cut short by the end of the context. Use a larger --context.",
        ),
        (Ending::FullContext, Some(url)) => output::note(format_args!(
            "The answer was cut short by the end of the context. Use a larger --context, here or for the server at {url}."
        )),
        _ => {}
    }
    Ok(())
}
