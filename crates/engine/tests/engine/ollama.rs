//! What Ollama keeps beside a model's GGUF, or leaves out of it.

use std::fs;
use std::path::PathBuf;

use serde_json::json;
use spillway_engine::{ChatOptions, Message, Model, Role};
use tempfile::TempDir;

use crate::fixtures::{open, path};

const LIBRARY: &str = "../ollama/manifests/localhost/library";

/// A manifest that lists a blob of each kind.
fn shelve(blobs: &[(&str, &[u8])]) -> (TempDir, PathBuf) {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("manifests/host/owner/name");
    fs::create_dir_all(&folder).unwrap();
    fs::create_dir(root.path().join("blobs")).unwrap();
    let layer = |(number, (kind, bytes)): (usize, &(&str, &[u8]))| {
        fs::write(root.path().join(format!("blobs/sha256-{number}")), bytes).unwrap();
        let kind = format!("application/vnd.ollama.image.{kind}");
        json!({"mediaType": kind, "digest": format!("sha256:{number}"), "size": bytes.len()})
    };
    let layers = Vec::from_iter(blobs.iter().enumerate().map(layer));
    fs::write(folder.join("tag"), json!({"layers": layers}).to_string()).unwrap();
    (root, folder.join("tag"))
}

#[test]
fn a_modelfiles_parameters_are_the_sampling_defaults() {
    let found = open(&format!("{LIBRARY}/qwen35/latest")).sampling();
    assert_eq!(
        (found.temperature, found.top_k, found.top_p, found.presence_penalty),
        (0.6, 20, 0.95, 1.5)
    );
}

#[test]
fn a_gguf_without_a_template_gets_its_familys() {
    let model = open(&format!("{LIBRARY}/qwen35/latest"));
    let prompt =
        model.chat_prompt(&[Message::new(Role::User, "Hi")], &ChatOptions::default()).unwrap();
    let text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n";
    assert_eq!(prompt.tokens(), model.tokenize(text).unwrap());
}

#[test]
fn a_manifests_projector_is_used_and_what_cannot_be_is_refused() {
    let [model, tower] = ["bf16", "mmproj"]
        .map(|name| fs::read(path(&format!("../images/qwen35/{name}.gguf"))).unwrap());
    let opened = |kind, bytes: &[u8]| Model::open(&shelve(&[("model", &model), (kind, bytes)]).1);
    assert!(opened("license", b"").unwrap().check_vision().is_err());
    opened("projector", &tower).unwrap().check_vision().unwrap();
    for (kind, bytes, cause) in
        [("adapter", "", "adapter"), ("params", r#"{"top_k": "x"}"#, "`top_k`")]
    {
        let error = opened(kind, bytes.as_bytes()).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
