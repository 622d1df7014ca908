mod conversations;
mod images;
mod memory;
mod parsing;
mod prompts;
mod steering;
mod transformers;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};
use spillway_chat::{ChatOptions, Grammars, Message, Part, Reply, Role, Template, Tool, ToolCall};
use spillway_tokenizer::{TokenId, Tokenizer};

const NO_LIMIT: usize = usize::MAX;
const QWEN: &str = "qwen3.6-35b-a3b/chat_template.jinja";
const HERMES: &str = "qwen3-30b-a3b/chat_template.jinja";
const GEMMA: &str = "gemma-4-26b-a4b/chat_template.jinja";
const HARMONY: &str = "gpt-oss/chat_template.jinja";
const GRANITE: &str = "granite";
const CHATML: &str = "chatml";
const SYNTAXES: [&str; 6] = [QWEN, HERMES, GEMMA, HARMONY, GRANITE, CHATML];
const FLASH: &str = "qwen3.8-flash-next/chat_template.jinja";
const OLDER_GEMMA: &str = "gemma-4-26b-a4b/chat_template.older-31B.jinja";

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn tokenizer() -> Tokenizer {
    Tokenizer::from_folder(&root().join("fixtures/tokenizers/qwen35")).unwrap()
}

/// A model's own file, which the repository does not hold.
fn read_or_skip(path: &Path) -> Option<String> {
    let skip = |_: &_| drop(writeln!(std::io::stderr(), "skipped: no {}", path.display()));
    std::fs::read_to_string(path).inspect_err(skip).ok()
}

fn real_template(name: &str) -> Option<String> {
    match name {
        CHATML => read_or_skip(&root().join("fixtures/models/qwen35/hf/chat_template.jinja")),
        GRANITE => granite_template(),
        _ => read_or_skip(&root().join("../shared/models").join(name)),
    }
}

/// Present once the README's first command has run.
fn granite_template() -> Option<String> {
    let cache = if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" };
    let default = std::env::home_dir().unwrap_or_default().join(cache).join("spillway");
    let home = std::env::var_os("SPILLWAY_HOME").map_or(default, PathBuf::from);
    let folder = home.join("models/v1/ibm-granite/granite-3.1-1b-a400m-instruct");
    let config = read_or_skip(&folder.join("tokenizer_config.json"))?;
    Some(serde_json::from_str::<Value>(&config).unwrap()["chat_template"].as_str().unwrap().into())
}

/// A small vocabulary with the tags of every family, and two stop tokens.
static TAGGED: LazyLock<Tokenizer> = LazyLock::new(|| {
    let bytes = std::fs::read(root().join("fixtures/tokenizers/qwen35/tokenizer.json")).unwrap();
    let mut json: Value = serde_json::from_slice(&bytes).unwrap();
    let tags = "<|call|> <|channel|> <|constrain|> <|channel> <channel|> <|tool_call> <tool_call|> <|\"|> \
                <|tool_call|> <|end_of_text|> <tool_call> </tool_call>";
    for (id, tag) in (614..).zip(tags.split(' ')) {
        let token = json!({ "id": id, "content": tag, "special": tag.contains('|') });
        json["added_tokens"].as_array_mut().unwrap().push(token);
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("tokenizer.json"), json.to_string()).unwrap();
    std::fs::write(folder.path().join("generation_config.json"), r#"{"eos_token_id": [601, 614]}"#)
        .unwrap();
    Tokenizer::from_folder(folder.path()).unwrap()
});
static GRAMMARS: LazyLock<Arc<Grammars>> = LazyLock::new(Arc::default);

/// Those of the named templates that are present.
fn templates(names: &[&'static str]) -> Vec<(&'static str, Template)> {
    let load = |&name| Some((name, Template::from_source(&real_template(name)?, &TAGGED).unwrap()));
    names.iter().filter_map(load).collect()
}

fn decode(tokenizer: &Tokenizer, ids: &[TokenId]) -> String {
    String::from_utf8(ids.iter().flat_map(|&id| tokenizer.bytes(id)).copied().collect()).unwrap()
}

fn with(name: &str, value: Value) -> ChatOptions {
    let mut options = ChatOptions::default();
    options.variables.insert(name.into(), value);
    options
}

fn with_tools(tools: impl Into<Vec<Tool>>) -> ChatOptions {
    let mut options = ChatOptions::default();
    options.tools = tools.into();
    options
}

fn user(text: &str) -> Message {
    Message::new(Role::User, text)
}

fn reply(template: &Template, options: &ChatOptions) -> Reply {
    let turn = template.prompt(&TAGGED, &[user("Well?")], options, NO_LIMIT).unwrap().turn;
    turn.check(&GRAMMARS, &TAGGED).unwrap();
    Reply::new(Some(&turn), &GRAMMARS, &TAGGED).unwrap()
}

/// The parts of an answer, put together.
fn message(parts: Vec<Part>) -> Message {
    let mut message = Message::new(Role::Assistant, "");
    for part in parts {
        match part {
            Part::Reasoning(text) => *message.reasoning.get_or_insert_default() += &text,
            Part::Text { text, .. } => message.content += &text,
            Part::Call { name, arguments } => {
                message.tool_calls.push(ToolCall::new("", name, arguments))
            }
        }
    }
    message
}
