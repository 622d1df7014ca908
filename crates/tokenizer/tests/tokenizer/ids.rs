use serde::Deserialize;
use spillway_tokenizer::{TokenId, Tokenizer};

use crate::{fixture, from_gguf, read_json, root};

const KINDS: [&str; 10] = [
    "qwen2",
    "qwen35",
    "llama3",
    "gpt-4o",
    "gpt-2",
    "refact",
    "gemma4",
    "glm4",
    "inkling2",
    "joyai-llm",
];

#[derive(Deserialize)]
struct Expected {
    prefix: Vec<TokenId>,
    folder: Vec<Vec<TokenId>>,
    plain: Vec<Vec<TokenId>>,
    gguf: Vec<Vec<TokenId>>,
}

fn decode(tokenizer: &Tokenizer, ids: &[TokenId]) -> String {
    String::from_utf8(ids.iter().flat_map(|&id| tokenizer.bytes(id)).copied().collect()).unwrap()
}

#[test]
fn every_kind_matches_the_tokenizers_package_from_both_sources() {
    let texts: Vec<String> = read_json(&fixture("texts.json"));
    for kind in KINDS {
        let expected: Expected = read_json(&fixture(kind).join("expected.json"));
        let folder = Tokenizer::from_folder(&fixture(kind)).unwrap();
        let gguf = from_gguf(&fixture(kind).join("vocabulary.gguf"));
        assert_eq!([folder.prefix(), gguf.prefix()], [&expected.prefix; 2], "{kind}");
        for (case, text) in texts.iter().enumerate() {
            assert_eq!(folder.encode(text), expected.folder[case], "{kind} {text:?}");
            assert_eq!(folder.encode_plain(text), expected.plain[case], "{kind} {text:?}");
            assert_eq!(gguf.encode(text), expected.gguf[case], "{kind} {text:?}");
            let text = if kind == "gemma4" { &text.replace('▁', " ") } else { text };
            assert_eq!(&decode(&gguf, &expected.gguf[case]), text, "{kind}");
        }
    }
}

#[test]
fn ollamas_conversions_match_the_tokenizers_package() {
    let texts: Vec<String> = read_json(&fixture("texts.json"));
    let open = |name: &str| from_gguf(&fixture("../ollama/manifests/localhost/library").join(name));
    for (family, kind) in [("gpt-oss", "gpt-4o"), ("gemma4", "gemma4")] {
        let expected: Expected = read_json(&fixture(kind).join("expected.json"));
        let tokenizer = open(&format!("{family}/{kind}"));
        assert_eq!(tokenizer.prefix(), expected.prefix, "{kind}");
        for (text, ids) in texts.iter().zip(&expected.gguf) {
            assert_eq!(&tokenizer.encode(text), ids, "{kind} {text:?}");
            assert_eq!(decode(&tokenizer, ids).replace('▁', " "), text.replace('▁', " "), "{kind}");
        }
    }
    assert!(open("gemma4/gemma4").stop_tokens().contains(&7));
    let padded = open("qwen35/latest");
    assert!(padded.bytes(300).is_empty() && padded.encode("[PAD0]").len() > 1);
}

#[test]
#[ignore = "needs the published files in ../shared"]
fn published_vocabularies_match_llama_cpp_and_stay_small() {
    for (name, stops) in [("qwen35", [151_643, 151_645].as_slice()), ("gemma-4", &[1, 50, 106])] {
        let path = |end| root().join(format!("../shared/vocab/ggml-vocab-{name}.gguf{end}"));
        assert!(path("").exists(), "this test needs {}", path("").display());
        let tokenizer = from_gguf(&path(""));
        let [texts, ids] = [".inp", ".out"].map(|end| std::fs::read_to_string(path(end)).unwrap());
        let texts: Vec<_> = texts.split_terminator("\n__ggml_vocab_test__\n").collect();
        assert_eq!(texts.len(), ids.lines().count());
        for (text, line) in texts.into_iter().zip(ids.lines()) {
            let ids: Vec<TokenId> = line.split_whitespace().map(|id| id.parse().unwrap()).collect();
            // llama.cpp's test does not parse control tokens.
            assert_eq!(tokenizer.encode_plain(text), ids, "{name} {text:?}");
            assert_eq!(decode(&tokenizer, &ids), text);
        }
        assert_eq!(tokenizer.stop_tokens(), stops);
        assert!(tokenizer.heap_bytes() < 17_000_000, "{name}: {}", tokenizer.heap_bytes());
    }
}

