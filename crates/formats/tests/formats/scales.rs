//! Which bytes each matrix gets of the scales that lie beside its weights.

use std::fs;

use serde_json::{Value, json};
use spillway_formats::{Catalog, Encoding, Float, Matrix, TensorScale, TileScale, Tiles};
use tempfile::tempdir;

use crate::assert_error;
use crate::writers::Safetensors;

const F32: TileScale = TileScale::Float(Float::F32);
const WHOLE: u8 = Tiles::WHOLE;
/// Three experts, whose gates and ups have 192 rows each.
const STACK: [usize; 3] = [3, 384, 320];
const FP8: (&str, &str, &[u64]) = ("m", "F8_E4M3", &[3, 384, 320]);
const FP4: (&str, &str, &[u64]) = ("m", "U8", &[3, 384, 160]);
const FP4_SCALES: (&str, &str, &[u64]) = ("m_weight_scale", "F8_E4M3", &[3, 384, 20]);

fn catalog(block: Value, tensors: &[(&str, &str, &[u64])]) -> Catalog {
    let folder = tempdir().unwrap();
    let config =
        json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": block}});
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let add = |file: Safetensors, &(name, kind, shape): &(&str, &str, &[u64])| {
        let bytes = [("F32", 4), ("BF16", 2)].iter().find(|it| it.0 == kind).map_or(1, |it| it.1);
        file.tensor(name, kind, shape, bytes * shape.iter().product::<u64>())
    };
    let file = tensors.iter().fold(Safetensors::default(), add);
    file.write(&folder.path().join("model.safetensors"));
    Catalog::open(folder.path()).unwrap()
}

/// Where each matrix's part of a `plane` starts in its tensor.
fn starts(matrices: &[Matrix], plane: usize) -> Vec<u64> {
    matrices.iter().map(|it| it.planes[plane].offset - matrices[0].planes[plane].offset).collect()
}

#[test]
fn fp8_tiles_follow_from_the_shape_of_their_scales() {
    let whole = Tiles::new(WHOLE, WHOLE, F32);
    let cases: [(_, _, &[u64], _, _); 8] = [
        (json!([128, 128]), "F32", &[3, 3, 3], Tiles::new(7, 7, F32), [0, 12, 36, 48, 72, 84]),
        (json!([256, 512]), "F32", &[3, 2, 1], Tiles::new(8, WHOLE, F32), [0, 0, 8, 8, 16, 16]),
        (json!(null), "F32", &[3, 2, 1], whole, [0, 4, 8, 12, 16, 20]),
        (json!(null), "F32", &[3], whole, [0, 0, 4, 4, 8, 8]),
        (json!([128, 128]), "F32", &[], whole, [0; 6]),
        (json!(null), "F32", &[3, 6, 1, 5, 1], Tiles::new(6, 6, F32), [0, 60, 120, 180, 240, 300]),
        (
            json!(null),
            "F32",
            &[3, 384],
            Tiles::new(0, WHOLE, F32),
            [0, 1, 2, 3, 4, 5].map(|it| it * 768),
        ),
        (
            json!(null),
            "F8_E8M0",
            &[3, 384, 10],
            Tiles::MXFP8,
            [0, 1, 2, 3, 4, 5].map(|it| it * 1920),
        ),
    ];
    for (block, kind, shape, tiles, expected) in cases {
        let catalog = catalog(block, &[FP8, ("m_scale_inv", kind, shape)]);
        let matrices = catalog.stack("m", STACK, 2).unwrap();
        let encodings = [0, 192].map(|row| Encoding::Fp8(Some(tiles.starting_at(row))));
        assert_eq!([matrices[4].encoding, matrices[5].encoding], encodings, "{shape:?}");
        assert_eq!(starts(&matrices, 1), expected, "{shape:?}");
        assert_eq!(Vec::from_iter(catalog.parts_of("m")), ["m_scale_inv", "m"]);
    }
}

#[test]
fn nvfp4_has_a_scale_for_all_experts_for_each_or_for_each_half() {
    let cases: [(&str, &[u64], _, _); 3] = [
        ("m_weight_scale_2", &[], TensorScale::Factor, [0; 6]),
        ("m_weight_global_scale", &[3], TensorScale::Divisor, [0, 0, 4, 4, 8, 8]),
        ("m_weight_scale_2", &[3, 2], TensorScale::Factor, [0, 4, 8, 12, 16, 20]),
    ];
    for (name, shape, scale, expected) in cases {
        let catalog = catalog(json!(null), &[FP4, FP4_SCALES, (name, "F32", shape)]);
        let matrices = catalog.stack("m", STACK, 2).unwrap();
        assert_eq!((matrices[5].encoding, matrices[5].scale), (Encoding::Nvfp4Planar, Some(scale)));
        assert_eq!(starts(&matrices, 2), expected, "{shape:?}");
    }
}

#[test]
fn scales_that_are_missing_or_do_not_fit_are_named() {
    let refused = |block, tensors: &[_], cause| {
        assert_error(catalog(block, tensors).stack("m", STACK, 2), &[cause]);
    };
    refused(json!(null), &[FP8], "FP8 without a scale");
    refused(json!(null), &[("m", "F8_E5M2", FP8.2)], "F8_E5M2");
    refused(json!([96, 96]), &[FP8, ("m_scale", "F32", &[3, 4, 4])], "blocks of 96 x 96");
    refused(json!(null), &[FP8, ("m_scale", "F32", &[3, 384, 20])], "blocks of 1 x 16");
    // Without a configuration, the first could be blocks of 128 columns or of 107.
    for shape in [&[3, 3, 3][..], &[2], &[384, 1], &[3, 0, 1], &[0], &[3, 1, 2, 2]] {
        refused(json!(null), &[FP8, ("m_scale", "F32", shape)], "`m_scale`, of shape");
    }
    refused(json!(null), &[FP8, ("m_scale", "F8_E4M3", &[3])], "`m_scale`, of shape");
    refused(json!(null), &[FP4, FP4_SCALES], "no tensor `m_scale_2`");
    for global in
        [("m_scale_2", "BF16", &[3][..]), ("m_scale_2", "F32", &[2, 3]), ("m_scale_2", "F32", &[0])]
    {
        refused(json!(null), &[FP4, FP4_SCALES, global], "`m_scale_2`, of shape");
    }
}
