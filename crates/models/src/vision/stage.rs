//! Where a tower runs: a stack of scratch memory, for its weights as well as its activations.

use std::ops::{ControlFlow, Range};

use spillway_formats::Matrix;
use spillway_ops::{Activation, Operation, Rows, Rowwise};

use super::Footprint;
use super::weights::{Linear, Norm};
use crate::emitter::Emitter;

/// The operands of a product are a multiple of this wide. Zeros make up the difference.
pub const COLUMN_STEP: usize = 32;
/// Patches that go through an MLP, or attend, at a time. It bounds memory, and changes no result.
const BLOCK_ROWS: usize = 512;
/// The most that is read from the file, or written to the back end, at a time.
const PIECE_FLOATS: usize = 1 << 19;

/// Fills the floats with every element of the matrix.
pub type Read<'a> = &'a mut dyn FnMut(&Matrix, &mut [f32]) -> spillway_ops::Result<()>;

pub struct Host<'a> {
    pub read: Read<'a>,
    pub after_layer: &'a mut dyn FnMut() -> ControlFlow<()>,
}

pub enum Halt {
    Stopped,
    Failed(spillway_ops::Error),
}

/// A [`Linear`] or a [`Norm`] in the scratch memory.
#[derive(Clone, Copy)]
pub struct Loaded {
    weight: Rows,
    bias: Option<Rows>,
}

/// Floats in use: of the scratch memory, and on the host.
#[derive(Clone, Copy, Default)]
struct Level {
    scratch: usize,
    host: usize,
}

pub struct Stage<'a> {
    pub ops: Emitter<'a>,
    /// Without it only the memory is measured: nothing is read, and no row is made on the host.
    host: Option<Host<'a>>,
    epsilon: f32,
    piece: Vec<f32>,
    top: Level,
    peak: Level,
}

impl<'a> Stage<'a> {
    pub fn new(ops: Emitter<'a>, host: Option<Host<'a>>, epsilon: f32) -> Self {
        let piece = vec![0.0; if host.is_some() { PIECE_FLOATS } else { 0 }];
        Self { ops, host, epsilon, piece, top: Level::default(), peak: Level::default() }
    }

    pub fn footprint(&self) -> Footprint {
        // A piece as it is stored, as floats, padded, and on its way to a card.
        let host_floats = self.peak.host + 4 * PIECE_FLOATS;
        Footprint { scratch_floats: self.peak.scratch, host_bytes: 4 * host_floats }
    }

    /// Rows with undefined contents, valid until the enclosing scope ends.
    pub fn rows(&mut self, count: usize, width: usize) -> Rows {
        let rows = Rows { start: self.top.scratch.next_multiple_of(COLUMN_STEP), count, width };
        self.top.scratch = rows.floats().end;
        self.peak.scratch = self.peak.scratch.max(self.top.scratch);
        rows
    }

