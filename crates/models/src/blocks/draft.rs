//! The head that guesses the token after next: one more layer, whose input at a position joins
//! that token's embedding with the decoder's output at the position before.

use spillway_formats::Result;
use spillway_ops::{Norm, Rows, Rowwise};

use super::{Layer, Output, Projection};
use crate::loader::{Lengths, Loader};
use crate::settings::Name;
use crate::step::Step;

const EMBEDDING_NORM: Name = Name("pre_fc_norm_embedding.weight", "nextn.enorm.weight");

#[derive(Debug)]
enum Join {
    /// Takes the embedding and then one stream.
    Together(Projection),
    Apart {
        embedding: Projection,
        stream: Projection,
    },
}

#[derive(Debug)]
pub struct DraftHead {
    /// How much of the manifest the decoder needs without it.
    pub undrafted: Lengths,
    pub output: Output,
    embedding_norm: Norm,
    hidden_norm: Norm,
    join: Join,
    layer: Box<dyn Layer>,
}

impl DraftHead {
    /// `None` if the files have no head. It must be the last thing that is loaded.
    pub fn load<L: Layer + 'static>(
        loader: &mut Loader,
        (layers, streams): (usize, usize),
        layer: impl FnOnce(&mut Loader) -> Result<L>,
        output: impl FnOnce(&mut Loader) -> Result<Output>,
    ) -> Result<Option<Self>> {
        // llama.cpp makes it one more layer. Some of Ollama's GGUFs keep it apart, as folders do.
        let is_apart =
            !loader.is_gguf() || loader.within("mtp.".into(), |it| it.has(EMBEDDING_NORM));
        let (prefix, inner) =
            if is_apart { ("mtp.".into(), "layers.0.") } else { (format!("blk.{layers}."), "") };
        let width = loader.width;
        loader.within(prefix, |loader| {
            if !loader.has(EMBEDDING_NORM) {
                return Ok(None);
            }
            let (undrafted, together) =
                (loader.lengths(), Name("fc.weight", "nextn.eh_proj.weight"));
            let join = if loader.has(together) {
                Join::Together(loader.projection(together, width, 2 * width)?)
            } else {
                let embedding =
                    loader.projection(Name("fc_embedding.weight", together.1), width, width)?;
                Join::Apart {
                    embedding,
                    stream: loader.projection(Name("fc_hidden.weight", ""), width, width)?,
                }
            };
            Ok(Some(Self {
                undrafted,
                join,
                embedding_norm: loader.norm(EMBEDDING_NORM, width)?,
                hidden_norm: loader.norm(
                    Name("pre_fc_norm_hidden.weight", "nextn.hnorm.weight"),
                    streams * width,
                )?,
                layer: Box::new(loader.within(loader.full_name(Name(inner, inner)), layer)?),
                output: output(loader)?,
            }))
        })
    }

    /// Stores the keys and values of a pass that the decoder, which ends in `output`, has finished.
    pub fn remember(&self, step: &mut Step, output: &Output) {
        let frame = step.frame;
        let x = step.rows(frame.x.count, frame.x.width);
        let mut start = 0;
        for (number, run) in step.pass.runs.iter().enumerate() {
            let (first, end) = (start, start + run.tokens);
            step.ops.rowwise(
                x.slice(first..first + 1),
                Rowwise::Repeat(frame.previous.slice(number..number + 1)),
            );
            if run.tokens > 1 {
                step.ops.rowwise(
                    x.slice(first + 1..end),
                    Rowwise::Repeat(frame.x.slice(first..end - 1)),
                );
            }
            start = end;
        }
        self.attend(step, x, output);
    }

    /// Replaces one row of the residual stream, from whichever layers end in `source`, with its own.
    pub fn guess(&self, step: &mut Step, x: Rows, source: &Output) {
        self.attend(step, x, source);
        step.scope(|step| self.layer.feed_forward(step, x));
    }

    fn attend(&self, step: &mut Step, x: Rows, source: &Output) {
        step.for_each_block(|step, block| {
            let embedded = step.frame.embedded.slice(block.clone());
            let (x, width) = (x.slice(block), embedded.width);
            let embedded = step.rms_norm(embedded, self.embedding_norm);
            let hidden = source.for_drafts(step, x);
            let hidden = step.norm_groups(hidden, width, self.hidden_norm);
            for column in (0..x.width).step_by(width) {
                step.scope(|step| {
                    let joined = self.join(step, embedded, (hidden, column));
                    step.copy_columns((x, column), (joined, 0), width);
                });
            }
        });
        step.is_drafting = true;
        step.scope(|step| self.layer.mix_tokens(step, x));
    }

    fn join(&self, step: &mut Step, embedded: Rows, stream: (Rows, usize)) -> Rows {
        let Rows { count, width, .. } = embedded;
        match self.join {
            Join::Together(projection) => {
                let both = step.rows(count, 2 * width);
                step.copy_columns((both, 0), (embedded, 0), width);
                step.copy_columns((both, width), stream, width);
                step.project(both, projection)
            }
            Join::Apart { embedding, stream: projection } => {
                let alone = step.rows(count, width);
                step.copy_columns((alone, 0), stream, width);
                let (sum, other) =
                    (step.project(embedded, embedding), step.project(alone, projection));
                step.ops.add_scaled(sum, other, 1.0);
                sum
            }
        }
    }
}
