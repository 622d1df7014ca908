//! The stack of layers between the embedding and the head.

use std::ops::{ControlFlow, Range};

use spillway_formats::{Matrix, Result};
use spillway_ops::{
    Activation, MIXED_STREAMS, Norm, Operation, Operations, Rows, Rowwise, shortlist,
};

use super::{
    Connection, DepthOutput, DraftHead, Layer, LogScale, Merged, Ngrams, Projection, Rotary,
    TokenRoutes,
};
use crate::loader::{EMBEDDING, Loader};
use crate::settings::Setting::{Null, Number};
use crate::settings::{Name, Settings};
use crate::step::{Frame, Step};

/// The deepest real models have about a hundred.
pub const MAXIMUM_LAYERS: usize = 256;
/// The largest real vocabularies have about 260,000 tokens.
const MAXIMUM_VOCABULARY: usize = 1 << 21;
/// Beyond this, `f32` cannot tell positions apart.
const MAXIMUM_CONTEXT: usize = 1 << 24;

pub const FINAL_NORM: Name = Name("norm.weight", "output_norm.weight");
const LOGIT_CAP: Name = Name("final_logit_softcapping", "final_logit_softcapping");

fn logit_cap(settings: &Settings) -> Result<Option<f32>> {
    let is_capped = settings.is_set(LOGIT_CAP) && settings.get(LOGIT_CAP) != Number(0.0);
    is_capped.then(|| settings.positive(LOGIT_CAP, 1.0)).transpose()
}

/// The decoder's layers. A GGUF counts its draft layers among them, at the end.
pub fn layer_count(settings: &Settings) -> Result<usize> {
    let all = settings.count(Name("num_hidden_layers", "block_count"), 1..=MAXIMUM_LAYERS)?;
    let drafts = settings.optional_count(Name("", "nextn_predict_layers"), 0..=all - 1)?;
    Ok(all - drafts.filter(|_| settings.counts_draft_layers).unwrap_or(0))
}

/// What makes the head's input of the residual stream.
#[derive(Debug)]
pub enum Output {
    Norm(Norm),
    Streams(Connection),
    Merged(Merged),
    Depth(DepthOutput),
}

impl Output {
    fn streams(&self) -> usize {
        match self {
            Self::Norm(_) => 1,
            Self::Streams(connection) => connection.streams,
            Self::Merged(_) => MIXED_STREAMS,
            Self::Depth(output) => output.streams,
        }
    }

    fn lags(&self) -> bool {
        matches!(self, Self::Merged(merged) if merged.lags())
    }

    fn apply(&self, step: &mut Step, x: Rows) -> Rows {
        match self {
            Self::Norm(norm) => step.rms_norm(x, *norm),
            Self::Depth(output) => output.apply(step, x),
            Self::Streams(connection) => {
                let out = step.rows(x.count, x.width / connection.streams);
                connection.read(step, x, out, Rows::NONE);
                out
            }
            Self::Merged(merged) => merged.apply(step, x),
        }
    }

    /// A draft head is given the head's input, but streams before they are merged.
    pub fn for_drafts(&self, step: &mut Step, x: Rows) -> Rows {
        if self.streams() == 1 { self.apply(step, x) } else { x }
    }
}

/// The head's results in scratch memory, before any cap or divisor, and room for their shortlists.
#[derive(Clone, Copy, Debug)]
pub struct Logits {
    logits: Rows,
    shortlists: Rows,
}

impl Logits {
    /// Those of some of the tokens.
    pub fn slice(self, tokens: Range<usize>) -> Self {
        Self {
            logits: self.logits.slice(tokens.clone()),
            shortlists: self.shortlists.slice(tokens),
        }
    }
}

