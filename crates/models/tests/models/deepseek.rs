//! What only the DeepSeeks have: tables of experts, layers that share rows, and classes of tokens.

use std::fs;

use serde_json::json;
use spillway_formats::Catalog;
use spillway_models::Model;
use spillway_store::Files;
use spillway_tokenizer::Tokenizer;

use crate::ggufs::parts;
use crate::lists::write_gguf;
use crate::refusals::Copied;
use crate::{assert_refused, load};

#[test]
fn a_table_that_names_a_missing_expert_or_one_twice_is_refused() {
    let copied = Copied::new("deepseek4");
    let (folder, file) = (copied.folder.path(), copied.folder.path().join("model.safetensors"));
    let table =
        Catalog::open(folder).unwrap().integer_table("layers.1.ffn.gate.tid2eid", &[300, 2]);
    let (start, sound) = (table.unwrap().extent.offset as usize + 7 * 16, fs::read(&file).unwrap());
    for picks in [[3, 3], [0, 6], [-1, 0], [1 << 16, 1_i64]] {
        let mut bytes = sound.clone();
        bytes[start..][..16].copy_from_slice(picks.map(i64::to_le_bytes).as_flattened());
        fs::write(&file, bytes).unwrap();
        let files = Files::open(std::slice::from_ref(&file)).unwrap();
        let read = load(folder).unwrap().read_constants(|extent, bytes| files.read(extent, bytes));
        let message = read.unwrap_err().to_string();
        assert!(message.contains("token 7 in layer 1"), "{message}");
    }
}

#[test]
fn a_tokenizer_with_other_classes_than_the_settings_count_is_refused() {
    let copied = Copied::new("deepseek41");
    let catalog = Catalog::open(copied.with("engram_compressed_vocab_size", &json!(256))).unwrap();
    let tokenizer = Tokenizer::new(&catalog).unwrap();
    let read = Model::new(&catalog).unwrap().read_vocabulary(|token| tokenizer.bytes(token));
    let message = read.unwrap_err().to_string();
    assert!(message.contains("257 classes") && message.contains("is 256"), "{message}");
}

#[test]
fn layers_that_would_use_what_no_layer_made_are_refused() {
    let model = Copied::new("deepseek41");
    for (key, value, cause) in [
        ("kv_source_layer_ids", json!([2]), "the first of each run"),
        ("kv_source_layer_ids", json!([1]), "the first of each run"),
        ("kv_source_layer_ids", json!([0, 1, 2]), "the first of each run"),
        ("kv_source_layer_ids", json!([2, 1]), "ascending"),
        ("index_source_layer_ids", json!([1, 3]), "every source of keys"),
        ("index_source_layer_ids", json!([1, 2, 3, 5]), "layers under 5"),
        ("candidate_source_layer_id", json!(4), "a layer that picks"),
        ("candidate_source_layer_id", json!(1), "the ratio of all later"),
        ("candidate_topk_blocks", json!(1), "2 to 2048"),
        ("compress_ratios", json!([0, 4, 1, 1, 1]), "one of [1, 2]"),
        ("compress_ratios", json!([0, 2, 1, 1]), "each of 5 layers"),
        ("engram_layer_ids", json!([1, 1]), "ascending"),
        ("engram_pad_token_id", json!(300), "0 to 299"),
        ("gate_temp", json!(2), "temperature"),
        ("num_hash_layers", json!(1), "hash routing"),
    ] {
        assert_refused(model.with(key, &value), &["config.json", key, cause]);
    }
}

#[test]
fn a_gguf_may_name_a_draft_layer_that_it_neither_has_nor_counts() {
    let (header, tensors) = parts("deepseek41/mxfp4.gguf");
    let file = write_gguf(header.integer("deepseek41.nextn_predict_layers", 1), &tensors);
    assert_eq!(load(file.path()).unwrap().layers(), 5);
}
