//! Launches the product of two sets of rows.

use bytemuck::{Pod, Zeroable};
use spillway_ops::Rows;

use super::Launcher;
use super::code::Kernel;
use crate::driver::Address;

pub const BLOCK_TOKENS: usize = 128;
pub const BLOCK_OUTPUTS: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Arguments {
    out: Address,
    x: Address,
    weights: Address,
    tokens: u32,
    outputs: u32,
    columns: u32,
    output_blocks: u32,
}

impl Launcher {
    pub fn scratch_product(&mut self, out: Rows, x: Rows, weights: Rows) {
        assert_eq!((out.count, out.width, x.width), (x.count, weights.count, weights.width));
        assert!([x.start, weights.start, x.width].iter().all(|floats| floats % 16 == 0));
        let output_blocks = out.width.div_ceil(BLOCK_OUTPUTS);
        let arguments = Arguments {
            out: self.floats(out),
            x: self.floats(x),
            weights: self.floats(weights),
            tokens: x.count as u32,
            outputs: out.width as u32,
            columns: x.width as u32,
            output_blocks: output_blocks as u32,
        };
        let blocks = x.count.div_ceil(BLOCK_TOKENS) * output_blocks;
        self.launch(Kernel::ScratchProduct, [blocks, 1, 1], &arguments);
    }
}
