//! The tiny models on the reference back end, against other implementations.

use std::fs;
use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use spillway_formats::{Catalog, Matrix};
use spillway_models::{MOST_DRAFTS, Model, Pass, Run};
use spillway_ops::{Backend, Device, Rows, Shares};
use spillway_reference::Reference;
use spillway_store::{Files, Table};
use spillway_tokenizer::Tokenizer;

use crate::{FAMILIES, fixture, read_json};

/// Keys and values are rounded to 16 bits here, and not in the oracles: that gives up to 0.004.
pub const LARGEST_ERROR: f32 = 0.01;
const LOGIT_ROWS: usize = 7;

/// One sequence, with no more scratch memory than the model asks for.
struct Rig<'a> {
    model: Model,
    files: Arc<Files>,
    backend: Box<dyn Backend>,
    tokens: &'a [u32],
    block_tokens: usize,
    /// The decoder's output at the last token that was read.
    output: Vec<f32>,
}

impl<'a> Rig<'a> {
    fn new(path: &Path, tokens: &'a [u32], chunk_tokens: usize, block_tokens: usize) -> Self {
        let catalog = Catalog::open(path).unwrap();
        let model = Model::new(&catalog).unwrap();
        let files = Arc::new(Files::open(catalog.files()).unwrap());
        model.read_constants(|extent, bytes| files.read(extent, bytes)).unwrap();
        if let Ok(tokenizer) = Tokenizer::new(&catalog) {
            model.read_vocabulary(|token| tokenizer.bytes(token)).unwrap();
        }
        let shares = Shares {
            positions: Shares::positions_for(1, tokens.len() + 1),
            tokens: chunk_tokens,
            scratch_floats: model.scratch_floats(chunk_tokens, block_tokens, LOGIT_ROWS)
                + model.log_floats(chunk_tokens),
            slots: 1,
        };
        let loaded = Box::new(Reference).load(model.manifest(), files.clone(), shares, &mut |_| {});
        let mut backend = loaded.unwrap();
        backend.reserve(shares).unwrap();
        Self {
            output: vec![0.0; model.frame(1).x.width],
            model,
            files,
            backend,
            tokens,
            block_tokens,
        }
    }

    fn look_up(&mut self, shards: &[Matrix], rows: &[u32], out: Rows) {
        let (mut table, mut floats) =
            (Table::new(&self.files, shards).unwrap(), vec![0.0; out.floats().len()]);
        for (rows, floats) in rows.chunks(100).zip(floats.chunks_mut(100 * shards[0].columns)) {
            table.start(rows);
            table.finish(floats).unwrap();
        }
        self.backend.write(out, &floats);
    }

    /// The logits after each token of `chunk`. Of the last `tentative`, only the first `accepted` stay.
    fn read(&mut self, chunk: Range<usize>, (tentative, accepted): (usize, usize)) -> Vec<f32> {
        let (frame, vocabulary) = (self.model.frame(chunk.len()), self.model.vocabulary_size());
        self.look_up(&[self.model.embedding()], &self.tokens[chunk.clone()], frame.embedded);
        if let Some(ngrams) = self.model.ngrams() {
            let mut rows = vec![0; chunk.len() * ngrams.heads()];
            for (position, rows) in chunk.clone().zip(rows.chunks_mut(ngrams.heads())) {
                ngrams.rows(self.tokens[..=position].iter().rev().copied(), rows);
            }
            self.look_up(&ngrams.shards.clone(), &rows, frame.ngrams);
        }
        if let Some(routes) = self.model.routes() {
            let mut masks = vec![0.0; chunk.len() * routes.experts];
            for layer in 0..routes.layers() {
                routes.mask(layer, self.tokens[chunk.clone()].iter().copied(), &mut masks);
                self.backend.write(frame.masks_of(layer), &masks);
            }
        }
        if self.model.has_drafts() {
            self.backend.write(frame.previous.slice(0..1), &self.output);
        }
        let run = Run { position: chunk.start, tokens: chunk.len(), tentative, ..Run::default() };
        let (pass, backend) = (
            Pass { runs: &[run], images: &[], block_tokens: self.block_tokens },
            &mut *self.backend,
        );
        let flow = self.model.forward(backend, pass, &mut |_| ControlFlow::Continue(()));
        assert!(flow.unwrap().is_continue());
        let mut logits = vec![f32::NAN; chunk.len() * vocabulary];
        for (index, out) in logits.chunks_mut(LOGIT_ROWS * vocabulary).enumerate() {
            let rows = index * LOGIT_ROWS..index * LOGIT_ROWS + out.len() / vocabulary;
            let made = self.model.logits(backend, pass, rows).unwrap();
            self.model.read_logits(backend, made, out).unwrap();
        }
        self.model.accept(backend, pass, accepted).unwrap();
        let kept = chunk.len() - tentative + accepted;
        backend.read(frame.x.slice(kept - 1..kept), &mut self.output).unwrap();
        logits.truncate(kept * vocabulary);
        logits
    }

