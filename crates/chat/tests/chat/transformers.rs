use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use spillway_chat::{Error, Message, Options, Template};

use crate::{read_or_skip, root, shared_template, tokenizer};

#[derive(Deserialize)]
struct Expected {
    fixed_clock: String,
    conversations: Vec<Vec<Message>>,
    options: Vec<Map<String, Value>>,
    outcomes: BTreeMap<String, Vec<String>>,
    data: Value,
    snippets: BTreeMap<String, String>,
}

fn expected() -> Expected {
    let bytes = std::fs::read(root().join("fixtures/chat/expected.json")).unwrap();
    serde_json::from_slice(&bytes).unwrap()
}

fn digest(text: &str) -> String {
    Sha256::digest(text)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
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

#[test]
fn real_templates_give_the_text_and_tokens_of_transformers() {
    let (expected, tokenizer) = (expected(), tokenizer());
    for (name, outcomes) in &expected.outcomes {
        let source = if name == "granite" { granite_template() } else { shared_template(name) };
        let Some(source) = source.map(|source| expected.fixed_clock.clone() + &source) else {
            continue;
        };
        let template = Template::from_source(&source, &tokenizer).unwrap();
        let mut outcomes = outcomes.iter();
        for messages in &expected.conversations {
            for mut variables in expected.options.clone() {
                let add_generation_prompt = variables.remove("add_generation_prompt").is_none();
                let options = Options { add_generation_prompt, variables };
                let rendered = template.render(messages, &options);
                let outcome = match &rendered {
                    Ok(text) => {
                        let prompt = template.encode(&tokenizer, messages, &options).unwrap();
                        format!("{} {}", digest(text), digest(&format!("{:?}", prompt.tokens)))
                    }
                    Err(Error::Refused(_)) => "refused".into(),
                    Err(error) => error.to_string(),
                };
                assert_eq!(Some(&outcome), outcomes.next(), "{name} {options:?} {rendered:?}");
            }
        }
    }
}

#[test]
fn filters_tests_and_white_space_behave_as_in_python() {
    let (expected, tokenizer) = (expected(), tokenizer());
    let options = Options::default().with("data", expected.data);
    for (source, text) in &expected.snippets {
        let template = Template::from_source(source, &tokenizer).unwrap();
        assert_eq!(&template.render(&[], &options).unwrap(), text, "{source}");
    }
}
