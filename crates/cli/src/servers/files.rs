//! Whether two paths lead to the same model, from the file system alone. Opening a model takes
//! longer than many answers.

use std::fs;
use std::path::{Path, PathBuf};

use crate::platform;

/// The same for every name of a model's files, until one of them is written to or replaced.
pub fn fingerprint(model: &Path) -> Option<String> {
    let describe = |path: &PathBuf| {
        let facts = fs::metadata(path).ok()?;
        let id = platform::file_id(path, &facts);
        Some(format!("{id} {} {:?}\n", facts.len(), facts.modified().ok()))
    };
    let mut lines = members(model).iter().map(describe).collect::<Option<Vec<_>>>()?;
    lines.sort();
    (!lines.is_empty()).then(|| blake3::hash(lines.concat().as_bytes()).to_string())
}

fn members(model: &Path) -> Vec<PathBuf> {
    let name = model.file_name().unwrap_or_default().to_string_lossy();
    let around = &Path::new(".").join(model).with_file_name("");
    if model.is_dir() || name.ends_with(".json") || name.ends_with(".safetensors") {
        let folder = if model.is_dir() { model } else { around };
        if files_in(folder, |name| name.ends_with(".safetensors")).is_empty() {
            return files_in(folder, |name| name.ends_with(".gguf") && !name.contains("mmproj"));
        }
        let endings = [".safetensors", ".json", ".jinja"];
        return files_in(folder, |name| endings.iter().any(|ending| name.ends_with(ending)));
    }
    match split_set(&name) {
        Some(set) => files_in(around, |other| split_set(other) == Some(set)),
        None => vec![model.into()],
    }
}

/// What `model-00002-of-00005.gguf` has in common with the other shards.
fn split_set(name: &str) -> Option<(&str, &str)> {
    let (start, count) = name.rsplit_once("-of-")?;
    let (stem, number) = start.rsplit_once('-')?;
    (number.len() == 5 && number.parse::<u32>().is_ok()).then_some((stem, count))
}

fn files_in(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let wanted = entries.filter(|entry| is_wanted(&entry.file_name().to_string_lossy()));
    wanted.map(|entry| entry.path()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_of_a_model_has_its_fingerprint_until_a_file_changes() {
        let folder = tempfile::tempdir().unwrap();
        let of = |name: &str| fingerprint(&folder.path().join(name)).unwrap();
        let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
        let shards = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];
        shards.iter().for_each(|name| write(name, "a"));
        let split = of(shards[0]);
        assert!(of(shards[1]) == split && of("") == split);
        write("n-00001-of-00002.gguf", "a");
        assert!(of(shards[0]) == split && of("n-00001-of-00002.gguf") != split);
        write(shards[1], "ab");
        assert_ne!(of(shards[0]), split);

        ["model.safetensors", "config.json"].iter().for_each(|name| write(name, "a"));
        let whole = of("");
        write("notes.md", "a");
        assert!(of("config.json") == whole && of("model.safetensors") == whole);
        write("chat_template.jinja", "a");
        assert_ne!(of(""), whole);
    }
}