    /// Frees the memory that `work` takes.
    pub fn scope<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let top = self.top;
        let result = work(self);
        self.top = top;
        result
    }

    /// Runs `work` on each block of so many rows, in a scope of its own.
    pub fn for_each_block(&mut self, rows: usize, mut work: impl FnMut(&mut Self, Range<usize>)) {
        for block in pieces(rows, BLOCK_ROWS) {
            self.scope(|stage| work(stage, block));
        }
    }

    /// Lets the caller stop the work.
    pub fn end_layer(&mut self) -> Result<(), Halt> {
        self.ops.check().map_err(Halt::Failed)?;
        let is_stopped = self.host.as_mut().is_some_and(|host| (host.after_layer)().is_break());
        if is_stopped { Err(Halt::Stopped) } else { Ok(()) }
    }

    /// A tensor on the host, for [`Self::fill`] to use within the enclosing scope.
    pub fn floats(&mut self, tensor: Matrix) -> Result<Vec<f32>, Halt> {
        self.top.host += tensor.rows * tensor.columns;
        self.peak.host = self.peak.host.max(self.top.host);
        let Some(host) = &mut self.host else { return Ok(Vec::new()) };
        let mut floats = vec![0.0; tensor.rows * tensor.columns];
        for rows in pieces(tensor.rows, PIECE_FLOATS / tensor.columns) {
            let out = &mut floats[rows.start * tensor.columns..rows.end * tensor.columns];
            (host.read)(&tensor.slice(rows), out).map_err(Halt::Failed)?;
        }
        Ok(floats)
    }

    /// Rows that are made on the host: `row` is given each one's number, and its zeros.
    pub fn fill(&mut self, count: usize, width: usize, row: impl Fn(usize, &mut [f32])) -> Rows {
        let rows = self.rows(count, width);
        self.write(rows, row);
        rows
    }

    /// Rows of zeros make it up to so many `outputs`.
    pub fn load(&mut self, linear: Linear, outputs: usize) -> Result<Loaded, Halt> {
        let Matrix { rows, columns, .. } = linear.weight;
        let weight = self.rows(outputs, columns.next_multiple_of(COLUMN_STEP));
        for piece in pieces(rows, PIECE_FLOATS / weight.width) {
            self.scope(|stage| {
                let floats = stage.floats(linear.weight.slice(piece.clone()))?;
                stage.write(weight.slice(piece), |row, out| {
                    out[..columns].copy_from_slice(&floats[row * columns..][..columns]);
                });
                Ok(())
            })?;
        }
        self.write(weight.slice(rows..outputs), |_, _| {});
        let bias = linear.bias.map(|bias| self.vector(bias, outputs)).transpose()?;
        Ok(Loaded { weight, bias })
    }

    pub fn load_norm(&mut self, norm: Norm) -> Result<Loaded, Halt> {
        let bias = norm.bias.map(|bias| self.vector(bias, bias.rows)).transpose()?;
        Ok(Loaded { weight: self.vector(norm.weight, norm.weight.rows)?, bias })
    }

    /// One row, which zeros make up to `width`.
    pub fn vector(&mut self, vector: Matrix, width: usize) -> Result<Rows, Halt> {
        let floats = self.floats(vector)?;
        Ok(self.fill(1, width, |_, out| out[..floats.len()].copy_from_slice(&floats)))
    }

    /// `x · weightsᵀ`.
    pub fn product(&mut self, x: Rows, weights: Rows) -> Rows {
        let out = self.rows(x.count, weights.count);
        self.ops.run(Operation::Product { out, x, weights });
        out
    }

    pub fn project(&mut self, x: Rows, linear: Loaded) -> Rows {
        let out = self.product(x, linear.weight);
        linear.bias.into_iter().for_each(|bias| self.ops.rowwise(out, Rowwise::Add(bias)));
        out
    }

    /// Loads a matrix a few rows at a time, for when it is larger than `x`.
    pub fn project_in_pieces(&mut self, x: Rows, linear: Linear) -> Result<Rows, Halt> {
        let out = self.rows(x.count, linear.weight.rows);
        for piece in pieces(out.width, BLOCK_ROWS) {
            self.scope(|stage| {
                let loaded = stage.load(linear.slice(piece.clone()), piece.len())?;
                let part = stage.project(x, loaded);
                stage.place(out, piece.start, part);
                Ok(())
            })?;
        }
        Ok(out)
    }

    /// Without `norm`, it is an RMS norm that has no weight.
    pub fn normalize(&mut self, x: Rows, norm: Option<Loaded>) -> Rows {
        let (out, bias) = (self.rows(x.count, x.width), norm.and_then(|norm| norm.bias));
        let (group, centered, epsilon) = (x.width, bias.is_some(), self.epsilon);
        let bare = Rowwise::Normalize { from: x, group, centered, weight: None, epsilon };
        let steps = [Some(bare), norm.map(|n| Rowwise::Multiply(n.weight)), bias.map(Rowwise::Add)];
        steps.into_iter().flatten().for_each(|step| self.ops.rowwise(out, step));
        out
    }

    /// In its form with `tanh`.
    pub fn gelu(&mut self, x: Rows) {
        self.ops.rowwise(x, Rowwise::Activate { activation: Activation::Gelu, scale: 1.0 });
    }

    /// For what is needed too seldom to be an operation of every back end.
    pub fn map_on_host(&mut self, x: Rows, function: impl Fn(f32) -> f32) -> Result<(), Halt> {
        for piece in pieces(x.count, PIECE_FLOATS / x.width).filter(|_| self.host.is_some()) {
            let floats = &mut self.piece[..piece.len() * x.width];
            self.ops.read(x.slice(piece.clone()), floats).map_err(Halt::Failed)?;
            floats.iter_mut().for_each(|value| *value = function(*value));
            self.ops.write(x.slice(piece), floats);
        }
        Ok(())
    }

    /// Copies `from` into the rows `x`, from a column on.
    pub fn place(&mut self, x: Rows, to_column: usize, from: Rows) {
        let columns = from.width;
        self.ops.rowwise(x, Rowwise::Copy { from, parts: 1, from_column: 0, to_column, columns });
    }

    fn write(&mut self, rows: Rows, row: impl Fn(usize, &mut [f32])) {
        for piece in pieces(rows.count, PIECE_FLOATS / rows.width).filter(|_| self.host.is_some()) {
            let floats = &mut self.piece[..piece.len() * rows.width];
            floats.fill(0.0);
            piece.clone().zip(floats.chunks_exact_mut(rows.width)).for_each(|(n, out)| row(n, out));
            self.ops.write(rows.slice(piece), floats);
        }
    }
}

fn pieces(count: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(most).map(move |start| start..count.min(start + most))
}
