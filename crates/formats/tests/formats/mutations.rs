use std::fs;
use std::path::Path;

use spillway_formats::Catalog;
use tempfile::tempdir;

use crate::writers::{Gguf, Safetensors, gguf_string};

/// Whatever a mutated file yields must lie inside it. Returns whether it opened.
fn check(opened: &Path, tensors: &[(&str, &[usize])]) -> bool {
    let Ok(catalog) = Catalog::open(opened).inspect_err(|error| {
        assert!(!error.to_string().contains('\n'), "{error}");
    }) else {
        return false;
    };
    let stored = catalog.names().map(|name| (name, catalog.shape(name).unwrap()));
    for (name, shape) in stored.chain(tensors.iter().copied()) {
        let Ok(matrix) = catalog.matrix(name, shape) else { continue };
        let sizes = matrix.encoding.plane_bytes(matrix.rows, matrix.columns);
        for (plane, bytes) in matrix.planes.iter().zip(sizes) {
            let file_bytes = fs::metadata(&catalog.files()[plane.file.0 as usize]).unwrap().len();
            assert!(plane.offset + plane.bytes as u64 <= file_bytes);
            assert_eq!(plane.bytes, bytes);
        }
    }
    true
}

fn mutate(file: &Path, header_bytes: usize, tensors: &[(&str, &[usize])]) {
    const ROUNDS: usize = 2000;
    let original = fs::read(file).unwrap();
    assert!(check(file, tensors));
    let mut random = fastrand::Rng::with_seed(1);
    let mut opened = 0;
    for _ in 0..ROUNDS {
        let mut bytes = original.clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..header_bytes);
            match random.u8(..4) {
                0 => bytes[at] ^= 1 << random.u8(..8),
                1 => bytes[at] = random.u8(b'0'..=b'9'),
                2 => bytes[at] = 0,
                _ => bytes[at..at + 8].fill(0xFF),
            }
        }
        if random.u8(..8) == 0 {
            bytes.truncate(random.usize(..bytes.len()));
        }
        fs::write(file, bytes).unwrap();
        opened += usize::from(check(file, tensors));
    }
    assert!(0 < opened && opened < ROUNDS, "{opened} mutants opened");
}

#[test]
fn a_mutated_gguf_never_panics_or_points_outside_itself() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    Gguf::default()
        .integer("general.alignment", 32)
        .integer("split.count", 1)
        .array("tokens", 8, 2, &["a", "bc"].map(gguf_string).concat())
        .array("kinds", 5, 2, &[0; 8])
        .tensor("a", 0, &[8], 32)
        .tensor("b", 8, &[32, 2, 3], 6 * 34)
        .tensor("c", 14, &[256, 2], 420)
        .write(&path);
    mutate(&path, 320, &[("a", &[8]), ("b", &[3, 2, 32]), ("c", &[2, 256])]);
}

#[test]
fn a_mutated_safetensors_file_never_panics_or_points_outside_itself() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    fs::write(folder.path().join("config.json"), "{}").unwrap();
    Safetensors::default()
        .tensor("a", "F32", &[8], 32)
        .tensor("m.weight", "U32", &[2, 8], 64)
        .tensor("m.scales", "F16", &[2, 2], 8)
        .tensor("m.biases", "F16", &[2, 2], 8)
        .tensor("x_blocks", "U8", &[2, 1, 16], 32)
        .tensor("x_scales", "U8", &[2, 1], 2)
        .write(&path);
    mutate(&path, 384, &[("a", &[8]), ("m.weight", &[2, 64]), ("x", &[2, 32])]);
}
