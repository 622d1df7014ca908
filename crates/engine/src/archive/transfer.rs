//! A piece of keys and values or a snapshot, from a sequence to the disk and back.

use std::fs::File;
use std::io;
use std::ops::Range;

use spillway_ops::SequenceId;

use super::folder::Folder;
use super::record::{Kind, Label, Record};
use crate::runner::Memory;
use crate::sequence::Checkpoint;
use crate::state::Part;
use crate::{Error, Result};

pub enum Fault {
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

pub fn write(
    folder: &Folder,
    memory: &mut Memory,
    id: SequenceId,
    label: &Label,
) -> Result<(), Fault> {
    let lead: Vec<u8> = match label.kind {
        Kind::KeyValues => memory.sequence(id).tokens[label.positions.clone()]
            .iter()
            .flat_map(|token| token.to_le_bytes())
            .collect(),
        _ => memory.heat().flat_map(|(heat, _)| heat.to_le_bytes()).collect(),
    };
    let partial = folder.begin_file()?;
    let mut record = Record::create(partial.as_file(), label)?;
    record.write(&lead)?;
    let (part, _) = contents(label, memory);
    let is_taken =
        |kept: &&Checkpoint| part == Part::Recurrent && kept.position == label.positions.end;
    match memory.sequence(id).checkpoints.iter().find(is_taken) {
        Some(checkpoint) => record.write(&checkpoint.bytes)?,
        None => memory.export(id, &part, |layer| record.write(layer).map_err(Fault::Disk))?,
    }
    record.seal()?;
    partial.persist(folder.path_of(label)).map_err(|refusal| refusal.error)?;
    Ok(())
}

/// Gives the reason if the file is not sound.
pub fn read(
    folder: &Folder,
    memory: &mut Memory,
    label: &Label,
    into: Option<(SequenceId, Range<usize>)>,
) -> Result<Option<io::Error>> {
    match try_read(folder, memory, label, into) {
        Ok(()) => Ok(None),
        Err(Fault::Disk(cause)) => Ok(Some(cause)),
        Err(Fault::Engine(error)) => Err(error),
    }
}

fn try_read(
    folder: &Folder,
    memory: &mut Memory,
    label: &Label,
    into: Option<(SequenceId, Range<usize>)>,
) -> Result<(), Fault> {
    let file = File::open(folder.path_of(label))?;
    let mut record = Record::open(&file, label, body_bytes(label, memory))?;
    let (part, lead_bytes) = contents(label, memory);
    let mut lead = vec![0; lead_bytes];
    record.read(&mut lead)?;
    match into {
        Some((id, wanted)) => {
            memory.import(id, &part, wanted, |layer| record.read(layer).map_err(Fault::Disk))?
        }
        None => record.skip(part.bytes(&memory.arena().model))?,
    }
    record.verify()?;
    if part == Part::Recurrent {
        memory.recall_heat(lead.as_chunks().0.iter().copied().map(u16::from_le_bytes));
    }
    Ok(())
}

/// The part of the state that a file holds, and the bytes before it: its tokens, or the heat.
fn contents(label: &Label, memory: &Memory) -> (Part, usize) {
    match label.kind {
        Kind::KeyValues => (Part::KeyValues(label.positions.clone()), 4 * label.positions.len()),
        _ => (Part::Recurrent, 2 * memory.arena().experts),
    }
}

pub fn body_bytes(label: &Label, memory: &Memory) -> usize {
    let (part, lead_bytes) = contents(label, memory);
    lead_bytes + part.bytes(&memory.arena().model)
}
