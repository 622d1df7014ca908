//! Where each expert lies in the files, and where its parts land in a slot.

use std::sync::Arc;

use spillway_formats::{Extent, FileId};

use crate::ALIGNMENT;
use crate::order::Order;

/// The most extents that make up one expert.
pub const PARTS: usize = 9;

/// An expert's number within its layer.
pub type ExpertId = u16;

/// An expert's number among all layers' experts.
pub(crate) type Key = usize;

/// One aligned read into a slot.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Read {
    pub file: FileId,
    pub offset: u64,
    /// Bytes from `offset` to the end of the last part.
    pub needed: usize,
    /// Where in the slot it lands.
    pub at: usize,
}

impl Read {
    pub fn padded_bytes(&self) -> usize {
        self.needed.next_multiple_of(ALIGNMENT)
    }
}

/// The reads that fetch one expert, and where they leave its parts.
pub(crate) struct Placement {
    reads: [Read; PARTS],
    read_count: usize,
    pub offsets: [usize; PARTS],
}

impl Placement {
    /// Parts that follow each other in a file share a read. Each keeps its offset within a
    /// sector, so nothing is copied after the read.
    fn new(parts: &[Extent; PARTS]) -> Self {
        let mut order: [usize; PARTS] = std::array::from_fn(|part| part);
        order.sort_unstable_by_key(|&part| (parts[part].file.0, parts[part].offset));
        let mut placement =
            Self { reads: [Read::default(); PARTS], read_count: 0, offsets: [0; PARTS] };
        for part in order.into_iter().filter(|&part| parts[part].bytes > 0) {
            let Extent { file, offset, bytes } = parts[part];
            let joins = placement.reads().last().is_some_and(|last| {
                last.file == file && offset <= last.offset + last.padded_bytes() as u64
            });
            if !joins {
                let (at, offset) = (placement.bytes(), offset - offset % ALIGNMENT as u64);
                placement.reads[placement.read_count] = Read { file, offset, needed: 0, at };
                placement.read_count += 1;
            }
            let read = &mut placement.reads[placement.read_count - 1];
            let lead = (offset - read.offset) as usize;
            read.needed = read.needed.max(lead + bytes);
            placement.offsets[part] = read.at + lead;
        }
        placement
    }

    pub fn reads(&self) -> &[Read] {
        &self.reads[..self.read_count]
    }

    fn bytes(&self) -> usize {
        self.reads().last().map_or(0, |last| last.at + last.padded_bytes())
    }
}

/// Every layer's experts, as extents. Clones share them.
#[derive(Clone, Debug)]
pub struct Layout {
    experts: Arc<[[Extent; PARTS]]>,
    /// Each layer's first key, then the number of keys.
    starts: Arc<[Key]>,
    /// For each layer. Working it out takes longer than a card's token spends in one.
    padded_bytes: Arc<[usize]>,
    pub(crate) order: Order,
}

impl Layout {
    /// Unused parts are empty extents.
    pub fn new(
        layers: impl IntoIterator<Item = impl IntoIterator<Item = [Extent; PARTS]>>,
    ) -> Self {
        let (mut experts, mut starts) = (Vec::new(), vec![0]);
        for layer in layers {
            experts.extend(layer);
            starts.push(experts.len());
        }
        let largest = |keys: &[Key]| {
            let placements = experts[keys[0]..keys[1]].iter().map(Placement::new);
            placements.map(|placement| placement.bytes()).fold(0, usize::max)
        };
        let padded_bytes = starts.windows(2).map(largest).collect();
        Self {
            order: Order::new(0..starts.len() - 1),
            experts: experts.into(),
            starts: starts.into(),
            padded_bytes,
        }
    }

    /// For passes that come to the `layers` in this order, and to each at least once.
    pub fn visited_in(self, layers: impl IntoIterator<Item = usize>) -> Self {
        Self { order: Order::new(layers), ..self }
    }

    /// Room for the largest expert of a layer as it is read; a multiple of [`ALIGNMENT`].
    pub fn padded_bytes(&self, layer: usize) -> usize {
        self.padded_bytes[layer]
    }

    /// Experts in all layers.
    pub fn experts(&self) -> usize {
        self.experts.len()
    }

    pub fn layers(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn experts_in(&self, layer: usize) -> usize {
        self.keys(layer).len()
    }

    /// Experts in the widest layer.
    pub fn layer_experts(&self) -> usize {
        (0..self.layers()).map(|layer| self.experts_in(layer)).fold(0, usize::max)
    }

    /// Where an expert's parts start in its slot, as [`crate::Lease::offsets`] will say.
    pub fn offsets(&self, layer: usize, expert: ExpertId) -> [usize; PARTS] {
        self.placement(self.key(layer, expert)).offsets
    }

    pub(crate) fn keys(&self, layer: usize) -> std::ops::Range<Key> {
        self.starts[layer]..self.starts[layer + 1]
    }

    pub(crate) fn key(&self, layer: usize, expert: ExpertId) -> Key {
        let key = self.starts[layer] + usize::from(expert);
        assert!(key < self.starts[layer + 1], "layer {layer} has no expert {expert}");
        key
    }

    /// The inverse of [`Self::key`].
    pub(crate) fn expert(&self, key: Key) -> (usize, ExpertId) {
        let layer = self.starts.partition_point(|&start| start <= key) - 1;
        (layer, (key - self.starts[layer]) as ExpertId)
    }

    pub(crate) fn parts(&self, key: Key) -> &[Extent; PARTS] {
        &self.experts[key]
    }

    pub(crate) fn placement(&self, key: Key) -> Placement {
        Placement::new(&self.experts[key])
    }
}
