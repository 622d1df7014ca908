//! Launches the product of two sets of rows.

use spillway_ops::Rows;

use super::Launcher;
use super::bindings::{PRODUCT_OUTPUTS, PRODUCT_TOKENS, ScratchProduct};
use super::code::Kernel;

impl Launcher {
    pub fn scratch_product(&mut self, out: Rows, x: Rows, weights: Rows) {
        assert_eq!((out.count, out.width, x.width), (x.count, weights.count, weights.width));
        assert!([x.start, weights.start, x.width].iter().all(|floats| floats % 16 == 0));
        let output_blocks = out.width.div_ceil(PRODUCT_OUTPUTS);
        let arguments = ScratchProduct {
            out: self.floats(out),
            x: self.floats(x),
            weights: self.floats(weights),
            tokens: x.count as u32,
            outputs: out.width as u32,
            columns: x.width as u32,
            output_blocks: output_blocks as u32,
        };
        let blocks = x.count.div_ceil(PRODUCT_TOKENS) * output_blocks;
        self.launch(Kernel::SCRATCH_PRODUCT, [blocks, 1, 1], &arguments);
    }
}
