//! Operations that do nothing, for measuring a pass's scratch memory by running it.

use spillway_ops::{
    Attention, Convolution, GatedDelta, MatrixId, MixtureId, Norm, Operations, Result, Rows,
    Rowwise, Selection,
};

pub struct Rehearsal;

impl Operations for Rehearsal {
    fn write(&mut self, _: Rows, _: &[f32]) {}

    fn read(&mut self, _: Rows, _: &mut [f32]) -> Result<()> {
        Ok(())
    }

    fn rms_norm(&mut self, _: Rows, _: Rows, _: Norm) {}

    fn project(&mut self, _: Rows, _: Rows, _: MatrixId) {}

    fn product(&mut self, _: Rows, _: Rows, _: Rows) {}

    fn add_scaled(&mut self, _: Rows, _: Rows, _: f32) {}

    fn swiglu(&mut self, _: Rows, _: Rows) {}

    fn add_gated(&mut self, _: Rows, _: Rows, _: Rows) {}

    fn rowwise(&mut self, _: Rows, _: Rowwise) {}

    fn select(&mut self, _: Rows, _: &Selection) {}

    fn attend(&mut self, _: Rows, _: &Attention) {}

    fn gated_delta(&mut self, _: Rows, _: &GatedDelta) {}

    fn convolve(&mut self, _: Rows, _: &Convolution) {}

    fn route(&mut self, _: MixtureId, _: Rows) -> Result<()> {
        Ok(())
    }

    fn mix(&mut self, _: Rows, _: Rows, _: f32) -> Result<()> {
        Ok(())
    }
}
