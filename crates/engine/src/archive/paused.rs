//! A paused chunk, from a sequence to the disk and back.

use std::fs::File;
use std::io;

use spillway_ops::SequenceId;

use super::folder::Folder;
use super::record::{Label, Record};
use super::transfer::Fault;
use crate::runner::Memory;
use crate::sequence::MOST_CHUNK_CHECKPOINTS;
use crate::state::{Part, paused_floats, pieces};
use crate::{Model, TokenId};

/// The layers that are done, and then each checkpoint's position or zero.
type Lead = [[u8; 4]; 1 + MOST_CHUNK_CHECKPOINTS];

/// Where a chunk lies matters too, since a group's row belongs to its last position.
pub fn body_bytes(model: &Model, label: &Label, checkpoints: usize) -> usize {
    size_of::<Lead>()
        + 4 * paused_floats(model, label.positions.len())
        + (checkpoints + 1) * Part::Recurrent.bytes(model)
        + Part::KeyValues(label.positions.clone()).bytes(model)
}

pub fn write(
    folder: &Folder,
    memory: &mut Memory,
    id: SequenceId,
    label: &Label,
) -> Result<(), Fault> {
    let chunk = memory.sequence(id).chunk.as_ref().expect("a chunk is paused");
    let mut numbers =
        [chunk.done_layers].into_iter().chain(chunk.checkpoints.iter().map(|it| it.position));
    let lead: Lead = std::array::from_fn(|_| (numbers.next().unwrap_or(0) as u32).to_le_bytes());
    let partial = folder.begin_file()?;
    let mut record = Record::create(partial.as_file(), label)?;
    record.write(lead.as_flattened())?;
    record.write(&chunk.rows)?;
    chunk.checkpoints.iter().try_for_each(|checkpoint| record.write(&checkpoint.bytes))?;
    for part in parts(label) {
        memory.export(id, &part, |layer| record.write(layer).map_err(Fault::Disk))?;
    }
    record.seal()?;
    partial.persist(folder.path_of(label)).map_err(|refusal| refusal.error)?;
    Ok(())
}

/// Gives a sequence, which holds the tokens before them, the chunk of `tokens`. It does not if the
/// chunk could not go on in the memory that there is. Otherwise its recurrent state is lost, even
/// if this fails.
pub fn read(
    folder: &Folder,
    memory: &mut Memory,
    id: SequenceId,
    (label, tokens): (&Label, &[TokenId]),
    most_checkpoints: usize,
) -> Result<bool, Fault> {
    let (model, path) = (memory.arena().model.clone(), folder.path_of(label));
    let mut lead = Lead::default();
    Record::peek(&File::open(&path)?, label, lead.as_flattened_mut())?;
    let [done_layers, positions @ ..] = lead.map(|word| u32::from_le_bytes(word) as usize);
    let positions = Vec::from_iter(positions.into_iter().take_while(|&position| position > 0));
    let bounds = [&[label.positions.start], &positions[..], &[label.positions.end]].concat();
    if !(1..model.network().layers()).contains(&done_layers) || !bounds.is_sorted_by(|a, b| a < b) {
        return Err(io::Error::other("its layers or positions are out of range").into());
    }
    if positions.len() > most_checkpoints || !memory.can_pause(id, tokens.len(), positions.len()) {
        return Ok(false);
    }

    let file = File::open(&path)?;
    let mut record = Record::open(&file, label, body_bytes(&model, label, positions.len()))?;
    record.skip(size_of::<Lead>())?;
    memory.begin_chunk(id, tokens, &positions)?;
    memory.reserve(memory.demand(1), 1)?;
    let sequence = memory.sequence_mut(id);
    let chunk = sequence.chunk.as_mut().expect("it has just begun");
    (chunk.done_layers, sequence.settled) = (done_layers, false);
    record.read(&mut chunk.rows)?;
    chunk.checkpoints.iter_mut().try_for_each(|checkpoint| record.read(checkpoint.bytes_mut()))?;
    for part in parts(label) {
        memory
            .import(id, &part, part.positions(), |layer| record.read(layer).map_err(Fault::Disk))?;
    }
    record.verify()?;
    Ok(true)
}

fn parts(label: &Label) -> impl Iterator<Item = Part> {
    [Part::Recurrent].into_iter().chain(pieces(label.positions.clone(), 0).map(Part::KeyValues))
}
