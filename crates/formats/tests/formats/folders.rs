use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use spillway_formats::{Catalog, Encoding, Float, Source};
use tempfile::{TempDir, tempdir};

use crate::writers::{Safetensors, write_safetensors, write_sparse};
use crate::{assert_error, assert_refused};

const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
const INDEX: &str = "model.safetensors.index.json";

fn configured(config: Value) -> TempDir {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

fn write_index(folder: &Path, shards: [&str; 2]) {
    let index = json!({"metadata": {}, "weight_map": {"a": shards[0], "b": shards[1]}});
    fs::write(folder.join(INDEX), index.to_string()).unwrap();
}

/// One MLX matrix of 2 rows, with `words` of quants and `groups` of scales a row, in two shards.
fn mlx_folder(words: u64, groups: u64) -> TempDir {
    let folder = configured(json!({"quantization": {"bits": 4, "group_size": 64}}));
    let quants = Safetensors::default().tensor("m.weight", "U32", &[2, words], 8 * words);
    let scales = Safetensors::default().tensor("m.scales", "BF16", &[2, groups], 4 * groups);
    quants.write(&folder.path().join(SHARDS[0]));
    scales
        .tensor("m.biases", "BF16", &[2, groups], 4 * groups)
        .write(&folder.path().join(SHARDS[1]));
    write_index(folder.path(), SHARDS);
    folder
}

#[test]
fn an_mlx_matrix_has_its_own_bits_and_group_and_may_span_shards() {
    for (bits, group) in [(4, 32), (4, 128), (8, 64)] {
        let folder = mlx_folder(u64::from(bits) * 8, 256 / u64::from(group));
        let catalog = Catalog::open(folder.path()).unwrap();
        assert!(matches!(catalog.source(), Source::Folder(folder) if folder.mlx));
        let matrix = catalog.matrix("m.weight", &[2, 256]).unwrap();
        assert_eq!(matrix.encoding, Encoding::Affine { bits, group, float: Float::Bf16 });
        assert_eq!(
            matrix.planes.map(|plane| (plane.file.0, plane.offset % 2)),
            [(0, 1), (1, 1), (1, 1)]
        );
        assert_eq!(matrix.slice(0..2), matrix);
        assert_error(catalog.matrix("m.weight", &[4, 128]), &["`m.weight`", "[4, 128]"]);
    }
}

#[test]
fn other_mlx_bits_and_groups_are_named() {
    let cases = [(56, 4, "MLX 7-bit"), (32, 16, "groups of 16"), (32, 0, "shape"), (0, 4, "shape")];
    for (words, groups, cause) in cases {
        let catalog = Catalog::open(mlx_folder(words, groups).path()).unwrap();
        assert_error(catalog.matrix("m.weight", &[2, 256]), &[SHARDS[0], cause]);
    }
}

#[test]
fn mxfp4_is_one_tensor_of_two_planes_from_transformers_and_from_mlx() {
    let file = Safetensors::default().tensor("a_blocks", "U8", &[2, 3, 5, 16], 480);
    let open = |config, file: Safetensors| {
        let folder = configured(config);
        file.write(&folder.path().join("model.safetensors"));
        Catalog::open(folder.path())
    };
    let assert_planar = |catalog: &Catalog, name| {
        let matrix = catalog.matrix(name, &[2, 3, 160]).unwrap();
        assert_eq!((matrix.rows, matrix.encoding), (6, Encoding::Mxfp4Planar));
        assert_eq!(matrix.planes.map(|plane| plane.bytes), [480, 30, 0]);
        assert_eq!(matrix.planes[1].offset, matrix.planes[0].offset + 480);
        assert_error(catalog.matrix(name, &[3, 2, 160]), &["[3, 2, 160]"]);
    };
    let config = || json!({"quantization_config": {"quant_method": "mxfp4"}});
    let whole = file.clone().tensor("a_scales", "U8", &[2, 3, 5], 30);
    let catalog = open(config(), whole.clone()).unwrap();
    assert_eq!(catalog.names().collect::<Vec<_>>(), ["a"]);
    assert_planar(&catalog, "a");
    assert_error(open(config(), whole.tensor("a", "F32", &[1], 4)), &["`a` appears twice"]);
    for broken in [file.clone(), file.tensor("a_scales", "U8", &[2, 3, 4], 24)] {
        assert_error(open(config(), broken), &["`a_blocks`", "`a_scales`"]);
    }

    let config = || json!({"quantization": {"bits": 4, "group_size": 32, "mode": "mxfp4"}});
    let file = Safetensors::default().tensor("m.weight", "U32", &[2, 3, 20], 480);
    let catalog = open(config(), file.tensor("m.scales", "U8", &[2, 3, 5], 30)).unwrap();
    assert_planar(&catalog, "m.weight");
    assert_error(catalog.matrix("m.weight", &[2, 3, 80]), &["MLX 8-bit in groups of 16"]);
}

#[test]
fn integers_are_read_exactly() {
    let folder = configured(json!({}));
    let path = folder.path().join("model.safetensors");
    let file = Safetensors::default().tensor("floats", "F32", &[2], 8);
    file.tensor("wide", "I64", &[2], 16).tensor("narrow", "I32", &[1, 1], 4).write(&path);
    let (mut bytes, wide) = (fs::read(&path).unwrap(), [i64::MAX - 1, -3]);
    bytes.truncate(bytes.len() - 20);
    bytes.extend(wide.iter().flat_map(|value| value.to_le_bytes()).chain((-7_i32).to_le_bytes()));
    fs::write(&path, bytes).unwrap();
    let catalog = Catalog::open(folder.path()).unwrap();
    assert_eq!(catalog.integers("wide", 2).unwrap(), wide);
    assert_eq!(catalog.integers("narrow", 1).unwrap(), [-7]);
    assert_error(catalog.integers("wide", 3), &["`wide`", "[2]", "[3]"]);
    assert_error(catalog.integers("floats", 2), &["`floats` must hold integers"]);
    assert_error(catalog.matrix("wide", &[2]), &["`wide`", "plain integers"]);
}

#[test]
fn shards_open_without_an_index_and_from_any_member() {
    let folder = mlx_folder(32, 4);
    let expected = SHARDS.map(|name| folder.path().join(name));
    for member in [INDEX, "config.json", SHARDS[1]] {
        assert_eq!(Catalog::open(&folder.path().join(member)).unwrap().files(), expected);
    }
    fs::remove_file(folder.path().join(INDEX)).unwrap();
    assert_eq!(Catalog::open(folder.path()).unwrap().files(), expected);
}

#[cfg(unix)]
#[test]
fn a_folder_of_links_opens_as_in_the_hugging_face_cache() {
    let (blobs, snapshot) = (mlx_folder(32, 4), tempdir().unwrap());
    for (number, name) in ["config.json", INDEX, SHARDS[0], SHARDS[1]].into_iter().enumerate() {
        let blob = blobs.path().join(number.to_string());
        fs::rename(blobs.path().join(name), &blob).unwrap();
        std::os::unix::fs::symlink(blob, snapshot.path().join(name)).unwrap();
    }
    assert_eq!(Catalog::open(snapshot.path()).unwrap().names().count(), 3);
    fs::remove_file(blobs.path().join("3")).unwrap();
    assert_refused(snapshot.path(), &[SHARDS[1], "shard is missing"]);
}

#[test]
fn an_index_cannot_leave_its_folder() {
    let (folder, other) = (mlx_folder(32, 4), mlx_folder(32, 4));
    let absolute = other.path().join(SHARDS[1]);
    for name in [absolute.to_str().unwrap(), "../x.safetensors", "a/../../x.safetensors", ""] {
        write_index(folder.path(), [SHARDS[0], name]);
        assert_refused(folder.path(), &[INDEX, "outside its folder"]);
    }
}

#[test]
fn missing_and_repeated_parts_are_named() {
    let folder = mlx_folder(32, 4);
    let path = |name| folder.path().join(name);
    fs::copy(path(SHARDS[0]), path(SHARDS[1])).unwrap();
    assert_refused(folder.path(), &[SHARDS[1], "`m.weight` appears twice"]);
    fs::remove_file(path(SHARDS[1])).unwrap();
    assert_refused(folder.path(), &[SHARDS[1], "shard is missing", "Download every shard"]);
    fs::write(path("config.json"), "[".repeat(100_000)).unwrap();
    assert_refused(folder.path(), &["config.json", "not valid JSON"]);
    fs::remove_file(path("config.json")).unwrap();
    assert_refused(folder.path(), &["config.json", "no such file"]);
    fs::write(path(INDEX), "{\"weight_map\": 1}").unwrap();
    assert_refused(folder.path(), &[INDEX, "not a valid index"]);
}

#[test]
fn other_quantization_methods_are_named() {
    let compressed = |mut settings: Value| {
        settings["quant_method"] = "compressed-tensors".into();
        json!({"quantization_config": settings})
    };
    let cases = [
        (json!({"quantization_config": {"quant_method": "gptq"}}), "gptq"),
        (json!({"quantization_config": {"quant_method": "awq", "bits": 4}}), "awq"),
        (
            json!({"text_config": {"quantization_config": {"quant_algo": "NVFP4_AWQ"}}}),
            "ModelOpt NVFP4_AWQ",
        ),
        (json!({"quantization_config": {"load_in_4bit": true}}), "this kind of"),
        (
            json!({"quantization_config": {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"m": {"quant_algo": "W8A16"}}}}),
            "ModelOpt W8A16",
        ),
        (compressed(json!({"format": "pack-quantized"})), "compressed-tensors pack-quantized"),
        (compressed(json!({"config_groups": {"a": {"weights": {"type": "int"}}}})), "tensors int"),
        (compressed(json!({"transform_config": {"config_groups": {}}})), "tensors rotated"),
        (json!({"quantization": {"bits": 4, "mode": "nf4"}}), "MLX nf4"),
        (json!({"quantization": {"bits": 4, "m": {"bits": 8, "mode": "mxint8"}}}), "MLX mxint8"),
    ];
    for (config, method) in cases {
        let folder = configured(config);
        Safetensors::default().write(&folder.path().join("model.safetensors"));
        assert_refused(folder.path(), &["config.json", method, "not supported", "GGUF"]);
    }
    let folder = mlx_folder(32, 4);
    let settings = json!({"producer": {}, "quantization": {"quant_algo": "W4A16_AWQ"}});
    fs::write(folder.path().join("hf_quant_config.json"), settings.to_string()).unwrap();
    assert_refused(folder.path(), &["hf_quant_config.json", "ModelOpt W4A16_AWQ"]);
}

