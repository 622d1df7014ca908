//! What is learnt from a model's headers on the hub, before its weights are fetched.

use std::fs;

use crate::downloads::{against, printed};
use crate::mock::Mock;
use crate::*;

const VOCABULARY_BYTES: usize = 3 << 20;
const HEAD: &str = "models/qwen35/head/mtp-f16.gguf";

fn read(name: &str) -> Vec<u8> {
    fs::read(fixtures().join(name)).unwrap()
}

fn position(bytes: &[u8], text: &str) -> usize {
    bytes.windows(text.len()).position(|found| found == text.as_bytes()).unwrap()
}

/// The fixture, with a key of so many bytes within its vocabulary.
fn with_vocabulary(extra_bytes: usize) -> Vec<u8> {
    let (mut bytes, length) = (read(MODEL), |bytes: usize| (bytes as u64).to_le_bytes());
    let mut key =
        [&length(4)[..], b"long", &8_u32.to_le_bytes(), &length(extra_bytes - 24)].concat();
    key.resize(extra_bytes, b'a');
    let merges = position(&bytes, "tokenizer.ggml.merges") - 8;
    bytes.splice(merges..merges, key);
    bytes[16] += 1;
    bytes
}

/// Gives one matrix a type that GGML does not have.
fn unsupported(mut bytes: Vec<u8>) -> Vec<u8> {
    const NAME: &str = "blk.0.ffn_down_exps.weight";
    let dimensions = position(&bytes, NAME) + NAME.len();
    let kind = dimensions + 4 + 8 * usize::from(bytes[dimensions]);
    bytes[kind] = 200;
    bytes
}

