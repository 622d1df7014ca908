//! Where a model's operations go.

use spillway_ops::{Error, Factor, Operation, Operations, Result, Rows, Rowwise};

/// Gives operations to a back end until one fails, so that a layer need not look at each result.
pub struct Emitter<'a> {
    /// Absent in a rehearsal, which only measures memory.
    backend: Option<&'a mut dyn Operations>,
    failure: Option<Error>,
}

impl<'a> Emitter<'a> {
    pub fn new(backend: &'a mut dyn Operations) -> Self {
        Self { backend: Some(backend), failure: None }
    }

    pub fn rehearsal() -> Self {
        Self { backend: None, failure: None }
    }

    pub fn run(&mut self, operation: Operation) {
        if let (Some(backend), None) = (&mut self.backend, &self.failure) {
            self.failure = backend.run(operation).err();
        }
    }

    /// Takes the failure, if there was one.
    pub fn check(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    pub fn write(&mut self, rows: Rows, floats: &[f32]) {
        self.backend.iter_mut().for_each(|backend| backend.write(rows, floats));
    }

    pub fn read(&mut self, rows: Rows, floats: &mut [f32]) -> Result<()> {
        self.check()?;
        self.backend.as_mut().map_or(Ok(()), |backend| backend.read(rows, floats))
    }

    pub fn rowwise(&mut self, x: Rows, rowwise: Rowwise) {
        self.run(Operation::Rowwise(x, rowwise));
    }

    /// `x += scale * y`.
    pub fn add_scaled(&mut self, x: Rows, y: Rows, scale: f32) {
        self.run(Operation::Add { x, y, factor: Factor::Scale(scale) });
    }
}
