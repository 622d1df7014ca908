//! Checkpoints on the disk. Whatever goes wrong here costs a warning and a longer read, no more.

mod folder;
mod identity;
mod ledger;
mod load;
mod record;
mod save;
mod trail;

use std::io;

use blake3::Hash;

use self::folder::{Folder, Listing, MOST_FILES};
use self::record::{CACHED_BYTES, Kind, Label};
use self::trail::Digests;
use crate::runner::Runner;
use crate::state::Part;
use crate::{Error, Result, StateOptions, TokenId};

pub use trail::Trail;

/// The page cache that a file passes through, with the system's reading ahead, and two listings.
pub const MEMORY_BYTES: usize = 3 * CACHED_BYTES + 2 * MOST_FILES * size_of::<folder::Entry>();

/// A checkpoint is worth its writing if it spares a token for each so many of its bytes.
const BYTES_PER_SPARED_TOKEN: usize = 1 << 20;
const FEWEST_SPARED_TOKENS: usize = 16;

enum Fault {
    Disk(io::Error),
    Engine(Error),
}

impl From<io::Error> for Fault {
    fn from(cause: io::Error) -> Self {
        Self::Disk(cause)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}

pub struct Archive {
    pub options: StateOptions,
    pub warn: Box<dyn Fn(&str) + Send>,
    folder: Folder,
    identity: Hash,
    worthwhile_tokens: usize,
    /// Why the last checkpoint could not be saved. It is said once.
    complaint: Option<String>,
    /// As of the last listing.
    held_bytes: u64,
}

impl Archive {
    pub fn new(options: StateOptions, runner: &Runner, numerics: &str) -> Result<Self> {
        let model = &runner.arena.model;
        Ok(Self {
            folder: Folder::within(&options.folder),
            identity: identity::identity(model, &runner.files, numerics)?,
            worthwhile_tokens: (Part::Recurrent.bytes(model) / BYTES_PER_SPARED_TOKEN)
                .max(FEWEST_SPARED_TOKENS),
            warn: Box::new(|_| {}),
            complaint: None,
            held_bytes: 0,
            options,
        })
    }

    /// Fewer tokens than this are not saved.
    pub fn worthwhile_tokens(&self) -> usize {
        self.worthwhile_tokens
    }

    pub fn held_bytes(&self) -> u64 {
        self.held_bytes
    }

    pub fn written_today_bytes(&self) -> u64 {
        ledger::written_bytes(&self.folder.path)
    }

    pub fn find(&mut self, tokens: &[TokenId]) -> Trail {
        let listing = self.list();
        self.trail(&listing, tokens)
    }

    fn list(&mut self) -> Listing {
        let listing = self.folder.list();
        if listing.abandoned > 0 {
            (self.warn)(&format!(
                "a half-written checkpoint in {} was removed.",
                self.folder.path.display()
            ));
        }
        self.held_bytes = listing.bytes();
        listing
    }

    fn trail(&self, listing: &Listing, tokens: &[TokenId]) -> Trail {
        let labels = listing.entries.iter().map(|entry| &entry.label);
        Trail::new(
            labels.filter(|label| label.owner == self.owner()),
            Digests::new(&self.identity, tokens),
        )
    }

    fn owner(&self) -> u64 {
        u64::from_be_bytes(*self.identity.as_bytes().first_chunk().expect("a hash is longer"))
    }
}

/// The part of the state that a file holds, and the bytes before it: its tokens, or the heat.
fn contents(label: &Label, runner: &Runner) -> (Part, usize) {
    match label.kind {
        Kind::KeyValues => (Part::KeyValues(label.positions.clone()), 4 * label.positions.len()),
        Kind::Snapshot => (Part::Recurrent, 2 * runner.arena.experts),
    }
}

fn body_bytes(label: &Label, runner: &Runner) -> usize {
    let (part, lead_bytes) = contents(label, runner);
    lead_bytes + part.bytes(&runner.arena.model)
}
