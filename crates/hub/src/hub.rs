use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::Error;
use crate::cache::{Cache, size_of_file};
use crate::client::Client;
use crate::download::{download, is_present};
use crate::listing::Listing;
use crate::name::ModelName;
use crate::select::{Selection, select};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

/// What a download is doing. Nothing is reported for a model that is already on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress<'a> {
    /// Another process is downloading into the same folder.
    Waiting,
    /// Reading what an earlier run left of `file`, for its checksum.
    Verifying { file: &'a str },
    /// The counts cover all the files that are missing, and include what was resumed.
    Downloading { file: &'a str, done_bytes: u64, total_bytes: u64 },
}

/// Where models come from and where they are kept.
pub struct Hub {
    /// The cache folder. It is needed only for a model that is not given as a path.
    pub home: Option<PathBuf>,
    pub endpoint: String,
    /// Sent to the endpoint, and to no host that it redirects to.
    pub token: Option<String>,
}

impl Hub {
    /// Reads `SPILLWAY_HOME` (by default `spillway` in the user's cache folder), `HF_ENDPOINT`
    /// and `HF_TOKEN`.
    pub fn from_environment() -> Self {
        let text = |name| {
            env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
        };
        Self {
            home: path_variable("SPILLWAY_HOME").or_else(|| Some(user_cache()?.join("spillway"))),
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into()),
            token: text("HF_TOKEN"),
        }
    }

    /// The path of `model`. An existing path is returned as it is. `owner/name[:quant]` is
    /// downloaded once, and afterwards found with no network.
    pub fn resolve(
        &self,
        model: impl AsRef<Path>,
        mut progress: impl FnMut(Progress),
    ) -> Result<PathBuf, Error> {
        let path = model.as_ref();
        let Err(cause) = fs::metadata(path) else { return Ok(path.into()) };
        let Some(name) = path.to_str().and_then(ModelName::parse) else {
            return Err(match cause.kind() {
                ErrorKind::NotFound => Error::NoSuchPath(path.into()),
                _ => Error::Unreadable { path: path.into(), cause },
            });
        };
        let cache = Cache::new(self.home.as_deref().ok_or(Error::NoHome)?, &name);
        if let Some(path) = cache.finished() {
            return Ok(path);
        }
        // The hub is asked first, so that a mistyped name leaves no folder behind.
        let client = Client::new(&self.endpoint, self.token.as_deref());
        let listing = Listing::fetch(&client, name.repository)?;
        let selection = select(&listing.files, &name)?;
        let _lock = cache.lock(&mut progress)?;
        if let Some(path) = cache.finished() {
            return Ok(path);
        }
        let base = format!("{}/{}/resolve/{}", client.endpoint, name.repository, listing.commit);
        fill(&cache, &client, &base, &selection, &mut progress)?;
        cache.finish(&listing.commit, &selection)
    }
}

/// Downloads whichever of the selected files the cache lacks.
fn fill(
    cache: &Cache,
    client: &Client,
    base_url: &str,
    selection: &Selection,
    progress: &mut dyn FnMut(Progress),
) -> Result<(), Error> {
    let mut missing = Vec::new();
    let (mut total_bytes, mut needed_bytes) = (0u64, 0u64);
    for &file in &selection.files {
        let path = cache.path(&file.path)?;
        if path.exists() {
            progress(Progress::Verifying { file: &file.path });
        }
        if !is_present(&path, file) {
            let part = cache.claim_part(file)?;
            let rest_bytes = file.size_bytes.saturating_sub(size_of_file(&part).unwrap_or(0));
            total_bytes = total_bytes.saturating_add(file.size_bytes);
            needed_bytes = needed_bytes.saturating_add(rest_bytes);
            missing.push((file, part, path));
        }
    }
    let free_bytes = spillway_store::pages::space(&cache.folder).map(|space| space.free_bytes);
    if let Some(free_bytes) = free_bytes.filter(|&free| free < needed_bytes) {
        return Err(Error::NoSpace { folder: cache.folder.clone(), needed_bytes, free_bytes });
    }
    let mut finished_bytes = 0;
    for (file, part, path) in missing {
        if part.exists() {
            progress(Progress::Verifying { file: &file.path });
        }
        let url = format!("{base_url}/{}", percent_encode(&file.path));
        download(client, &url, file, &part, &mut |bytes| {
            let done_bytes = finished_bytes + bytes;
            progress(Progress::Downloading { file: &file.path, done_bytes, total_bytes });
        })?;
        finished_bytes += file.size_bytes;
        let folder = path.parent().unwrap_or(&cache.folder);
        fs::create_dir_all(folder)
            .and_then(|()| fs::rename(&part, &path))
            .map_err(Error::at(&path))?;
    }
    Ok(())
}

fn percent_encode(path: &str) -> String {
    let encode = |byte: u8| match byte {
        b'-' | b'.' | b'_' | b'/' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    path.bytes().map(encode).collect()
}

fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn user_cache() -> Option<PathBuf> {
    if cfg!(windows) {
        path_variable("LOCALAPPDATA")
    } else if cfg!(target_os = "macos") {
        Some(env::home_dir()?.join("Library/Caches"))
    } else {
        let chosen = path_variable("XDG_CACHE_HOME").filter(|path| path.is_absolute());
        chosen.or_else(|| Some(env::home_dir()?.join(".cache")))
    }
}
