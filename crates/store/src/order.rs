//! The order in which a pass comes to the layers. Those of a loop come several times.

use std::sync::Arc;

/// A layer's turn in a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Visit {
    /// How many turns the layer has in all.
    pub rounds: usize,
    /// Whether another follows in this pass.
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
        let rounds = self.layers.iter().filter(|&&other| other == layer).count();
        Visit { rounds, returns: self.layers[self.next..].contains(&layer) }
    }

    /// The layer after the last visit, unless that ended the pass.
    pub fn following(&self) -> Option<usize> {
        self.layers.get(self.next).copied()
    }
}
