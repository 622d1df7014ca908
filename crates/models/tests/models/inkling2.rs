//! What only Inkling has: a loop, a padded head, and a constant among the scales of its experts.

use std::fs;

use serde_json::json;
use spillway_formats::{Catalog, Encoding, TensorScale, TileScale, Tiles};
use spillway_store::Files;

use crate::refusals::Copied;
use crate::{assert_refused, fixture, load};

#[test]
fn the_rounds_of_a_loop_share_their_weights_and_not_their_state() {
    for form in ["inkling2/hf", "inkling2/f16.gguf"] {
        let model = load(&fixture(form)).unwrap();
        let manifest = model.manifest();
        assert!(manifest.order().eq([0, 1, 2, 3, 4, 5, 2, 3, 4, 5, 2, 3, 4, 5, 6]));
        // Keys and values, and four convolutions.
        assert_eq!((manifest.mixtures.len(), manifest.states.len()), (7, 5 * model.layers()));
        assert_eq!((model.embedding().rows, model.vocabulary_size()), (304, 300));
    }
}

#[test]
fn a_loop_that_is_not_whole_blocks_or_is_too_long_is_refused() {
    let model = Copied::new("inkling2");
    for (key, value, limit) in [
        ("core_start", 0, "from 1 to 7"),
        ("core_start", 3, "a multiple of 2"),
        ("core_end", 2, "from 3 to 7"),
        ("core_end", 8, "from 3 to 7"),
        ("num_passes", 0, "from 1 to 63"),
        ("num_passes", 1 << 30, "from 1 to 63"),
    ] {
        let mut looped = model.config["text_config"]["loop_config"].clone();
        looped[key] = json!(value);
        assert_refused(model.with("loop_config", &looped), &[key, limit]);
    }
}

#[test]
fn experts_are_read_as_published_and_another_denominator_is_refused() {
    const STACK: &str = "model.llm.layers.3.mlp.experts.w2_weight";
    let copied = Copied::new("inkling2");
    let (folder, model) = (copied.folder.path(), load(copied.folder.path()).unwrap());
    let downs = [3, 4].map(|layer| model.manifest().mixtures[layer].experts[1].down);
    // A row is one block of MXFP8 here.
    let by_row = Tiles::new(0, Tiles::WHOLE, TileScale::Exponent);
    let published =
        [(Encoding::Nvfp4Planar, Some(TensorScale::Largest)), (Encoding::Fp8(Some(by_row)), None)];
    assert_eq!(downs.map(|down| (down.encoding, down.scale)), published);

    let place = Catalog::open(folder).unwrap().denominator(STACK).unwrap().1;
    let file = folder.join("model.safetensors");
    let mut bytes = fs::read(&file).unwrap();
    bytes[place.offset as usize..][..4].copy_from_slice(&1536_f32.to_le_bytes());
    fs::write(&file, bytes).unwrap();
    let files = Files::open(&[file]).unwrap();
    let error = model.read_constants(|extent, bytes| files.read(extent, bytes)).unwrap_err();
    assert!(error.to_string().contains(&format!("`{STACK}_outer_scale_denominator` is not 2688")));
}
