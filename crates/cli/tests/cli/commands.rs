use serde_json::Value;

use crate::*;

fn assert_fields(object: &Value, fields: &str) {
    fields
        .split_whitespace()
        .for_each(|field| assert!(!object[field].is_null(), "{field} in {object}"));
}

const STATS: &str = "backend prompt_tokens cached_tokens generated_tokens load_seconds
    prefill_tokens_per_second decode_tokens_per_second expert_hits expert_misses disk_bytes_read
    peak_memory_bytes";

#[test]
fn a_piped_prompt_a_streamed_answer_and_json_all_agree() {
    let flags = ["run", MODEL, "--seed", "3", "--max-tokens", "6"];
    let given = json(&[&flags[..], &["--json", "Hello"]].concat(), "");
    assert_fields(&given, "text tokens finish_reason stats");
    assert_fields(&given["stats"], STATS);
    assert_eq!(given["tokens"].as_array().unwrap().len(), 6);
    assert_eq!(
        json(&[&flags[..], &["--json"]].concat(), "\u{feff}Hello")["tokens"],
        given["tokens"]
    );
    let streamed = String::from_utf8(run(&flags, b"Hello").stdout).unwrap();
    assert_eq!(streamed, format!("{}\n", given["text"].as_str().unwrap()));
}

#[test]
fn a_message_reads_the_same_with_any_line_ends_but_raw_text_is_kept() {
    let read = |flags: &[&str], end: &str| {
        let run = ["run", MODEL, "--backend", "cpu", "--seed", "1", "--max-tokens", "4", "--json"];
        let answer = json(&[&run, flags].concat(), &["One", "two", ""].join(end));
        (answer["stats"]["prompt_tokens"].clone(), answer["tokens"].clone())
    };
    let plain = read(&[], "\n");
    assert!(read(&[], "\r\n") == plain && read(&[], "\r") == plain);
    assert_ne!(read(&["--raw"], "\r\n").0, read(&["--raw"], "\n").0);
}

#[test]
fn a_raw_prompt_is_only_its_own_tokens() {
    let ids = json(&["tokenize", MODEL], "one<|im_end|>two");
    let answer =
        json(&["run", MODEL, "one<|im_end|>two", "--raw", "--json", "--max-tokens", "1"], "");
    assert_eq!(answer["stats"]["prompt_tokens"], ids.as_array().unwrap().len());
    assert!(ids.as_array().unwrap().len() <= 7);
}

#[test]
fn a_plan_has_its_fields() {
    let plan = json(&["plan", MODEL, "--memory", "256MiB", "--context", "512", "--json"], "");
    assert_fields(
        &plan,
        "minimum_memory_bytes expert_cache_bytes estimated_decode_tokens_per_second",
    );
    assert!(plan["memory_bytes"] == 256 << 20 && plan["context"] == 512);
    assert!(
        String::from_utf8(run(&["plan", MODEL], b"").stdout).unwrap().contains("dense weights")
    );
}

#[test]
fn a_benchmarks_trace_replays() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("routes").display().to_string();
    let flags = [
        "bench",
        MODEL,
        "--prompt-tokens",
        "30",
        "--decode-tokens",
        "10",
        "--trace",
        &trace,
        "--json",
    ];
    let stats = &json(&flags, "")["stats"];
    assert_fields(stats, STATS);
    assert_eq!(
        stats["expert_hits"].as_u64().unwrap() + stats["expert_misses"].as_u64().unwrap(),
        10 * 9
    );
    let replay = json(&["replay", &trace, "--slots", "4,24", "--json"], "");
    assert!(replay["tokens"] == 40 && replay["picks_per_token"] == 9);
    assert!(replay["caches"][1]["misses_per_token"]["lru"].as_f64().unwrap() <= 24.0 / 40.0);
}

