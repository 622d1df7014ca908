use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use spillway_chat::{ChatOptions, Effort, Message, Role, Template, Tool};

use crate::{
    DEEPSEEK, GEMMA, HARMONY, INKLING, NO_LIMIT, OLDER_DEEPSEEK, QWEN, read_file, root, tokenizer,
    with,
};

#[derive(Deserialize)]
struct Expected {
    fixed_clock: String,
    conversations: Vec<Vec<Message>>,
    options: Vec<Map<String, Value>>,
    outcomes: BTreeMap<String, Vec<String>>,
    deepseek: BTreeMap<String, Vec<Encoded>>,
    data: Value,
    snippets: BTreeMap<String, String>,
}

/// What DeepSeek's own library made of a conversation.
#[derive(Deserialize)]
struct Encoded {
    conversation: usize,
    effort: Option<String>,
    tools: Vec<Tool>,
    hash: String,
}

fn expected() -> Expected {
    let bytes = std::fs::read(root().join("fixtures/chat/expected.json")).unwrap();
    serde_json::from_slice(&bytes).unwrap()
}

fn digest(text: &str) -> String {
    Sha256::digest(text)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_own(name: &str) -> bool {
    name.starts_with("fixtures/") || name.starts_with("crates/")
}

#[test]
fn own_templates_give_the_text_and_tokens_of_the_published_ones() {
    let Expected { outcomes, options, .. } = expected();
    // Some explain tools in words of their own. DeepSeek V4's follows the encoder, which unlike the
    // template has a blank line before the tools even without a system message.
    for (folder, own, published, is_alike_with_tools) in [
        ("crates", "gemma4", GEMMA, true),
        ("crates", "gpt-oss", HARMONY, true),
        ("crates", "qwen35", QWEN, false),
        ("crates", "deepseek-v4", OLDER_DEEPSEEK, false),
        ("crates", "deepseek-v4.1", DEEPSEEK, true),
        ("fixtures", "inkling", INKLING, true),
        ("fixtures", "glm", "llama.cpp/GLM-4.7-Flash", false),
        ("fixtures", "qwen3-coder", "llama.cpp/Qwen3-Coder", false),
    ] {
        let pairs = outcomes[&format!("{folder}/chat/templates/{own}.jinja")]
            .iter()
            .zip(&outcomes[published]);
        for (case, ((found, expected), options)) in pairs.zip(options.iter().cycle()).enumerate() {
            let is_mended = found == "refused" && expected == "moved";
            assert!(
                found == expected
                    || is_mended
                    || !is_alike_with_tools && options.contains_key("tools"),
                "{own}, {case}"
            );
        }
    }
}

#[test]
fn deepseeks_built_in_templates_give_the_text_of_its_own_encoder() {
    let (expected, tokenizer) = (expected(), tokenizer());
    for (version, cases) in &expected.deepseek {
        let path = root().join(format!("crates/chat/templates/deepseek-{version}.jinja"));
        let template = Template::from_source(&read_file(&path), &tokenizer).unwrap();
        for case in cases {
            let mut options = with("preserve_thinking", false.into());
            options.reasoning = Some(case.effort.is_some());
            options.effort = case.effort.as_deref().map(|effort| match effort {
                "low" => Effort::Low,
                "high" => Effort::High,
                _ => Effort::Max,
            });
            options.tools = case.tools.clone();
            let text =
                template.render(&expected.conversations[case.conversation], &options).unwrap();
            assert_eq!(digest(&text), case.hash, "{text}");
        }
    }
}

#[test]
fn templates_give_the_text_and_tokens_of_transformers() {
    compare(|name| is_own(name).then(|| read_file(&root().join(name))));
}

#[test]
#[ignore = "needs the published files in ../shared"]
fn published_templates_give_the_text_and_tokens_of_transformers() {
    let is_shared =
        |name: &str| name != "granite" && !name.starts_with("llama.cpp/") && !is_own(name);
    compare(|name| is_shared(name).then(|| read_file(&root().join("../shared/models").join(name))));
}

#[test]
#[ignore = "needs the real Granite, which `spillway pull granite` downloads"]
fn downloaded_granite_gives_the_text_and_tokens_of_transformers() {
    let cache = if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" };
    let default = std::env::home_dir().unwrap_or_default().join(cache).join("spillway");
    let home = std::env::var_os("SPILLWAY_HOME").map_or(default, PathBuf::from);
    let folder = home.join("models/v1/ibm-granite/granite-3.1-1b-a400m-instruct");
    let config: Value =
        serde_json::from_str(&read_file(&folder.join("tokenizer_config.json"))).unwrap();
    compare(|name| (name == "granite").then(|| config["chat_template"].as_str().unwrap().into()));
}

/// Compares each recorded template that `source` gives.
fn compare(source: impl Fn(&str) -> Option<String>) {
    let (expected, tokenizer) = (expected(), tokenizer());
    let (mut differences, mut compared) = (Vec::new(), 0);
    for (name, outcomes) in &expected.outcomes {
        let Some(source) = source(name) else { continue };
        compared += 1;
        let source = expected.fixed_clock.clone() + &source;
        let template = Template::from_source(&source, &tokenizer).unwrap();
        let mut outcomes = outcomes.iter();
        for messages in &expected.conversations {
            for mut variables in expected.options.clone() {
                let mut options = ChatOptions::default();
                options.tools = variables
                    .remove("tools")
                    .map_or(Vec::new(), |tools| serde_json::from_value(tools).unwrap());
                options.variables = variables;
                options.continue_last = messages.last().unwrap().role == Role::Assistant;
                let text = template.render(messages, &options).unwrap();
                let tokens =
                    template.prompt(&tokenizer, messages, &options, NO_LIMIT).unwrap().tokens;
                let is_right = match outcomes.next().unwrap().as_str() {
                    "refused" | "dropped" | "moved" => {
                        messages.iter().all(|message| is_shown(message, &text))
                    }
                    hashes => {
                        hashes == format!("{} {}", digest(&text), digest(&format!("{tokens:?}")))
                    }
                };
                differences.extend((!is_right).then_some((name, text)));
            }
        }
    }
    assert!(compared > 0);
    assert!(differences.is_empty(), "{} differ: {:?}", differences.len(), differences.first());
}

/// Templates may escape a text, so its first word stands for it.
fn is_shown(message: &Message, text: &str) -> bool {
    let word = message.content.split(|c: char| !c.is_alphabetic()).find(|word| !word.is_empty());
    word.is_none_or(|word| text.contains(word))
        && message.tool_calls.iter().all(|call| text.contains(&call.name))
}

#[test]
fn filters_tests_and_white_space_behave_as_in_python() {
    let (expected, tokenizer) = (expected(), tokenizer());
    let options = with("data", expected.data);
    for (source, text) in &expected.snippets {
        let template = Template::from_source(source, &tokenizer).unwrap();
        assert_eq!(&template.render(&[], &options).unwrap(), text, "{source}");
    }
}
