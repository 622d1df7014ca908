//! Every tensor of the published models is used, or belongs to a vision tower.

use std::path::Path;

use spillway_formats::Matrix;
use spillway_models::Model;
use spillway_ops::{State, Transform};

use crate::lists::{FLASH_NEXT, GEMMA4, QWEN35, Tensor, gguf_header, write_gguf};
use crate::writers::Gguf;
use crate::{load, read_json};

fn header(draft_layers: u32) -> Gguf {
    let counts = [
        ("block_count", 40 + draft_layers),
        ("nextn_predict_layers", draft_layers),
        ("context_length", 262_144),
        ("embedding_length", 2048),
        ("attention.head_count", 16),
        ("attention.head_count_kv", 2),
        ("attention.key_length", 256),
        ("rope.dimension_count", 64),
        ("expert_count", 256),
        ("expert_used_count", 8),
        ("expert_feed_forward_length", 512),
        ("expert_shared_feed_forward_length", 512),
        ("ssm.conv_kernel", 4),
        ("ssm.state_size", 128),
        ("ssm.group_count", 16),
        ("ssm.time_step_rank", 32),
        ("ssm.inner_size", 4096),
    ];
    gguf_header("qwen35moe", &counts)
}

/// The model must use every byte of its tensors once.
fn assert_loads_all(path: &Path, tensors: &[Tensor], offset_norms: usize) -> Model {
    let model = load(path).unwrap();
    let manifest = model.manifest();
    assert_eq!(model.maximum_context(), 262_144);
    let experts = manifest.mixtures.iter().flat_map(|mixture| &mixture.experts);
    let matrices = experts.flat_map(|expert| [expert.gate, expert.up, expert.down]);
    let vectors = manifest.vectors.iter().flat_map(|vector| vector.sources.iter().copied());
    let mut tables = model.ngrams().map_or(Vec::new(), |ngrams| ngrams.shards.clone());
    tables
        .extend(Some(model.embedding()).filter(|embedding| !manifest.matrices.contains(embedding)));
    let all = matrices.chain(vectors).chain(manifest.matrices.clone()).chain(tables);
    let mut extents: Vec<_> = all.flat_map(|matrix: Matrix| matrix.planes).collect();
    extents.retain(|extent| extent.bytes > 0);
    extents.sort_by_key(|extent| (extent.file.0, extent.offset));
    assert!(extents.is_sorted_by(|a, b| a.file != b.file || a.offset + a.bytes as u64 <= b.offset));

    // The host reads these constants itself, and loading fails without them.
    let is_constant = |tensor: &Tensor| tensor.kind == "I64" || tensor.name == "rope_freqs.weight";
    let towers = ["visual.", "vision_tower.", "embed_vision."];
    let is_tower = |name: &str| {
        towers.iter().any(|start| name.trim_start_matches("model.").starts_with(start))
    };
    let decoder = tensors.iter().filter(|tensor| !is_constant(tensor) && !is_tower(&tensor.name));
    let used_bytes: u64 = extents.iter().map(|extent| extent.bytes as u64).sum();
    assert_eq!(used_bytes, decoder.map(|tensor| tensor.bytes).sum::<u64>());
    let offset = manifest.vectors.iter().filter(|vector| vector.transform == Transform::PlusOne);
    assert_eq!(offset.count(), offset_norms);
    model
}

fn expert_bytes(model: &Model) -> usize {
    model.manifest().mixtures[29].experts[127].parts().iter().map(|part| part.bytes).sum()
}

#[test]
#[ignore = "needs the published files in ../shared"]
fn gemma_loads_in_every_form() {
    let counts = [
        ("block_count", 30),
        ("context_length", 262_144),
        ("embedding_length", 2816),
        ("feed_forward_length", 2112),
        ("attention.head_count", 16),
        ("attention.sliding_window", 1024),
        ("rope.freq_base", 1_000_000),
        ("expert_count", 128),
        ("expert_used_count", 8),
        ("expert_feed_forward_length", 704),
    ];
    for (form, config) in [
        ("hf-bf16", "config.hf.json"),
        ("mlx-4bit", "config.mlx-4bit.json"),
        ("gguf-UD-Q4_K_M", ""),
    ] {
        let tensors = GEMMA4.listed(form);
        let folder = match config {
            "" => write_gguf(gguf_header("gemma4", &counts), &tensors),
            _ => GEMMA4.write_folder(&tensors, config),
        };
        let model = assert_loads_all(folder.path(), &tensors, 0);
        let states = &model.manifest().states;
        assert_eq!(
            (model.layers(), states.iter().filter(|state| state.is_recurrent()).count()),
            (30, 25)
        );
        assert_eq!(states[29], State::KeyValues { heads: 2, head_width: 512 });
        assert!(form != "mlx-4bit" || expert_bytes(&model) == 3_345_408);
    }
}

