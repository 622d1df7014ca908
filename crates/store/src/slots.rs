//! Where a cache's slots lie, in size classes.
//!
//! Files give some layers more bits than others, so a slot is only as large as its class of layers
//! needs. The classes take turns along the memory, in proportion to their experts. So any prefix of
//! the slots is a fair cache for all layers, and a cache grows and shrinks at its end.

use std::ops::Range;
use std::sync::Arc;

use crate::Layout;

/// Layers whose experts are smaller by no more than this share join a class. Alignment alone makes
/// them differ by a few sectors.
const SAME_CLASS: usize = 100;

/// A slot of an expert cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotId(pub usize);

/// The largest slots are of class zero. An expert fits in those of its own class and of lower ones.
pub(crate) type Class = u16;

/// A slot for every expert of a model, of which a cache uses the first so many. Clones share them.
#[derive(Clone, Debug)]
pub struct Slots {
    layer_classes: Arc<[Class]>,
    classes: Arc<[Class]>,
    /// In bytes, and then the end of the last.
    starts: Arc<[usize]>,
}

impl Slots {
    /// The slots that reads land in.
    pub fn for_reads(layout: &Layout, fewest: usize) -> Self {
        Self::new(layout, fewest, |layer| layout.padded_bytes(layer))
    }

    /// Slots for experts of `layer_bytes` each. The first `fewest` take any expert, as far as the
    /// largest class has so many.
    pub fn new(layout: &Layout, fewest: usize, layer_bytes: impl Fn(usize) -> usize) -> Self {
        let mut layers: Vec<_> = (0..layout.layers()).map(|it| (layer_bytes(it), it)).collect();
        layers.sort_unstable_by(|a, b| b.cmp(a));
        let mut layer_classes = vec![0; layers.len()];
        let mut quotas: Vec<Quota> = Vec::new();
        for (bytes, layer) in layers {
            if quotas.last().is_none_or(|last| last.bytes - bytes > last.bytes / SAME_CLASS) {
                quotas.push(Quota { bytes, experts: 0, slots: 0 });
            }
            let class = quotas.len() - 1;
            quotas[class].experts += layout.experts_in(layer);
            layer_classes[layer] = class as Class;
        }

        let (mut classes, mut starts) = (Vec::new(), vec![0]);
        for slot in 0..layout.experts() {
            let mut open = quotas.iter_mut().zip(0..).filter(|it| it.0.slots < it.0.experts);
            let next = if slot < fewest {
                open.next()
            } else {
                open.min_by(|a, b| a.0.filled_share().total_cmp(&b.0.filled_share()))
            };
            let (quota, class) = next.expect("there are as many slots as experts");
            quota.slots += 1;
            classes.push(class);
            starts.push(starts[slot] + quota.bytes);
        }
        Self { layer_classes: layer_classes.into(), classes: classes.into(), starts: starts.into() }
    }

    /// The bytes of the first `count` slots, or of all if there are fewer.
    pub fn bytes(&self, count: usize) -> usize {
        self.starts[count.min(self.classes.len())]
    }

    pub fn range(&self, SlotId(slot): SlotId) -> Range<usize> {
        self.starts[slot]..self.starts[slot + 1]
    }

    pub fn largest_bytes(&self) -> usize {
        self.bytes(1)
    }

    /// No first `count` slots take more than `count * mean_bytes + excess_bytes`.
    pub fn mean_bytes(&self) -> usize {
        self.bytes(usize::MAX).div_ceil(self.classes.len().max(1))
    }

    pub fn excess_bytes(&self) -> usize {
        let mean_bytes = self.mean_bytes();
        let excess = |(count, &bytes): (usize, &usize)| bytes.saturating_sub(count * mean_bytes);
        self.starts.iter().enumerate().map(excess).fold(0, usize::max)
    }

    pub(crate) fn class_of_layer(&self, layer: usize) -> Class {
        self.layer_classes[layer]
    }

    pub(crate) fn classes(&self) -> &[Class] {
        &self.classes
    }
}

/// A class, while slots are dealt out.
struct Quota {
    bytes: usize,
    experts: usize,
    slots: usize,
}

impl Quota {
    /// Halfway through its next slot.
    fn filled_share(&self) -> f64 {
        (self.slots as f64 + 0.5) / self.experts as f64
    }
}
