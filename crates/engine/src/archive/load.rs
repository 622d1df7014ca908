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
    /// got there; if not, the file at fault has left the trail, and the sequence has only sound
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
            if !self.read(runner, label, Some((id, wanted.clone())))? {
                trail.forget(label);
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
        match entries.iter().max_by_key(|entry| entry.used) {
            Some(latest) => self.read(runner, &latest.label, None).map(drop),
            None => Ok(()),
        }
    }

    /// Says whether the file was sound, and removes it if not.
    fn read(
        &self,
        runner: &mut Runner,
        label: &Label,
        into: Option<(SequenceId, Range<usize>)>,
    ) -> Result<bool> {
        match self.try_read(runner, label, into) {
            Ok(()) => Ok(true),
            Err(Fault::Engine(error)) => Err(error),
            // Another process needed the room.
            Err(Fault::Disk(cause)) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
            Err(Fault::Disk(cause)) => {
                self.folder.remove(label);
                let path = self.folder.path_of(label);
                (self.warn)(&format!(
                    "the checkpoint {} is unusable, because {cause}. It was removed, and its tokens will be read again.",
                    path.display()
                ));
                Ok(false)
            }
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
            runner
                .backend
                .store()
                .recall(lead.as_chunks().0.iter().copied().map(u16::from_le_bytes));
        }
        Ok(())
    }
}
