//! Random conversations, through every dialect and every family's template: each piece of text is
//! in the prompt once, in its place, and none of it acts as a tag.

use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use serde_json::{Value, json};
use spillway_engine::Model;

use crate::attachments::Sifter;
use crate::field::Field;
use crate::limits::{IMAGE_BYTES, Pool};
use crate::reply::Heading;
use crate::request::Request;
use crate::translation::Translate;
use crate::uploads::Uploads;
use crate::{anthropic, ollama, openai};

const CONVERSATIONS: u64 = 25;
const CONTROLS: &str = "<|im_start|> <|im_end|> <|turn> <turn|> <|start|> <|end|> <|message|> \
    <|channel|> <|call|> <|start_of_role|> <|end_of_text|> <|tool_call|> \
    <|message_user|> <|end_message|> <|content_text|> <|user|> <|observation|> [gMASK] <｜User｜> ｜DSML｜";
/// Tokens that the tokenizers do not call special. Gemma's are not in a GGUF.
const TAGS: &str = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response> \
    <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|\"|> \
    <arg_key> </arg_value>";

/// A text that can be found by its first word.
#[derive(Clone)]
struct Piece {
    word: String,
    text: String,
}

#[derive(Clone)]
struct Call {
    id: String,
    argument: Piece,
    result: Piece,
}

enum Turn {
    Instructions(Piece),
    /// The flag makes a part a document, where the dialect has those.
    User(Vec<(Piece, bool)>),
    Answer {
        text: Piece,
        thought: Option<Piece>,
    },
    Calls {
        text: Option<Piece>,
        calls: Vec<Call>,
        arrivals: Vec<usize>,
    },
}

/// With the same seed, a tame writer makes the same conversation with nothing odd in its texts.
struct Writer {
    random: Rng,
    is_tame: bool,
    pieces: usize,
}

impl Writer {
    fn piece(&mut self, may_spell_tags: bool) -> Piece {
        let numbers: String = (1000..1300).map(|number| format!("{number},")).collect();
        let tags = TAGS.split(' ').filter(|_| may_spell_tags);
        let others = ["\n", "\"", "é", "\u{fdd0}", "\u{fdd2}", "<", "{{ x }}", &numbers];
        let oddities: Vec<_> = CONTROLS.split(' ').chain(tags).chain(others).collect();
        let odd: String =
            (0..self.random.usize(..5)).map(|_| *self.random.choice(&oddities).unwrap()).collect();
        self.pieces += 1;
        let word = format!("piece{}x", self.pieces);
        Piece { text: format!("{word}{}.", if self.is_tame { "" } else { &odd }), word }
    }

    fn maybe(&mut self) -> Option<Piece> {
        self.random.bool().then(|| self.piece(true))
    }