#[test]
#[ignore = "needs the published files in ../shared"]
fn flash_next_loads_in_every_form() {
    let counts = [
        ("block_count", 48),
        ("context_length", 262_144),
        ("embedding_length", 2560),
        ("embedding_length_per_layer_input", 160),
        ("attention.head_count", 24),
        ("attention.head_count_kv", 2),
        ("attention.key_length", 256),
        ("attention.compress_ratios", 4),
        ("attention.indexer.head_count", 4),
        ("attention.indexer.key_length", 128),
        ("attention.indexer.top_k", 2048),
        ("rope.dimension_count", 64),
        ("expert_count", 512),
        ("expert_used_count", 10),
        ("expert_feed_forward_length", 640),
        ("expert_shared_feed_forward_length", 640),
        ("hyper_connection.count", 4),
        ("hyper_connection.low_rank", 320),
        ("ple.ngram_size", 3),
        ("ple.heads_per_ngram", 8),
        ("ple.conv_kernel", 4),
        ("ple.eos_token_id", 248_044),
        ("ssm.conv_kernel", 4),
        ("ssm.state_size", 128),
        ("ssm.group_count", 16),
        ("ssm.time_step_rank", 48),
        ("ssm.inner_size", 6144),
    ];
    let header =
        gguf_header("qwen4exp", &counts).array("qwen4exp.ple.layers", 4, 1, &1_u32.to_le_bytes());
    // Two norms in each layer and four in each attention, the draft head's included; then the others.
    let forms = [
        ("hf-bf16", "config.hf.json", 2 * 49 + 4 * 13 + 7),
        // Its norms are holes, and zeros are taken as offsets.
        ("mlx-4bit", "config.mlx-4bit.json", 2 * 48 + 4 * 12 + 4),
        ("gguf-UD-Q4_K_XL", "", 0),
        ("gguf-UD-IQ4_XS", "", 0),
    ];
    for (form, config, offset_norms) in forms {
        let tensors = FLASH_NEXT.listed(form);
        let folder = match config {
            "" => write_gguf(header.clone(), &tensors),
            _ => FLASH_NEXT.write_folder(&tensors, config),
        };
        let model = assert_loads_all(folder.path(), &tensors, offset_norms);
        assert_eq!((model.layers(), model.has_drafts()), (48, form == "hf-bf16"));
        assert!(form != "mlx-4bit" || expert_bytes(&model) == 2_764_800);
        // The files are holes, so their constants are zeros or missing.
        let error = model.read_constants(|_, _| Ok::<_, String>(())).unwrap_err();
        assert!(error.to_string().contains("n-gram constants"), "{error}");
    }
}

#[test]
#[ignore = "needs the published files in ../shared"]
fn flash_next_loads_as_mlx_vlm_and_mlx_lm_name_its_tensors() {
    let load_all = |tensors: &[Tensor]| {
        let folder = FLASH_NEXT.write_folder(tensors, "config.mlx-4bit.json");
        assert_loads_all(folder.path(), tensors, 2 * 48 + 4 * 12 + 4)
    };
    let mut tensors = FLASH_NEXT.listed("mlx-4bit");
    tensors.iter_mut().for_each(|tensor| tensor.name = tensor.name.replace("shard_", "shards."));
    assert_eq!(load_all(&tensors).ngrams().unwrap().shards.len(), 128);

    // A piece for each of the 16 heads, no constants, and four more rows in each `down`.
    tensors.retain(|Tensor { name, kind, .. }| {
        let piece = name.split('.').rev().nth(1).and_then(|number| number.parse::<usize>().ok());
        kind != "I64" && !name.contains("inject") && piece.is_none_or(|piece| piece < 16)
    });
    for tensor in &mut tensors {
        tensor.name = tensor.name.replace("language_model.", "").replace("shards.", "");
        if tensor.name.contains("connection.input_mix_weight_down") {
            (tensor.sizes[0], tensor.bytes) = (324, tensor.bytes / 320 * 324);
        }
    }
    load_all(&tensors).read_constants(|_, _| Ok::<_, String>(())).unwrap();
}

#[test]
#[ignore = "needs the published files in ../shared"]
fn the_hugging_face_checkpoint_loads() {
    let tensors = QWEN35.listed("hf-bf16");
    assert_loads_all(
        QWEN35.write_folder(&tensors, "config.hf.json").path(),
        &tensors,
        2 * 41 + 2 * 11 + 4,
    );
}

