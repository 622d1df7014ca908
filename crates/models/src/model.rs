//! A model of any family, as the engine drives it.

use std::ops::{ControlFlow, Range};

use spillway_formats::{Catalog, Matrix};
use spillway_ops::{Manifest, Operations, Rows};

use crate::blocks::Decoder;
use crate::loader::Loader;
use crate::rehearsal::Rehearsal;
use crate::settings::Settings;
use crate::step::Step;
use crate::{Error, Pass, Run, families};

/// A model's structure. It holds no weights and no state: those are a back end's.
#[derive(Debug)]
pub struct Model {
    family: &'static str,
    manifest: Manifest,
    decoder: Decoder,
}

impl Model {
    /// Checks the settings and every tensor's shape, reading nothing from the files.
    pub fn new(catalog: &Catalog) -> Result<Self, Error> {
        let settings = Settings::new(catalog.source())?;
        let family = families::find(&settings)?;
        let mut loader = Loader::new(catalog, settings)?;
        let decoder = (family.load)(&mut loader)?;
        let manifest = loader.finish(decoder.layers.len())?;
        Ok(Self { family: family.name, manifest, decoder })
    }

    /// The family's name, for people.
    pub fn family(&self) -> &'static str {
        self.family
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Rows of the output head. Some models have more of them than their tokenizer has tokens.
    pub fn vocabulary_size(&self) -> usize {
        self.decoder.head.outputs
    }

    /// The positions that the model was trained for.
    pub fn maximum_context(&self) -> usize {
        self.decoder.maximum_context
    }

    pub fn layers(&self) -> usize {
        self.decoder.layers.len()
    }

    /// One row a token. It stays in the file, and is in the manifest only if it is also the head.
    pub fn embedding(&self) -> Matrix {
        self.decoder.embedding
    }

    /// The end of the last [`Rows`] that [`Self::forward`] touches, and then [`Self::logits`] of
    /// up to `logit_rows` rows. It never falls as an argument grows.
    pub fn scratch_floats(&self, tokens: usize, block_tokens: usize, logit_rows: usize) -> usize {
        let (x, mut ops) = (self.input(tokens), Rehearsal);
        let runs = &[Run { tokens, ..Run::default() }];
        let mut step = Step::new(&mut ops, Pass { runs, block_tokens }, x);
        step.rehearsal = true;
        let finished =
            step.scope(|step| self.decoder.forward(step, x, &mut |_| ControlFlow::Continue(())));
        debug_assert!(matches!(finished, Ok(ControlFlow::Continue(()))));
        self.decoder.unscaled_logits(&mut step, x.slice(0..logit_rows.min(tokens)));
        step.peak_floats
    }

    /// Where the caller writes the tokens' rows of [`Self::embedding`], unscaled, before
    /// [`Self::forward`]. Afterwards it holds the last layer's output, before the final norm.
    pub fn input(&self, tokens: usize) -> Rows {
        Rows { start: 0, count: tokens, width: self.decoder.embedding.columns }
    }

    /// Takes all the tokens through one layer after another, and never calls the allocator.
    /// `after_layer` is given the number of layers done, and may stop the pass.
    pub fn forward(
        &self,
        ops: &mut dyn Operations,
        pass: Pass,
        after_layer: &mut dyn FnMut(usize) -> ControlFlow<()>,
    ) -> spillway_ops::Result<ControlFlow<()>> {
        let x = self.input(pass.tokens());
        self.decoder.forward(&mut Step::new(ops, pass, x), x, after_layer)
    }

    /// The logits after some of the last pass's tokens: [`Self::vocabulary_size`] floats of `out`
    /// for each of `rows`. It may be called repeatedly.
    pub fn logits(
        &self,
        ops: &mut dyn Operations,
        pass: Pass,
        rows: Range<usize>,
        out: &mut [f32],
    ) -> spillway_ops::Result<()> {
        assert_eq!(out.len(), rows.len() * self.vocabulary_size());
        let x = self.input(pass.tokens());
        self.decoder.logits(&mut Step::new(ops, pass, x), x.slice(rows), out)
    }
}
