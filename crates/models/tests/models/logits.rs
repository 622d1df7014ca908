//! The tiny models on the reference back end, against other implementations.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use spillway_formats::Catalog;
use spillway_models::{Model, Pass, Run};
use spillway_ops::{Device, Shares};
use spillway_reference::Reference;
use spillway_store::Files;

use crate::{fixture, read_json};

/// Keys and values are rounded to 16 bits here, and not in the oracles: that gives up to 0.004.
const LARGEST_ERROR: f32 = 0.01;
const LOGIT_ROWS: usize = 7;

/// The logits after every token, with no more scratch memory than the model asks for.
fn run(path: &Path, tokens: &[usize], chunk_tokens: usize, block_tokens: usize) -> Vec<f32> {
    let catalog = Catalog::open(path).unwrap();
    let model = Model::new(&catalog).unwrap();
    let files = Arc::new(Files::open(catalog.files()).unwrap());
    let scratch_floats = model.scratch_floats(chunk_tokens, block_tokens, LOGIT_ROWS);
    let shares = Shares {
        positions: Shares::positions_for(1, tokens.len()),
        tokens: chunk_tokens,
        scratch_floats,
        slots: 1,
    };
    let loaded = Box::new(Reference).load(model.manifest(), files.clone(), shares, &mut |_| {});
    let mut backend = loaded.unwrap();
    backend.reserve(shares).unwrap();

    let (embedding, vocabulary) = (model.embedding(), model.vocabulary_size());
    let mut logits = vec![f32::NAN; tokens.len() * vocabulary];
    let chunks = tokens.chunks(chunk_tokens).zip(logits.chunks_mut(chunk_tokens * vocabulary));
    for (index, (chunk, logits)) in chunks.enumerate() {
        let mut rows = vec![0.0; chunk.len() * embedding.columns];
        for (&token, row) in chunk.iter().zip(rows.chunks_mut(embedding.columns)) {
            files.read_floats(&embedding.slice(token..token + 1), &mut Vec::new(), row).unwrap();
        }
        backend.write(model.input(chunk.len()), &rows);
        let run = Run { position: index * chunk_tokens, tokens: chunk.len(), ..Run::default() };
        let pass = Pass { runs: &[run], block_tokens };
        let flow = model.forward(&mut *backend, pass, &mut |_| ControlFlow::Continue(()));
        assert!(flow.unwrap().is_continue());
        for (index, out) in logits.chunks_mut(LOGIT_ROWS * vocabulary).enumerate() {
            let rows = index * LOGIT_ROWS..index * LOGIT_ROWS + out.len() / vocabulary;
            model.logits(&mut *backend, pass, rows, out).unwrap();
        }
    }
    logits
}

fn path_of(case: &Value, field: &str) -> std::path::PathBuf {
    fixture(case[field].as_str().unwrap())
}

fn tokens(path: &Path) -> Vec<usize> {
    serde_json::from_value(read_json(path)).unwrap()
}

fn largest_error(found: &[f32], expected: &Path) -> f32 {
    let expected = fs::read(expected).unwrap();
    assert_eq!(found.len() * 4, expected.len());
    let expected = expected.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes));
    let errors = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs());
    errors.max_by(f32::total_cmp).unwrap()
}

fn assert_matches_oracles(family: &str) {
    let index = read_json(&fixture("index.json"));
    let cases = index.as_array().unwrap().iter().filter(|case| case["family"] == family);
    for oracle in ["transformers", "llama.cpp", "mlx-lm"] {
        assert!(cases.clone().any(|case| case["oracle"] == oracle), "no case from {oracle}");
    }
    for case in cases {
        let found = run(&path_of(case, "path"), &tokens(&path_of(case, "tokens")), 100, 48);
        let error = largest_error(&found, &path_of(case, "exact_logits"));
        assert!(error < LARGEST_ERROR, "{} is off by {error}", case["name"]);
        let noise = case["oracle_max_error"].as_f64().unwrap() as f32;
        let error = largest_error(&found, &path_of(case, "logits"));
        assert!(error < LARGEST_ERROR + noise, "{} is {error} from its oracle", case["name"]);
    }
}

#[test]
fn qwen35_matches_its_oracles_in_every_format() {
    assert_matches_oracles("qwen35");
}

#[test]
fn qwen3_matches_its_oracles_in_every_format() {
    assert_matches_oracles("qwen3");
}

#[test]
fn granite_matches_its_oracles_in_every_format() {
    assert_matches_oracles("granite");
}

#[test]
fn logits_do_not_depend_on_chunks_or_blocks() {
    for family in ["qwen35", "qwen3", "granite"] {
        let path = fixture(family).join("hf");
        let tokens = &tokens(&fixture(family).join("hf.tokens.json"))[..24];
        let whole = run(&path, tokens, 24, usize::MAX);
        for (chunk_tokens, block_tokens) in [(1, 1), (24, 5), (7, 2)] {
            assert!(run(&path, tokens, chunk_tokens, block_tokens) == whole, "{family}");
        }
    }
}
