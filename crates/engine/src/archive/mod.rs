//! Checkpoints on the disk. Whatever goes wrong here costs a warning and a longer read, no more.

mod folder;
mod identity;
mod ledger;
mod likeness;
mod paused;
mod quota;
mod record;
mod trail;
mod transfer;
mod upkeep;

use std::io;

use blake3::Hash;
use spillway_ops::SequenceId;
use spillway_store::pages;

use self::folder::{Folder, Listing, MOST_FILES};
use self::record::{CACHED_BYTES, Kind, Label, file_bytes};
use self::trail::Digests;
use self::transfer::{Fault, body_bytes};
use crate::runner::Memory;
use crate::sequence::Likeness;
use crate::state::Part;
use crate::{Error, ErrorKind, Fix, Result, Setting, StateOptions, TokenId};

pub use trail::Trail;
pub use upkeep::{clear_state, state_bytes};

/// The page cache that a file passes through, with the system's reading ahead, and two listings.
pub const MEMORY_BYTES: usize = 3 * CACHED_BYTES + 2 * MOST_FILES * size_of::<folder::Entry>();

/// A checkpoint is worth its writing if it spares a token for each so many of its bytes.
const BYTES_PER_SPARED_TOKEN: usize = 1 << 20;
const FEWEST_SPARED_TOKENS: usize = 16;

pub struct Archive {
    pub options: StateOptions,
    pub warn: Box<dyn Fn(&Error) + Send>,
    folder: Folder,
    identity: Hash,
    owner: u64,
    worthwhile_tokens: usize,
    /// Why the last checkpoint could not be saved. It is said once.
    complaint: Option<String>,
    /// As of the last listing.
    held_bytes: u64,
}

