//! GLM-4.7-Flash in the layouts that published GGUFs have.

use spillway_ops::State;

use crate::conversions::assert_rewritten_matches;
use crate::ggufs::{floats, parts};
use crate::lists::{gguf_header, write_gguf};
use crate::writers::Gguf;
use crate::{assert_refused, fixture, load};

const GGUF: &str = "glm4/f16.gguf";
const UNSPLIT: [&str; 2] = ["blk.0.attn_kv_b.weight", "model.layers.0.self_attn.kv_b_proj.weight"];

/// The keys that Ollama's first conversions have. The lengths are those of a head.
fn ollamas_header() -> Gguf {
    let counts = [
        ("attention.head_count", 2),
        ("attention.head_count_kv", 2),
        ("attention.key_length", 48),
        ("attention.kv_lora_rank", 64),
        ("attention.q_lora_rank", 32),
        ("attention.value_length", 16),
        ("block_count", 3),
        ("context_length", 2048),
        ("embedding_length", 64),
        ("expert_count", 3),
        ("expert_feed_forward_length", 32),
        ("expert_gating_func", 2),
        ("expert_shared_count", 1),
        ("expert_used_count", 2),
        ("feed_forward_length", 32),
        ("leading_dense_block_count", 1),
        ("rope.dimension_count", 16),
        ("rope.freq_base", 2000),
    ];
    gguf_header("glm4moelite", &counts).flag("glm4moelite.expert_weights_norm", true).key(
        "glm4moelite.expert_weights_scale",
        6,
        &1.5_f32.to_le_bytes(),
    )
}

#[test]
fn the_ggufs_of_llama_cpp_and_ollama_give_the_same_logits_in_every_layout() {
    let (header, mut tensors) = parts(GGUF);
    let absorbed = ollamas_header()
        .integer("glm4moelite.attention.key_length_mla", 80)
        .integer("glm4moelite.attention.value_length_mla", 64);
    // llama.cpp's converter names the router's score only if the configuration does.
    for header in [header.without("deepseek2.expert_gating_func"), absorbed] {
        assert_rewritten_matches("glm4", write_gguf(header, &tensors).path(), UNSPLIT);
    }
    tensors.retain(|it| !it.name.contains("attn_k_b") && !it.name.contains("attn_v_b"));
    let unsplit = |layer| floats(&format!("blk.{layer}.attn_kv_b.weight"), vec![64, 96]);
    tensors.extend((0..3).map(unsplit));
    assert_rewritten_matches("glm4", write_gguf(ollamas_header(), &tensors).path(), UNSPLIT);
}

#[test]
fn only_the_latent_is_kept() {
    for form in [GGUF, "glm4/hf", "glm4/mlx"] {
        let latents = State::Latents { width: 64 + 16, group_positions: 1 };
        assert_eq!(load(&fixture(form)).unwrap().manifest().states, [latents; 3]);
    }
}

/// llama.cpp gives DeepSeek V2 and V3 the same architecture.
#[test]
fn other_models_under_its_name_are_refused() {
    let (header, mut tensors) = parts(GGUF);
    let integer = |key: &str, value| header.clone().without(key).integer(key, value);
    for (header, cause) in [
        (header.clone().string("deepseek2.rope.scaling.type", "yarn"), "RoPE scaling"),
        (integer("deepseek2.expert_gating_func", 1), "another score"),
        (integer("deepseek2.attention.kv_lora_rank", 1024), "from 32 to 512"),
        (integer("deepseek2.leading_dense_block_count", 3), "from 0 to 2"),
        (header.clone().without("deepseek2.attention.q_lora_rank"), "q_lora_rank"),
    ] {
        assert_refused(write_gguf(header, &tensors).path(), &["model.gguf", cause]);
    }
    tensors.retain(|tensor| !tensor.name.contains("exp_probs_b"));
    assert_refused(write_gguf(header, &tensors).path(), &["exp_probs_b"]);
}
