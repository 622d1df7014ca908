//! The expert slots on the device: a list of buffers, each a run of slots.
//!
//! A buffer cannot change size, and a dispatch sees one. So banks are as large as possible, except
//! that they shrink towards the end of the list, where giving up a few slots costs only a few more.
#![allow(unsafe_code)]

use std::ops::Range;

use spillway_ops::{Error, Remedy, Result};
use spillway_store::{SlotId, Slots};

use crate::context::Context;
use crate::driver::{BindGroup, Buffer};
use crate::footprint::Footprint;
use crate::platform::{self, IMPORT_ALIGNMENT};

/// The most banks that are not full.
pub const MOST_SMALL_BANKS: usize = 8;

/// A bank leaves this share of the slots to those after it. Leaving half gave a layer of a 6 GB
/// card a tenth more launches.
const LEFT_SHARE: usize = 8;

/// Shrinking stops at this share of a full bank.
const SMALLEST_SHARE: usize = 64;

pub struct Bank {
    pub buffer: Buffer,
    pub group: BindGroup,
    slots: Range<usize>,
    /// Where its buffer starts among all the slots' bytes. Imported memory starts on a page.
    start: usize,
}

pub struct Banks {
    pub list: Vec<Bank>,
    slots: Slots,
    bank_slots: usize,
}

impl Banks {
    pub fn new(footprint: &Footprint) -> Self {
        let (slots, bank_slots) = (footprint.caches.slots.clone(), footprint.bank_slots);
        Self { list: Vec::new(), slots, bank_slots }
    }

    pub fn capacity(&self) -> usize {
        self.list.last().map_or(0, |bank| bank.slots.end)
    }

    /// A slot's bank, and where it starts in that.
    pub fn locate(&self, slot: SlotId) -> (usize, usize) {
        let bank = self.list.partition_point(|bank| bank.slots.end <= slot.0);
        (bank, self.slots.range(slot).start - self.list[bank].start)
    }

    /// Frees the banks that have no place among `slots`. The device must be idle.
    pub fn trim(&mut self, slots: usize) {
        let sizes: Vec<usize> = self.list.iter().map(|bank| bank.slots.len()).collect();
        self.list.truncate(banks_to_keep(&sizes, slots, self.bank_slots));
    }

    /// Adds banks up to `slots`, after [`Self::trim`]: on the card, or over the `host`'s own slots.
    ///
    /// # Safety
    /// `host` must be a store's memory, whose slots stay for as long as their banks do.
    pub unsafe fn extend(
        &mut self,
        context: &Context,
        host: Option<*mut u8>,
        slots: usize,
    ) -> Result<()> {
        for count in new_sizes(slots - self.capacity(), self.bank_slots) {
            let slots = self.capacity()..self.capacity() + count;
            let [start, end] = [slots.start, slots.end].map(|slot| self.slots.bytes(slot));
            let (buffer, lead_bytes) = match host {
                // SAFETY: by the promise of the caller.
                Some(host) => unsafe { import(context, host.wrapping_add(start), end - start) }?,
                None => (context.allocate(end - start)?, 0),
            };
            let group = context.bind_weights(&buffer)?;
            self.list.push(Bank { buffer, group, slots, start: start - lead_bytes });
        }
        Ok(())
    }
}

/// A buffer over the pages that hold some of a store's memory, and where in it that starts.
///
/// # Safety
/// The memory must stay mapped until the buffer has been dropped, with the device idle.
pub unsafe fn import(context: &Context, start: *mut u8, bytes: usize) -> Result<(Buffer, usize)> {
    let lead_bytes = start.addr() % IMPORT_ALIGNMENT;
    let bytes = (lead_bytes + bytes).next_multiple_of(IMPORT_ALIGNMENT);
    // SAFETY: a store's memory is aligned and mapped to a larger grain than this.
    let buffer =
        unsafe { platform::import(&context.driver, start.wrapping_sub(lead_bytes), bytes) };
    buffer.map(|buffer| (buffer, lead_bytes)).ok_or_else(|| {
        Error::device(
            format!("the GPU refused to map {bytes} bytes of memory."),
            [Remedy::LessMemory, Remedy::Backend("cpu")],
        )
    })
}

/// The sizes of new banks that hold `slots`.
fn new_sizes(mut slots: usize, bank_slots: usize) -> impl Iterator<Item = usize> {
    let smallest = bank_slots.div_ceil(SMALLEST_SHARE);
    std::iter::from_fn(move || {
        let size = (slots - slots / LEFT_SHARE).clamp(smallest, bank_slots).min(slots);
        slots -= size;
        (size > 0).then_some(size)
    })
}

/// How many of the banks stay when the slots change to `slots`.
fn banks_to_keep(sizes: &[usize], slots: usize, bank_slots: usize) -> usize {
    let fits = |kept: &[usize]| {
        slots.checked_sub(kept.iter().sum()).is_some_and(|rest| {
            let all = kept.iter().copied().chain(new_sizes(rest, bank_slots));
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
        sizes.extend(new_sizes(slots - kept, bank_slots));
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
        assert!(lost / 100 < 40, "{lost}");
    }
}
