//! What layers remember of a conversation.

use std::ops::Range;

use crate::{DeltaHeads, LatentRows};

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
    /// For [`crate::Latents`]: a row of `width` halves for each group of positions, which is a power
    /// of two up to 128. A row belongs to the last position of its group.
    Latents { width: usize, group_positions: usize },
    /// A row for each of the latest positions, of which there are at most 4,096, in a ring.
    LatentWindow { width: usize, positions: usize },
    /// A convolution's last inputs and each value head's matrix, in `f32`.
    Delta(DeltaHeads),
    /// For [`crate::Convolution`] and [`crate::Pooling`]: their last inputs, in `f32`.
    History { rows: usize, width: usize },
}

impl State {
    /// Whether it has one size whatever the length, and so cannot be rewound.
    pub fn is_recurrent(&self) -> bool {
        !matches!(self, Self::KeyValues { .. } | Self::Index { .. } | Self::Latents { .. })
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

    pub fn latents(&self) -> LatentRows {
        let (width, group_positions, window) = match *self {
            Self::Latents { width, group_positions } => {
                (width, group_positions, LatentRows::ENDLESS)
            }
            Self::LatentWindow { width, positions } => (width, 1, positions),
            _ => panic!("the state has no latents"),
        };
        let slack = if self.is_recurrent() { Window::SPAN } else { LatentRows::ENDLESS };
        let ring_rows = (window + slack).next_multiple_of(Window::SPAN);
        LatentRows { width, group_positions, ring_rows, window }
    }

    /// The size of the state at `positions`, as [`crate::Backend::save`] writes it.
    pub fn bytes_in(&self, positions: Range<usize>) -> usize {
        self.bytes(0) + self.bytes(positions.end) - self.bytes(positions.start)
    }

    /// What a position adds to the size, on average.
    pub fn position_bytes(&self) -> usize {
        (self.bytes(Window::SPAN) - self.bytes(0)) / Window::SPAN
    }

    /// The size of the state of the first so many positions.
    pub fn bytes(&self, positions: usize) -> usize {
        match *self {
            Self::KeyValues { heads, head_width } => positions * 2 * heads * head_width * 2,
            Self::Window(window @ Window { heads, head_width, .. }) => {
                Self::KeyValues { heads, head_width }.bytes(window.ring_positions())
            }
            Self::Index { width } => positions * width * 2,
            Self::Latents { group_positions, .. } => {
                positions / group_positions * self.latents().row_halves() * 2
            }
            Self::LatentWindow { width, .. } => self.latents().ring_rows * width * 2,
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
