/// Makes two tests of each function that takes an [`Origin`], one for each.
macro_rules! for_each_origin {
    ($($test:ident),+ $(,)?) => {
        mod own {
            $(#[test]
            fn $test() {
                super::$test(crate::Origin::Own)
            })+
        }

        mod published {
            $(#[test]
            #[ignore = "needs the published files in ../shared"]
            fn $test() {
                super::$test(crate::Origin::Published)
            })+
        }
    };
}

mod conversations;
mod headers;
mod histories;
mod images;
mod memory;
mod parameters;
mod parsing;
mod pieces;
mod prompts;
mod schemas;
mod slips;
mod steering;
mod transformers;

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};
use spillway_chat::{
    ChatOptions, Grammars, Limits, Message, Part, Reply, Role, Template, Tool, ToolCall,
};
use spillway_tokenizer::{TokenId, Tokenizer};

const NO_LIMIT: Limits = Limits::NONE;
const QWEN: &str = "qwen3.6-35b-a3b/chat_template.jinja";
const HERMES: &str = "qwen3-30b-a3b/chat_template.jinja";
const GEMMA: &str = "gemma-4-26b-a4b/chat_template.jinja";
const HARMONY: &str = "gpt-oss/chat_template.jinja";
const GRANITE: &str = "granite";
const CHATML: &str = "chatml";
const INKLING: &str = "inkling-2-mini/chat_template.Inkling-2-Small.jinja";
const GLM: &str = "glm-5.3-flash/chat_template.jinja";
const DEEPSEEK: &str = "deepseek-v4.1-flash/chat_template.jinja";
const SYNTAXES: [&str; 9] = [QWEN, HERMES, GEMMA, HARMONY, GRANITE, CHATML, INKLING, GLM, DEEPSEEK];
const CODER: &str = "qwen3-coder";
const OLDER_DEEPSEEK: &str = "deepseek-v4-flash/chat_template.jinja";
const FLASH: &str = "qwen3.8-flash-next/chat_template.jinja";
const OLDER_GEMMA: &str = "gemma-4-26b-a4b/chat_template.older-31B.jinja";

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn tokenizer() -> Tokenizer {
    Tokenizer::from_folder(&root().join("fixtures/tokenizers/qwen35")).unwrap()
}

fn read_file(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// Whose templates a test runs on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    /// Those in the repository, which have the layout of each family's.
    Own,
    /// The makers' own, which the repository does not hold.
    Published,
}

impl Origin {
    /// `None` for a variant that has no fixture. Granite, Qwen3-Coder and ChatML are always fixtures.
    fn source(self, name: &str) -> Option<String> {
        let path = match (self, name) {
            (_, CHATML) => "fixtures/models/qwen35/hf/chat_template.jinja",
            (_, GRANITE) => "fixtures/chat/templates/granite.jinja",
            (_, CODER) => "fixtures/chat/templates/qwen3-coder.jinja",
            (Self::Published, _) => &format!("../shared/models/{name}"),
            (Self::Own, QWEN) => "crates/chat/templates/qwen35.jinja",
            (Self::Own, HERMES) => "fixtures/chat/templates/qwen3.jinja",
            (Self::Own, GEMMA) => "crates/chat/templates/gemma4.jinja",
            (Self::Own, HARMONY) => "crates/chat/templates/gpt-oss.jinja",
            (Self::Own, INKLING) => "fixtures/chat/templates/inkling.jinja",
            (Self::Own, GLM) => "fixtures/chat/templates/glm.jinja",
            (Self::Own, DEEPSEEK) => "crates/chat/templates/deepseek-v4.1.jinja",
            (Self::Own, OLDER_DEEPSEEK) => "crates/chat/templates/deepseek-v4.jinja",
            (Self::Own, _) => return None,
        };
        Some(read_file(&root().join(path)))
    }

    fn template(self, name: &str) -> Template {
        Template::from_source(&self.source(name).expect(name), &TAGGED).unwrap()
    }

    /// The named templates, but for variants that have no fixture.
    fn templates(self, names: &[&'static str]) -> Vec<(&'static str, Template)> {
        let present = names.iter().filter(|name| self.source(name).is_some());
        let templates: Vec<_> = present.map(|&name| (name, self.template(name))).collect();
        assert!(!templates.is_empty(), "no fixture for any of {names:?}");
        templates
    }
}

/// A small vocabulary with the tags of every family, and two stop tokens.
static TAGGED: LazyLock<Tokenizer> = LazyLock::new(|| {
    let bytes = std::fs::read(root().join("fixtures/tokenizers/qwen35/tokenizer.json")).unwrap();
    let mut json: Value = serde_json::from_slice(&bytes).unwrap();
    let tags = "<|call|> <|channel|> <|constrain|> <|channel> <channel|> <|tool_call> <tool_call|> <|\"|> \
                <|tool_call|> <|end_of_text|> <tool_call> </tool_call> <|message_model|> \
                <|message_user|> <|content_text|> <|content_thinking|> <|content_invoke_tool_json|> \
                <|end_message|> <|user|> <|assistant|> <arg_key> </arg_key> <arg_value> </arg_value> \
                <｜User｜> <｜Assistant｜> ｜DSML｜";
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

/// A fixture's template, compiled once, for tests of many cases.
fn own(name: &str) -> &'static Template {
    static ALL: LazyLock<Vec<(&str, Template)>> = LazyLock::new(|| {
        Origin::Own.templates(&[&SYNTAXES[..], &[CODER, OLDER_DEEPSEEK]].concat())
    });
    &ALL.iter().find(|(each, _)| *each == name).expect(name).1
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

/// DeepSeek V4.1's tags, with `@` for the control token, and in V4's spelling if `name` says so.
fn dsml(name: &str, text: &str) -> String {
    match name {
        OLDER_DEEPSEEK => text.replace("@calls", "@tool_calls").replace('@', "｜DSML｜"),
        _ => text.replace('@', "｜DSML｜ "),
    }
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
