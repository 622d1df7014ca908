//! Attention among all the patches of an image, a head at a time.

use spillway_ops::{Rows, Rowwise};

use super::patches::Patches;
use super::stage::{COLUMN_STEP, Halt, Stage};
use super::weights::{Linear, Norm};

/// Rotary positions on two axes. A head is `parts` parts, and in each, element `i` turns with the
/// one half a part on. The first half of a head's pairs turn with one axis, and the rest with the other.
#[derive(Clone, Copy, Debug)]
pub struct Rotary {
    pub base: f32,
    pub parts: usize,
    pub row_first: bool,
}

/// For each patch and each element of a head.
#[derive(Clone, Copy)]
pub struct Angles {
    cosines: Rows,
    /// Negated for the first of a pair.
    sines: Rows,
    parts: usize,
}

impl Rotary {
    pub fn angles(self, stage: &mut Stage, patches: &Patches) -> Angles {
        let width = patches.shape.head_width();
        let (half, frequencies) = (width / self.parts / 2, width / 4);
        let angle = |patch: usize, element: usize| {
            let pair = element / (2 * half) * half + element % half;
            let axis = (pair / frequencies) ^ usize::from(!self.row_first);
            let exponent = (pair % frequencies) as f32 / frequencies as f32;
            let angle = f64::from(patches.place(patch)[axis] as f32 / self.base.powf(exponent));
            if (element / half).is_multiple_of(2) { -angle } else { angle }
        };
        let [cosines, sines] = [f64::cos, f64::sin].map(|function: fn(f64) -> f64| {
            stage.fill(patches.padded_count(), width, |patch, out| {
                for (element, value) in out.iter_mut().enumerate() {
                    *value = function(angle(patch, element)) as f32;
                }
            })
        });
        Angles { cosines, sines, parts: self.parts }
    }
}

impl Angles {
    /// `x = x * cosines + partners * sines`.
    fn rotate(self, stage: &mut Stage, x: Rows) {
        let (partners, parts) = (stage.rows(x.count, x.width), self.parts);
        let columns = x.width / parts / 2;
        for (from_column, to_column) in [(0, columns), (columns, 0)] {
            let copy = Rowwise::Copy { from: x, parts, from_column, to_column, columns };
            stage.ops.rowwise(partners, copy);
        }
        stage.ops.rowwise(partners, Rowwise::Multiply(self.sines));
        stage.ops.rowwise(x, Rowwise::Multiply(self.cosines));
        stage.ops.rowwise(x, Rowwise::Add(partners));
    }
}

#[derive(Debug)]
pub struct Attention {
    /// Of the layer's input.
    pub norm: Norm,
    /// Queries, keys and values.
    pub projections: [Linear; 3],
    /// Of each query and key head. With them, each value head has a norm without weight.
    pub head_norms: Option<[Norm; 2]>,
    /// Multiplies the scores.
    pub scale: f32,
    pub output: Linear,
    pub output_norm: Option<Norm>,
}

impl Attention {
    /// `x += output_norm(output(attention(norm(x))))`.
    pub fn add_to(
        &self,
        stage: &mut Stage,
        x: Rows,
        patches: &Patches,
        angles: Angles,
    ) -> Result<(), Halt> {
        let norm = stage.load_norm(self.norm)?;
        let (normed, attended) = (stage.normalize(x, Some(norm)), stage.rows(x.count, x.width));
        let width = patches.shape.head_width();
        let identity =
            stage.fill(width, width.next_multiple_of(COLUMN_STEP), |row, out| out[row] = 1.0);
        for first in (0..x.width).step_by(width) {
            stage.scope(|stage| {
                let [queries, keys, values] = self.head(stage, normed, first, angles)?;
                let transposed_values = stage.product(identity, values);
                stage.for_each_block(x.count, |stage, block| {
                    let scores = stage.product(queries.slice(block.clone()), keys);
                    stage.ops.rowwise(scores, Rowwise::Softmax { columns: patches.count() });
                    let head = stage.product(scores, transposed_values);
                    stage.place(attended.slice(block), first, head);
                });
                Ok(())
            })?;
        }
        let output = stage.load(self.output, x.width)?;
        let output_norm = self.output_norm.map(|norm| stage.load_norm(norm)).transpose()?;
        stage.for_each_block(x.count, |stage, block| {
            let mut mixed = stage.project(attended.slice(block.clone()), output);
            if output_norm.is_some() {
                mixed = stage.normalize(mixed, output_norm);
            }
            stage.ops.rowwise(x.slice(block), Rowwise::Add(mixed));
        });
        Ok(())
    }

    /// The queries, keys and values of the head that starts at column `first`, padded for products.
    fn head(
        &self,
        stage: &mut Stage,
        x: Rows,
        first: usize,
        angles: Angles,
    ) -> Result<[Rows; 3], Halt> {
        const VALUES: usize = 2;
        let width = angles.cosines.width;
        let padded = [(); 3].map(|()| stage.rows(x.count, width.next_multiple_of(COLUMN_STEP)));
        for (kind, projection) in self.projections.iter().enumerate() {
            stage.scope(|stage| {
                let projection = stage.load(projection.slice(first..first + width), width)?;
                let mut head = stage.project(x, projection);
                if let Some(norms) = self.head_norms {
                    let norm = norms.get(kind).map(|&norm| stage.load_norm(norm)).transpose()?;
                    head = stage.normalize(head, norm);
                }
                if kind != VALUES {
                    angles.rotate(stage, head);
                }
                stage.ops.rowwise(padded[kind], Rowwise::Fill(0.0));
                stage.place(padded[kind], 0, head);
                Ok(())
            })?;
        }
        stage.ops.rowwise(padded[0], Rowwise::Scale(self.scale));
        Ok(padded)
    }
}