    fn draft(&mut self, position: usize, token: u32, is_chained: bool) -> Vec<f32> {
        let (frame, mut logits) = (self.model.frame(1), vec![0.0; self.model.vocabulary_size()]);
        self.look_up(&[self.model.embedding()], &[token], frame.embedded);
        if !is_chained {
            self.backend.write(frame.x, &self.output);
        }
        let run = Run { position, tokens: 1, ..Run::default() };
        let made = self.model.draft(&mut *self.backend, (run, &[]), is_chained, logits.len());
        self.model.read_logits(&mut *self.backend, made.unwrap(), &mut logits).unwrap();
        logits
    }
}

/// The logits after every token.
pub fn run(path: &Path, tokens: &[u32], chunk_tokens: usize, block_tokens: usize) -> Vec<f32> {
    let mut rig = Rig::new(path, tokens, chunk_tokens, block_tokens);
    let chunk = |start| start..tokens.len().min(start + chunk_tokens);
    (0..tokens.len())
        .step_by(chunk_tokens)
        .flat_map(|start| rig.read(chunk(start), (0, 0)))
        .collect()
}

fn path_of(case: &Value, field: &str) -> std::path::PathBuf {
    fixture(case[field].as_str().unwrap())
}

pub fn tokens(path: &Path) -> Vec<u32> {
    serde_json::from_value(read_json(path)).unwrap()
}

pub fn floats(path: &Path) -> Vec<f32> {
    fs::read(path).unwrap().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

pub fn largest_error(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    let errors = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs());
    errors.max_by(f32::total_cmp).unwrap()
}