impl Archive {
    pub fn new(options: StateOptions, memory: &Memory, numerics: &str) -> Result<Self> {
        let model = &memory.arena().model;
        let identity = identity::identity(model, memory.files(), numerics)?;
        Ok(Self {
            folder: Folder::within(&options.folder),
            owner: identity::owner(model, &identity),
            identity,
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

    /// Whether the rest of the day's writes should go to the checkpoints that matter most.
    pub fn must_economize(&self) -> bool {
        self.written_today_bytes() > self.options.daily_limit_bytes / 2
    }

    /// The files along a prompt, and how like it the closest saved conversation is.
    pub fn find(&mut self, tokens: &[TokenId]) -> (Trail, Option<Likeness>) {
        let listing = self.list();
        let trail = self.trail(&listing, tokens);
        let own = listing.entries.iter().filter(|entry| entry.label.owner == self.owner);
        let likeness = likeness::likeness(&self.folder, &self.identity, own, &trail, tokens);
        (trail, likeness)
    }

    /// Saves the first `position` tokens of a sequence, and says whether they are now on the disk.
    /// The sequence must end there, or have a checkpoint there, if it has recurrent state.
    pub fn save(&mut self, memory: &mut Memory, id: SequenceId, position: usize) -> Result<bool> {
        Ok(position >= self.worthwhile_tokens && self.write(memory, id, position, None)?)
    }

    /// The same for a sequence's paused chunk, if it has one and enough of that has been read.
    pub fn save_chunk(&mut self, memory: &mut Memory, id: SequenceId) -> Result<bool> {
        let (sequence, model) = (memory.sequence(id), &memory.arena().model);
        let Some(chunk) = &sequence.chunk else { return Ok(false) };
        let tokens = [&sequence.tokens[..], &chunk.tokens].concat();
        let (start, end) = (sequence.len(), tokens.len());
        let digest = Digests::new(&self.identity, &tokens).up_to(end);
        let label = Label { owner: self.owner, kind: Kind::Chunk, positions: start..end, digest };
        let bytes = paused::body_bytes(model, &label, chunk.checkpoints.len());
        let is_worthwhile = memory.read_tokens(id) - start >= bytes / BYTES_PER_SPARED_TOKEN;
        Ok(is_worthwhile && self.write(memory, id, start, Some((label, bytes)))?)
    }

    /// Writes the keys and values before `position`, and then a snapshot, or else this chunk, whose
    /// body has so many bytes.
    fn write(
        &mut self,
        memory: &mut Memory,
        id: SequenceId,
        position: usize,
        chunk: Option<(Label, usize)>,
    ) -> Result<bool> {
        // State of files that have changed could serve no later run.
        if memory.files().check().is_err() {
            return Ok(false);
        }
        let complaint = match self.try_write(memory, id, position, chunk) {
            Ok(()) => None,
            Err(Fault::Engine(error)) => return Err(error),
            Err(Fault::Disk(cause)) => Some(self.unsaved(cause)),
        };
        let last = std::mem::replace(&mut self.complaint, complaint.as_ref().map(Error::to_string));
        if let Some(complaint) = complaint.filter(|_| self.complaint != last) {
            (self.warn)(&complaint);
        }
        Ok(self.complaint.is_none())
    }

    fn unsaved(&self, cause: io::Error) -> Error {
        let error = cause.downcast().unwrap_or_else(|cause| {
            // Only the kind, since the text may name a temporary file, which differs each time.
            let fixes = [Fix::other("free some space"), Fix::Path(Setting::StateFolder)];
            Error::new(ErrorKind::Io, format!("{}.", cause.kind())).fixed_by(fixes)
        });
        let folder = self.folder.path.display();
        error.causing(&format!(
            "checkpoints cannot be saved in {folder}, so a restart will read the conversation again"
        ))
    }

    fn try_write(
        &mut self,
        memory: &mut Memory,
        id: SequenceId,
        position: usize,
        chunk: Option<(Label, usize)>,
    ) -> Result<(), Fault> {
        self.folder.prepare()?;
        let (mut listing, sequence) = (self.list(), memory.sequence(id));
        let (tokens, anchor) = (&sequence.tokens[..position], sequence.anchor);
        let mut trail = self.trail(&listing, tokens);
        let mut new = trail.lacking(Digests::new(&self.identity, tokens), self.owner, anchor);
        new.retain(|label| chunk.is_none() || label.kind == Kind::KeyValues);
        trail.snapshots.extend(new.iter().filter(|label| label.kind == Kind::Snapshot).cloned());

        let bodies = new.iter().map(|label| body_bytes(label, memory));
        let sizes = bodies.chain(chunk.iter().map(|&(_, bytes)| bytes)).map(file_bytes);
        if sizes.clone().max() > Some(pages::file_limit_bytes()) {
            let message = "a file would pass this process's size limit. Raise `ulimit -f`.";
            return Err(io::Error::other(Error::new(ErrorKind::Io, message)).into());
        }
        let (files, bytes) = (sizes.clone().count(), sizes.sum());
        quota::make_room(&self.folder, &self.options, &mut listing, &trail, bytes, files)?;
        for label in &new {
            transfer::write(&self.folder, memory, id, label)?;
        }
        if let Some((label, _)) = &chunk {
            paused::write(&self.folder, memory, id, label)?;
        }
        self.held_bytes = listing.bytes() + bytes;
        trail.pieces.extend(new.into_iter().filter(|label| label.kind == Kind::KeyValues));
        trail.pieces.sort_by_key(|piece| piece.positions.end);
        let anchored = trail.snapshots.iter().filter(|snapshot| snapshot.positions.end == anchor);
        self.folder.touch(trail.chain(0).chain(anchored).chain(trail.snapshots.last()));
        quota::thin(&self.folder, &mut trail, anchor);
        Ok(())
    }

    /// Extends a sequence, which has the room reserved, to `position` of `tokens`. Says whether it
    /// got there; if not, the files at fault have left the trail, and the sequence has only sound
    /// keys and values.
    pub fn load(
        &mut self,
        memory: &mut Memory,
        id: SequenceId,
        tokens: &[TokenId],
        position: usize,
        trail: &mut Trail,
    ) -> Result<bool> {
        if !self.load_pieces(memory, id, &tokens[..position], trail)? {
            return Ok(false);
        }
        let snapshot = trail.snapshot_by(position).cloned();
        if let Some(label) = &snapshot
            && let Some(cause) = transfer::read(&self.folder, memory, label, Some((id, 0..0)))?
        {
            self.weed(memory, trail, label, &cause)?;
            return Ok(false);
        }
        self.folder.touch(trail.chain(0).chain(&snapshot));
        Ok(true)
    }

    /// The same up to the trail's paused chunk, which the sequence then has, if it may take so many
    /// checkpoints. The file has then served its purpose.
    pub fn load_chunk(
        &mut self,
        memory: &mut Memory,
        id: SequenceId,
        tokens: &[TokenId],
        trail: &mut Trail,
        most_checkpoints: usize,
    ) -> Result<bool> {
        let Some(label) = trail.chunk.take() else { return Ok(false) };
        if !self.load_pieces(memory, id, &tokens[..label.positions.start], trail)? {
            return Ok(false);
        }
        let chunk = (&label, &tokens[label.positions.clone()]);
        match paused::read(&self.folder, memory, id, chunk, most_checkpoints) {
            Ok(is_loaded) => {
                self.folder.remove(&label);
                Ok(is_loaded)
            }
            Err(Fault::Engine(error)) => Err(error),
            Err(Fault::Disk(cause)) => {
                memory.sequence_mut(id).chunk = None;
                self.weed(memory, trail, &label, &cause).map(|()| false)
            }
        }
    }

    /// Extends a sequence's keys and values to all of `tokens`, and says whether it got there.
    fn load_pieces(
        &mut self,
        memory: &mut Memory,
        id: SequenceId,
        tokens: &[TokenId],
        trail: &mut Trail,
    ) -> Result<bool> {
        while let held = memory.sequence(id).len()
            && held < tokens.len()
        {
            let Some(label) = trail.piece_at(held).cloned() else { return Ok(false) };
            let wanted = held..label.positions.end.min(tokens.len());
            memory.sequence_mut(id).settled = false;
            if let Some(cause) =
                transfer::read(&self.folder, memory, &label, Some((id, wanted.clone())))?
            {
                self.weed(memory, trail, &label, &cause)?;
                return Ok(false);
            }
            memory.sequence_mut(id).tokens.extend(&tokens[wanted]);
        }
        Ok(true)
    }

    /// Favours the experts that were hot when this model was last used.
    pub fn recall_latest(&mut self, memory: &mut Memory) -> Result<()> {
        let mut entries = self.list().entries;
        entries
            .retain(|entry| entry.label.owner == self.owner && entry.label.kind == Kind::Snapshot);
        let Some(latest) = entries.iter().max_by_key(|entry| entry.used) else { return Ok(()) };
        match transfer::read(&self.folder, memory, &latest.label, None)? {
            Some(cause) => self.weed(memory, &mut Trail::default(), &latest.label, &cause),
            None => Ok(()),
        }
    }

    /// Deals with a file that could not be read. Damage seldom comes alone, and the next checkpoint
    /// will build on the trail's other files, so they are checked too.
    fn weed(
        &self,
        memory: &mut Memory,
        trail: &mut Trail,
        label: &Label,
        cause: &io::Error,
    ) -> Result<()> {
        trail.forget(label);
        // Another process needed the room.
        if cause.kind() == io::ErrorKind::NotFound {
            return Ok(());
        }
        let mut damaged = vec![label.clone()];
        for other in trail.pieces.iter().chain(&trail.snapshots) {
            damaged
                .extend(transfer::read(&self.folder, memory, other, None)?.map(|_| other.clone()));
        }
        for label in &damaged {
            self.folder.remove(label);
            trail.forget(label);
        }
        let (path, files) = (self.folder.path_of(label), damaged.len());
        let message = format!(
            "the checkpoint {} is unusable, because {cause}. Damaged files were removed ({files} in all), and their tokens will be read again.",
            path.display()
        );
        (self.warn)(&Error::new(ErrorKind::Io, message));
        Ok(())
    }

    fn list(&mut self) -> Listing {
        let listing = self.folder.list();
        if listing.abandoned > 0 {
            let message =
                format!("a half-written checkpoint in {} was removed.", self.folder.path.display());
            (self.warn)(&Error::new(ErrorKind::Io, message));
        }
        self.held_bytes = listing.bytes();
        listing
    }

    fn trail(&self, listing: &Listing, tokens: &[TokenId]) -> Trail {
        let labels = listing.entries.iter().map(|entry| &entry.label);
        Trail::new(
            labels.filter(|label| label.owner == self.owner),
            Digests::new(&self.identity, tokens),
        )
    }
}