fn hub(files: impl IntoIterator<Item = (&'static str, Vec<u8>)>) -> Mock {
    let mock = Mock::new(&[]);
    mock.state().files.extend(files.into_iter().map(|(name, bytes)| (name.into(), bytes)));
    mock
}

/// The error, and the bytes of files that were asked for.
fn refusal(mock: &Mock, arguments: &[&str]) -> (String, usize) {
    let output = against(mock, arguments).output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{error}");
    assert!(!error.contains("again") && !error.contains("spillway-"), "{error}");
    assert!(!mock.home.path().join("models").exists());
    let requests = mock.downloads();
    let size = |path: &str| {
        let state = mock.state();
        state.files.iter().find(|(name, _)| path.ends_with(name)).unwrap().1.len()
    };
    let asked = |request: crate::mock::Request| {
        request.range.map_or_else(|| size(&request.path), |range| range.len())
    };
    (error, requests.into_iter().map(asked).sum())
}

#[test]
fn an_unsupported_file_is_refused_from_its_header_with_those_that_would_run() {
    let sound = with_vocabulary(VOCABULARY_BYTES);
    let large = [unsupported(sound.clone()), vec![0; 60 << 20]].concat();
    // The names are no guide to what runs.
    let mock = hub([
        ("m-Q4_K_M.gguf", large),
        ("m-Q8_0.gguf", unsupported(sound.clone())),
        ("m-IQ1_S.gguf", sound),
        ("m-Q2_K.gguf", with_vocabulary(1 << 19)),
    ]);
    let name = "owner/name:Q4_K_M";
    for command in [
        &["pull", name][..],
        &["run", name, "Hi"],
        &["serve", name, "--port", "0"],
        &["plan", name],
    ] {
        let (error, fetched_bytes) = refusal(&mock, command);
        assert!(error.contains("m-Q4_K_M.gguf: tensor `blk.0.ffn_down_exps.weight`"), "{error}");
        assert!(
            error.contains("run: owner/name:Q2_K (8") && error.contains("owner/name:IQ1_S (3.5"),
            "{error}"
        );
        assert!(!error.contains("Q8_0"), "{error}");
        // Three of the files have the same vocabulary, which comes once.
        assert!(fetched_bytes < 2 * VOCABULARY_BYTES, "{fetched_bytes}");
    }
    let (error, _) = refusal(&mock, &["pull", "owner/name:Q5_0"]);
    assert!(error.contains("has no Q5_0") && error.contains(":IQ1_S") && !error.contains("Q8_0"));
    assert!(printed(&mut against(&mock, &["pull", "owner/name"])).contains("m-Q2_K.gguf"));
}

#[test]
fn a_fault_in_a_later_shard_or_in_a_folder_is_found_before_the_download() {
    let mut last = read("models/qwen35/bf16-00003-of-00003.gguf");
    let name = position(&last, "blk.");
    last[name] = b'x';
    let split = hub([
        ("m-00001-of-00003.gguf", read("models/qwen35/bf16-00001-of-00003.gguf")),
        ("m-00002-of-00003.gguf", read("models/qwen35/bf16-00002-of-00003.gguf")),
        ("m-00003-of-00003.gguf", last),
    ]);
    let mut weights = read("models/granite/hf/model.safetensors");
    let kind = position(&weights, "\"dtype\":\"") + 9;
    weights[kind] = b'X';
    let folder = hub([
        ("config.json", read("models/granite/hf/config.json")),
        ("model.safetensors", weights),
        ("tokenizer.json", vec![b' '; 1 << 20]),
    ]);
    for (mock, cause) in [(split, "has no tensor `blk."), (folder, "is stored as X")] {
        let (error, fetched_bytes) = refusal(&mock, &["pull", "owner/name"]);
        assert!(error.contains(cause) && error.contains("Nothing else"), "{error}");
        assert!(fetched_bytes < 200_000, "{fetched_bytes}");
    }
}

#[test]
fn a_budget_that_is_too_small_is_refused_before_the_download() {
    let mock = hub([("m-Q8_0.gguf", [read(MODEL), vec![0; 8 << 20]].concat())]);
    for command in [&["run", "owner/name", "Hi"][..], &["serve", "owner/name", "--port", "0"]] {
        let arguments = [command, &["--backend", "cpu", "--memory", "1MB"]].concat();
        let (error, fetched_bytes) = refusal(&mock, &arguments);
        assert!(error.contains("not downloaded") && error.contains("Use --memory"), "{error}");
        assert!(fetched_bytes < 200_000, "{fetched_bytes}");
    }
}

#[test]
fn fp8_and_fp4_folders_are_planned_from_their_headers() {
    const FILES: [&str; 3] = ["config.json", "hf_quant_config.json", "model.safetensors"];
    let tokenizer = ("tokenizer.json", read("models/qwen35/hf/tokenizer.json"));
    let files = FILES.map(|name| (name, read(&format!("quantized/modelopt/{name}"))));
    let mock = hub(files.into_iter().chain([tokenizer]));
    printed(&mut against(&mock, &["plan", "owner/name", "--backend", "cpu"]));
    let settings = br#"{"quantization": {"quant_algo": "NVFP4_AWQ"}}"#;
    mock.state().files.retain(|(name, _)| name != FILES[1]);
    mock.state().files.push((FILES[1].into(), settings.into()));
    let (error, _) = refusal(&mock, &["pull", "owner/name"]);
    assert!(error.contains("ModelOpt NVFP4_AWQ quantization is not supported"), "{error}");
}

#[test]
fn a_plan_shows_the_quantizations_side_by_side() {
    let mock = hub([
        ("m-Q4_0.gguf", read("models/qwen35/mixed.gguf")),
        ("m-Q6_K.gguf", unsupported(read(MODEL))),
        ("m-Q8_0.gguf", read(MODEL)),
    ]);
    let plan = |more: &[&str]| {
        let mut command = against(&mock, &["plan", "owner/name", "--backend", "cpu"]);
        command.args(more).output().unwrap()
    };
    let found: Value =
        serde_json::from_slice(&plan(&["--json", "--context", "256", "--memory", "300MB"]).stdout)
            .unwrap();
    let [refused, small, chosen] = &found["quantizations"].as_array().unwrap()[..] else {
        panic!("{found}")
    };
    assert!(refused["problem"].as_str().unwrap().contains("GGML type 200"));
    assert!(small["name"] == "owner/name:Q8_0" && small["size_bytes"] == read(MODEL).len());
    assert!(small["estimated_decode_tokens_per_second"].as_f64() > Some(0.0));
    for field in ["minimum_memory_bytes", "estimated_decode_tokens_per_second"] {
        assert_eq!(chosen[field], found[field]);
    }

    let table = String::from_utf8(plan(&["--memory", "1MB"]).stdout).unwrap();
    assert!(table.matches("needs more").count() == 2 && table.contains("cannot run"), "{table}");
}

#[test]
fn a_draft_head_that_fits_comes_with_the_download_and_goes_with_the_model() {
    let mut other = read(HEAD);
    let name = position(&other, "nextn.hnorm");
    other[name] = b'x';
    for (heads, fits) in [(vec![], false), (vec![("MTP/mtp-m.gguf", read(HEAD))], true)] {
        let mock = hub([("Q8_0/m-Q8_0.gguf", read(MODEL)), ("mtp-a.gguf", other.clone())]
            .into_iter()
            .chain(heads));
        let output = against(&mock, &["pull", "owner/name"]).output().unwrap();
        let notes = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && notes.contains("passed over") != fits, "{notes}");
        assert!(!mock.folder().join("mtp-a.gguf").exists());
        let path = String::from_utf8(output.stdout).unwrap();
        assert_eq!(spillway_engine::Model::open(path.trim_end()).unwrap().has_drafts(), fits);
        printed(&mut against(&mock, &["remove", "owner/name"]));
        assert!(!mock.folder().exists());
    }
}
