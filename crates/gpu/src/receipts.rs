//! Proof that the device ran what it was given.
//!
//! A driver may abandon a command buffer and still say that it has ended: wgpu does not ask Metal
//! why. So the last command of each writes a word of its own, and the host checks all those words
//! with every download. wgpu makes a command buffer of each compute pass, and of the copies between two.

use std::hash::{BuildHasher, RandomState};

use spillway_ops::Result;
use wgpu::{BindGroup, Buffer, CommandEncoder};

use crate::context::Context;
use crate::kernels::bindings::receipt;

/// The words are a ring, which is checked before it comes round.
const RING_WORDS: usize = 1024;
pub const RECEIPT_BYTES: usize = 4 * RING_WORDS;

pub struct Receipts {
    ring: Buffer,
    pub group: BindGroup,
    /// What even and odd laps of the ring write. New memory is unlikely to hold a random number.
    stamps: [u32; 2],
    stamp_buffer: Buffer,
    issued: usize,
    /// The numbers of those that have not been checked.
    pub due: Vec<usize>,
}

impl Receipts {
    pub fn new(context: &Context) -> Result<Self> {
        let stamp = RandomState::new().hash_one(()) as u32;
        let (stamps, ring) = ([stamp, !stamp], context.allocate(RECEIPT_BYTES)?);
        let stamp_buffer = context.transfer_buffer(size_of_val(&stamps), true);
        match stamp_buffer.get_mapped_range_mut(..) {
            Ok(mut view) => view.copy_from_slice(bytemuck::cast_slice(&stamps)),
            Err(cause) => context.fault.set(cause),
        }
        stamp_buffer.unmap();
        let group = context.bind_state(&ring, 0, RECEIPT_BYTES);
        context.fault.check()?;
        Ok(Self { ring, group, stamps, stamp_buffer, issued: 0, due: Vec::new() })
    }

    /// The arguments of the kernel that ends a compute pass.
    pub fn issue_for_kernels(&mut self) -> receipt::Arguments {
        let (word, lap) = self.issue();
        receipt::Arguments { word: word as u32, stamp: self.stamps[lap] }
    }

    /// Ends a run of copies.
    pub fn issue_for_copies(&mut self, encoder: &mut CommandEncoder) {
        let (word, lap) = self.issue();
        let (from, to) = (4 * lap as u64, 4 * word as u64);
        encoder.copy_buffer_to_buffer(&self.stamp_buffer, from, &self.ring, to, 4);
    }

    /// Copies the ring to the start of `to`.
    pub fn collect(&self, encoder: &mut CommandEncoder, to: &Buffer) {
        encoder.copy_buffer_to_buffer(&self.ring, 0, to, 0, RECEIPT_BYTES as u64);
    }

    /// Whether what was collected has every receipt since the last check. If the collecting was
    /// itself abandoned, the last is missing.
    pub fn check(&mut self, collected: &[u8]) -> bool {
        let words = collected.as_chunks::<4>().0;
        self.due.drain(..).all(|number| {
            let (word, lap) = place(number);
            u32::from_le_bytes(words[word]) == self.stamps[lap]
        })
    }

    /// The other half of the ring is more than one submission can take.
    pub fn are_running_out(&self) -> bool {
        self.due.first().is_some_and(|oldest| self.issued - oldest > RING_WORDS / 2)
    }

    fn issue(&mut self) -> (usize, usize) {
        self.due.push(self.issued);
        self.issued += 1;
        place(self.issued - 1)
    }
}

/// A receipt's word, and which stamp it has.
fn place(number: usize) -> (usize, usize) {
    (number % RING_WORDS, number / RING_WORDS % 2)
}
