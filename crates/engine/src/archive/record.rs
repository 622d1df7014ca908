//! One file of saved state, format version 1. Numbers are little-endian.
//!
//! ```text
//! "SPILLWAY", version: u32, kind: u32      0: keys and values; 1: a snapshot; 2: a paused chunk
//! start: u64, end: u64                     positions; a snapshot starts at zero
//! digest: 32 bytes                         of the identity and the tokens before `end`
//! kind 0: the tokens from `start` to `end` as u32, then their keys and values, layer by layer
//! kind 1: each expert's heat as u16, then the recurrent state at `end`, layer by layer
//! kind 2: the layers that are done, and seven positions of checkpoints or zeros, as u32; the
//!         activations; those checkpoints; the recurrent state; keys and values, piece by piece
//! checksum: 32 bytes                       BLAKE3 of all the above
//! ```
//!
//! A reader knows from its prompt what the header must be and how long the file is, so it takes no
//! size from the file but a paused chunk's count of checkpoints.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;

use blake3::{Hash, Hasher, OUT_LEN};
use spillway_store::pages;

pub const VERSION: u32 = 1;
const HEADER_BYTES: usize = 32 + OUT_LEN;

/// So much may pass through the page cache before it is dropped from there.
pub const CACHED_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    KeyValues,
    Snapshot,
    Chunk,
}

const EXTENSIONS: [(Kind, &str); 3] =
    [(Kind::KeyValues, "kv"), (Kind::Snapshot, "snapshot"), (Kind::Chunk, "chunk")];

/// What a file holds. Its name says the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    /// Half of it stands for the model's path, and half for the identity.
    pub owner: u64,
    pub kind: Kind,
    pub positions: Range<usize>,
    pub digest: Hash,
}

impl Label {
    pub fn file_name(&self) -> String {
        let Self { owner, positions: Range { start, end }, digest, .. } = self;
        let (_, extension) = EXTENSIONS[self.kind as usize];
        format!("{owner:016x}-{start}-{end}-{digest}.{extension}")
    }

    /// `None` for a file that is not ours.
    pub fn parse(name: &str) -> Option<Self> {
        let [owner, start, end, digest, extension] = name.split(['-', '.']).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let label = Self {
            owner: u64::from_str_radix(owner, 16).ok()?,
            kind: EXTENSIONS.iter().find(|known| known.1 == extension)?.0,
            positions: start.parse().ok()?..end.parse().ok()?,
            digest: digest.parse().ok()?,
        };
        (label.file_name() == name && !label.positions.is_empty()).then_some(label)
    }

    fn header(&self) -> Vec<u8> {
        let words = [VERSION, self.kind as u32].map(u32::to_le_bytes);
        let positions =
            [self.positions.start as u64, self.positions.end as u64].map(u64::to_le_bytes);
        [b"SPILLWAY", words.as_flattened(), positions.as_flattened(), self.digest.as_bytes()]
            .concat()
    }
}

pub fn file_bytes(body_bytes: usize) -> u64 {
    (HEADER_BYTES + body_bytes + OUT_LEN) as u64
}

/// A file that is being written or read, and that leaves nothing in the page cache.
pub struct Record<'a> {
    file: &'a File,
    hasher: Hasher,
    cached_bytes: usize,
}

impl<'a> Record<'a> {
    pub fn create(file: &'a File, label: &Label) -> io::Result<Self> {
        let mut record = Self::new(file);
        record.write(&label.header())?;
        Ok(record)
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        for piece in bytes.chunks(CACHED_BYTES) {
            self.file.write_all(piece)?;
            if self.count(piece) {
                pages::sync_and_drop(self.file)?;
            }
        }
        Ok(())
    }

    pub fn seal(mut self) -> io::Result<()> {
        self.file.write_all(self.hasher.finalize().as_bytes())?;
        pages::sync_and_drop(self.file)
    }

    pub fn open(file: &'a File, label: &Label, body_bytes: usize) -> io::Result<Self> {
        if file.metadata()?.len() != file_bytes(body_bytes) {
            return Err(io::Error::other("it has the wrong length"));
        }
        Self::past_header(file, label)
    }

    /// Reads the start of the body, which nothing verifies.
    pub fn peek(file: &'a File, label: &Label, bytes: &mut [u8]) -> io::Result<()> {
        Self::past_header(file, label)?.read(bytes)
    }

    fn past_header(file: &'a File, label: &Label) -> io::Result<Self> {
        let (mut record, mut header) = (Self::new(file), [0; HEADER_BYTES]);
        record.read(&mut header)?;
        if header[..] != label.header() {
            return Err(io::Error::other("it is of another model, prompt or version"));
        }
        Ok(record)
    }

    /// The bytes are not to be trusted before [`Self::verify`].
    pub fn read(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        for piece in bytes.chunks_mut(CACHED_BYTES) {
            self.file.read_exact(piece)?;
            if self.count(piece) {
                pages::drop_clean(self.file);
            }
        }
        Ok(())
    }

    pub fn skip(&mut self, bytes: usize) -> io::Result<()> {
        let mut buffer = [0; 1 << 16];
        (0..bytes)
            .step_by(buffer.len())
            .try_for_each(|done| self.read(&mut buffer[..(bytes - done).min(1 << 16)]))
    }

    pub fn verify(mut self) -> io::Result<()> {
        let mut checksum = [0; OUT_LEN];
        self.file.read_exact(&mut checksum)?;
        (self.hasher.finalize() == checksum)
            .then_some(())
            .ok_or_else(|| io::Error::other("its checksum is wrong"))
    }

    fn new(file: &'a File) -> Self {
        pages::avoid_cache(file);
        Self { file, hasher: Hasher::new(), cached_bytes: 0 }
    }

    /// Says whether it is time to drop the file's pages.
    fn count(&mut self, bytes: &[u8]) -> bool {
        self.hasher.update(bytes);
        self.cached_bytes += bytes.len();
        let is_due = self.cached_bytes >= CACHED_BYTES;
        if is_due {
            self.cached_bytes = 0;
        }
        is_due
    }
}

impl Drop for Record<'_> {
    fn drop(&mut self) {
        pages::drop_clean(self.file);
    }
}