#[test]
fn corrupt_safetensors_headers_are_refused() {
    let folder = configured(json!({}));
    let path = folder.path().join("model.safetensors");
    let entry = |name: &str, shape: &str, offsets: &str| {
        format!(r#""{name}":{{"dtype":"F32","shape":[{shape}],"data_offsets":[{offsets}]}}"#)
    };
    let cases = [
        (entry("a", "4", "0,8"), "does not fit its shape"),
        (entry("a", "2", "8,0"), "ends before it starts"),
        (entry("a", "-1", "0,8"), "corrupt header"),
        (entry("a", "4294967296,4294967296", "0,0"), "impossibly large"),
        (entry("a", "0,4611686018427387904", "0,0"), "impossibly large"),
        (entry("a", "1,1,1,1,1,1,1,1,1", "0,4"), "over 8 dimensions"),
        (entry("a", "32", "0,128"), "is truncated"),
        (entry("a", "1", "18446744073709551611,18446744073709551615"), "is truncated"),
        (entry(&"a".repeat(10_000), "1", "0,4"), "a name of over"),
        (entry("a", "2", "0,8") + "," + &entry("b", "2", "4,12"), "overlaps"),
        (entry("a", "1", "0,4") + "," + &entry("a", "1", "4,8"), "appears twice"),
        (format!(r#""a":{{"extra":{}"#, "[".repeat(100_000)), "corrupt header"),
    ];
    for (entries, cause) in cases {
        write_safetensors(&path, &format!("{{{entries}}}"), 64);
        assert_refused(folder.path(), &["model.safetensors", cause]);
    }
    for (length, cause) in [(u64::MAX, "the limit is"), (90_000_000, "corrupt header")] {
        write_sparse(&path, &[&length.to_le_bytes()[..], b"{"].concat(), 1 << 30);
        assert_refused(folder.path(), &[cause]);
    }
}
