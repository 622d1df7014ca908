//! Log probabilities as JSON text.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Serialize;
use spillway_engine::{Logprobs, Model, TokenId};

/// What OpenAI reports for a token that cannot occur. JSON has no infinity.
const IMPOSSIBLE: f32 = -9999.0;

#[derive(Serialize)]
struct Entry<'a> {
    token: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry<'a>>>,
}

fn entry(model: &Model, (token, logprob): (TokenId, f32)) -> Entry<'_> {
    let (bytes, logprob) = (model.token_bytes(token), logprob.max(IMPOSSIBLE));
    Entry { token: String::from_utf8_lossy(bytes), logprob, bytes, top_logprobs: None }
}

fn entries<'a>(model: &'a Model, logprobs: &[Logprobs]) -> Vec<Entry<'a>> {
    let with_alternatives = |each: &Logprobs| Entry {
        top_logprobs: Some(each.alternatives.iter().map(|&other| entry(model, other)).collect()),
        ..entry(model, (each.token, each.logprob))
    };
    logprobs.iter().map(with_alternatives).collect()
}

fn text(value: impl Serialize) -> String {
    serde_json::to_string(&value).expect("every key is a string")
}

/// The list that chat completions, responses and Ollama share.
pub fn list(model: &Model, logprobs: &[Logprobs]) -> String {
    text(entries(model, logprobs))
}

/// The columns of a text completion. `offset` counts the characters before these tokens.
pub fn columns(model: &Model, logprobs: &[Logprobs], offset: &mut usize) -> String {
    #[derive(Default, Serialize)]
    struct Columns<'a> {
        tokens: Vec<Cow<'a, str>>,
        token_logprobs: Vec<f32>,
        top_logprobs: Vec<BTreeMap<Cow<'a, str>, f32>>,
        text_offset: Vec<usize>,
    }
    let mut columns = Columns::default();
    for Entry { token, logprob, bytes, top_logprobs } in entries(model, logprobs) {
        // Reversed, so that of two tokens with one spelling the likelier stays.
        let others = top_logprobs.into_iter().flatten().rev();
        columns.top_logprobs.push(others.map(|other| (other.token, other.logprob)).collect());
        columns.tokens.push(token);
        columns.token_logprobs.push(logprob);
        columns.text_offset.push(*offset);
        *offset += bytes.iter().filter(|&byte| byte & 0xc0 != 0x80).count();
    }
    text(columns)
}
