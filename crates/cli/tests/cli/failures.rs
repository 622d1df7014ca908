use std::fs;

use crate::*;

/// The command must fail with one line that has all the `words`.
fn assert_fails(arguments: &[&str], input: &[u8], words: &[&str]) {
    let output = run(arguments, input);
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(output.stdout.is_empty() && message.lines().count() == 1, "{message}");
    words.iter().for_each(|word| assert!(message.contains(word), "{word:?} in {message}"));
}

fn assert_refused(damage: impl FnOnce(&mut Vec<u8>), words: &[&str]) {
    let (file, mut bytes) =
        (tempfile::NamedTempFile::new().unwrap(), fs::read(fixtures().join(MODEL)).unwrap());
    // Windows opens no model that is open for writing.
    let file = file.into_temp_path();
    damage(&mut bytes);
    fs::write(&file, bytes).unwrap();
    assert_fails(&["run", file.to_str().unwrap(), "Hi"], b"", words);
}

#[test]
fn a_damaged_or_unsupported_model_is_named_for_what_it_is() {
    assert_refused(|bytes| bytes.truncate(bytes.len() / 2), &["Download"]);
    assert_refused(|bytes| bytes[8..16].fill(0x7f), &["tensors"]);
    assert_refused(
        |bytes| *bytes = b"version https://git-lfs.github.com/spec/v1\n".into(),
        &["Git LFS"],
    );
    let rename = |bytes: &mut Vec<u8>| {
        let start = bytes.windows(9).position(|name| name == b"qwen35moe").unwrap();
        bytes[start..start + 9].copy_from_slice(b"mystery\n9");
    };
    assert_refused(rename, &["mystery", "Qwen"]);
    let spoil_weights =
        |bytes: &mut Vec<u8>| bytes.iter_mut().rev().take(100_000).for_each(|byte| *byte = 0xff);
    assert_refused(spoil_weights, &["damaged", "Download"]);
}

#[test]
fn only_a_damaged_file_is_to_be_downloaded_again() {
    for (path, cause) in [
        ("models/qwen35/head/mtp-f16.gguf", "is a draft head"),
        ("images/qwen35/mmproj.gguf", "is a vision projector"),
    ] {
        assert_fails(&["run", path, "Hi"], b"", &[cause, "Give the model's own file"]);
    }
    let rename = |bytes: &mut Vec<u8>| {
        let start = bytes.windows(8).position(|name| name == b"ssm_norm").unwrap();
        bytes[start] = b'x';
    };
    assert_refused(rename, &["has no tensor", "Use another conversion"]);
}

#[test]
fn a_sampling_default_that_is_no_number_is_not_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(fixtures().join("models/granite/hf")).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    fs::write(folder.path().join("generation_config.json"), r#"{"top_p": "0.9"}"#).unwrap();
    assert_fails(
        &["run", folder.path().to_str().unwrap(), "Hi"],
        b"",
        &["`top_p` is not a number"],
    );
}

#[test]
fn a_missing_shard_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let [first, _, third] = [1, 2, 3].map(|shard| format!("bf16-0000{shard}-of-00003.gguf"));
    for name in [&first, &third] {
        fs::copy(fixtures().join("models/qwen35").join(name), folder.path().join(name)).unwrap();
    }
    assert_fails(
        &["run", folder.path().join(first).to_str().unwrap(), "Hi"],
        b"",
        &["00002-of-00003"],
    );
}

#[test]
fn cuda_without_a_card_names_another_back_end() {
    let mut command = spillway(&["run", MODEL, "Hi", "--backend", "cuda"]);
    let output = command.env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), message.lines().count()), (Some(1), 1), "{message}");
    assert!(message.contains("--backend"), "{message}");
}

#[test]
fn a_request_that_cannot_work_says_what_would() {
    assert_fails(
        &["run", MODEL, "Hi", "--memory", "1MB"],
        b"",
        &["--memory 1MB is too small", "Use --memory"],
    );
    assert_fails(
        &["run", MODEL, "--context", "100"],
        &[b'~'; 300],
        &["holds 100", "Use --context 1024"],
    );
    assert_fails(&["run", MODEL], &[b'~'; 3000], &["at most 2048"]);
    assert_fails(&["plan", MODEL, "--context", "9999"], b"", &["1 to 2048"]);
    assert_fails(&["run", MODEL], b"caf\xe9", &["UTF-8", "byte 3"]);
    assert_fails(&["score", MODEL, "--tokens-file", "README.md"], b"", &["JSON array"]);
    assert_fails(&["replay", "README.md"], b"", &["not a usable route trace"]);
}

#[test]
fn an_output_never_replaces_a_model() {
    for model in [MODEL, "models/granite/hf/model.safetensors"] {
        let (file, bytes) =
            (tempfile::NamedTempFile::new().unwrap(), fs::read(fixtures().join(model)).unwrap());
        fs::write(&file, &bytes).unwrap();
        for flag in ["--logits-out", "--trace"] {
            let flags = [
                "score",
                MODEL,
                "--tokens-file",
                "models/granite/hf.tokens.json",
                flag,
                file.path().to_str().unwrap(),
            ];
            assert_fails(&flags, b"", &["would replace"]);
        }
        assert!(fs::read(&file).unwrap() == bytes);
    }
}

#[test]
fn bad_usage_exits_with_two() {
    for flags in [
        &["--memory", "8"][..],
        &["--temperature", "-1"],
        &["--threads", "0"],
        &["--backend", "tpu"],
        &[],
    ] {
        let input = if flags.is_empty() { "" } else { "Hi" };
        assert_eq!(
            run(&[&["run", MODEL], flags].concat(), input.as_bytes()).status.code(),
            Some(2),
            "{flags:?}"
        );
    }
}
