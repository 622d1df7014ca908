//! A digit that chooses a family's syntax, then a model's answer.

#![no_main]

use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};
use spillway_chat::{
    ChatOptions, Grammars, Limits, Message, Part, Reply, Role, Template, Tool, Turn,
};
use spillway_fuzz::write;
use spillway_tokenizer::{TokenId, Tokenizer};

/// What shows each syntax in a template.
const SIGNS: [&str; 8] = [
    "<|channel|>",
    "<|tool_call>",
    "<|tool_call|>",
    "<function=",
    "<tool_call>",
    "<|content_invoke_tool_json|>",
    "<arg_key>",
    "<｜DSML｜ calls>",
];
const TAGS: &str = "<|call|> <|channel|> <|constrain|> <|channel> <channel|> <|tool_call> <tool_call|> \
                    <|\"|> <|tool_call|> <tool_call> </tool_call>";

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| {
    let plain = include_str!("../../fixtures/tokenizers/qwen35/tokenizer.json");
    let mut json: Value = serde_json::from_str(plain).unwrap();
    let added = json["added_tokens"].as_array_mut().unwrap();
    let first = added.last().unwrap()["id"].as_u64().unwrap() + 1;
    for (id, tag) in (first..).zip(TAGS.split(' ')) {
        added.push(json!({ "id": id, "content": tag, "special": tag.contains('|') }));
    }
    let path = write("tokenizer.json", json.to_string().as_bytes(), 0);
    Tokenizer::from_folder(path.parent().unwrap()).unwrap()
});
static BYTE_TOKENS: LazyLock<Vec<TokenId>> = LazyLock::new(|| {
    (0..=255).map(|byte| (0..).find(|&token| TOKENIZER.bytes(token) == [byte]).unwrap()).collect()
});
static GRAMMARS: LazyLock<Arc<Grammars>> = LazyLock::new(Arc::default);
static TURNS: LazyLock<[Turn; SIGNS.len()]> = LazyLock::new(|| SIGNS.map(turn));

fn turn(sign: &str) -> Turn {
    let source = format!(
        "{{# {sign} <think> #}}{{{{ tools | tojson }}}}\
         {{% for message in messages %}}{{{{ message.content }}}}{{% endfor %}}"
    );
    let properties = json!({
        "s": {"type": "string"},
        "n": {"type": ["integer", "null"]},
        "o": {"type": "object"},
    });
    let mut options = ChatOptions::default();
    options.tools = vec![Tool::new("f", json!({ "properties": properties }))];
    let template = Template::from_source(&source, &TOKENIZER).unwrap();
    let messages = [Message::new(Role::User, "Well?")];
    template.prompt(&TOKENIZER, &messages, &options, Limits::NONE).unwrap().turn
}

/// The reasoning, the text and the calls.
fn read(turn: &Turn, tokens: &[TokenId]) -> (String, String, Vec<Part>) {
    let mut reply = Reply::new(Some(turn), &GRAMMARS, &TOKENIZER).unwrap();
    let mut parts: Vec<_> =
        tokens.iter().flat_map(|&token| reply.push(&TOKENIZER, token).unwrap()).collect();
    parts.extend(reply.finish(true));
    let mut whole: (String, String, Vec<Part>) = Default::default();
    for part in parts {
        match part {
            Part::Reasoning(text) => whole.0 += &text,
            Part::Text { text, .. } => whole.1 += &text,
            call @ Part::Call { .. } => whole.2.push(call),
        }
    }
    whole
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((digit, answer)) = bytes.split_first() else { return };
    let turn = &TURNS[usize::from(digit.wrapping_sub(b'0')) % TURNS.len()];
    let tokens = TOKENIZER.encode(&String::from_utf8_lossy(answer));
    let spelled = tokens.iter().flat_map(|&token| TOKENIZER.bytes(token));
    let one_by_one: Vec<_> = spelled.map(|&byte| BYTE_TOKENS[usize::from(byte)]).collect();
    assert_eq!(read(turn, &tokens), read(turn, &one_by_one));
});
