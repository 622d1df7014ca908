//! What the unit tests share.

use serde_json::{Value, json};
use spillway_engine::{Model, ToolCall};

use crate::Defaults;
use crate::field::Field;
use crate::reply::{Ending, Heading, Outcome};
use crate::request::Request;
use crate::scanner::Tally;
use crate::translation::Translate;

pub fn fixture() -> Model {
    Model::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/models/qwen3/hf")).unwrap()
}

pub fn translated(
    model: &Model,
    defaults: &Defaults,
    translate: Translate,
    body: &Value,
) -> Request {
    let mut request = Request::new(model, Tally::default(), None).with_defaults(defaults);
    translate(&Field::root(body), &mut request, Heading::new(model, "")).unwrap();
    request.complete();
    request
}

/// An answer with every kind of part.
pub fn outcome() -> Outcome {
    Outcome {
        reasoning: "Two places.".into(),
        text: "I will look.".into(),
        logprobs: Vec::new(),
        calls: vec![
            ToolCall::new("call_1", "weather", json!({"city": "Oslo"})),
            ToolCall::new("call_2", "weather", json!({"city": "Åre"})),
        ],
        ending: Ending::Calls,
        prompt_tokens: 100,
        cached_tokens: 70,
        output_tokens: 20,
        reasoning_tokens: 5,
        prefill_tokens_per_second: 30.0,
        decode_tokens_per_second: 10.0,
    }
}
