//! Reading a checkpoint into a sequence.

use std::fs::File;
use std::io;
use std::ops::Range;

use spillway_ops::SequenceId;

use super::record::{Kind, Label, Record};
use super::{Archive, Fault, Trail, body_bytes, contents};
use crate::runner::Runner;
use crate::state::Part;
use crate::{Result, TokenId};

impl Archive {
    /// Extends a sequence, which has the room reserved, to `position` of `tokens`. Says whether it
    /// got there; if not, the files at fault have left the trail, and the sequence has only sound
    /// keys and values.
    pub fn load(
        &mut self,
        runner: &mut Runner,
        id: SequenceId,
        tokens: &[TokenId],
        position: usize,
        trail: &mut Trail,
    ) -> Result<bool> {
        let held = runner.sequences[id.0].len();
        let pieces =
            trail.chain(held).take_while(|piece| piece.positions.start.max(held) < position);
        let labels: Vec<_> = pieces.chain(trail.snapshot_by(position)).cloned().collect();
        for label in &labels {
            let wanted = match label.kind {
                Kind::KeyValues => runner.sequences[id.0].len()..label.positions.end.min(position),
                Kind::Snapshot => 0..0,
            };
            if label.kind == Kind::KeyValues && wanted.is_empty() {
                continue;
            }
            if let Some(cause) = self.read(runner, label, Some((id, wanted.clone())))? {
                self.weed(runner, trail, label, &cause)?;
                return Ok(false);
            }
            runner.sequences[id.0].tokens.extend(&tokens[wanted]);
        }
        self.folder.touch(trail.chain(0).chain(labels.last()));
        Ok(true)
    }

    /// Favours the experts that were hot when this model was last used.
    pub fn recall_latest(&mut self, runner: &mut Runner) -> Result<()> {
        let mut entries = self.list().entries;
        entries.retain(|entry| {
            entry.label.owner == self.owner() && entry.label.kind == Kind::Snapshot
        });
        let Some(latest) = entries.iter().max_by_key(|entry| entry.used) else { return Ok(()) };
        match self.read(runner, &latest.label, None)? {
            Some(cause) => self.weed(runner, &mut Trail::default(), &latest.label, &cause),
            None => Ok(()),
        }
    }

    /// Deals with a file that could not be read. Damage seldom comes alone, and the next checkpoint
    /// will build on the trail's other files, so they are checked too.
    fn weed(
        &self,
        runner: &mut Runner,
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
            damaged.extend(self.read(runner, other, None)?.map(|_| other.clone()));
        }
        for label in &damaged {
            self.folder.remove(label);
            trail.forget(label);
        }
        let (path, files) = (self.folder.path_of(label), damaged.len());
        (self.warn)(&format!(
            "the checkpoint {} is unusable, because {cause}. Damaged files were removed ({files} in all), and their tokens will be read again.",
            path.display()
        ));
        Ok(())
    }

    /// Gives the reason if the file is not sound.
    fn read(
        &self,
        runner: &mut Runner,
        label: &Label,
        into: Option<(SequenceId, Range<usize>)>,
    ) -> Result<Option<io::Error>> {
        match self.try_read(runner, label, into) {
            Ok(()) => Ok(None),
            Err(Fault::Disk(cause)) => Ok(Some(cause)),
            Err(Fault::Engine(error)) => Err(error),
        }
    }

    fn try_read(
        &self,
        runner: &mut Runner,
        label: &Label,
        into: Option<(SequenceId, Range<usize>)>,
    ) -> Result<(), Fault> {
        let file = File::open(self.folder.path_of(label))?;
        let mut record = Record::open(&file, label, body_bytes(label, runner))?;
        let (part, lead_bytes) = contents(label, runner);
        let mut lead = vec![0; lead_bytes];
        record.read(&mut lead)?;
        match into {
            Some((id, wanted)) => {
                runner.import(id, &part, wanted, |layer| record.read(layer).map_err(Fault::Disk))?
            }
            None => record.skip(part.bytes(&runner.arena.model))?,
        }
        record.verify()?;
        if part == Part::Recurrent {
            runner.recall_heat(lead.as_chunks().0.iter().copied().map(u16::from_le_bytes));
        }
        Ok(())
    }
}