fn assert_matches_oracles(family: &str) {
    let index = read_json(&fixture("index.json"));
    let cases = index.as_array().unwrap().iter().filter(|case| case["family"] == family);
    let oracles = match family {
        "deepseek41" => 1,
        "qwen4" | "inkling2" | "glm5" | "deepseek4" => 2,
        _ => 3,
    };
    // Not every oracle has every family.
    for oracle in ["llama.cpp", "transformers", "mlx-lm"].into_iter().take(oracles) {
        assert!(cases.clone().any(|case| case["oracle"] == oracle), "no case from {oracle}");
    }
    for case in cases {
        let found = run(&path_of(case, "path"), &tokens(&path_of(case, "tokens")), 100, 48);
        let error = largest_error(&found, &floats(&path_of(case, "exact_logits")));
        assert!(error < LARGEST_ERROR, "{} is off by {error}", case["name"]);
        let noise = case["oracle_max_error"].as_f64().unwrap() as f32;
        let error = largest_error(&found, &floats(&path_of(case, "logits")));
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
fn gemma4_matches_its_oracles_in_every_format() {
    assert_matches_oracles("gemma4");
}

#[test]
fn gpt_oss_matches_its_oracles_in_every_format() {
    assert_matches_oracles("gpt-oss");
}

#[test]
fn flash_next_matches_its_oracles_in_every_format() {
    assert_matches_oracles("qwen4");
}

#[test]
fn qwen3_next_matches_its_oracles_in_every_format() {
    assert_matches_oracles("qwen3-next");
}

#[test]
fn inkling_matches_its_oracles_in_every_format() {
    assert_matches_oracles("inkling2");
}

#[test]
fn glm_4_7_flash_matches_its_oracles_in_every_format() {
    assert_matches_oracles("glm4");
}

#[test]
fn glm_5_3_flash_matches_its_oracles_in_every_format() {
    assert_matches_oracles("glm5");
}

#[test]
fn deepseek_v4_matches_its_oracles_in_every_format() {
    assert_matches_oracles("deepseek4");
}

#[test]
fn deepseek_v4_1_matches_its_oracle_in_every_format() {
    assert_matches_oracles("deepseek41");
}

/// The draft head's logits after each of `tokens`.
pub fn drafts(path: &Path, tokens: &[u32]) -> Vec<f32> {
    let (mut rig, mut logits) = (Rig::new(path, tokens, 1, 1), Vec::new());
    for (position, &token) in tokens.iter().enumerate() {
        logits.extend(rig.draft(position, token, false));
        rig.read(position..position + 1, (0, 0));
    }
    logits
}

#[test]
fn draft_heads_match_llama_cpp() {
    let index = read_json(&fixture("index.json"));
    let cases = Vec::from_iter(
        index.as_array().unwrap().iter().filter(|case| case["draft_logits"].is_string()),
    );
    assert_eq!(cases.len(), 4);
    for case in cases {
        let (tokens, expected) =
            (tokens(&path_of(case, "tokens")), floats(&path_of(case, "draft_logits")));
        let mut rig = Rig::new(&path_of(case, "path"), &tokens, 70, 32);
        let expected = Vec::from_iter(expected.chunks(rig.model.vocabulary_size()));
        let mut start = 0;
        for position in [0, 1, 2, 9, 70, 71, 130, 159] {
            if start < position {
                rig.read(std::mem::replace(&mut start, position)..position, (0, 0));
            }
            let error =
                largest_error(&rig.draft(position, tokens[position], false), expected[position]);
            assert!(error < LARGEST_ERROR, "{} is off by {error} at {position}", case["name"]);
        }
        let error = largest_error(&rig.draft(160, tokens[0], true), expected[160]);
        assert!(error < LARGEST_ERROR, "{}'s second guess is off by {error}", case["name"]);
    }
}

#[test]
fn tentative_tokens_count_only_if_they_are_accepted() {
    let mut random = fastrand::Rng::with_seed(1);
    let tokens = Vec::from_iter((0..60).map(|_| random.u32(..300)));
    for path in [
        "qwen35/hf-drafts",
        "qwen4/hf",
        "qwen3-next/hf",
        "glm5/hf",
        "inkling2/hf",
        "deepseek4/hf",
        "deepseek41/hf",
    ]
    .map(fixture)
    {
        let (mut rig, mut found) = (Rig::new(&path, &tokens, 16, 16), Vec::new());
        while let start @ ..44 = found.len() / rig.model.vocabulary_size() {
            let tentative = random.usize(..=MOST_DRAFTS);
            found.extend(
                rig.read(start..start + 1 + tentative, (tentative, random.usize(..=tentative))),
            );
        }
        assert!(run(&path, &tokens, 60, 60).starts_with(&found), "{}", path.display());
    }
}

#[test]
fn logits_do_not_depend_on_chunks_or_blocks() {
    for family in FAMILIES {
        let path = fixture(family).join("hf");
        let tokens = &tokens(&fixture(family).join("hf.tokens.json"))[..24];
        let whole = run(&path, tokens, 24, usize::MAX);
        for (chunk_tokens, block_tokens) in [(1, 1), (24, 5), (7, 2)] {
            assert!(run(&path, tokens, chunk_tokens, block_tokens) == whole, "{family}");
        }
    }
}
