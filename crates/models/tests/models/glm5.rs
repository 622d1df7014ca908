//! GLM-5.3-Flash as Unsloth converts it, and the variants that are not implemented.

use serde_json::json;

use crate::assert_refused;
use crate::conversions::assert_rewritten_matches;
use crate::ggufs::{floats, parts};
use crate::lists::{gguf_header, write_gguf};
use crate::refusals::Copied;

const GGUF: &str = "glm5/f16.gguf";

/// Those files have an architecture of their own, and the draft head as a last layer.
#[test]
fn unsloths_ggufs_give_the_same_logits() {
    let counts = [
        ("attention.head_count", 2),
        ("attention.indexer.head_count", 8),
        ("attention.indexer.key_length", 16),
        ("attention.indexer.kpool", 4),
        ("attention.indexer.top_k", 16),
        ("attention.key_length", 32),
        ("attention.key_length_mla", 32),
        ("attention.kv_lora_rank", 32),
        ("attention.q_lora_rank", 32),
        ("attention.value_length", 32),
        ("attention.value_length_mla", 32),
        ("block_count", 4),
        ("context_length", 2048),
        ("embedding_length", 64),
        ("expert_count", 4),
        ("expert_feed_forward_length", 32),
        ("expert_gating_func", 2),
        ("expert_group_count", 1),
        ("expert_group_used_count", 1),
        ("expert_shared_count", 1),
        ("expert_shared_feed_forward_length", 32),
        ("expert_used_count", 2),
        ("feed_forward_length", 64),
        ("hyper_connection.count", 4),
        ("hyper_connection.sinkhorn_iterations", 3),
        ("kda.head_dim", 32),
        ("leading_dense_block_count", 1),
        ("nextn_predict_layers", 1),
        ("rope.dimension_count", 0),
        ("ssm.conv_kernel", 4),
        ("vocab_size", 304),
    ];
    let mut header = gguf_header("glm5next", &counts).flag("glm5next.expert_weights_norm", true);
    for (key, value) in [
        ("attention.layer_norm_epsilon", 1e-6_f32),
        ("attention.layer_norm_rms_epsilon", 1e-5),
        ("expert_weights_scale", 1.5),
        ("hyper_connection.epsilon", 0.01),
        ("kda.gate_lower_bound", -4.0),
    ] {
        header = header.key(&format!("glm5next.{key}"), 6, &value.to_le_bytes());
    }
    let heads = [0, 1, 0, 1].map(i32::to_le_bytes);
    header = header.array("glm5next.attention.head_count_kv", 5, 4, heads.as_flattened());
    for key in ["glm5next.swiglu_clamp_exp", "glm5next.swiglu_clamp_shexp"] {
        header = header.array(key, 6, 4, &1.25_f32.to_le_bytes().repeat(4));
    }
    let (_, mut tensors) = parts(GGUF);
    tensors.push(floats("blk.3.nextn.enorm.weight", vec![64]));
    let any_norm = ["blk.3.nextn.enorm.weight", "model.language_model.norm.weight"];
    assert_rewritten_matches("glm5", write_gguf(header, &tensors).path(), any_norm);
}

#[test]
fn variants_that_are_not_implemented_are_refused() {
    let model = Copied::new("glm5");
    let without_floor = json!({"num_heads": 2, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": null});
    for (key, value, cause) in [
        ("indexer_types", json!(["full", "shared", "full"]), "share an indexer"),
        ("index_kpool_always_select_tail", json!(false), "latest tokens"),
        ("index_kpool", json!(3), "power of two"),
        ("qk_rope_head_dim", json!(16), "rotation"),
        ("hc_mult", json!(2), "4 streams"),
        ("linear_attn_config", without_floor, "gate_lower_bound"),
    ] {
        assert_refused(model.with(key, &value), &["config.json", key, cause]);
    }

    let (header, tensors) = parts(GGUF);
    let list = |key: &str, kind, bytes: &[u8]| {
        let key = &format!("glm5-next.{key}");
        header.clone().without(key).array(key, kind, 3, bytes)
    };
    let uneven = [1.25, 1.25, 7.0].map(f32::to_le_bytes);
    for (header, cause) in [
        (list("attention.indexer.types", 7, &[1, 0, 1]), "share an indexer"),
        (list("swiglu_clamp_exp", 6, uneven.as_flattened()), "for every layer"),
        (list("swiglu_clamp_shexp", 6, &uneven[2].repeat(3)), "as for the routed experts"),
        (header.clone().without("glm5-next.kda.gate_lower_bound"), "gate_lower_bound"),
        (header.clone().without("glm5-next.attention.head_count_kv"), "head_count_kv"),
    ] {
        assert_refused(write_gguf(header, &tensors).path(), &["model.gguf", cause]);
    }
}
