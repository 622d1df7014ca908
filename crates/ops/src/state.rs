//! What layers remember of a conversation.

use crate::DeltaHeads;

/// One layer's memory. Either it has an entry for every position, and going back needs no work, or
/// it is [recurrent](Self::is_recurrent).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// 16-bit keys and values for every position.
    KeyValues { heads: usize, head_width: usize },
    /// The same for the latest positions only.
    Window(Window),
    /// For [`crate::Selection`]: `width` halves for every position. The last position of a group
    /// has the group's key, and each other its token's own.
    Index { width: usize },
    /// A convolution's last inputs and each value head's matrix, in `f32`.
    Delta(DeltaHeads),
    /// For [`crate::Convolution`]: its last inputs, in `f32`.
    History { rows: usize, width: usize },
}

impl State {
    /// Whether it has one size whatever the length, and so cannot be rewound.
    pub fn is_recurrent(&self) -> bool {
        !matches!(self, Self::KeyValues { .. } | Self::Index { .. })
    }

    /// Attention's keys and values. Those of every position are a window that no context fills.
    pub fn window(&self) -> Window {
        const ENDLESS: usize = 1 << 30;
        match *self {
            Self::KeyValues { heads, head_width } => {
                Window { heads, head_width, positions: ENDLESS, mutual_rows: ENDLESS }
            }
            Self::Window(window) => window,
            _ => panic!("attention needs keys and values"),
        }
    }

    /// The size of the state of so many positions, as [`crate::Backend::save`] writes it.
    pub fn bytes(&self, positions: usize) -> usize {
        match *self {
            Self::KeyValues { heads, head_width } => positions * 2 * heads * head_width * 2,
            Self::Window(window @ Window { heads, head_width, .. }) => {
                Self::KeyValues { heads, head_width }.bytes(window.ring_positions())
            }
            Self::Index { width } => positions * width * 2,
            Self::Delta(heads) => (heads.history_floats() + heads.matrix_floats()) * 4,
            Self::History { rows, width } => rows * width * 4,
        }
    }
}

/// Keys and values in a ring. A token at `p` sees no position before `p + 1 - positions`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub heads: usize,
    pub head_width: usize,
    pub positions: usize,
    /// The most rows of a call that is not causal. A causal one may have any number.
    pub mutual_rows: usize,
}

impl Window {
    /// Back ends attend in spans of so many positions.
    const SPAN: usize = 128;

    /// Position `p` lies at `p % ring_positions`, which is a multiple of 128. What lies outside a
    /// token's window may be anything, NaN included.
    pub fn ring_positions(&self) -> usize {
        (self.positions + self.mutual_rows.max(Self::SPAN)).next_multiple_of(Self::SPAN)
    }

    /// How many rows can be stored before the first of them has attended.
    pub fn rows_at_once(&self) -> usize {
        self.ring_positions() - self.positions
    }
}
