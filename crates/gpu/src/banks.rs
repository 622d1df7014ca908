//! The expert slots on the device: a list of buffers, each a run of slots.
//!
//! A buffer cannot change size, and a dispatch sees one. So banks are as large as possible, except
//! that they halve towards the end of the list, where giving up a few slots costs only a few more.

use std::ops::Range;

use bytemuck::Zeroable;
use spillway_ops::{Error, Expert, Result};
use spillway_store::{Landing, Lease, PARTS, SlotId, Store};
use wgpu::{BindGroup, Buffer};

use crate::context::Context;
use crate::dense::PLANE_ALIGNMENT;
use crate::footprint::Footprint;
use crate::kernels::experts::Job;
use crate::platform::{self, IMPORT_ALIGNMENT};
use crate::stream::Stream;

/// The most banks that are not full.
pub const MOST_SMALL_BANKS: usize = 12;

/// Halving stops at this share of a full bank.
const SMALLEST_SHARE: usize = 64;

/// Where a staged expert's parts go in its slot, and the bytes that they take.
pub fn pack(expert: &Expert) -> ([usize; PARTS], usize) {
    let mut end = 0;
    let offsets = expert.parts().map(|part| {
        let start = end;
        end += part.bytes.next_multiple_of(PLANE_ALIGNMENT);
        start
    });
    (offsets, end)
}

pub struct Bank {
    buffer: Buffer,
    pub group: BindGroup,
    slots: Range<usize>,
    /// Bytes before the first slot, where imported memory had to start on a page.
    lead_bytes: usize,
}

pub struct Banks {
    pub list: Vec<Bank>,
    /// Whether the banks are the store's own memory.
    pub imported: bool,
    /// If not, the store's staging buffers and their address, where the device can copy from them.
    staging: Option<(Buffer, usize)>,
    slot_bytes: usize,
    bank_slots: usize,
}

impl Banks {
    /// The banks must be dropped before `store`, with the device idle.
    pub fn new(context: &Context, footprint: &Footprint, store: &Store) -> Self {
        let staging_bytes = footprint.staging_bytes();
        let staging = (1..=footprint.hardware.binding_bytes).contains(&staging_bytes);
        let staging = staging.then(|| import(context, store, 0..staging_bytes).ok()).flatten();
        Self {
            staging: staging.map(|(buffer, _)| (buffer, store.memory().addr())),
            list: Vec::new(),
            imported: footprint.landing == Landing::InSlots,
            slot_bytes: footprint.slot_bytes,
            bank_slots: footprint.bank_slots,
        }
    }

    pub fn slots(&self) -> usize {
        self.list.last().map_or(0, |bank| bank.slots.end)
    }

    /// Where a leased expert is on the device. If it was staged, this queues its copy, and frees
    /// its staging buffer unless the device is still to read that.
    pub fn place(&self, stream: &mut Stream, lease: &mut Lease, shape: &Expert) -> Job {
        let SlotId(slot) = lease.slot();
        let index = self.list.partition_point(|bank| bank.slots.end <= slot);
        let bank = &self.list[index];
        let start = bank.lead_bytes + (slot - bank.slots.start) * self.slot_bytes;
        let offsets = if self.imported { lease.offsets() } else { pack(shape).0 };
        let offsets = offsets.map(|offset| start + offset);

        if !self.imported
            && let Some(parts) = lease.parts()
        {
            let mut lent = false;
            for (part, offset) in parts.into_iter().zip(offsets).filter(|it| !it.0.is_empty()) {
                match &self.staging {
                    // The device copies whole words only.
                    Some((staging, address)) if part.as_ptr().addr().is_multiple_of(4) => {
                        let from = (staging, part.as_ptr().addr() - address);
                        stream.copy(from, (&bank.buffer, offset), part.len().next_multiple_of(4));
                        lent = true;
                    }
                    _ => stream.upload(&bank.buffer, offset, part),
                }
            }
            if !lent {
                lease.release_parts();
            }
        }
        let (planes, expert) = (offsets.map(|offset| offset as u32), lease.expert().into());
        Job { planes, bank: index as u32, expert, ..Job::zeroed() }
    }

    /// Frees the banks that have no place among `slots`. The device must be idle.
    pub fn trim(&mut self, store: &mut Store, slots: usize) {
        let sizes: Vec<usize> = self.list.iter().map(|bank| bank.slots.len()).collect();
        self.list.truncate(banks_to_keep(&sizes, slots, self.bank_slots));
        // The store's own memory keeps its experts while it is imported again.
        store.resize(if self.imported { slots.min(store.slots()) } else { self.slots() });
    }

