//! Launches the operations on single floats, and copies.

use spillway_ops::{Factor, Rows};

use super::Launcher;
use super::bindings::{Change, Elementwise, THREADS, Transfer};
use super::code::Kernel;
use crate::driver::{Address, Launch};

impl Elementwise {
    pub fn blocks(&self) -> usize {
        (self.floats as usize).div_ceil(THREADS)
    }
}

impl Launcher {
    /// `x += factor * y`.
    pub fn add(&mut self, x: Rows, y: Rows, factor: Factor) {
        let arguments = match factor {
            Factor::Scale(scale) => {
                Elementwise { scale, ..self.elementwise(Change::ADD_SCALED, [x, y]) }
            }
            Factor::Gate(gate) => {
                Elementwise { gate: self.rows(gate), ..self.elementwise(Change::ADD_GATED, [x, y]) }
            }
        };
        self.launch(Kernel::ELEMENTWISE, [arguments.blocks(), 1, 1], &arguments);
    }

    pub fn swiglu(&mut self, gate: Rows, up: Rows) {
        let arguments = self.elementwise(Change::SWIGLU, [gate, up]);
        self.launch(Kernel::ELEMENTWISE, [arguments.blocks(), 1, 1], &arguments);
    }

    pub(super) fn elementwise(&self, change: Change, [x, y]: [Rows; 2]) -> Elementwise {
        assert_eq!((x.count, x.width), (y.count, y.width));
        let (floats, width) = (x.floats().len() as u32, x.width as u32);
        let (x, y) = (self.rows(x), self.rows(y));
        Elementwise { x, y, floats, width, change, ..Default::default() }
    }
}

/// Rows of whole words, with gaps between them.
#[derive(Clone, Copy)]
pub struct Strided {
    pub start: Address,
    pub row_bytes: usize,
    pub stride_bytes: usize,
    /// The room that a row has in the host's memory.
    pub host_row_bytes: usize,
}

impl Strided {
    pub fn packed(start: Address) -> Self {
        Self { start, row_bytes: 4, stride_bytes: 4, host_row_bytes: 4 }
    }

    /// Rows like these, as the host has them.
    pub fn on_host(self, start: Address) -> Self {
        Self { start, stride_bytes: self.host_row_bytes, ..self }
    }

    /// The bytes of the rows that fit in `bytes` of the host's.
    pub fn whole_rows(self, bytes: usize) -> usize {
        bytes / self.host_row_bytes * self.host_row_bytes
    }

    /// The rows from each multiple of [`Self::whole_rows`] on.
    pub fn pieces(self, bytes: usize) -> impl Iterator<Item = Self> {
        (self.start..)
            .step_by(bytes / self.host_row_bytes * self.stride_bytes)
            .map(move |start| Self { start, ..self })
    }
}

/// Copies the rows that take `host_bytes` on the host.
pub fn copy(launch: Launch, to: Strided, from: Strided, host_bytes: usize) -> (Launch, Transfer) {
    let bytes = host_bytes / to.host_row_bytes * to.row_bytes;
    let [words, row_words, to_stride, from_stride] =
        [bytes, to.row_bytes, to.stride_bytes, from.stride_bytes].map(|bytes| (bytes / 4) as u32);
    let transfer =
        Transfer { to: to.start, from: from.start, words, row_words, to_stride, from_stride };
    (Launch { blocks: [bytes.div_ceil(4 * THREADS), 1, 1], ..launch }, transfer)
}
