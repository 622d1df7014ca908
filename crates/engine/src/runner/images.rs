//! A sequence's images, from their files to rows of the decoder's input.

use std::ops::ControlFlow;
use std::sync::Arc;

use spillway_models::{Frame, ImageSpan, Run};
use spillway_ops::{Operations, SequenceId};
use spillway_store::Files;

use super::Memory;
use crate::vision::{Load, Shown};
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub struct Images {
    /// Those of the sequences that requests are using.
    pub spans: Arc<[ImageSpan]>,
    pub encoded: Vec<Encoded>,
}

impl Images {
    pub fn show(&mut self, memory: &mut Memory, sequence: SequenceId, images: &[Shown]) {
        let span = |shown: &Shown| ImageSpan {
            sequence,
            position: shown.positions.start,
            grid: shown.grid,
        };
        self.encoded.clear();
        // Text alone never calls the allocator.
        if !(images.is_empty() && self.spans.is_empty()) {
            let others = self.spans.iter().copied().filter(|span| span.sequence != sequence);
            self.spans = others.chain(images.iter().map(span)).collect();
        }
        let held = &mut memory.sequences[sequence.0];
        // Keys and values can be cut anywhere, but an image is read whole.
        let is_cut =
            |shown: &&Shown| (shown.positions.start + 1..shown.positions.end).contains(&held.len());
        if let Some(cut) = images.iter().find(is_cut) {
            held.truncate(cut.positions.start);
        }
        held.unread_images = images.into();
        forget_read(memory, sequence);
    }

    pub fn encode(
        &mut self,
        memory: &mut Memory,
        Run { sequence, position, tokens, .. }: Run,
        after_layer: &mut dyn FnMut() -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        let mut encoded = Vec::new();
        for shown in memory.sequences[sequence.0].unread_images.clone() {
            if shown.positions.end > position + tokens {
                break;
            }
            let Some(floats) = rows_of(memory, sequence, &shown, after_layer)? else {
                return Ok(ControlFlow::Break(()));
            };
            encoded.push(Encoded { row: shown.positions.start - position, floats });
        }
        self.encoded = encoded;
        Ok(ControlFlow::Continue(()))
    }
}

pub fn forget_read(memory: &mut Memory, sequence: SequenceId) {
    let held = &mut memory.sequences[sequence.0];
    held.unread_images.retain(|shown| shown.positions.end > held.tokens.len());
    let vision = held.unread_images.first().and_then(|_| memory.arena.model.vision().ok());
    held.image_load =
        vision.map_or_else(Load::default, |vision| Load::of(&vision.tower, &held.unread_images));
    held.image_bytes = memory.arena.image_bytes(held.image_load);
}

fn rows_of(
    memory: &mut Memory,
    sequence: SequenceId,
    Shown { image, grid, size, .. }: &Shown,
    after_layer: &mut dyn FnMut() -> ControlFlow<()>,
) -> Result<Option<Vec<f32>>> {
    let (model, load) = (memory.arena.model.clone(), memory.sequences[sequence.0].image_load);
    let (vision, network) = (model.vision()?, model.network());
    lend(memory, load.rows_bytes + load.decoding_bytes, 0)?;
    let pixels = image.pixels(*size);
    let pixels = pixels.inspect_err(|error| vision.damaged.note(image, error))?;

    lend(memory, load.rows_bytes + load.tower_bytes, load.scratch_floats)?;
    let (files, mut staging) = (Files::new(vision.files.clone())?, Vec::new());
    let read =
        &mut |matrix: &_, out: &mut [f32]| Ok(files.read_floats(matrix, &mut staging, out)?);
    let mut floats = vec![0.0; grid.tokens() * vision.tower.width()];
    let machine = (&mut *memory.backend as _, read as _);
    if vision.tower.encode(machine, (*grid, &pixels), after_layer, &mut floats)?.is_break() {
        return Ok(None);
    }
    files.check()?;
    if !floats.iter().all(|value| value.is_finite()) {
        let message = "the vision tower gave values that are not finite, so its weights are damaged or the back end is at fault. Download it again if its checksum is not the publisher's, or else use another back end.";
        return Err(Error::new(ErrorKind::Model, message));
    }
    // The decoder scales its input, which an image's rows are not to be.
    floats.iter_mut().for_each(|value| *value /= network.embedding_scale());
    Ok(Some(floats))
}

/// Has the expert cache give up so much host and scratch memory, until the next pass.
fn lend(memory: &mut Memory, host_bytes: u64, scratch_floats: usize) -> Result<()> {
    let mut demand = memory.demand(1);
    demand.borrowed_bytes += host_bytes;
    memory.divide(demand, memory.arena.tower_shares(demand, scratch_floats))
}

/// An image's rows, which wait for the next pass.
pub struct Encoded {
    /// The first one's place in that pass.
    row: usize,
    floats: Vec<f32>,
}

impl Encoded {
    pub fn bytes(&self) -> u64 {
        size_of_val(&*self.floats) as u64
    }

    /// Takes the place of the placeholder's embeddings.
    pub fn write(self, ops: &mut dyn Operations, Frame { embedded, .. }: Frame) {
        let rows = self.row..self.row + self.floats.len() / embedded.width;
        ops.write(embedded.slice(rows), &self.floats);
    }
}
