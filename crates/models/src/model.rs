//! A model of any family, as the engine drives it.

use std::ops::{ControlFlow, Range};
use std::path::PathBuf;
use std::sync::Arc;

use spillway_formats::{Catalog, Extent, Matrix, TensorScale};
use spillway_ops::{Manifest, Operations, Result};

use crate::blocks::{Decoder, DraftHead, Logits, Ngrams, TokenRoutes};
use crate::emitter::Emitter;
use crate::loader::Loader;
use crate::scratch::Peaks;
use crate::settings::{Asked, Settings};
use crate::step::Step;
use crate::{Error, Frame, ImageSpan, Pass, Run, families, unread};

/// A model's structure. It holds no weights and no state: those are a back end's.
#[derive(Debug)]
pub struct Model {
    family: &'static str,
    path: PathBuf,
    manifest: Manifest,
    decoder: Arc<Decoder>,
    denominators: Arc<[(String, Extent)]>,
    uses_drafts: bool,
    /// The scratch memory of the layers, and of the output head.
    peaks: [Peaks; 2],
}

impl Model {
    /// Checks the settings and every tensor's shape, reading only a few constants and norms.
    pub fn new(catalog: &Catalog) -> Result<Self, Error> {
        Self::for_images(catalog, 0)
    }

    /// The same, with state that has room for images of up to so many tokens.
    pub fn for_images(catalog: &Catalog, image_tokens: usize) -> Result<Self, Error> {
        let asked = Asked::default();
        let settings = Settings::new(catalog.source())?.noting(&asked);
        unread::refuse_companions(catalog, &settings)?;
        let family = families::find(&settings)?;
        unread::refuse_transforms(catalog.source(), &settings)?;
        let mut loader = Loader::new(catalog, settings)?;
        loader.image_tokens = image_tokens;
        let decoder = (family.load)(&mut loader)?;
        unread::refuse_rest(&settings, &asked)?;
        let denominators = std::mem::take(&mut loader.denominators).into();
        let manifest = loader.finish(decoder.layers.len())?;
        let path = catalog.path().to_owned();
        Ok(Self {
            family: family.name,
            path,
            manifest,
            decoder: Arc::new(decoder),
            denominators,
            uses_drafts: true,
            peaks: Default::default(),
        }
        .rehearsed())
    }

    /// Reads the few tensors that the host itself needs. It comes before the first pass.
    pub fn read_constants<E: ToString>(
        &self,
        read: impl Fn(Extent, &mut [u8]) -> Result<(), E>,
    ) -> Result<(), Error> {
        let read =
            &|extent, bytes: &mut [u8]| read(extent, bytes).map_err(|cause| cause.to_string());
        let rotaries =
            self.decoder.rotaries.iter().try_for_each(|rotary| rotary.read_constants(read));
        let all = rotaries.and(self.ngrams().map_or(Ok(()), Ngrams::check_constants));
        let all = all.and_then(|()| self.routes().map_or(Ok(()), |it| it.read_constants(read)));
        let damaged = |cause| spillway_formats::Error::damaged(&self.path, cause);
        all.map_err(damaged)?;
        for (name, extent) in &*self.denominators {
            let (mut bytes, usual) = ([0; TensorScale::BYTES], TensorScale::LARGEST_NVFP4);
            read(*extent, &mut bytes).map_err(damaged)?;
            if f32::from_le_bytes(bytes) != usual {
                let cause = format!("tensor `{name}` is not {usual}, which is not supported");
                let fix = "Use the published weights, or a GGUF conversion";
                return Err(spillway_formats::Error::unsupported(&self.path, cause, fix).into());
            }
        }
        Ok(())
    }

