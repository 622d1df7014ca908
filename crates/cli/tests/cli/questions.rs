//! All that `run` is given reaches the model in its place, or is refused.

use std::fs::{self, File};
use std::time::Duration;

use crate::*;

const ASK: &str =
    "--backend cpu --no-state --json --seed 1 --max-tokens 8 --temperature 2 --top-k 0";

fn ask<'a>(words: &[&'a str]) -> Vec<&'a str> {
    ["run", MODEL].into_iter().chain(words.iter().copied()).chain(ASK.split(' ')).collect()
}

/// Equal only if the prompts were.
fn fingerprint(answer: Value) -> (Value, Value) {
    (answer["stats"]["prompt_tokens"].clone(), answer["tokens"].clone())
}

fn answer(words: &[&str], input: &str) -> (Value, Value) {
    fingerprint(json(&ask(words), input))
}

fn printed_answer(output: Output) -> (Value, Value) {
    assert!(output.status.success(), "{output:?}");
    fingerprint(serde_json::from_slice(&output.stdout).unwrap())
}

fn refusal(output: Output) -> (i32, String) {
    assert!(output.stdout.is_empty(), "{output:?}");
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn piped_input_comes_before_the_words_of_the_prompt() {
    let whole = answer(&["--no-stdin", "a\n+b\n\nname it"], "");
    assert_ne!(whole, answer(&["name it\n\na\n+b"], ""));
    for piped in ["a\n+b", "a\n+b\n", "a\n+b\n\n", "\u{feff}a\r\n+b\r\n"] {
        assert_eq!(answer(&["name it"], piped), whole, "{piped:?}");
    }
    assert_eq!(answer(&["name", "--threads", "1", "it"], "a\n+b"), whole);
    assert_eq!(answer(&["-"], "a\n+b\n\nname it"), whole);
    assert_eq!(answer(&["5", "-", "3"], ""), answer(&["5 - 3"], ""));
    assert_eq!(answer(&["--raw", "two"], "one\r\n"), answer(&["--raw", "one\r\ntwo"], ""));
    let briefly = |prompt, piped| answer(&["--system", "Be brief.", prompt], piped);
    assert!(
        briefly("name it", "a\n+b") == briefly("a\n+b\n\nname it", "")
            && briefly("-", "a") != answer(&[], "a")
    );
}

#[test]
fn piped_input_follows_the_images() {
    let show = |prompt, piped| {
        let mut flags = ask(&["--image", "images/files/wide.png", prompt]);
        flags[1] = "images/qwen35/bf16.gguf";
        fingerprint(json(&flags, piped))
    };
    assert_eq!(show("What is it?", "A hint."), show("A hint.\n\nWhat is it?", ""));
}

#[test]
fn a_file_or_a_slow_pipe_is_read_to_its_end() {
    let (whole, file) =
        (answer(&["één twee\n\nname it"], ""), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, "één twee").unwrap();
    let mut command = spillway(&ask(&["name it"]));
    assert_eq!(printed_answer(command.stdin(File::open(&file).unwrap()).output().unwrap()), whole);

    let mut child = spillway(&ask(&["name it"])).spawn().unwrap();
    for piece in "één twee".as_bytes().chunks(3) {
        std::thread::sleep(Duration::from_millis(300));
        child.stdin.as_mut().unwrap().write_all(piece).unwrap();
    }
    assert_eq!(printed_answer(child.wait_with_output().unwrap()), whole);
}

#[test]
#[cfg_attr(windows, ignore = "needs a Unix shell")]
fn a_standard_input_with_nothing_to_read_adds_nothing() {
    let alone = answer(&["Hi"], "");
    // `nohup` leaves the last in a terminal's place.
    for redirection in ["</dev/null", "<&-", "0>/dev/null"] {
        let mut shell = isolated("sh");
        shell.args([
            "-c",
            &format!("exec \"$@\" {redirection}"),
            "sh",
            env!("CARGO_BIN_EXE_spillway"),
        ]);
        let output = shell.args(ask(&["Hi"])).current_dir(fixtures()).output().unwrap();
        assert_eq!(printed_answer(output), alone, "{redirection}");
    }
}

#[test]
fn no_stdin_neither_waits_for_an_open_pipe_nor_takes_from_it() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"the loop's next line\n").unwrap();
    let mut command = spillway(&ask(&["Hi", "--no-stdin"]));
    let output = command.stdin(reader.try_clone().unwrap()).output().unwrap();
    assert_eq!(printed_answer(output), answer(&["Hi"], ""));
    drop(writer);
    assert_eq!(std::io::read_to_string(reader).unwrap(), "the loop's next line\n");
}

