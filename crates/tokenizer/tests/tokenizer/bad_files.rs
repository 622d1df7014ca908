use serde_json::{Value, json};
use spillway_formats::Catalog;
use spillway_tokenizer::{Error, Tokenizer};

use crate::{fixture, read_json};

fn load(text: impl AsRef<[u8]>) -> Result<Tokenizer, Error> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("tokenizer.json"), text).unwrap();
    Tokenizer::from_folder(folder.path())
}

#[test]
fn a_model_without_a_tokenizer_is_told_apart() {
    let folder = tempfile::tempdir().unwrap();
    assert!(matches!(Tokenizer::from_folder(folder.path()), Err(Error::Missing)));
    std::fs::write(folder.path().join("tokenizer.model"), "").unwrap();
    assert!(matches!(Tokenizer::from_folder(folder.path()), Err(Error::Unsupported(_))));
}

#[test]
fn what_is_unsupported_or_damaged_is_named_in_one_line() {
    let pattern = "/pre_tokenizer/pretokenizers/0/pattern/Regex";
    for (pointer, value, cause) in [
        ("/model/type", json!("Unigram"), "Unigram"),
        ("/model/dropout", json!(0.1), "dropout"),
        ("/model/vocab", json!({}), "empty"),
        ("/model/vocab/a", json!(4_000_000_000u32), "past the limit"),
        ("/model/vocab/a", json!(0), "two tokens"),
        ("/model/merges/0", json!(["no", "such"]), "not in the vocabulary"),
        ("/model/merges/0", json!("a\nb"), "not a pair"),
        ("/added_tokens/0/single_word", json!(true), "single_word"),
        ("/normalizer", json!({"type": "Lowercase"}), "Lowercase"),
        ("/pre_tokenizer", json!({"type": "Metaspace"}), "Metaspace"),
        ("/pre_tokenizer", json!(null), "neither byte-level"),
        (pattern, json!("(?<=a)b"), "splits words"),
        (pattern, json!("a*"), "splits words"),
        (pattern, json!("a++"), "splits words"),
    ] {
        let mut file: Value = read_json(&fixture("qwen35/tokenizer.json"));
        *file.pointer_mut(pointer).unwrap() = value;
        let message = load(file.to_string()).unwrap_err().to_string();
        assert!(message.contains(cause) && !message.contains('\n'), "{pointer}: {message}");
    }
}

#[test]
fn an_unknown_gguf_pattern_is_refused_by_name() {
    let mut bytes = std::fs::read(fixture("refact/vocabulary.gguf")).unwrap();
    let name = bytes.windows(6).position(|window| window == b"refact").unwrap();
    bytes[name..][..6].copy_from_slice(b"future");
    let file = tempfile::NamedTempFile::with_suffix(".gguf").unwrap();
    std::fs::write(&file, bytes).unwrap();
    let error = Tokenizer::new(&Catalog::open(file.path()).unwrap()).unwrap_err();
    assert!(error.to_string().contains("`future`"), "{error}");
}

#[test]
fn a_corrupted_file_is_refused_or_still_encodes() {
    let original = std::fs::read(fixture("gemma4/tokenizer.json")).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        let mut bytes = original.clone();
        bytes[random.usize(..original.len())] = random.choice(*b"019a \",[").unwrap();
        match load(bytes) {
            Ok(tokenizer) => assert!(!tokenizer.encode("the 1 <bos> é🦙").is_empty()),
            Err(error) => assert_eq!(error.to_string().lines().count(), 1),
        }
    }
}