#[test]
fn a_warm_up_fills_the_cache_and_leaves_no_prompt_to_reuse() {
    let flags = ["bench", MODEL, "--prompt-tokens", "1", "--decode-tokens", "30", "--json"];
    let [cold, warm] = [&[][..], &["--warm-up"]].map(|more| json(&[&flags, more].concat(), ""));
    assert!(warm["stats"]["expert_misses"].as_u64() < cold["stats"]["expert_misses"].as_u64());
    assert!(warm["stats"]["cached_tokens"] == 0 && warm["stats"]["generated_tokens"] == 30);
    let idle = json(&[&flags[..], &["--idle-start"]].concat(), "");
    assert!(idle["stats"]["expert_misses"] == 0 && idle["stats"]["cached_tokens"] == 0);
}

#[test]
fn a_profile_accounts_for_the_work_and_for_no_more_than_the_time() {
    let flags = ["bench", MODEL, "--prompt-tokens", "40", "--decode-tokens", "10", "--profile"];
    let report = json(&[&flags[..], &["--backend", "cpu", "--json"]].concat(), "");
    let (prefill, decode) = (&report["profile"]["prefill"], &report["profile"]["decode"]);
    assert!(prefill["tokens"] == 40 && decode["tokens"] == 10);
    // Three layers pick three experts of three 64 by 32 matrices, at 34 bytes for 32 weights.
    let weights = 10 * 3 * 3 * 3 * 64 * 32;
    assert_eq!(decode["experts"]["multiply_adds"], weights);
    assert_eq!(decode["experts"]["bytes"], weights / 32 * 34);
    assert_eq!(prefill["head"]["multiply_adds"], 304 * 64);
    let phases = decode.as_object().unwrap().values();
    let seconds: f64 = phases.filter_map(|phase| phase["seconds"].as_f64()).sum();
    let share = seconds * report["stats"]["decode_tokens_per_second"].as_f64().unwrap() / 10.0;
    assert!(share > 0.0 && share <= 1.0, "{share}");
    assert!(String::from_utf8_lossy(&run(&flags, b"").stdout).contains("  attention "));
}

#[test]
fn scored_logits_and_perplexity_are_those_of_transformers() {
    let out = tempfile::NamedTempFile::new().unwrap();
    let (tokens, out_name) = ("models/granite/hf.tokens.json", out.path().to_str().unwrap());
    let score = json(
        &[
            "score",
            "models/granite/hf",
            "--tokens-file",
            tokens,
            "--logits-out",
            out_name,
            "--json",
        ],
        "",
    );
    let (found, expected) = (floats(out.path()), floats(&fixtures().join("models/granite/hf.f32")));
    assert!(
        found.len() == expected.len()
            && found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 0.01)
    );

    let tokens: Vec<usize> =
        serde_json::from_slice(&std::fs::read(fixtures().join(tokens)).unwrap()).unwrap();
    let rows = expected.chunks(expected.len() / tokens.len()).zip(&tokens[1..]);
    let surprise: f64 = rows.map(|(row, &next)| log_sum_exp(row) - f64::from(row[next])).sum();
    let perplexity = (surprise / (tokens.len() - 1) as f64).exp();
    assert!((score["perplexity"].as_f64().unwrap() / perplexity - 1.0).abs() < 1e-3);
    assert_eq!(score["token_count"], tokens.len());
}

#[cfg(unix)]
#[test]
fn ctrl_c_stops_the_answer_keeps_what_was_written_and_shows_in_the_status() {
    use std::io::Read;

    use rustix::process::{Pid, Signal, kill_process};

    // The negative penalty holds the model on one token, to the end of the context.
    let flags = [
        "run",
        "models/qwen35/mixed.gguf",
        "Hi",
        "--raw",
        "--seed",
        "1",
        "--frequency-penalty",
        "-100",
    ];
    let mut child = spillway(&flags).stdin(Stdio::null()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.code() == Some(130) && output.stdout.ends_with(b"\n"));
    assert!(output.stderr.is_empty(), "it ran on: {}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn a_closed_pipe_ends_the_answer_quietly() {
    let mut child =
        spillway(&["run", MODEL, "Hi", "--seed", "3"]).stdin(Stdio::null()).spawn().unwrap();
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}
