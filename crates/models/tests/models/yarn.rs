//! The tiny Qwen models with YaRN turned on, against transformers.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::logits::{LARGEST_ERROR, largest_error, run, tokens};
use crate::refusals::Copied;
use crate::writers::Gguf;
use crate::{fixture, load, read_json};

const TOKENS: usize = 48;

fn assert_matches(path: &Path, family: &str, yarn: &Value) {
    let expected: Vec<f32> = serde_json::from_value(yarn["logits"][family].clone()).unwrap();
    let (model, tokens) = (load(path).unwrap(), tokens(&fixture(family).join("hf.tokens.json")));
    let logits = run(path, &tokens[..TOKENS], TOKENS, TOKENS);
    let firsts =
        logits.chunks(model.vocabulary_size()).flat_map(|row| &row[..expected.len() / TOKENS]);
    let error = largest_error(&Vec::from_iter(firsts.copied()), &expected);
    assert!(error < LARGEST_ERROR, "{} is off by {error}", path.display());
    assert_eq!(model.maximum_context(), 8 * 512);
}

#[test]
fn yarn_in_a_configuration_gives_the_logits_of_transformers() {
    let yarn = read_json(&fixture("yarn.json"));
    for family in ["qwen3", "qwen35", "qwen4"] {
        let Copied { folder, mut config } = Copied::new(family);
        let section = match family {
            "qwen3" => &mut config["rope_scaling"],
            _ => &mut config["text_config"]["rope_parameters"],
        };
        for (key, value) in yarn["settings"].as_object().unwrap() {
            section[key] = value.clone();
        }
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        assert_matches(folder.path(), family, &yarn);
    }
}

#[test]
fn yarn_in_a_gguf_gives_the_logits_of_transformers() {
    let (yarn, folder) = (read_json(&fixture("yarn.json")), tempfile::tempdir().unwrap());
    for (family, file, architecture) in [
        ("qwen3", "f16.gguf", "qwen3moe"),
        ("qwen35", "f16-drafts.gguf", "qwen35moe"),
        ("qwen4", "f16.gguf", "qwen4exp"),
    ] {
        let key = |name| format!("{architecture}.rope.scaling.{name}");
        let keys = Gguf::default()
            .string(&key("type"), "yarn")
            .key(&key("factor"), 6, &8_f32.to_le_bytes())
            .integer(&key("original_context_length"), 512);
        let path = folder.path().join(file);
        fs::write(&path, keys.added_to(&fixture(family).join(file))).unwrap();
        assert_matches(&path, family, &yarn);
    }
}
