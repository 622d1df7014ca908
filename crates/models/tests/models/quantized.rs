//! FP8, FP4 and MLX's mixes, as their makers' tools and llama.cpp's converter write them.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use spillway_formats::{Catalog, Encoding, Matrix, TensorScale, Tiles};
use tempfile::{TempDir, tempdir};

use crate::logits::{LARGEST_ERROR, largest_error, run};
use crate::writers::Safetensors;
use crate::{assert_refused, load, workspace};

fn fixture(name: &str) -> PathBuf {
    workspace().join("fixtures/quantized").join(name)
}

#[test]
fn every_tools_weights_give_the_logits_of_their_oracle() {
    let cases = fs::read_to_string(fixture("cases.jsonl")).unwrap();
    assert_eq!(cases.lines().count(), 8);
    for case in cases.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let tokens: Vec<u32> = serde_json::from_value(case["tokens"].clone()).unwrap();
        let expected: Vec<f32> = serde_json::from_value(case["logits"].clone()).unwrap();
        let all = run(&fixture(case["path"].as_str().unwrap()), &tokens, 16, 8);
        let rows = all.chunks(all.len() / tokens.len());
        let found =
            Vec::from_iter(rows.flat_map(|row| &row[..expected.len() / tokens.len()]).copied());
        let (error, noise) = (largest_error(&found, &expected), case["noise"].as_f64().unwrap());
        assert!(error < LARGEST_ERROR + noise as f32, "{} is off by {error}", case["path"]);
    }
}

/// Otherwise a tool could have left a fixture in plain floats.
#[test]
fn the_fixtures_have_each_kind_of_scale() {
    let has = |name: &str, kind: &dyn Fn(&Matrix) -> bool| {
        let model = load(&fixture(name)).unwrap();
        let experts = model.manifest().mixtures.iter().flat_map(|mixture| &mixture.experts);
        let mut matrices = Vec::from_iter(experts.flat_map(|it| [it.gate, it.up, it.down]));
        matrices.extend(&model.manifest().matrices);
        matrices.extend(model.ngrams().into_iter().flat_map(|ngrams| &ngrams.shards));
        matrices.iter().any(kind)
    };
    for (name, encoding, scale) in [
        ("modelopt", Encoding::Nvfp4Planar, Some(TensorScale::Factor)),
        ("modelopt", Encoding::Fp8(Some(Tiles::MXFP8)), None),
        ("modelopt.gguf", Encoding::Nvfp4, Some(TensorScale::Factor)),
        ("modelopt.gguf", Encoding::Fp8(None), Some(TensorScale::Factor)),
        ("compressed", Encoding::Nvfp4Planar, Some(TensorScale::Divisor)),
        ("compressed", Encoding::Fp8(Some(Tiles::MXFP8)), None),
        // Gemma's router has the scales of the experts' last matrices.
        ("gemma4.gguf", Encoding::Nvfp4, None),
        ("mlx", Encoding::Nvfp4Planar, Some(TensorScale::Largest)),
    ] {
        assert!(
            has(name, &|it| (it.encoding, it.scale) == (encoding, scale)),
            "{name}, {encoding}"
        );
    }
    assert!(has("fp8-blocks", &|it| matches!(it.encoding, Encoding::Fp8(Some(it)) if it.lead > 0)));
    for name in ["fp8-table", "fp8-table.gguf"] {
        assert!(
            has(name, &|it| it.columns == 16 && matches!(it.encoding, Encoding::Fp8(_))),
            "{name}"
        );
    }
}

/// A copy of a folder's header, with one more number.
fn with_tensor(folder: &Path, name: &str) -> TempDir {
    let (copy, bytes) = (tempdir().unwrap(), fs::read(folder.join("model.safetensors")).unwrap());
    fs::copy(folder.join("config.json"), copy.path().join("config.json")).unwrap();
    let header: Value =
        serde_json::Deserializer::from_slice(&bytes[8..]).into_iter().next().unwrap().unwrap();
    let entries = header.as_object().unwrap().iter().filter(|entry| entry.0 != "__metadata__");
    let add = |file: Safetensors, (name, entry): (&String, &Value)| {
        let [shape, ends]: [Vec<u64>; 2] = ["shape", "data_offsets"]
            .map(|key| serde_json::from_value(entry[key].clone()).unwrap());
        file.tensor(name, entry["dtype"].as_str().unwrap(), &shape, ends[1] - ends[0])
    };
    let file = entries.fold(Safetensors::default(), add).tensor(name, "F32", &[1], 4);
    file.write(&copy.path().join("model.safetensors"));
    copy
}

#[test]
fn a_scale_that_is_not_read_is_refused_unless_it_is_for_activations() {
    const MODULE: &str = "model.layers.0.self_attn.q_proj";
    let folder = fixture("fp8-blocks");
    assert!(Catalog::open(&folder).unwrap().contains(&format!("{MODULE}.weight_scale_inv")));
    for end in ["weight_scale", "weight_scale_2", "weight_zero_point", "pre_quant_scale", "scale"] {
        let name = format!("{MODULE}.{end}");
        assert_refused(with_tensor(&folder, &name).path(), &[&name, "not supported"]);
    }
    let of_floats = "model.layers.0.mlp.gate.weight_scale";
    assert_refused(with_tensor(&folder, of_floats).path(), &[of_floats, "not supported"]);
    let of_draft_head = "mtp.fc.weight_scale";
    let drafts = with_tensor(&crate::fixture("qwen35/hf-drafts"), of_draft_head);
    assert_refused(drafts.path(), &[of_draft_head, "not supported"]);
    for end in ["input_scale", "input_global_scale", "activation_scale", "k_scale"] {
        load(with_tensor(&folder, &format!("{MODULE}.{end}")).path()).unwrap();
    }
}
