//! Writing a checkpoint: the keys and values that the disk lacks, and a snapshot of the rest.

use std::io;

use spillway_ops::SequenceId;
use spillway_store::pages;

use super::folder::{Listing, MOST_FILES};
use super::record::{Kind, Label, Record, file_bytes};
use super::trail::{Digests, Trail};
use super::{Archive, Fault, body_bytes, contents, ledger};
use crate::runner::Runner;
use crate::state::{pieces, thinnest};
use crate::{Bytes, Result};

/// Snapshots along one conversation. Thinned, they cover any length with a short way back.
const MOST_SNAPSHOTS: usize = 16;

impl Archive {
    /// Saves the first `position` tokens of a sequence, and says whether they are now on the disk.
    pub fn save(&mut self, runner: &mut Runner, id: SequenceId, position: usize) -> Result<bool> {
        // State of files that have changed could serve no later run.
        if position < self.worthwhile_tokens || runner.files.check().is_err() {
            return Ok(false);
        }
        let cause = match self.try_save(runner, id, position) {
            Ok(()) => None,
            Err(Fault::Engine(error)) => return Err(error),
            // The text without the name of a temporary file, which differs each time.
            Err(Fault::Disk(cause)) if cause.kind() != io::ErrorKind::Other => {
                Some(format!("{}. Free some space or choose another --state-dir", cause.kind()))
            }
            Err(Fault::Disk(cause)) => Some(cause.to_string()),
        };
        if let Some(cause) = cause.as_ref().filter(|_| cause != self.complaint) {
            let folder = self.folder.path.display();
            (self.warn)(&format!(
                "checkpoints cannot be saved in {folder}, so a restart will read the conversation again: {cause}."
            ));
        }
        self.complaint = cause;
        Ok(self.complaint.is_none())
    }

    fn try_save(
        &mut self,
        runner: &mut Runner,
        id: SequenceId,
        position: usize,
    ) -> Result<(), Fault> {
        self.folder.prepare()?;
        let (mut listing, sequence) = (self.list(), &runner.sequences[id.0]);
        let (tokens, anchor) = (&sequence.tokens[..position], sequence.anchor);
        let mut trail = self.trail(&listing, tokens);
        let held: Vec<_> = trail.chain(0).cloned().collect();

        let (mut digests, owner) = (Digests::new(&self.identity, tokens), self.owner());
        let mut label = |kind, positions: std::ops::Range<usize>| Label {
            owner,
            kind,
            digest: digests.up_to(positions.end),
            positions,
        };
        let mut new = Vec::new();
        let mut reach = held.last().map_or(0, |piece| piece.positions.end);
        // A gap, such as a damaged file leaves, is filled without writing what follows it again.
        while let Some(piece) = pieces(reach..position, anchor).next() {
            reach = trail.chain(piece.end).last().map_or(piece.end, |last| last.positions.end);
            new.push(label(Kind::KeyValues, piece));
        }
        let snapshot = label(Kind::Snapshot, 0..position);
        if !trail.snapshots.contains(&snapshot) {
            trail.snapshots.push(snapshot.clone());
            new.push(snapshot.clone());
        }

        let sizes = new.iter().map(|label| file_bytes(body_bytes(label, runner)));
        if sizes.clone().max() > Some(pages::file_limit_bytes()) {
            return Err(io::Error::other(
                "a file would pass this process's size limit. Raise `ulimit -f`",
            )
            .into());
        }
        let bytes = sizes.sum();
        self.make_room(&mut listing, &trail, bytes, new.len())?;
        for label in &new {
            self.write(runner, id, label)?;
        }
        self.held_bytes = listing.bytes() + bytes;
        trail.pieces.extend(new.into_iter().filter(|label| label.kind == Kind::KeyValues));
        trail.pieces.sort_by_key(|piece| piece.positions.end);
        let anchored = trail.snapshots.iter().filter(|snapshot| snapshot.positions.end == anchor);
        self.folder.touch(trail.chain(0).chain(anchored).chain([&snapshot]));
        self.thin(&mut trail, anchor);
        Ok(())
    }

    /// Removes the files that were used longest ago, except those that the checkpoint builds on.
    fn make_room(
        &self,
        listing: &mut Listing,
        trail: &Trail,
        bytes: u64,
        files: usize,
    ) -> io::Result<()> {
        let quota_bytes = self.options.quota_bytes;
        let is_needed =
            |label: &Label| trail.pieces.contains(label) || trail.snapshots.last() == Some(label);
        let needed = listing.entries.iter().filter(|entry| is_needed(&entry.label));
        let (needed_bytes, mut held_bytes) =
            (bytes + needed.map(|entry| entry.bytes).sum::<u64>(), listing.bytes());
        let most_bytes = quota_bytes.min(held_bytes.saturating_add(self.folder.writable_bytes()));
        if needed_bytes > quota_bytes {
            return Err(io::Error::other(format!(
                "it is larger than the quota of {}. Raise --state-quota",
                Bytes(quota_bytes)
            )));
        }
        if needed_bytes > most_bytes {
            return Err(io::ErrorKind::StorageFull.into());
        }
        if bytes > 0 && !ledger::spend(&self.folder.path, bytes, self.options.daily_limit_bytes)? {
            let limit = Bytes(self.options.daily_limit_bytes);
            return Err(io::Error::other(format!(
                "today's writes have reached their limit of {limit}. Raise --state-daily-limit"
            )));
        }
        listing.entries.sort_unstable_by_key(|entry| entry.used);
        let mut held_files = listing.entries.len();
        listing.entries.retain(|entry| {
            let is_over = held_bytes + bytes > most_bytes || held_files + files > MOST_FILES;
            let stays = !is_over || is_needed(&entry.label);
            if !stays {
                self.folder.remove(&entry.label);
                (held_bytes, held_files) = (held_bytes - entry.bytes, held_files - 1);
            }
            stays
        });
        Ok(())
    }

    fn write(&self, runner: &mut Runner, id: SequenceId, label: &Label) -> Result<(), Fault> {
        let lead: Vec<u8> = match label.kind {
            Kind::KeyValues => runner.sequences[id.0].tokens[label.positions.clone()]
                .iter()
                .flat_map(|token| token.to_le_bytes())
                .collect(),
            Kind::Snapshot => runner.heat().flat_map(|(heat, _)| heat.to_le_bytes()).collect(),
        };
        let partial = self.folder.begin_file()?;
        let mut record = Record::create(partial.as_file(), label)?;
        record.write(&lead)?;
        runner.export(id, &contents(label, runner).0, |layer| {
            record.write(layer).map_err(Fault::Disk)
        })?;
        record.seal()?;
        partial.persist(self.folder.path_of(label)).map_err(|refusal| refusal.error)?;
        Ok(())
    }

    fn thin(&self, trail: &mut Trail, anchor: usize) {
        while trail.snapshots.len() > MOST_SNAPSHOTS {
            let positions: Vec<_> =
                trail.snapshots.iter().map(|label| label.positions.end).collect();
            let Some(index) = thinnest(&positions, anchor) else { return };
            self.folder.remove(&trail.snapshots.remove(index));
        }
    }
}
