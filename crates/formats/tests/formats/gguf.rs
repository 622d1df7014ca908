use std::fs;
use std::path::{Path, PathBuf};

use spillway_formats::{Catalog, Encoding, FileId, Metadata, Source};
use tempfile::{TempDir, tempdir};

use crate::writers::{Gguf, gguf_string, write_sparse};
use crate::{assert_error, assert_refused};

const F32: u32 = 0;
const Q4_K: u32 = 12;
const TQ2_0: u32 = 35;

fn saved(gguf: &Gguf) -> (TempDir, PathBuf) {
    let folder = tempdir().unwrap();
    let path = folder.path().join("modèle 1.gguf");
    gguf.write(&path);
    (folder, path)
}

fn metadata(catalog: &Catalog) -> &Metadata {
    let Source::Gguf(metadata) = catalog.source() else { panic!("not a GGUF") };
    metadata
}

fn write_set(folder: &Path) -> [PathBuf; 3] {
    [0, 1, 2].map(|index| {
        let path = folder.join(format!("a-b-0000{}-of-00003.gguf", index + 1));
        let shard = Gguf::default().integer("split.no", index).integer("split.count", 3);
        let shard = shard.integer("split.tensors.count", 3);
        shard.tensor(&format!("t{index}"), F32, &[8], 32).write(&path);
        path
    })
}

#[test]
fn getters_give_only_values_of_their_type() {
    let gguf = Gguf::default()
        .key("small", 0, &[200])
        .key("negative", 3, &(-2_i16).to_le_bytes())
        .key("large", 10, &u64::MAX.to_le_bytes())
        .key("single", 6, &0.5_f32.to_le_bytes())
        .key("double", 12, &0.1_f64.to_le_bytes())
        .key("flag", 7, &[1])
        .string("text", "é")
        .array("signed", 1, 2, &[255, 3])
        .array("words", 8, 3, &["a", "", "çd"].map(gguf_string).concat());
    let catalog = Catalog::open(&saved(&gguf).1).unwrap();
    let found = metadata(&catalog);
    let integers = ["small", "large", "negative", "single", "flag", "absent"];
    assert_eq!(
        integers.map(|key| found.integer(key)),
        [Some(200), Some(u64::MAX), None, None, None, None]
    );
    let floats = ["single", "double", "negative", "text"].map(|key| found.float(key));
    assert_eq!(floats, [Some(0.5), Some(0.1), Some(-2.0), None]);
    assert_eq!((found.boolean("flag"), found.boolean("small")), (Some(true), None));
    assert_eq!((found.string("text"), found.string("words")), (Some("é"), None));
    assert_eq!((found.integers("signed"), found.integers("words")), (Some(vec![-1, 3]), None));
    let words = found.strings("words").unwrap();
    assert_eq!(words.iter().collect::<Vec<_>>(), ["a", "", "çd"]);
    assert_eq!((words.len(), words.get(2), words.get(3)), (3, Some("çd"), None));
}

#[test]
fn a_large_vocabulary_costs_little_more_than_its_text() {
    let tokens: Vec<_> = (0..250_000).flat_map(|id| gguf_string(&format!("{id:08}"))).collect();
    let (_folder, path) = saved(&Gguf::default().array("tokens", 8, 250_000, &tokens));
    let heap = allocation_counter::measure(|| {
        let catalog = Catalog::open(&path).unwrap();
        assert_eq!(metadata(&catalog).strings("tokens").unwrap().get(249_999), Some("00249999"));
    });
    assert!(heap.bytes_max < 6_000_000 && heap.count_total < 200, "{heap:?}");
}

#[test]
fn tensors_are_checked_only_when_asked_for() {
    let gguf = Gguf::default().tensor("odd", TQ2_0, &[256], 66);
    let (_folder, path) = saved(&gguf.tensor("stack", Q4_K, &[512, 3, 2], 6 * 288));
    let catalog = Catalog::open(&path).unwrap();
    let stack = catalog.matrix("stack", &[2, 3, 512]).unwrap();
    assert_eq!((stack.rows, stack.columns, stack.encoding), (6, 512, Encoding::Q4K));
    assert_eq!(stack.planes[0].offset + 6 * 288, fs::metadata(&path).unwrap().len());
    assert_error(catalog.matrix("stack", &[3, 2, 512]), &["`stack`", "[2, 3, 512]", "[3, 2, 512]"]);
    assert_error(catalog.matrix("odd", &[256]), &["modèle 1.gguf", "`odd`", "TQ2_0", "Q6_K"]);
    assert_error(catalog.matrix("absent", &[1]), &["no tensor `absent`"]);
}

