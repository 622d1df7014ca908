//! Saved chats. Each is a file of JSON lines: a header, and then a line for each turn.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use crate::folders;
use crate::message::Message;

pub const FOLDER: &str = "chats";
const VERSION: u64 = 1;
const ENDING: &str = "jsonl";
/// Beyond either, the chats that were used longest ago are deleted.
const MOST_CHATS: usize = 200;
const MOST_BYTES: u64 = 500_000_000;

#[derive(Serialize, Deserialize)]
struct Header {
    version: u64,
    #[serde(default)]
    model: String,
}

#[derive(Serialize, Deserialize)]
pub struct Turn<M> {
    pub system: Option<String>,
    pub question: M,
    pub answer: M,
}

pub struct SavedChat {
    model: String,
    /// The file that has the chat's turns so far, and its length with them.
    file: Option<(PathBuf, u64)>,
}

impl SavedChat {
    /// Nothing is written before its first turn.
    pub fn new(model: String) -> Self {
        Self { model, file: None }
    }

    pub fn start_over(&mut self) {
        self.file = None;
    }

    /// Takes up the model's latest chat, and gives its turns.
    pub fn resume(&mut self) -> Result<Vec<Turn<Message>>> {
        let is_own = |(path, _): &(PathBuf, u64)| {
            path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&self.prefix()))
                && path.extension().is_some_and(|ending| ending == ENDING)
        };
        let Some((path, _)) = newest_first().into_iter().find(is_own) else {
            return Ok(Vec::new());
        };
        let (turns, bytes) = read(&path).map_err(|cause| {
            anyhow!("cannot continue the chat in {path:?}: {cause}. Leave out --continue.")
        })?;
        self.file = Some((path, bytes));
        Ok(turns)
    }

    /// Adds the last of `turns`, and returns once that is on the disk. If another chat has gone on
    /// from the same file, this one gets a file of its own.
    pub fn save(&mut self, turns: &[Turn<&Message>]) -> io::Result<()> {
        let unchanged = self.file.take().and_then(|(path, bytes)| {
            let file = File::options().read(true).append(true).open(&path).ok()?;
            (file.lock().is_ok() && file.metadata().ok()?.len() == bytes).then_some((path, file))
        });
        self.file = Some(match unchanged {
            Some((path, file)) => (path, append(&file, &turns[turns.len() - 1..])?),
            None => {
                let draft = folders::private_draft(FOLDER, &self.prefix())?;
                append(draft.as_file(), &[Header { version: VERSION, model: self.model.clone() }])?;
                let (bytes, path) =
                    (append(draft.as_file(), turns)?, draft.path().with_extension(ENDING));
                draft.persist(&path)?;
                (path, bytes)
            }
        });
        prune();
        Ok(())
    }

    fn prefix(&self) -> String {
        format!("{:.16}-", blake3::hash(self.model.as_bytes()).to_string())
    }
}

/// Gives the file's new length.
fn append(file: &File, lines: &[impl Serialize]) -> io::Result<u64> {
    let mut writer = BufWriter::new(file);
    for line in lines {
        serde_json::to_writer(&mut writer, line)?;
        writer.write_all(b"\n")?;
    }
    writer.flush().and_then(|()| file.sync_data())?;
    Ok(file.metadata()?.len())
}

/// The turns and their length. A last line that was cut off by a kill is left out.
fn read(path: &Path) -> Result<(Vec<Turn<Message>>, u64)> {
    let file = File::open(path)?;
    let _ = file.lock_shared();
    let (mut reader, mut line) = (BufReader::new(file.take(MOST_BYTES)), Vec::new());
    let (mut turns, mut bytes) = (Vec::new(), 0);
    for number in 1.. {
        line.clear();
        if reader.read_until(b'\n', &mut line)? == 0 || !line.ends_with(b"\n") {
            break;
        }
        let damaged = |_| anyhow!("line {number} is damaged");
        if number > 1 {
            turns.push(serde_json::from_slice(&line).map_err(damaged)?);
        } else if serde_json::from_slice::<Header>(&line).map_err(damaged)?.version != VERSION {
            bail!("a later version of Spillway saved it");
        }
        bytes += line.len() as u64;
    }
    Ok((turns, bytes))
}

/// The chats, and the drafts of any that were killed in their first save, with their lengths.
fn newest_first() -> Vec<(PathBuf, u64)> {
    let entries = folders::private(FOLDER).and_then(fs::read_dir).into_iter().flatten().flatten();
    let mut files = Vec::from_iter(entries.filter_map(|entry| {
        let (path, facts) = (entry.path(), entry.metadata().ok()?);
        let is_chat = path.extension().is_some_and(|end| end == ENDING || end == folders::DRAFT);
        is_chat.then(|| (Reverse(facts.modified().ok()), path, facts.len()))
    }));
    files.sort();
    files.into_iter().map(|(_, path, bytes)| (path, bytes)).collect()
}

fn prune() {
    let mut total_bytes = 0;
    for (index, (path, bytes)) in newest_first().into_iter().enumerate() {
        total_bytes += bytes;
        if index > 0 && (index >= MOST_CHATS || total_bytes > MOST_BYTES) {
            let _ = fs::remove_file(path);
        }
    }
}

/// The size of the chats and of the input history.
pub fn chat_bytes() -> u64 {
    let entries = folders::private(FOLDER).and_then(fs::read_dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.metadata().ok()).map(|facts| facts.len()).sum()
}

/// Deletes them, and gives that size.
pub fn clear_chats() -> Result<u64> {
    let (folder, bytes) = (folders::private(FOLDER)?, chat_bytes());
    match fs::remove_dir_all(&folder) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            bail!("cannot delete {folder:?}: {cause}. Check its permissions.")
        }
        _ => Ok(bytes),
    }
}