    /// Adds banks up to `slots`, after [`Self::trim`].
    pub fn extend(&mut self, context: &Context, store: &mut Store, slots: usize) -> Result<()> {
        let grown = halves(slots - self.slots(), self.bank_slots).try_for_each(|count| {
            let slots = self.slots()..self.slots() + count;
            let (buffer, lead_bytes) = if self.imported {
                import(context, store, slots.start * self.slot_bytes..slots.end * self.slot_bytes)?
            } else {
                (context.allocate(count * self.slot_bytes)?, 0)
            };
            self.list.push(Bank {
                group: context.bind_weights(&buffer),
                buffer,
                slots,
                lead_bytes,
            });
            context.fault.check()
        });
        store.resize(self.slots());
        grown
    }
}

/// A buffer over the pages that hold some of the store's memory, and where in it that starts.
#[allow(unsafe_code)]
fn import(context: &Context, store: &Store, range: Range<usize>) -> Result<(Buffer, usize)> {
    let lead_bytes = range.start % IMPORT_ALIGNMENT;
    let start = store.memory().wrapping_add(range.start - lead_bytes);
    let bytes = (lead_bytes + range.len()).next_multiple_of(IMPORT_ALIGNMENT);
    // SAFETY: the store's memory is aligned and mapped to a larger grain than this. `trim` drops a
    // bank before the store releases its memory, and the mixer drops the banks before the store,
    // both with the device idle.
    let buffer = unsafe { platform::import(&context.device, start, bytes) }.ok_or_else(|| {
        Error::Device(format!(
            "the GPU refused to map {bytes} bytes of memory. Use a smaller --memory, or --backend cpu."
        ))
    })?;
    Ok((buffer, lead_bytes))
}

/// The sizes of new banks that hold `slots`.
fn halves(mut slots: usize, bank_slots: usize) -> impl Iterator<Item = usize> {
    let smallest = bank_slots.div_ceil(SMALLEST_SHARE);
    std::iter::from_fn(move || {
        let size = slots.div_ceil(2).clamp(smallest, bank_slots).min(slots);
        slots -= size;
        (size > 0).then_some(size)
    })
}

/// How many of the banks stay when the slots change to `slots`.
fn banks_to_keep(sizes: &[usize], slots: usize, bank_slots: usize) -> usize {
    let fits = |kept: &[usize]| {
        slots.checked_sub(kept.iter().sum()).is_some_and(|rest| {
            let all = kept.iter().copied().chain(halves(rest, bank_slots));
            all.filter(|&size| size < bank_slots).count() <= MOST_SMALL_BANKS
        })
    };
    (0..=sizes.len()).rfind(|&kept| fits(&sizes[..kept])).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives the number of slots whose contents survive.
    fn resize(sizes: &mut Vec<usize>, slots: usize, bank_slots: usize) -> usize {
        sizes.truncate(banks_to_keep(sizes, slots, bank_slots));
        let kept = sizes.iter().sum();
        sizes.extend(halves(slots - kept, bank_slots));
        kept
    }

    #[test]
    fn banks_hold_exactly_the_slots_and_few_are_small() {
        for (bank_slots, most) in
            [(1, 40), (3, 100), (75, 2000), (1213, 10_240), (500_000, 999_999)]
        {
            let mut sizes = Vec::new();
            for slots in (0..most.min(400)).chain((0..400).map(|step| step * 7919 % most)) {
                resize(&mut sizes, slots, bank_slots);
                assert_eq!(sizes.iter().sum::<usize>(), slots);
                assert!(sizes.iter().all(|size| (1..=bank_slots).contains(size)));
                assert!(
                    sizes.iter().filter(|&&size| size < bank_slots).count() <= MOST_SMALL_BANKS
                );
            }
        }
    }

    #[test]
    fn a_cache_that_shrinks_slowly_loses_little_more_than_it_gives_up() {
        let mut sizes = Vec::new();
        resize(&mut sizes, 8000, 1213);
        let targets = (1..=100).map(|step| 8000 - 3 * step);
        let lost: usize = targets.map(|slots| slots - resize(&mut sizes, slots, 1213)).sum();
        assert!(lost / 100 < 20, "{lost}");
    }
}