#[test]
fn what_cannot_reach_the_model_is_refused() {
    let glob = ["--image", "images/files/wide.png", "images/large/blank.webp", "Compare them."];
    for (words, input, status, cause) in [
        (&["--no-stdin"][..], &b"Hi"[..], 2, "the prompt is empty"),
        (&["--no-stdin", "-"], b"Hi", 2, "Leave one out"),
        (&[""], b"\xef\xbb\xbf", 2, "the prompt is empty"),
        (&glob, b"", 2, "--image before each"),
        (&["Hi"], b"caf\xe9", 1, "not UTF-8"),
        (&["Hi", "--context", "100"], &[b'~'; 300], 1, "holds 100"),
    ] {
        let (code, message) = refusal(run(&ask(words), input));
        assert!(code == status && message.contains(cause), "{words:?}: {message}");
    }
    #[cfg(unix)]
    for (path, cause) in [("/dev/zero", "longer than 16 MiB"), ("/", "cannot read standard input")]
    {
        let output = spillway(&ask(&["Hi"])).stdin(File::open(path).unwrap()).output().unwrap();
        let (code, message) = refusal(output);
        assert!(code == 1 && message.contains(cause), "{path}: {message}");
    }
}

#[test]
fn an_answer_that_the_context_cut_short_says_so() {
    // The negative penalty holds the model on one token.
    let endless =
        ["run", MODEL, "Hi", "--context", "64", "--seed", "1", "--frequency-penalty", "-100"];
    let with = |more: &[&str]| run(&[&endless, more].concat(), b"");
    for more in [&[][..], &["--max-tokens", "1000"]] {
        let cut = with(more);
        assert!(cut.status.success() && !cut.stdout.is_empty(), "{cut:?}");
        assert!(String::from_utf8_lossy(&cut.stderr).contains("cut short"));
    }
    assert_eq!(json(&[&endless[..], &["--json"]].concat(), "")["finish_reason"], "length");
    assert!(!String::from_utf8_lossy(&with(&["--max-tokens", "5"]).stderr).contains("cut short"));
}

#[test]
fn a_score_never_writes_over_its_own_input() {
    let folder = tempfile::tempdir().unwrap();
    let [text, same, new] =
        ["text", "./text", "new"].map(|name| folder.path().join(name).display().to_string());
    fs::write(&text, "Some words.").unwrap();
    for outputs in [
        &["--logits-out", &same][..],
        &["--trace", &same],
        &["--logits-out", &new, "--trace", &new],
    ] {
        let flags = [&["score", MODEL, "--text-file", &text], outputs].concat();
        assert!(refusal(run(&flags, b"")).1.contains("named twice"));
    }
    assert_eq!(fs::read_to_string(text).unwrap(), "Some words.");
}

#[test]
fn an_answer_ends_before_a_stop_string_and_keeps_to_a_schema() {
    let whole = json(&ask(&["Hi"]), "")["text"].as_str().unwrap().to_owned();
    let last = whole.chars().rfind(|&last| last != '\0').unwrap().to_string();
    let stopped = json(&ask(&["Hi", "--stop", "never", "--stop", &last]), "");
    assert_eq!(stopped["text"], whole[..whole.find(&last).unwrap()]);
    assert_eq!(stopped["finish_reason"], "stop");

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("schema.json");
    let words = ask(&["Hi", "--schema", path.to_str().unwrap()]);
    fs::write(&path, "\u{feff}{\"enum\": [17]}\r\n").unwrap();
    assert_eq!(json(&words, "")["text"].as_str().unwrap().trim(), "17");
    for (text, cause) in
        [("{\n,}", "line 2"), ("[]", "no JSON schema"), (r#"{"schema": {}}"#, "wrapper")]
    {
        fs::write(&path, text).unwrap();
        assert!(refusal(run(&words, b"")).1.contains(cause));
    }
}