#[test]
fn long_runs_are_encoded_whole_without_quadratic_work() {
    for kind in ["qwen35", "gemma4"] {
        let tokenizer = Tokenizer::from_folder(&fixture(kind)).unwrap();
        for unit in ["a", " ", "\n", "<|"] {
            let text = unit.repeat(100_000 / unit.len()) + "x";
            assert!(decode(&tokenizer, &tokenizer.encode(&text)) == text, "{kind} {unit:?}");
        }
    }
}

#[test]
fn tokens_are_found_by_spelling_and_unknown_ids_are_empty() {
    fn shareable<T: Send + Sync>(value: T) -> T {
        value
    }
    let tokenizer = shareable(from_gguf(&fixture("qwen35/vocabulary.gguf")));
    let id = |spelling| tokenizer.token(spelling).unwrap();
    assert!(tokenizer.is_control(id("<|im_end|>")) && !tokenizer.is_control(id("<think>")));
    assert_eq!(tokenizer.encode(" "), [id(" ")]);
    assert_eq!(tokenizer.token("<|absent|>"), None);
    assert_eq!(tokenizer.stop_tokens(), [id("<|im_end|>"), id("<|endoftext|>"), id("<turn|>")]);
    for beyond in [tokenizer.len() as TokenId, TokenId::MAX] {
        assert!(tokenizer.bytes(beyond).is_empty() && !tokenizer.is_control(beyond));
    }
}

#[test]
fn deepseeks_markers_are_control_tokens_whatever_the_file_calls_them() {
    let folder = Tokenizer::from_folder(&fixture("joyai-llm")).unwrap();
    for tokenizer in [folder, from_gguf(&fixture("joyai-llm/vocabulary.gguf"))] {
        for spelling in ["<｜User｜>", "｜DSML｜"] {
            let [id] = tokenizer.encode(spelling)[..] else { panic!("{spelling}") };
            let plain = tokenizer.encode_plain(spelling);
            assert!(tokenizer.is_control(id) && !plain.contains(&id), "{spelling}");
            assert_eq!([decode(&tokenizer, &[id]), decode(&tokenizer, &plain)], [spelling; 2]);
        }
    }
}

#[test]
fn a_gguf_that_names_too_few_stop_tokens_gets_its_familys() {
    for (kind, spelling, stops) in [
        ("glm4", "<|user|>", true),
        ("glm4", "<|observation|>", true),
        ("inkling2", "<|content_model_end_sampling|>", true),
        ("inkling2", "<|user|>", false),
    ] {
        let tokenizer = from_gguf(&fixture(kind).join("vocabulary.gguf"));
        let id = tokenizer.token(spelling).unwrap();
        assert_eq!(tokenizer.stop_tokens().contains(&id), stops, "{kind} {spelling}");
    }
}

#[test]
fn stop_tokens_are_gathered_from_every_configuration() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(fixture("qwen2/tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
    for (name, text) in [
        ("generation_config.json", r#"{"eos_token_id": [7, 3]}"#),
        ("config.json", r#"{"eos_token_id": 3, "text_config": {"eos_token_id": 9}}"#),
        ("tokenizer_config.json", r#"{"eos_token": {"content": "<|im_end|>"}, "bos_token": null}"#),
    ] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let tokenizer = Tokenizer::from_folder(folder.path()).unwrap();
    assert_eq!(tokenizer.stop_tokens(), [3, 7, 9, tokenizer.token("<|im_end|>").unwrap()]);
}
