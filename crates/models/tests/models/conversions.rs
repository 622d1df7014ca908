//! The tiny models as Ollama and mlx-lm write them, against the oracles of the originals.

use std::fs;
use std::path::{Path, PathBuf};

use spillway_formats::Catalog;
use spillway_ops::{Transform, Vector};
use spillway_store::Files;

use crate::ggufs::{floats as float_tensor, parts};
use crate::lists::write_gguf;
use crate::logits::{LARGEST_ERROR, drafts, floats, largest_error, run, tokens};
use crate::{assert_refused, fixture, load};

/// More than any window, or than sparse attention picks.
const TOKENS: usize = 40;
const OLLAMA: &str = "../ollama/manifests/localhost/library";

fn manifest(name: &str) -> PathBuf {
    fixture(OLLAMA).join(name)
}

#[test]
fn conversions_give_the_logits_of_transformers() {
    for (path, original) in [
        (manifest("gpt-oss/latest"), "gpt-oss/hf-unrounded"),
        (manifest("gpt-oss/original"), "gpt-oss/hf-unrounded"),
        (manifest("qwen35/latest"), "qwen35/hf"),
        (manifest("gemma4/latest"), "gemma4/hf"),
        (fixture("qwen4/mlx-lm"), "qwen4/hf"),
    ] {
        let tokens = tokens(&fixture(&format!("{original}.tokens.json")));
        let found = run(&path, &tokens[..TOKENS], TOKENS, TOKENS);
        let expected = floats(&fixture(&format!("{original}.f32")));
        let error = largest_error(&found, &expected[..found.len()]);
        assert!(error < LARGEST_ERROR, "{} is off by {error}", path.display());
    }
}

fn values_of(catalog: &Catalog, name: &str) -> Vec<f32> {
    let source = catalog.matrix(name, catalog.shape(name).unwrap()).unwrap();
    let vector = Vector { sources: vec![source], transform: Transform::None };
    vector.read(&Files::open(catalog.files()).unwrap()).unwrap()
}

/// Until 2026, llama.cpp's converter only renamed the matrix that it now takes apart.
#[test]
fn qwen3_next_gives_the_same_logits_from_its_first_ggufs() {
    const GROUPED: &str = "blk.0.ssm_in.weight";
    let (header, mut tensors) = parts("qwen3-next/f16.gguf");
    tensors.retain(|it| !["blk.0.attn_qkv.weight", "blk.0.attn_gate.weight"].contains(&&*it.name));
    tensors.push(float_tensor(GROUPED, vec![64, 256]));
    let original = "model.layers.0.linear_attn.in_proj_qkvz.weight";
    assert_rewritten_matches(
        "qwen3-next",
        write_gguf(header, &tensors).path(),
        [GROUPED, original],
    );
}

/// Gives the GGUF in `folder` the weights of the family's own, and compares it with transformers. The
/// tensors that are named like `renamed`, in any layer, come from the folder's `original` instead.
pub fn assert_rewritten_matches(family: &str, folder: &Path, [renamed, original]: [&str; 2]) {
    let (file, own) = (folder.join("model.gguf"), |name| fixture(family).join(name));
    let [old, new, hf] = [&file, &own("f16.gguf"), &own("hf")].map(|it| Catalog::open(it).unwrap());
    let mut bytes = fs::read(&file).unwrap();
    for name in old.names() {
        let layer = format!(".{}.", name.split('.').nth(1).unwrap());
        let values = match name == renamed.replace(".0.", &layer) {
            true => values_of(&hf, &original.replace(".0.", &layer)),
            false => values_of(&new, name),
        };
        let extent = old.matrix(name, old.shape(name).unwrap()).unwrap().planes[0];
        let values = Vec::from_iter(values.into_iter().flat_map(f32::to_le_bytes));
        bytes[extent.offset as usize..][..extent.bytes].copy_from_slice(&values);
    }
    fs::write(&file, bytes).unwrap();
    let tokens = tokens(&own("hf.tokens.json"));
    let found = run(&file, &tokens[..TOKENS], TOKENS, TOKENS);
    let error = largest_error(&found, &floats(&own("hf.f32"))[..found.len()]);
    assert!(error < LARGEST_ERROR, "off by {error}");
}

#[test]
fn ollamas_draft_head_matches_llama_cpp_with_its_norms_stored_either_way() {
    let catalog = Catalog::open(&manifest("qwen35/latest")).unwrap();
    let mut file = fs::read(catalog.path()).unwrap();
    let is_inner_norm = |name: &&str| name.starts_with("mtp.layers.") && name.contains("norm");
    for name in catalog.names().filter(is_inner_norm) {
        let norm = catalog.floats(name).unwrap();
        let extent = catalog.matrix(name, &[norm.len()]).unwrap().planes[0];
        let offsets = Vec::from_iter(norm.iter().flat_map(|value| (value - 1.0).to_le_bytes()));
        file[extent.offset as usize..][..extent.bytes].copy_from_slice(&offsets);
    }
    let offset = tempfile::NamedTempFile::new().unwrap();
    fs::write(&offset, file).unwrap();

    let (tokens, expected) =
        (tokens(&fixture("qwen35/hf.tokens.json")), floats(&fixture("qwen35/drafts.f32")));
    for (path, offset_norms) in [(catalog.path(), 3), (offset.path(), 7)] {
        let found = drafts(path, &tokens[..3]);
        assert!(largest_error(&found, &expected[..found.len()]) < LARGEST_ERROR, "{offset_norms}");
        let vectors = load(path).unwrap().manifest().vectors.clone();
        assert_eq!(
            vectors.iter().filter(|it| it.transform == Transform::PlusOne).count(),
            offset_norms
        );
    }
}

/// Ollama's loader knows these of its published files, though its converter no longer writes them.
#[test]
fn ollamas_other_spellings_are_found() {
    let blob = |name| Catalog::open(&manifest(name)).unwrap().path().to_str().unwrap().to_owned();
    let vectors = |path: &Path| load(path).unwrap().manifest().vectors.len();

    let (header, mut tensors) = parts(&blob("gemma4/latest"));
    for tensor in &mut tensors {
        tensor.name = tensor.name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale");
    }
    tensors.push(float_tensor("model.vision_tower.std_bias", vec![32]));
    assert_eq!(vectors(write_gguf(header, &tensors).path()), vectors(&manifest("gemma4/latest")));

    let (header, mut tensors) = parts(&blob("qwen35/latest"));
    tensors.retain(|tensor| !(tensor.name.starts_with("mtp.") && tensor.name.contains("_exps")));
    for expert in 0..8 {
        for (part, sizes) in [("gate", [64, 32]), ("up", [64, 32]), ("down", [32, 64])] {
            let name = format!("mtp.layers.0.mlp.experts.{expert}.{part}_proj.weight");
            tensors.push(float_tensor(&name, sizes.into()));
        }
    }
    assert!(load(write_gguf(header, &tensors).path()).unwrap().has_drafts());

    let (header, mut tensors) = parts(&blob("gpt-oss/latest"));
    tensors.push(float_tensor("blk.0.ffn_gate_up_exps.bias", vec![192, 6]));
    assert_refused(write_gguf(header, &tensors).path(), &["first conversions", "ollama pull"]);
}
