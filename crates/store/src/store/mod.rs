//! An index and a reader, around slots in host memory: turns a layer's picks into leases.

mod growth;
mod layer;
mod memory;
mod prefetch;
mod reads;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use self::growth::Allowance;
use self::prefetch::Depth;
use crate::lanes::LANES;
use crate::layout::Key;
use crate::lease::Memory;
use crate::reader::{FLIGHTS, Reader};
use crate::{Error, ExpertId, Files, Index, Layout, Region, Result, SlotId, Slots};

/// The expert cache in host memory. One thread drives it: [`Store::request`] a layer's experts,
/// then [`Store::take`] or [`Store::wait`] for each.
pub struct Store {
    // Before `memory`, so that reads in flight end before their slots go.
    reader: Reader,
    memory: Arc<Memory>,
    index: Index,
    maximum_slots: usize,
    /// What the last [`Self::resize`] gave, and who may cut that before the next.
    granted_slots: usize,
    limit: Option<Box<dyn Fn() -> usize + Send>>,
    /// Nothing has been written to a slot from this one on.
    committed_slots: usize,
    allowance: Allowance,
    is_rationed: bool,
    /// The current layer, and which of its experts have been asked for.
    layer: usize,
    wanted: Vec<bool>,
    /// Of those, the ones that have no slot yet, that are being read, and that can be leased.
    unread: VecDeque<ExpertId>,
    awaited: Vec<Key>,
    ready: VecDeque<(ExpertId, SlotId)>,
    /// Prefetches that have not been started, and the slots that hold or await prefetches.
    prefetches: VecDeque<(usize, ExpertId)>,
    is_prefetched: Vec<bool>,
    /// By key, the experts that are known to be picked in this pass.
    foreseen: Vec<bool>,
    depth: Depth,
    error: Option<Error>,
}

impl Store {
    /// An upper bound on the host memory of a store and its files, besides the slots.
    pub fn overhead_bytes(layout: &Layout) -> u64 {
        (Index::bytes(layout) + layout.experts() + Files::overhead_bytes(LANES) + Region::GRAIN)
            as u64
    }

    /// A store with no slots yet, that can be [resized](Self::resize) up to `maximum_slots`. The
    /// first `fewest_slots` take any expert.
    pub fn new(
        files: &Arc<Files>,
        layout: Layout,
        fewest_slots: usize,
        maximum_slots: usize,
    ) -> Result<Self> {
        let (slots, layer_experts) =
            (Slots::for_reads(&layout, fewest_slots), layout.layer_experts());
        let foreseen = vec![false; layout.experts()];
        Ok(Self {
            reader: Reader::new(files, layout.clone())?,
            memory: Arc::new(Memory::new(slots.clone(), maximum_slots)?),
            index: Index::new(layout, slots),
            maximum_slots,
            granted_slots: 0,
            limit: None,
            committed_slots: 0,
            allowance: Allowance::new(),
            is_rationed: false,
            layer: 0,
            wanted: vec![false; layer_experts],
            unread: VecDeque::with_capacity(layer_experts),
            awaited: Vec::with_capacity(FLIGHTS),
            ready: VecDeque::with_capacity(layer_experts),
            prefetches: VecDeque::with_capacity(layer_experts),
            is_prefetched: vec![false; maximum_slots],
            foreseen,
            depth: Depth::new(),
            error: None,
        })
    }

    pub fn index(&self) -> &Index {
        &self.index
    }

    /// For its record of picks. Only the store itself gives out its slots.
    pub fn index_mut(&mut self) -> &mut Index {
        &mut self.index
    }

    /// The experts whose reads have started so far, prefetches included.
    pub fn reads(&self) -> u64 {
        self.reader.started
    }

    /// The time spent waiting for reads so far.
    pub fn waited(&self) -> Duration {
        self.reader.waited
    }
}
