//! Where this program and others keep their models, on each system.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::Source;

pub(crate) fn home() -> Option<PathBuf> {
    variable("SPILLWAY_HOME").or_else(|| Some(user_cache()?.join("spillway")))
}

pub(crate) fn of_other_tools() -> Vec<(Source, PathBuf)> {
    let at_home = |path: &str| Some(env::home_dir()?.join(path));
    let hugging_face = variable("HF_HUB_CACHE").or_else(|| Some(hugging_face_home()?.join("hub")));
    let llama_cpp = variable("LLAMA_CACHE").or_else(|| Some(user_cache()?.join("llama.cpp")));
    let chosen = at_home(".lmstudio/settings.json").and_then(|path| lm_studio_choice(&path));
    let ollama = variable("OLLAMA_MODELS");
    let has_service = cfg!(target_os = "linux") && ollama.is_none();
    let folders = [
        (Source::HuggingFace, hugging_face),
        (Source::LmStudio, chosen.or_else(|| at_home(".lmstudio/models"))),
        (Source::LmStudio, at_home(".cache/lm-studio/models")),
        (Source::LlamaCpp, llama_cpp),
        (Source::Ollama, ollama.or_else(|| at_home(".ollama/models"))),
        (Source::Ollama, has_service.then(|| "/usr/share/ollama/.ollama/models".into())),
    ];
    folders.into_iter().filter_map(|(source, folder)| Some((source, folder?))).collect()
}

pub(crate) fn saved_token() -> Option<PathBuf> {
    variable("HF_TOKEN_PATH").or_else(|| Some(hugging_face_home()?.join("token")))
}

/// Hugging Face uses this folder on every system.
fn hugging_face_home() -> Option<PathBuf> {
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("HF_HOME").or_else(|| Some(cache?.join("huggingface")))
}

fn lm_studio_choice(settings: &Path) -> Option<PathBuf> {
    let settings: serde_json::Value = serde_json::from_slice(&fs::read(settings).ok()?).ok()?;
    settings["downloadsFolder"].as_str().map(PathBuf::from)
}

/// A leading `~` is the user's home, as it is for Hugging Face's tools.
fn variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    let at_home = path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest)));
    at_home.or(Some(path))
}

fn user_cache() -> Option<PathBuf> {
    if cfg!(windows) {
        variable("LOCALAPPDATA")
    } else if cfg!(target_os = "macos") {
        Some(env::home_dir()?.join("Library/Caches"))
    } else {
        let chosen = variable("XDG_CACHE_HOME").filter(|path| path.is_absolute());
        chosen.or_else(|| Some(env::home_dir()?.join(".cache")))
    }
}

/// The names in a folder, in order, with their paths. One that cannot be read is empty.
pub(crate) fn entries(folder: &Path) -> Vec<(String, PathBuf)> {
    let found = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut entries: Vec<_> = found
        .filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
        .collect();
    entries.sort();
    entries
}

/// Each `owner/name` below `root`, with its path.
pub(crate) fn repositories(root: &Path) -> Vec<(String, PathBuf)> {
    let of_owner = |(owner, path): (String, PathBuf)| {
        entries(&path).into_iter().map(move |(name, path)| (format!("{owner}/{name}"), path))
    };
    entries(root).into_iter().flat_map(of_owner).collect()
}

pub(crate) fn size_of_file(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|facts| facts.len())
}
