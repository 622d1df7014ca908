//! The order in which a pass comes to the layers. Those of a loop come several times.

use std::sync::Arc;

/// A layer's turn in a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Visit {
    /// Whether the layer has had a turn before in this pass, and whether another follows.
    pub repeats: bool,
    pub returns: bool,
}

/// Follows passes through their layers.
#[derive(Clone, Debug)]
pub(crate) struct Order {
    layers: Arc<[usize]>,
    /// The place after the last visit.
    next: usize,
}

impl Order {
    pub fn new(layers: impl IntoIterator<Item = usize>) -> Self {
        Self { layers: layers.into_iter().collect(), next: 0 }
    }

    /// Moves on to the next turn of `layer`. A cache need not hear of every turn, and a pass may be
    /// dropped or resumed, so this can be the wrong round. That costs only reads.
    pub fn visit(&mut self, layer: usize) -> Visit {
        let mut places = (self.next..self.layers.len()).chain(0..self.next);
        self.next =
            1 + places.find(|&at| self.layers[at] == layer).expect("every layer has a turn");
        let (before, after) = (&self.layers[..self.next - 1], &self.layers[self.next..]);
        Visit { repeats: before.contains(&layer), returns: after.contains(&layer) }
    }

    /// The layer after the last visit, unless that ended the pass.
    pub fn following(&self) -> Option<usize> {
        self.layers.get(self.next).copied()
    }
}
