//! Models in the folders of other tools. Nothing here writes to them.

use std::fs;
use std::path::{Path, PathBuf};

use spillway_formats::OllamaFiles;

use crate::folders::{entries, repositories, size_of_file};
use crate::listing::{RemoteFile, base_name, is_hex};
use crate::name::ModelName;
use crate::select::{folder_files, gguf_sets, label, whole_set};
use crate::{Installed, Source};

/// A repository keeps each quantization at most one folder down.
const DEPTH: usize = 2;

/// Tells which repositories are worth a look.
pub(crate) type Wanted<'a> = &'a dyn Fn(&str) -> bool;

/// The whole models in one tool's folder.
pub(crate) fn models(source: Source, root: &Path, wanted: Wanted) -> Vec<Installed> {
    let mut found = match source {
        Source::Spillway => Vec::new(),
        Source::HuggingFace => snapshots(source, root, wanted),
        Source::LlamaCpp => [snapshots(source, root, wanted), flat(root, wanted)].concat(),
        Source::LmStudio => {
            let folders = repositories(root).into_iter().filter(|(name, _)| wanted(name));
            folders.flat_map(|(name, folder)| in_folder(source, &name, &folder)).collect()
        }
        Source::Ollama => ollama(root, wanted),
    };
    let mut seen = std::collections::HashSet::new();
    found
        .retain(|model| ModelName::parse(&model.name).is_some() && seen.insert(model.name.clone()));
    found
}

/// `models--OWNER--NAME/snapshots/COMMIT/`, the commit of `refs/main` first.
fn snapshots(source: Source, root: &Path, wanted: Wanted) -> Vec<Installed> {
    let mut found = Vec::new();
    for (name, folder) in entries(root) {
        let repository = name.strip_prefix("models--").map(|name| name.replacen("--", "/", 1));
        let Some(repository) = repository.filter(|name| wanted(name)) else { continue };
        let newest = fs::read_to_string(folder.join("refs/main")).unwrap_or_default();
        let mut commits = entries(&folder.join("snapshots"));
        commits.sort_by_key(|(commit, _)| commit != newest.trim());
        found.extend(commits.iter().flat_map(|(_, path)| in_folder(source, &repository, path)));
    }
    found
}

/// The models of the name's revision, if Hugging Face's cache at `root` has it.
pub(crate) fn of_revision(
    source: Source,
    root: &Path,
    name: &ModelName,
    revision: &str,
) -> Vec<Installed> {
    let folder = root.join(format!("models--{}", name.repository.replace('/', "--")));
    let named = fs::read_to_string(folder.join("refs").join(revision.replace("%2F", "/")));
    let snapshot = folder
        .join("snapshots")
        .join(named.as_deref().ok().map(str::trim).filter(|text| is_hex(text)).unwrap_or(revision));
    in_folder(source, &name.with_quant(None).to_string(), &snapshot)
}

/// llama.cpp's older layout: `OWNER_NAME_FILE`, beside a `manifest=OWNER=NAME=TAG.json`.
fn flat(root: &Path, wanted: Wanted) -> Vec<Installed> {
    let (all, mut found) = (entries(root), Vec::new());
    for (manifest, _) in &all {
        let ["manifest", owner, name, _] = manifest.split('=').collect::<Vec<_>>()[..] else {
            continue;
        };
        let (repository, prefix) = (format!("{owner}/{name}"), format!("{owner}_{name}_"));
        if wanted(&repository) {
            let files = all.iter().filter(|(file, _)| file.starts_with(&prefix));
            let files: Vec<_> = files.filter_map(|(file, path)| described(file, path)).collect();
            found.extend(among(Source::LlamaCpp, &repository, root, &files));
        }
    }
    found
}

/// A model's path is its manifest, `manifests/HOST/OWNER/NAME/TAG`. Ollama's own models are `ollama/NAME`.
fn ollama(root: &Path, wanted: Wanted) -> Vec<Installed> {
    let hosts = entries(&root.join("manifests"));
    let mut found = Vec::new();
    for (name, folder) in hosts.iter().flat_map(|(_, host)| repositories(host)) {
        let name =
            name.strip_prefix("library/").map_or(name.clone(), |own| format!("ollama/{own}"));
        for (tag, manifest) in entries(&folder).into_iter().filter(|_| wanted(&name)) {
            let files = OllamaFiles::listed_in(&manifest).ok().flatten();
            let whole = files.filter(|it| size_of_file(&it.model) == Some(it.model_bytes));
            found.extend(whole.map(|files| Installed {
                name: if tag == "latest" { name.clone() } else { format!("{name}:{tag}") },
                source: Source::Ollama,
                files: vec![files.model],
                path: manifest,
                size_bytes: files.model_bytes,
                is_whole: true,
                stem: Some(tag),
            }));
        }
    }
    found
}

fn in_folder(source: Source, repository: &str, folder: &Path) -> Vec<Installed> {
    let mut files = Vec::new();
    walk(folder, "", DEPTH, &mut files);
    among(source, repository, folder, &files)
}

fn walk(folder: &Path, prefix: &str, depth: usize, files: &mut Vec<RemoteFile>) {
    for (name, path) in entries(folder).into_iter().filter(|(name, _)| !name.starts_with('.')) {
        match described(&format!("{prefix}{name}"), &path) {
            Some(file) => files.push(file),
            None if depth > 1 => walk(&path, &format!("{prefix}{name}/"), depth - 1, files),
            None => {}
        }
    }
}

fn described(name: &str, path: &Path) -> Option<RemoteFile> {
    Some(RemoteFile::unchecked(name, size_of_file(path)?))
}

/// The models that `files` make up. A tool may have fetched only some of a repository.
fn among(source: Source, repository: &str, folder: &Path, files: &[RemoteFile]) -> Vec<Installed> {
    let model =
        |name: String, path: PathBuf, stem: Option<&str>, files: &[&RemoteFile]| Installed {
            name,
            source,
            path,
            size_bytes: files.iter().map(|file| file.size_bytes).sum(),
            is_whole: true,
            stem: stem.map(String::from),
            files: files.iter().map(|file| folder.join(&file.path)).collect(),
        };
    let mut found = Vec::new();
    if let Some(files) = folder_files(files).filter(|files| is_whole_folder(files)) {
        found.push(model(repository.into(), folder.into(), None, &files));
    }
    for (stem, files) in gguf_sets(files) {
        let Ok(files) = whole_set(stem, &files) else { continue };
        let mut name = format!("{repository}:{}", label(stem));
        if found.iter().any(|other| other.name == name) {
            name = format!("{repository}:{}", base_name(stem));
        }
        found.push(model(name, folder.join(&files[0].path), Some(stem), &files));
    }
    found
}

fn is_whole_folder(files: &[&RemoteFile]) -> bool {
    let weights: Vec<_> = files.iter().copied().filter(|file| file.is_weights()).collect();
    files.iter().any(|file| file.path == "tokenizer.json") && whole_set("", &weights).is_ok()
}
