//! Typed views of the back end's regions.

use bytemuck::Pod;
use spillway_ops::Rows;
use spillway_store::Region;

use crate::grid::{Grid, run};
use crate::pool::Pool;

/// Everything is placed on a cache line.
const LINE_BYTES: usize = 64;

/// The room that `count` elements take in a region.
pub fn room<T>(count: usize) -> usize {
    (count * size_of::<T>()).next_multiple_of(LINE_BYTES)
}

/// Takes `count` elements off the front of `bytes`.
pub fn carve<'a, T: Pod>(bytes: &mut &'a mut [u8], count: usize) -> &'a mut [T] {
    let (front, rest) = std::mem::take(bytes).split_at_mut(room::<T>(count));
    *bytes = rest;
    bytemuck::cast_slice_mut(&mut front[..count * size_of::<T>()])
}

/// Has all threads fault in the pages of unused memory, a huge page each. One that the bytes start
/// in the middle of is taken to be in use.
pub fn touch(pool: &mut Pool, bytes: &mut [u8]) {
    const PAGE_BYTES: usize = 4096;
    let lead = bytes.as_ptr().align_offset(Region::GRAIN).min(bytes.len());
    let length = bytes.len() - lead;
    let whole = Grid::new(&mut bytes[lead..], length);
    pool.run(length.div_ceil(Region::GRAIN), |task| {
        // SAFETY: each task has its own run of bytes.
        let mut grain = unsafe { whole.part(0..1, run(task, Region::GRAIN, length)) };
        grain.row(0).iter_mut().step_by(PAGE_BYTES).for_each(|byte| *byte = 0);
    });
}

/// A region that grows and shrinks in place.
pub struct Share(Region);

impl Share {
    pub fn new(ceiling_bytes: usize) -> spillway_store::Result<Self> {
        Region::reserve(ceiling_bytes).map(Self)
    }

    pub fn resize(&mut self, bytes: usize) -> spillway_store::Result<()> {
        self.0.resize(bytes)
    }

    pub fn as_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }

    /// The floats of some rows that do not overlap.
    pub fn split<const N: usize>(&mut self, rows: [Rows; N]) -> [&mut [f32]; N] {
        let floats = self.as_mut().get_disjoint_mut(rows.map(Rows::floats));
        floats.expect("an operation's rows are reserved and do not overlap")
    }
}
