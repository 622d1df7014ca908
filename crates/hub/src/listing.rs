//! What a repository holds at one commit.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use spillway_formats::is_draft_head;

use crate::client::{Client, follow, header};
use crate::error::excerpt;
use crate::name::{MAIN, ModelName};
use crate::{Error, Progress};

/// A page lists a thousand files in about 300 KB.
const MAX_PAGE_BYTES: u64 = 8 << 20;
const MAX_PAGES: usize = 50;
const MAX_FILES: usize = 50_000;

pub(crate) struct Listing {
    pub commit: String,
    pub files: Vec<RemoteFile>,
}

#[derive(Deserialize)]
pub(crate) struct RemoteFile {
    #[serde(rename = "type")]
    kind: String,
    pub path: String,
    #[serde(default, rename = "size")]
    pub size_bytes: u64,
    /// Git's id for the content.
    #[serde(default)]
    pub oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

impl RemoteFile {
    /// A file of which only the name and the size are known.
    pub fn unchecked(path: &str, size_bytes: u64) -> Self {
        Self { kind: "file".into(), path: path.into(), size_bytes, oid: String::new(), lfs: None }
    }

    /// A large file's SHA-256, which the hub masks until a gated model's terms are met, or Git's
    /// id for a small one.
    pub fn checksum(&self) -> Option<&str> {
        let (digest, digits) = self.lfs.as_ref().map_or((&self.oid, 40), |large| (&large.oid, 64));
        (digest.len() == digits && is_hex(digest)).then_some(digest)
    }

    pub fn is_weights(&self) -> bool {
        [".gguf", ".safetensors"].iter().any(|end| self.path.ends_with(end))
            && !is_companion(&self.path)
    }
}

/// The sizes are the hub's word, so their sum may not fit.
pub(crate) fn total_bytes<'a>(files: impl IntoIterator<Item = &'a &'a RemoteFile>) -> u64 {
    files.into_iter().map(|file| file.size_bytes).fold(0, u64::saturating_add)
}

pub(crate) fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Listing {
    pub fn fetch(
        client: &Client,
        name: &ModelName,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self, Error> {
        let base = format!("{}/api/models/{}", client.endpoint, name.repository);
        let revision = name.revision.as_deref().unwrap_or(MAIN);
        let repository = &name.with_quant(None).to_string();
        let (Revision { sha: commit }, _) =
            page(client, &format!("{base}/revision/{revision}"), repository, progress)?;
        if !is_hex(&commit) {
            return Err(Error::BadAnswer(format!("`{}` is not a commit", excerpt(commit))));
        }
        let mut files: Vec<RemoteFile> = Vec::new();
        let mut url = format!("{base}/tree/{commit}?recursive=true");
        for _ in 0..MAX_PAGES {
            let (entries, next): (Vec<RemoteFile>, _) = page(client, &url, repository, progress)?;
            files.extend(entries.into_iter().filter(|entry| entry.kind == "file"));
            match next {
                _ if files.len() > MAX_FILES => break,
                Some(next) => url = follow(&url, &next)?,
                None => {
                    files.sort_by(|a, b| a.path.cmp(&b.path));
                    files.dedup_by(|a, b| a.path == b.path);
                    return Ok(Self { commit, files });
                }
            }
        }
        Err(Error::BadAnswer(format!("it lists over {MAX_FILES} files or {MAX_PAGES} pages")))
    }
}

/// A JSON answer, and the link to the one after it.
fn page<T: DeserializeOwned>(
    client: &Client,
    url: &str,
    repository: &str,
    progress: &mut dyn FnMut(Progress),
) -> Result<(T, Option<String>), Error> {
    let mut failures = 0;
    let mut response = loop {
        match client.get(url, None, repository) {
            // A busy server is waited for. With no network, the user should hear so at once.
            Err(error @ Error::Network { wait: Some(_), .. }) => {
                failures += 1;
                let (time, cause) = client.pace.pause(error, failures)?;
                progress(Progress::Pausing { time, cause: &cause });
                std::thread::sleep(time);
            }
            response => break response?,
        }
    };
    if response.status() != 200 {
        return Err(client.refusal(&response, repository));
    }
    let next = header(&response, "link").and_then(|links| {
        let link = links.split('<').find(|link| link.contains("rel=\"next\""))?;
        Some(link.split_once('>')?.0.to_owned())
    });
    let body = response.body_mut().with_config().limit(MAX_PAGE_BYTES).read_to_vec();
    let body = body.map_err(|error| Error::network(repository, error))?;
    let value = serde_json::from_slice(&body)
        .map_err(|error| Error::BadAnswer(format!("it is not a listing ({})", excerpt(error))))?;
    Ok((value, next))
}

pub(crate) fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub(crate) fn is_projector(path: &str) -> bool {
    path.ends_with(".gguf") && base_name(path).to_ascii_lowercase().contains("mmproj")
}

/// A file that a repository's quantizations share.
pub(crate) fn is_companion(path: &str) -> bool {
    is_projector(path) || is_draft_head(base_name(path))
}