    /// Gives it the `text` of each token, which some models' n-grams need before the first pass.
    pub fn read_vocabulary<'a>(&self, text: impl Fn(u32) -> &'a [u8]) -> Result<(), Error> {
        let sorted = self.ngrams().and_then(Ngrams::classes).map_or(Ok(()), |it| it.sort(text));
        Ok(sorted.map_err(|cause| spillway_formats::Error::unexpected(&self.path, cause))?)
    }

    /// The memory of what the host keeps of those two.
    pub fn constant_bytes(&self) -> usize {
        let classes = self.ngrams().and_then(Ngrams::classes).map_or(0, |classes| classes.bytes());
        classes + self.routes().map_or(0, TokenRoutes::bytes)
    }

    /// The same model without its draft head, if it has one.
    pub fn without_drafts(&self) -> Option<Self> {
        let (manifest, decoder) =
            (self.head()?.undrafted.cut(&self.manifest), self.decoder.clone());
        Some(
            Self {
                family: self.family,
                path: self.path.clone(),
                manifest,
                decoder,
                denominators: self.denominators.clone(),
                uses_drafts: false,
                peaks: Default::default(),
            }
            .rehearsed(),
        )
    }

    pub fn has_drafts(&self) -> bool {
        self.head().is_some()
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

    /// Those of a loop count once for each round.
    pub fn layers(&self) -> usize {
        self.decoder.layers.len()
    }

    /// One row a token. It stays in the file, and is in the manifest only if it is also the head.
    pub fn embedding(&self) -> Matrix {
        self.decoder.embedding
    }

    /// What [`Self::forward`] multiplies those rows by.
    pub fn embedding_scale(&self) -> f32 {
        self.decoder.embedding_scale
    }

    /// A second table that stays in the file, of which a token has several rows.
    pub fn ngrams(&self) -> Option<&Ngrams> {
        self.decoder.ngrams.as_ref()
    }

    /// The experts of each token in the first layers, if tables name them.
    pub fn routes(&self) -> Option<&TokenRoutes> {
        self.decoder.routes.as_ref()
    }

    /// Room for [`Self::forward`], and then for [`Self::logits`] of up to `logit_rows` rows or for
    /// [`Self::draft`]. It is at most a few cache lines too much, and never falls as an argument grows.
    pub fn scratch_floats(&self, tokens: usize, block_tokens: usize, logit_rows: usize) -> usize {
        let [layers, head] = &self.peaks;
        let layers = layers.floats(tokens, block_tokens.max(self.decoder.mutual_rows));
        self.frame(tokens).end + layers.max(head.floats(tokens, logit_rows))
    }

    /// What a pass of so many tokens needs besides, if some of them are tentative.
    pub fn log_floats(&self, tokens: usize) -> usize {
        tokens * self.decoder.log_floats
    }

    /// Where the inputs and the output of a pass of so many tokens lie.
    pub fn frame(&self, tokens: usize) -> Frame {
        self.decoder.frame(tokens, self.has_drafts())
    }

    /// Takes all the tokens through one layer after another, and never calls the allocator.
    /// `after_layer` is given the number of layers done, and may stop the pass.
    pub fn forward(
        &self,
        ops: &mut dyn Operations,
        pass: Pass,
        after_layer: &mut dyn FnMut(usize) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        self.resume(ops, pass, 0, after_layer)
    }

    /// Goes on with a pass that was stopped after so many layers. Other passes may have come
    /// between, if the [frame](Frame::carried) and the sequence's state are as it left them.
    pub fn resume(
        &self,
        ops: &mut dyn Operations,
        pass: Pass,
        done_layers: usize,
        after_layer: &mut dyn FnMut(usize) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        self.step(Emitter::new(ops), pass).run_pass(|step| self.run(step, done_layers, after_layer))
    }

    /// Makes the logits after some of the last pass's tokens, in place of those that it made before.
    pub fn logits(
        &self,
        ops: &mut dyn Operations,
        pass: Pass,
        rows: Range<usize>,
    ) -> Result<Logits> {
        let step = &mut self.step(Emitter::new(ops), pass);
        let x = step.frame.x.slice(rows);
        let logits = self.decoder.head(step, x, &self.decoder.output, self.vocabulary_size());
        step.ops.check().map(|()| logits)
    }

    /// Brings logits to the host. For each row, `out` has room for all of them or for their
    /// [shortlist](spillway_ops::shortlist).
    pub fn read_logits(
        &self,
        ops: &mut dyn Operations,
        logits: Logits,
        out: &mut [f32],
    ) -> Result<()> {
        self.decoder.read_logits(ops, logits, out)
    }

    /// Keeps the first so many tentative tokens of the last pass. It may be called once.
    pub fn accept(&self, ops: &mut dyn Operations, pass: Pass, tokens: usize) -> Result<()> {
        assert!(tokens <= pass.runs[0].tentative);
        self.step(Emitter::new(ops), pass).run_pass(|step| {
            for layer in self.decoder.layers.iter().filter(|_| tokens > 0) {
                step.scope(|step| layer.accept(step, tokens));
            }
            Ok(())
        })
    }

    /// The draft head's logits after one token, for the vocabulary's first so many `outputs`. The
    /// frame of one token holds its embedding, and as `x` the output at the position before: the
    /// decoder's, or if `is_chained` what the last draft left.
    pub fn draft(
        &self,
        ops: &mut dyn Operations,
        (run, images): (Run, &[ImageSpan]),
        is_chained: bool,
        outputs: usize,
    ) -> Result<Logits> {
        let (head, runs) = (self.head().expect("the model has a draft head"), &[run]);
        assert!(run.tokens == 1 && outputs <= self.vocabulary_size());
        let step = &mut self.step(Emitter::new(ops), Pass { runs, images, block_tokens: 1 });
        let (x, source) =
            (step.frame.x, if is_chained { &head.output } else { &self.decoder.output });
        step.run_pass(|step| {
            self.decoder.write_angles(step);
            head.guess(step, x, source);
            Ok(())
        })?;
        let logits = self.decoder.head(step, x, &head.output, outputs);
        step.ops.check().map(|()| logits)
    }

    /// Measures the scratch memory. A draft takes less than a pass: it is one layer, without the
    /// copy of `x` that remembering makes.
    fn rehearsed(self) -> Self {
        let runs = &[Run { tokens: Peaks::TOKENS, ..Run::default() }];
        let pass = Pass { runs, images: &[], block_tokens: Peaks::BLOCK_TOKENS };
        let [mut layers, mut head] = [(); 2].map(|()| {
            let mut step = self.step(Emitter::rehearsal(), pass);
            step.peaks = Some(Peaks::default());
            step
        });
        _ = self.run(&mut layers, 0, &mut |_| ControlFlow::Continue(()));
        let rows = head.frame.x.slice(0..Peaks::BLOCK_TOKENS);
        self.decoder.head(&mut head, rows, &self.decoder.output, self.vocabulary_size());
        Self { peaks: [layers, head].map(|step| step.peaks.unwrap_or_default()), ..self }
    }

    fn run(
        &self,
        step: &mut Step,
        done_layers: usize,
        after_layer: &mut dyn FnMut(usize) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        let flow = self.decoder.forward(step, done_layers, after_layer)?;
        if let Some(head) = self.head().filter(|_| flow.is_continue()) {
            head.remember(step, &self.decoder.output);
        }
        Ok(flow)
    }

    fn head(&self) -> Option<&DraftHead> {
        self.decoder.draft.as_ref().filter(|_| self.uses_drafts)
    }

    fn step<'a>(&'a self, ops: Emitter<'a>, pass: Pass<'a>) -> Step<'a> {
        let mut frame = self.frame(pass.tokens());
        if pass.runs.iter().any(|run| run.tentative > 0) {
            frame.end += self.log_floats(pass.tokens());
        }
        Step::new(ops, pass, frame)
    }
}
