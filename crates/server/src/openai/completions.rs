//! `/v1/completions`: text, continued without the chat template.

use serde_json::{Value, json};
use spillway_engine::{Logprobs, Model};

use super::{Envelope, finish_reason, read_common};
use crate::failure::{Dialect, Failure, Result};
use crate::field::Field;
use crate::reply::{Heading, Outcome, Piece, Reply, with_field, write_data};
use crate::request::{Raw, Request};
use crate::translation::Translation;
use crate::{foreign, logprobs};

/// OpenAI's default for this route.
const MAX_TOKENS: usize = 16;

pub fn completions(body: &Field, request: &mut Request, heading: Heading) -> Result<Translation> {
    body.get("echo").unsupported("`spillway score` gives the probabilities of a text.")?;
    foreign::refuse_texts(body, &["prompt"])?;
    read_common(body, request)?;
    if !body.get("max_tokens").is_set() {
        request.sampling.max_tokens.get_or_insert(MAX_TOKENS);
    }
    request.sampling.logprobs = body.get("logprobs").count()?;
    let prompt = body.get("prompt");
    let expected = "one prompt: a string or a list of token ids";
    let raw = raw(prompt.value).ok_or_else(|| prompt.must_be(expected))?;
    request.raw = Some(match (raw, body.get("suffix").text_or_empty()?) {
        (raw, "") => raw,
        (Raw::Text(prefix), suffix) => Raw::between(&prefix, suffix),
        _ => return Err(prompt.must_be("a string, if there is a `suffix`")),
    });
    let envelope = Envelope::new(body, &heading, "cmpl", "text_completion")?;
    Ok(Translation::Ask(Box::new(Completion { envelope, model: heading.model, offset: 0 })))
}

fn raw(prompt: &Value) -> Option<Raw> {
    if let Some(text) = prompt.as_str() {
        return Some(Raw::Text(text.into()));
    }
    match prompt.as_array()?.as_slice() {
        [only] if !only.is_number() => raw(only),
        ids => ids
            .iter()
            .map(|id| id.as_u64()?.try_into().ok())
            .collect::<Option<_>>()
            .map(Raw::Tokens),
    }
}

struct Completion {
    envelope: Envelope,
    model: Model,
    offset: usize,
}

impl Completion {
    fn json(&mut self, text: &str, logprobs: &[Logprobs], reason: Option<&str>) -> String {
        let logprobs = match logprobs {
            [] => "null".into(),
            _ => logprobs::columns(&self.model, logprobs, &mut self.offset),
        };
        let choice = json!({"index": 0, "text": text, "finish_reason": reason});
        self.envelope.around(&with_field(&choice, "logprobs", logprobs))
    }
}

impl Reply for Completion {
    fn open(&mut self, _out: &mut String, _prompt_tokens: usize) {}

    fn piece(&mut self, out: &mut String, piece: Piece) {
        if let Piece::Text(text, logprobs) = piece {
            write_data(out, self.json(&text, &logprobs, None));
        }
    }

    fn keep_alive(&mut self, out: &mut String) {
        write_data(out, self.json("", &[], None));
    }

    fn finish(&mut self, out: &mut String, outcome: &Outcome) {
        write_data(out, self.json("", &[], Some(finish_reason(outcome))));
        self.envelope.end_stream(out, outcome);
    }

    fn fail(&mut self, out: &mut String, failure: &Failure) {
        write_data(out, failure.json(Dialect::OpenAi));
    }

    fn whole(&mut self, outcome: &Outcome) -> String {
        self.envelope.add_usage(outcome);
        self.json(&outcome.text, &outcome.logprobs, Some(finish_reason(outcome)))
    }
}