#[derive(Debug)]
pub struct Decoder {
    pub embedding: Matrix,
    pub layers: Vec<Box<dyn Layer>>,
    pub output: Output,
    pub head: Projection,
    pub maximum_context: usize,
    pub embedding_scale: f32,
    /// For [`Step::mutual_rows`].
    pub mutual_rows: usize,
    pub logit_divisor: f32,
    /// Logits become `cap * tanh(logit / cap)`.
    logit_cap: Option<f32>,
    /// Up to four, for [`Step::angles`].
    pub rotaries: Vec<Rotary>,
    pub log_scale: Option<LogScale>,
    pub ngrams: Option<Ngrams>,
    pub routes: Option<TokenRoutes>,
    /// The widths of [`Frame::picks`].
    pub shared_picks: [usize; 2],
    pub draft: Option<DraftHead>,
    /// What each token of a tentative run takes of the log.
    pub log_floats: usize,
}

impl Decoder {
    /// Loads a decoder with all scales at one. `layer` is given each layer's number in turn.
    pub fn load<L: Layer + 'static>(
        loader: &mut Loader,
        rotaries: Vec<Rotary>,
        layer: impl FnMut(&mut Loader, usize) -> Result<L>,
    ) -> Result<Self> {
        let output = |loader: &mut Loader| loader.norm(FINAL_NORM, loader.width).map(Output::Norm);
        Self::load_with(loader, rotaries, layer, output)
    }

    /// The same, with something else in place of the last norm.
    pub fn load_with<L: Layer + 'static>(
        loader: &mut Loader,
        rotaries: Vec<Rotary>,
        mut layer: impl FnMut(&mut Loader, usize) -> Result<L>,
        output: impl FnOnce(&mut Loader) -> Result<Output>,
    ) -> Result<Self> {
        let settings = loader.settings;
        if !loader.has_logit_cap {
            settings.refuse("a cap on the logits", LOGIT_CAP, &[Null, Number(0.0)])?;
        }
        if !loader.has_dense_layers {
            let (dense, none) = ("layers without experts", [Null, Number(0.0)]);
            settings.refuse(dense, Name("mlp_only_layers", "leading_dense_block_count"), &none)?;
            settings.refuse(dense, Name("decoder_sparse_step", ""), &[Number(1.0)])?;
        }
        let context =
            [Name("max_position_embeddings", "context_length"), Name("model_max_length", "")];
        let context = settings.first_of(&context);
        // Qwen's advice on turning YaRN on leaves that setting as it was.
        let stretched = rotaries.first().map_or(0, |it| it.stretched_context.min(MAXIMUM_CONTEXT));
        let maximum_context = settings.count(context, 1..=MAXIMUM_CONTEXT)?.max(stretched);

        let embedding = Self::embedding(loader)?;
        let mut layers: Vec<Box<dyn Layer>> = Vec::new();
        for index in 0..layer_count(&settings)? {
            layers.push(Box::new(loader.in_layer(index, |loader| layer(loader, index))?));
        }
        let output = output(loader)?;
        // A GGUF says that its head is the embedding only by having no other.
        let tied = loader.is_gguf() || settings.flag(Name("tie_word_embeddings", ""), false)?;
        let head = match loader.head_name() {
            None if tied => embedding,
            name => {
                let name = name.unwrap_or_else(|| "lm_head.weight".to_owned());
                loader.find(name, &[embedding.rows, loader.width])?
            }
        };
        // Rows that only pad the head get no logits, where the settings say which they are.
        let unpadded = Name("unpadded_vocab_size", "vocab_size_unpadded");
        let head = match loader.has_padded_head {
            true => head.slice(0..settings.count(unpadded, 1..=head.rows)?),
            false => head,
        };
        Ok(Self {
            embedding,
            layers,
            output,
            head: loader.keep(head),
            maximum_context,
            embedding_scale: 1.0,
            mutual_rows: 0,
            logit_divisor: 1.0,
            logit_cap: logit_cap(&settings)?,
            rotaries,
            log_scale: None,
            ngrams: None,
            routes: None,
            shared_picks: [0; 2],
            draft: None,
            log_floats: loader.log(0),
        })
    }

    /// Most GGUFs give the vocabulary's size only as this tensor's rows.
    pub fn embedding(loader: &mut Loader) -> Result<Matrix> {
        let name = loader.full_name(EMBEDDING);
        let rows = loader.rows_of(&name);
        if !(1..=MAXIMUM_VOCABULARY).contains(&rows) {
            return Err(loader.settings.beyond_limits(format_args!(
                "tensor `{name}` must have 1 to {MAXIMUM_VOCABULARY} rows, but has {rows}"
            )));
        }
        loader.find(name, &[rows, loader.width])
    }

    pub fn frame(&self, tokens: usize, has_draft_head: bool) -> Frame {
        let shape = (self.embedding.columns, self.output.streams(), self.output.lags());
        let masks = self.routes.as_ref().map_or([0; 2], |routes| [routes.layers(), routes.experts]);
        Frame::new(tokens, shape, self.ngrams.as_ref().map(Ngrams::width), has_draft_head)
            .with_choices(masks, self.shared_picks)
    }

    pub fn write_angles(&self, step: &mut Step) {
        for (index, rotary) in self.rotaries.iter().enumerate() {
            step.angles[index] = rotary.angles(step);
        }
        step.query_scales = self.log_scale.map_or(Rows::NONE, |scale| scale.factors(step));
    }

    /// Runs the layers after the first `done_layers`.
    pub fn forward(
        &self,
        step: &mut Step,
        done_layers: usize,
        after_layer: &mut dyn FnMut(usize) -> ControlFlow<()>,
    ) -> spillway_ops::Result<ControlFlow<()>> {
        let Frame { embedded, x, .. } = step.frame;
        if done_layers == 0 && self.embedding_scale != 1.0 {
            step.ops.rowwise(embedded, Rowwise::Scale(self.embedding_scale));
        }
        if done_layers == 0 && x != embedded {
            step.ops.rowwise(x, Rowwise::Repeat(embedded));
        }
        if done_layers == 0 && self.output.lags() {
            Merged::read_first_stream(step);
        }
        step.mutual_rows = self.mutual_rows;
        self.write_angles(step);
        for (index, layer) in self.layers.iter().enumerate().skip(done_layers) {
            step.scope(|step| layer.mix_tokens(step, x));
            step.scope(|step| layer.feed_forward(step, x));
            step.ops.check()?;
            if after_layer(index + 1).is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// The logits of the vocabulary's first so many `outputs`.
    pub fn head(&self, step: &mut Step, x: Rows, output: &Output, outputs: usize) -> Logits {
        let normed = output.apply(step, x);
        let logits = step.project(normed, Projection { outputs, ..self.head });
        if let Some(cap) = self.logit_cap {
            // `tanh(x) = 2 sigmoid(2x) - 1`. On the host it would take longer than a GPU's token.
            step.ops.rowwise(
                logits,
                Rowwise::Activate { activation: Activation::Sigmoid, scale: 2.0 / cap },
            );
        }
        Logits { logits, shortlists: step.rows(x.count, shortlist::floats(outputs)) }
    }

    /// Gives the logits, or their shortlists if that is what `out` has room for.
    pub fn read_logits(
        &self,
        ops: &mut dyn Operations,
        Logits { logits, shortlists }: Logits,
        out: &mut [f32],
    ) -> spillway_ops::Result<()> {
        let finish = |logit: &mut f32| {
            let capped = self.logit_cap.map_or(*logit, |cap| cap * (2.0 * *logit - 1.0));
            *logit = capped / self.logit_divisor;
        };
        if out.len() == shortlists.floats().len() {
            ops.run(Operation::Rowwise(shortlists, Rowwise::Shortlist(logits)))?;
            ops.read(shortlists, out)?;
            shortlist::floats_in(out).for_each(finish);
            return Ok(());
        }
        assert_eq!(out.len(), logits.floats().len());
        ops.read(logits, out)?;
        if self.logit_cap.is_some() || self.logit_divisor != 1.0 {
            out.iter_mut().for_each(finish);
        }
        Ok(())
    }
}
