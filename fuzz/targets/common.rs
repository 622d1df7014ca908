//! What the targets share.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::LazyLock;

use spillway_formats::Catalog;
use tempfile::TempDir;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());

/// Writes `bytes` and then so many zeros to a file in this process's own folder.
pub fn write(name: &str, bytes: &[u8], zeros: usize) -> PathBuf {
    let path = FOLDER.path().join(name);
    let mut file = File::create(&path).unwrap();
    file.write_all(bytes).unwrap();
    file.set_len((bytes.len() + zeros) as u64).unwrap();
    path
}

/// A refusal must be one line, and whatever is accepted must lie inside its file.
pub fn check(opened: spillway_formats::Result<Catalog>) -> Option<Catalog> {
    let one_line = |error: &spillway_formats::Error| {
        assert!(!error.to_string().contains(char::is_control), "{error:?}");
    };
    let catalog = opened.inspect_err(one_line).ok()?;
    let file_bytes = fs::metadata(&catalog.files()[0]).unwrap().len();
    for name in catalog.names() {
        let stored = catalog.shape(name).unwrap();
        let (&length, outer) = stored.split_last().unwrap_or((&1, &[]));
        if let Ok(integers) = catalog.integers(name, length) {
            assert_eq!(integers.len(), length);
        }
        // A word of MLX's holds four or eight weights.
        for columns in [1, 4, 8].map(|weights| length.saturating_mul(weights)) {
            let found = catalog.matrix(name, &[outer, &[columns]].concat());
            let Ok(matrix) = found.inspect_err(one_line) else { continue };
            for (plane, row_bytes) in matrix.planes.iter().zip(matrix.encoding.row_bytes(columns)) {
                assert!(plane.offset + plane.bytes as u64 <= file_bytes);
                assert_eq!(plane.bytes, matrix.rows * row_bytes);
            }
        }
    }
    Some(catalog)
}