/// The BF16 tensors as ModelOpt stores them, if `algorithm` names one for their module.
fn as_modelopt_writes(tensor: Tensor, algorithm: impl Fn(&str) -> Option<String>) -> Vec<Tensor> {
    let new = |name: String, kind: &str, sizes: &[u64]| {
        let bytes = sizes.iter().product::<u64>() * if kind == "F32" { 4 } else { 1 };
        Tensor { name, kind: kind.into(), sizes: sizes.into(), bytes }
    };
    let fp4 = |module: &str, rows: u64, columns: u64| {
        [
            new(format!("{module}.weight"), "U8", &[rows, columns / 2]),
            new(format!("{module}.weight_scale"), "F8_E4M3", &[rows, columns / 16]),
            new(format!("{module}.weight_scale_2"), "F32", &[]),
        ]
    };
    let (module, last) = tensor.name.rsplit_once('.').unwrap();
    match (algorithm(module).as_deref(), &tensor.sizes[..]) {
        (None, _) => vec![tensor],
        (Some("FP8"), sizes) => {
            vec![
                new(tensor.name.clone(), "F8_E4M3", sizes),
                new(format!("{module}.weight_scale"), "F32", &[]),
            ]
        }
        (_, &[count, rows, columns]) => {
            let parts = Vec::from_iter(last.trim_end_matches("_proj").split('_'));
            let names = (0..count)
                .flat_map(|it| parts.iter().map(move |part| format!("{module}.{it}.{part}_proj")));
            names.flat_map(|name| fp4(&name, rows / parts.len() as u64, columns)).collect()
        }
        (_, sizes) => fp4(module, sizes[0], sizes[1]).into(),
    }
}

#[test]
#[ignore = "needs the published files in ../shared"]
fn nvidias_mix_of_nvfp4_and_fp8_loads() {
    const CONFIG: &str = "config.nvidia-nvfp4.json";
    let layers = &read_json(&QWEN35.path(CONFIG))["quantization_config"]["quantized_layers"];
    let algorithm = |module: &str| layers[module]["quant_algo"].as_str().map(String::from);
    let plain = QWEN35.listed("hf-bf16").into_iter();
    let tensors = Vec::from_iter(plain.flat_map(|tensor| as_modelopt_writes(tensor, algorithm)));
    let folder = QWEN35.write_folder(&tensors, CONFIG);
    let model = assert_loads_all(folder.path(), &tensors, 2 * 41 + 2 * 11 + 4);
    assert_eq!(expert_bytes(&model), 1_769_472 + 3 * 4);
}

#[test]
#[ignore = "needs the published files in ../shared"]
fn the_mlx_conversion_loads() {
    let tensors = QWEN35.listed("mlx-4bit");
    let model =
        assert_loads_all(QWEN35.write_folder(&tensors, "config.mlx-4bit.json").path(), &tensors, 0);
    assert_eq!(
        (model.layers(), model.vocabulary_size(), expert_bytes(&model)),
        (40, 248_320, 1_769_472)
    );
}

#[test]
#[ignore = "needs the published files in ../shared"]
fn the_ggufs_load_with_and_without_a_draft_layer() {
    for (form, draft_layers) in
        [("gguf-UD-Q4_K_M", 0), ("gguf-MTP-UD-Q4_K_M", 1), ("gguf-UD-IQ4_XS", 0)]
    {
        let tensors = QWEN35.listed(form);
        assert_loads_all(write_gguf(header(draft_layers), &tensors).path(), &tensors, 0);
    }
}

#[test]
#[ignore = "needs the published files in ../shared"]
fn qwen_loads_as_ollama_names_its_tensors() {
    let mut tensors = QWEN35.listed("gguf-MTP-UD-Q4_K_M");
    for (usual, ollamas) in [
        ("ssm_dt.bias", "ssm_dt"),
        ("blk.40.nextn.enorm", "mtp.pre_fc_norm_embedding"),
        ("blk.40.nextn.hnorm", "mtp.pre_fc_norm_hidden"),
        ("blk.40.nextn.eh_proj", "mtp.fc"),
        ("blk.40.nextn.shared_head_norm", "mtp.norm"),
        ("blk.40.", "mtp.layers.0."),
    ] {
        tensors.iter_mut().for_each(|tensor| tensor.name = tensor.name.replace(usual, ollamas));
    }
    let (key, heads) = ("qwen35moe.attention.head_count_kv", [0, 0, 0, 2].repeat(10));
    let folder = write_gguf(header(0).without(key).array(key, 0, 40, &heads), &tensors);
    // The norms are holes, and zeros are taken as offsets.
    assert!(assert_loads_all(folder.path(), &tensors, 7).has_drafts());
}