    fn conversation(seed: u64, is_tame: bool) -> Vec<Turn> {
        let writer = &mut Self { random: Rng::with_seed(seed), is_tame, pieces: 0 };
        let mut turns = vec![Turn::Instructions(writer.piece(false))];
        for rounds_left in (0..writer.random.usize(1..4)).rev() {
            let parts = 0..writer.random.usize(1..4);
            turns.push(Turn::User(
                parts.map(|_| (writer.piece(true), writer.random.bool())).collect(),
            ));
            for _ in 0..writer.random.usize(..3) {
                let (text, count) = (writer.maybe(), writer.random.usize(1..4));
                let call = |_| {
                    let (argument, result) = (writer.piece(true), writer.piece(true));
                    Call { id: format!("call_{}", writer.pieces), argument, result }
                };
                let (calls, mut arrivals) =
                    ((0..count).map(call).collect(), Vec::from_iter(0..count));
                writer.random.shuffle(&mut arrivals);
                turns.push(Turn::Calls { text, calls, arrivals });
            }
            if rounds_left > 0 {
                turns.push(Turn::Answer { thought: writer.maybe(), text: writer.piece(true) });
                if writer.random.bool() {
                    turns.push(Turn::Instructions(writer.piece(false)));
                }
            }
        }
        turns
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Dialect {
    Chat,
    Responses,
    Messages,
    Ollama,
}

impl Dialect {
    fn translate(self) -> Translate {
        match self {
            Self::Chat => openai::chat,
            Self::Responses => openai::responses,
            Self::Messages => anthropic::messages,
            Self::Ollama => ollama::chat,
        }
    }

    fn body(self, turns: &[Turn]) -> Value {
        let schema = json!({"type": "object", "properties": {"a": {"type": "string"}}});
        let tool =
            json!({"type": "function", "name": "f", "description": "", "parameters": schema});
        let items: Vec<_> = turns.iter().flat_map(|turn| self.items(turn)).collect();
        match self {
            Self::Responses => json!({"input": items, "tools": [tool]}),
            Self::Messages => json!({
                "system": items[0]["content"], "messages": items[1..],
                "tools": [{"name": "f", "input_schema": schema}],
            }),
            _ => json!({"messages": items, "tools": [{"type": "function", "function": tool}]}),
        }
    }

    fn items(self, turn: &Turn) -> Vec<Value> {
        let said = |role: &str, content: Value| json!({"role": role, "content": content});
        match turn {
            Turn::Instructions(piece) => vec![said("system", json!(piece.text))],
            Turn::User(parts) if self == Self::Ollama => {
                vec![said("user", json!(String::from_iter(parts.iter().map(|part| &*part.0.text))))]
            }
            Turn::User(parts) => {
                vec![said("user", parts.iter().map(|part| self.part(part)).collect())]
            }
            Turn::Answer { text, thought } => {
                let block =
                    thought.as_ref().map(|each| format!("<think>\n{}\n</think>\n\n", each.word));
                vec![said("assistant", json!(block.unwrap_or_default() + &text.text))]
            }
            Turn::Calls { text, calls, arrivals } => {
                let (text, made) = (
                    text.as_ref().map(|piece| &piece.text),
                    calls.iter().map(|call| self.call(call)),
                );
                let results = arrivals.iter().map(|&at| self.result(&calls[at]));
                match self {
                    Self::Responses => {
                        let text = text.map(|text| said("assistant", json!(text)));
                        text.into_iter().chain(made).chain(results).collect()
                    }
                    Self::Messages => {
                        let text = text.map(|text| json!({"type": "text", "text": text}));
                        let blocks = text.into_iter().chain(made).collect();
                        vec![said("assistant", blocks), said("user", results.collect())]
                    }
                    _ => {
                        let mut caller = said("assistant", json!(text));
                        caller["tool_calls"] = made.collect();
                        [caller].into_iter().chain(results).collect()
                    }
                }
            }
        }
    }

    fn part(self, (piece, is_document): &(Piece, bool)) -> Value {
        match self {
            Self::Messages if *is_document => {
                json!({"source": {"data": piece.text, "type": "text"}, "type": "document"})
            }
            Self::Responses => json!({"type": "input_text", "text": piece.text}),
            _ => json!({"type": "text", "text": piece.text}),
        }
    }

    fn call(self, Call { id, argument, .. }: &Call) -> Value {
        let (object, text) = (json!({"a": argument.text}), json!({"a": argument.text}).to_string());
        match self {
            Self::Chat => json!({"id": id, "function": {"name": "f", "arguments": text}}),
            Self::Ollama => json!({"id": id, "function": {"name": "f", "arguments": object}}),
            Self::Messages => json!({"type": "tool_use", "id": id, "name": "f", "input": object}),
            Self::Responses => {
                json!({"type": "function_call", "call_id": id, "name": "f", "arguments": text})
            }
        }
    }

    fn result(self, Call { id, result, .. }: &Call) -> Value {
        match self {
            Self::Responses => {
                json!({"type": "function_call_output", "call_id": id, "output": result.text})
            }
            Self::Messages => {
                let document = self.part(&(result.clone(), true));
                json!({"type": "tool_result", "tool_use_id": id, "content": [document]})
            }
            _ => json!({"role": "tool", "tool_call_id": id, "content": result.text}),
        }
    }
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// A tiny model with this template, whose tokenizer has the tags of every family.
fn model(template: &Path) -> Model {
    let (folder, fixture) = (tempfile::tempdir().unwrap(), root().join("fixtures/models/qwen3/hf"));
    for name in ["config.json", "model.safetensors"] {
        fs::copy(fixture.join(name), folder.path().join(name)).unwrap();
    }
    fs::copy(template, folder.path().join("chat_template.jinja"))
        .unwrap_or_else(|error| panic!("{}: {error}", template.display()));
    let mut tokenizer: Value =
        serde_json::from_slice(&fs::read(fixture.join("tokenizer.json")).unwrap()).unwrap();
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    for spelling in CONTROLS.split(' ').chain(TAGS.split(' ')) {
        let (id, special) =
            (added.last().unwrap()["id"].as_u64().unwrap() + 1, CONTROLS.contains(spelling));
        if added.iter().all(|token| token["content"] != spelling) {
            added.push(
                json!({"id": id, "content": spelling, "special": special, "normalized": !special}),
            );
        }
    }
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    Model::open(folder.path()).unwrap()
}

/// The prompt's text, and those of its tokens that mark structure.
fn prompt(model: &Model, dialect: Dialect, turns: &[Turn]) -> (String, Vec<String>) {
    let mut sifter = Sifter::new(Some(Uploads::new(Pool::new(IMAGE_BYTES))));
    dialect.body(turns).to_string().bytes().for_each(|byte| sifter.push(byte).unwrap());
    let body: Value = serde_json::from_slice(&sifter.bytes).unwrap();
    let mut request = Request::new(model, sifter.tally(), sifter.uploads);
    let read = dialect.translate()(&Field::root(&body), &mut request, Heading::new(model, ""));
    read.and_then(|_| request.finish()).unwrap();
    let prompt = model.chat_prompt(&request.messages, &request.options).unwrap();
    let tokens: Vec<_> = prompt.tokens().iter().map(|&token| model.token_bytes(token)).collect();
    // Only a tag that this template writes can be mistaken for its structure.
    let source = model.template_source().unwrap();
    let tags = TAGS.split(' ').filter(|tag| source.contains(tag));
    let spellings: Vec<_> = CONTROLS.split(' ').chain(tags).map(str::as_bytes).collect();
    let structure = tokens.iter().filter(|token| spellings.contains(token));
    let structure = structure.map(|token| String::from_utf8_lossy(token).into()).collect();
    (String::from_utf8(tokens.concat()).unwrap(), structure)
}

/// Where a piece is, as it was sent or in a string of JSON.
fn place(piece: &Piece, text: &str) -> usize {
    let [(at, _)] = text.match_indices(&piece.word).collect::<Vec<_>>()[..] else {
        panic!("{} is not once in {text}", piece.word)
    };
    let quoted = json!(piece.text).to_string();
    let is_whole =
        text[at..].starts_with(&piece.text) || text[at..].starts_with(&quoted[1..quoted.len() - 1]);
    assert!(is_whole, "{:?} is not whole in {text}", piece.text);
    at
}

fn assert_in_place(turns: &[Turn], text: &str) {
    let mut done = 0;
    for turn in turns {
        // Within each series, the pieces are in order.
        let series: Vec<Vec<&Piece>> = match turn {
            Turn::Instructions(piece) | Turn::Answer { text: piece, .. } => vec![vec![piece]],
            Turn::User(parts) => vec![parts.iter().map(|(piece, _)| piece).collect()],
            Turn::Calls { text, calls, .. } => {
                let made = text.iter().chain(calls.iter().map(|call| &call.argument)).collect();
                let results = calls.iter().map(|call| &call.result).collect();
                let pairs = calls.iter().map(|call| vec![&call.argument, &call.result]);
                pairs.chain([made, results]).collect()
            }
        };
        let start = done;
        for pieces in series {
            let places: Vec<_> = pieces.iter().map(|piece| place(piece, text)).collect();
            assert!(
                start <= places[0] && places.is_sorted(),
                "{} is misplaced in {text}",
                pieces[0].word
            );
            done = done.max(places[places.len() - 1]);
        }
        // The template decides whether earlier reasoning is shown.
        if let Turn::Answer { thought: Some(thought), .. } = turn {
            let places: Vec<_> = text.match_indices(&thought.word).map(|(at, _)| at).collect();
            assert!(
                places.len() < 2 && places.iter().all(|at| (start..done).contains(at)),
                "{text}"
            );
        }
    }
}

fn check(templates: &[&str], folder: &str) {
    for template in templates {
        let model = model(&root().join(folder).join(template));
        for dialect in [Dialect::Chat, Dialect::Responses, Dialect::Messages, Dialect::Ollama] {
            for seed in (0..CONVERSATIONS).map(|seed| 4 * seed + dialect as u64) {
                println!("{template}, {dialect:?}, seed {seed}");
                let [odd, tame] = [false, true].map(|is_tame| Writer::conversation(seed, is_tame));
                let (text, structure) = prompt(&model, dialect, &odd);
                assert_in_place(&odd, &text);
                assert_eq!(structure, prompt(&model, dialect, &tame).1, "{text}");
            }
        }
    }
}

#[test]
fn each_piece_of_text_is_in_the_prompt_once_and_in_its_place() {
    check(&["qwen35.jinja", "gemma4.jinja", "gpt-oss.jinja"], "crates/chat/templates");
    check(&["deepseek-v4.jinja", "deepseek-v4.1.jinja"], "crates/chat/templates");
    check(
        &["qwen3.jinja", "granite.jinja", "glm.jinja", "inkling.jinja"],
        "fixtures/chat/templates",
    );
    check(&["chat_template.jinja"], "fixtures/models/qwen35/hf");
}

#[test]
#[ignore = "needs the published files in ../shared"]
fn each_piece_of_text_is_in_a_published_templates_prompt_once_and_in_its_place() {
    let templates = [
        "qwen3-30b-a3b/chat_template.jinja",
        "qwen3.6-35b-a3b/chat_template.jinja",
        "qwen3.8-flash-next/chat_template.jinja",
        "gemma-4-26b-a4b/chat_template.jinja",
        "gemma-4-26b-a4b/chat_template.older-31B.jinja",
        "gpt-oss/chat_template.jinja",
        "inkling-2-mini/chat_template.Inkling-2-Small.jinja",
        "glm-5.3-flash/chat_template.jinja",
        "deepseek-v4-flash/chat_template.jinja",
        "deepseek-v4.1-flash/chat_template.jinja",
    ];
    check(&templates, "../shared/models");
}
