//! Finding the file of a GGUF model's vision tower.

use std::fs;
use std::path::{Path, PathBuf};

/// The `mmproj` files beside a GGUF, those with a name most like its own first. A quantization that
/// is split has a folder of its own, so then they are one folder up.
pub fn projectors(model: &Path) -> Vec<PathBuf> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let within = |folder: &Path| {
        let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let is_projector = |name: String| name.contains("mmproj") && name.ends_with(".gguf");
        Vec::from_iter(paths.filter(|path| is_projector(name(path))))
    };
    let (model, own) = (std::path::absolute(model).unwrap_or_default(), name(model));
    let folders = model.ancestors().skip(1).take(if own.contains("-of-") { 2 } else { 1 });
    let mut paths = folders.map(within).find(|paths| !paths.is_empty()).unwrap_or_default();
    paths.sort_by_cached_key(|path| {
        let other = name(path);
        let shared =
            other.split(['-', '_']).filter(|word| own.split(['-', '_']).any(|w| w == *word));
        (std::cmp::Reverse(shared.count()), other)
    });
    paths
}
