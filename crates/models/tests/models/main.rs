mod conversions;
mod deepseek;
mod ggufs;
mod glm4;
mod glm5;
mod inkling2;
mod lists;
mod logits;
mod norms;
mod passes;
mod published;
mod quantized;
mod refusals;
mod settings;
mod towers;
#[path = "../../../formats/tests/formats/writers.rs"]
mod writers;
mod yarn;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use spillway_formats::Catalog;
use spillway_models::{Error, Model};

const FAMILIES: [&str; 12] = [
    "qwen35",
    "qwen3",
    "granite",
    "gemma4",
    "gpt-oss",
    "qwen4",
    "qwen3-next",
    "inkling2",
    "glm4",
    "glm5",
    "deepseek4",
    "deepseek41",
];

fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn fixture(path: &str) -> PathBuf {
    workspace().join("fixtures/models").join(path)
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn load(path: &Path) -> Result<Model, Error> {
    Model::new(&Catalog::open(path)?)
}

#[track_caller]
fn assert_refused(path: &Path, words: &[&str]) {
    let Err(error) = load(path) else { panic!("loaded, in spite of {words:?}") };
    let message = error.to_string();
    for word in words {
        assert!(message.contains(word) && !message.contains('\n'), "no {word:?} in: {message}");
    }
}
