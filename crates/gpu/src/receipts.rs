//! Proof that the device ran what it was given.
//!
//! A driver may abandon work and still say that it has ended: wgpu does not ask Metal why. So the
//! last command of each run of dispatches or of copies writes a word of its own, and the host checks
//! all those words with every download. Metal may overlap two runs, so one word would not do for both.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use spillway_ops::Result;

use crate::context::Context;
use crate::driver::{BindGroup, Buffer, Command, Dispatch, Mapped, Pipeline};
use crate::kernels::bindings::receipt;
use crate::shaders::Shader;
use crate::stream::words_of;

/// The words are rings, which are checked before they come round. Runs that are recorded early have
/// the second, since any number of others may go ahead of them.
const RING_WORDS: usize = 1024;
pub const RECEIPT_BYTES: usize = 4 * 2 * RING_WORDS;
/// The most runs in one submission.
pub const MOST_RUNS: usize = RING_WORDS / 4;

/// A word, and what it must hold.
pub type Due = (usize, u32);

pub struct Receipts {
    ring: Buffer,
    group: BindGroup,
    pipeline: Arc<Pipeline>,
    /// What even and odd laps of the ring write. New memory is unlikely to hold a random number.
    stamps: [u32; 2],
    stamp_buffer: Buffer,
    issued: [usize; 2],
    /// Those that the next check expects.
    pub due: Vec<Due>,
}

impl Receipts {
    #[allow(unsafe_code)]
    pub fn new(context: &mut Context) -> Result<Self> {
        let stamp = RandomState::new().hash_one(()) as u32;
        let (stamps, ring) = ([stamp, !stamp], context.allocate(RECEIPT_BYTES)?);
        let mut mapped = Mapped::for_writing(&context.driver, size_of_val(&stamps))?;
        // SAFETY: no command has the buffer yet.
        unsafe { mapped.write(0, bytemuck::cast_slice(&stamps)) };
        let group = context.bind_state(&ring, 0, RECEIPT_BYTES)?;
        let (pipeline, stamp_buffer) = (context.pipeline(Shader::Receipt)?, mapped.buffer);
        Ok(Self { ring, group, pipeline, stamps, stamp_buffer, issued: [0; 2], due: Vec::new() })
    }

    /// The command that ends a run, after `last`.
    pub fn issue(&mut self, last: &Command, is_early: bool) -> Command {
        let (ring, issued) = (usize::from(is_early), &mut self.issued[usize::from(is_early)]);
        let (word, lap) = (ring * RING_WORDS + *issued % RING_WORDS, *issued / RING_WORDS % 2);
        *issued += 1;
        self.due.push((word, self.stamps[lap]));
        let Command::Dispatch(last) = last else {
            let (from, to) = ((self.stamp_buffer.clone(), 4 * lap), (self.ring.clone(), 4 * word));
            return Command::Copy { from, to, bytes: 4 };
        };
        Command::Dispatch(Dispatch {
            pipeline: self.pipeline.clone(),
            common: last.common.clone(),
            bound: Some(self.group.clone()),
            arguments: words_of(&receipt::Arguments { word: word as u32, stamp: self.stamps[lap] }),
            grid: [1; 3],
            is_beside: false,
        })
    }

    /// Takes the rings to the start of `to`, for the host.
    pub fn collect(&self, to: &Buffer) -> [Command; 2] {
        let (from, bytes) = ((self.ring.clone(), 0), RECEIPT_BYTES);
        [Command::Copy { from, to: (to.clone(), 0), bytes }, Command::Reveal(to.clone())]
    }

    /// Whether what was collected has every receipt since the last check. If the collecting was
    /// itself abandoned, the last is missing.
    pub fn check(&mut self, collected: &[u8]) -> bool {
        let words = collected.as_chunks::<4>().0;
        self.due.drain(..).all(|(word, stamp)| u32::from_le_bytes(words[word]) == stamp)
    }

    /// Whether only one more submission is sure to fit in the ring.
    pub fn are_running_out(&self) -> bool {
        self.due.len() >= RING_WORDS - 2 * MOST_RUNS
    }
}