#[test]
fn a_split_set_opens_from_any_shard_or_its_folder() {
    let folder = tempdir().unwrap();
    let paths = write_set(folder.path());
    for beside in ["mmproj-F16.gguf", "._a-b-00001-of-00003.gguf", "config.json"] {
        fs::write(folder.path().join(beside), "other").unwrap();
    }
    for path in paths.iter().map(PathBuf::as_path).chain([folder.path()]) {
        let catalog = Catalog::open(path).unwrap();
        assert_eq!(catalog.files(), paths);
        assert_eq!(metadata(&catalog).integer("split.no"), Some(0));
        assert_eq!(catalog.matrix("t2", &[8]).unwrap().planes[0].file, FileId(2));
    }
}

#[test]
fn a_broken_split_set_names_the_shard_at_fault() {
    let folder = tempdir().unwrap();
    let paths = write_set(folder.path());
    fs::copy(&paths[2], &paths[1]).unwrap();
    assert_refused(&paths[0], &["a-b-00002-of-00003.gguf", "is not shard 2 of 3"]);
    Gguf::default().integer("split.no", 1).integer("split.count", 3).write(&paths[1]);
    assert_refused(&paths[0], &["should hold 3 tensors, but hold 2"]);
    let renamed = folder.path().join("renamed.gguf");
    fs::rename(&paths[1], &renamed).unwrap();
    assert_refused(&paths[0], &["a-b-00002-of-00003.gguf", "shard is missing", "2 of 3"]);
    assert_refused(&renamed, &["is one of 3 shards", "model-00001-of-00003.gguf"]);
    assert_refused(folder.path(), &["more than one GGUF", "renamed.gguf"]);
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let gguf = Gguf::default().string("a", "b").array("c", 8, 1, &gguf_string("d"));
    let (_folder, path) = saved(&gguf.tensor("t", F32, &[8], 32));
    let whole = fs::read(&path).unwrap();
    for length in 4..whole.len() {
        fs::write(&path, &whole[..length]).unwrap();
        assert_refused(&path, &["modèle 1.gguf", "is truncated", "Download"]);
    }
}

#[test]
fn absurd_or_contradictory_headers_are_refused_even_in_a_large_file() {
    let new = Gguf::default;
    let cases = [
        (new().key("a", 8, &(1_u64 << 30).to_le_bytes()), "claims 1073741824 bytes"),
        (new().array("a", 8, u64::MAX, &[]), "strings in an array"),
        (new().array("a", 10, 1 << 61, &[]), "values in an array"),
        (new().array("a", 9, 1, &[]), "nested arrays"),
        (new().key("a\n\u{1b}[2J", 77, &[]), "unknown type 77"),
        (new().key("a", 8, b"\x01\0\0\0\0\0\0\0\xFF"), "not UTF-8"),
        (new().integer("a", 1).integer("a", 1), "key `a` appears twice"),
        (new().integer("general.alignment", 0), "power of two"),
        (new().key("general.alignment", 10, &(1_u64 << 63).to_le_bytes()), "truncated"),
        (new().tensor("t", F32, &[1; 9], 4), "9 dimensions"),
        (new().tensor("t", F32, &[1 << 32, 1 << 32], 0), "impossibly large"),
        (new().tensor("t", F32, &[1 << 62], 0), "impossibly large"),
        (new().tensor("t", F32, &[1 << 62, 0], 0), "impossibly large"),
        (new().tensor("t", F32, &[1 << 40], 0), "truncated"),
        (new().tensor("t", Q4_K, &[128, 2], 144), "inside a block"),
        (new().tensor("t", F32, &[64], 32), "overlaps"),
        (new().tensor("t", F32, &[8], 32).tensor("t", F32, &[8], 32), "`t` appears twice"),
    ];
    for (gguf, cause) in cases {
        assert_refused(&saved(&gguf.tensor("large", F32, &[1 << 30], 4 << 30)).1, &[cause]);
    }
}

#[test]
fn versions_and_counts_are_checked_first() {
    let (_folder, path) = saved(&Gguf::default());
    let write = |version: u32, tensors: u64, keys: u64| {
        let counts = [tensors.to_le_bytes(), keys.to_le_bytes()].concat();
        write_sparse(&path, &[b"GGUF", &version.to_le_bytes(), &counts[..]].concat(), 1 << 30);
    };
    write(2, 0, 0);
    assert_eq!(Catalog::open(&path).unwrap().names().count(), 0);
    let cases = [
        (1, 0, 0, "version 1"),
        (3 << 24, 0, 0, "big-endian"),
        (3, 1 << 24, 0, "claims 16777216 tensors"),
        (3, 0, u64::MAX, "metadata keys"),
    ];
    for (version, tensors, keys, cause) in cases {
        write(version, tensors, keys);
        assert_refused(&path, &[cause]);
    }
}
