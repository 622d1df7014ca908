//! The tables that stay in the model's file, of which a token needs only a few rows.

use std::ops::Range;
use std::sync::Arc;

use spillway_models::{Frame, Run};
use spillway_ops::{Backend, MOST_EXPERTS, MixtureId, Operations, batches};
use spillway_store::{Files, Table};

use crate::sequence::Sequence;
use crate::{Model, Result, TokenId};

pub struct Tables {
    model: Model,
    embedding: Table,
    ngrams: Option<Table>,
    floats: Vec<f32>,
}

impl Tables {
    pub fn bytes(model: &Model) -> usize {
        let ngrams = model.network().ngrams().map_or(0, |ngrams| Table::bytes(&ngrams.shards[0]));
        4 * batch_floats(model)
            + Table::bytes(&model.network().embedding())
            + ngrams
            + model.network().constant_bytes()
    }

    pub fn new(model: &Model, files: &Arc<Files>) -> Result<Self> {
        let network = model.network();
        Ok(Self {
            embedding: Table::new(files, &[network.embedding()])?,
            ngrams: network.ngrams().map(|ngrams| Table::new(files, &ngrams.shards)).transpose()?,
            floats: vec![0.0; batch_floats(model)],
            model: model.clone(),
        })
    }

    /// Writes the rows of `tokens`, which continue the sequences of `runs`.
    pub fn write(
        &mut self,
        ops: &mut dyn Operations,
        (runs, tokens): (&[Run], &[TokenId]),
        sequences: &[Sequence],
    ) -> Result<()> {
        let (model, network) = (&self.model, self.model.network());
        let (frame, heads) =
            (network.frame(tokens.len()), network.ngrams().map_or(1, |ngrams| ngrams.heads()));
        // Each token, and then those before it.
        let mut rest = tokens;
        let mut histories = runs.iter().flat_map(|run| {
            let (new, old) = (
                rest.split_off(..run.tokens).expect("a token for each row"),
                &sequences[run.sequence.0].tokens,
            );
            (1..=new.len()).map(move |end| {
                old.iter().chain(&new[..end]).rev().map(|&token| model.table_token(token))
            })
        });
        for first in (0..tokens.len()).step_by(Table::BATCH_ROWS / heads) {
            let batch = first..tokens.len().min(first + Table::BATCH_ROWS / heads);
            let rows = &mut [0; Table::BATCH_ROWS][..batch.len()];
            rows.iter_mut()
                .zip(&tokens[first..])
                .for_each(|(row, &token)| *row = model.table_token(token));
            self.embedding.start(rows);
            if let Some((table, ngrams)) = self.ngrams.as_mut().zip(network.ngrams()) {
                let rows = &mut [0; Table::BATCH_ROWS][..batch.len() * heads];
                rows.chunks_exact_mut(heads)
                    .zip(&mut histories)
                    .for_each(|(rows, history)| ngrams.rows(history, rows));
                table.start(rows);
            }
            let ngrams = self.ngrams.as_mut().map(|table| (table, frame.ngrams));
            for (table, rows) in [(&mut self.embedding, frame.embedded)].into_iter().chain(ngrams) {
                let floats = &mut self.floats[..batch.len() * rows.width];
                table.finish(floats)?;
                ops.write(rows.slice(batch.clone()), floats);
            }
        }
        Ok(())
    }

    /// Where tables name the experts of `tokens`, has those read early, and writes the routers' masks.
    pub fn write_routes(&mut self, backend: &mut dyn Backend, tokens: &[TokenId]) {
        let (model, network) = (&self.model, self.model.network());
        let Some(routes) = network.routes() else { return };
        let rows_of =
            |some: Range<usize>| tokens[some].iter().map(|&token| model.table_token(token));
        for layer in 0..routes.layers() {
            let (mut is_picked, mut picked, mut count) =
                ([false; MOST_EXPERTS], [0; MOST_EXPERTS], 0);
            for &expert in rows_of(0..tokens.len()).flat_map(|token| routes.picks(layer, token)) {
                if !std::mem::replace(&mut is_picked[usize::from(expert)], true) {
                    (picked[count], count) = (expert, count + 1);
                }
            }
            backend.foresee(MixtureId(layer), &picked[..count]);
            let masks = network.frame(tokens.len()).masks_of(layer);
            for some in batches(tokens.len(), self.floats.len() / routes.experts) {
                let floats = &mut self.floats[..some.len() * routes.experts];
                routes.mask(layer, rows_of(some.clone()), floats);
                backend.write(masks.slice(some), floats);
            }
        }
    }

    /// Writes one token's embedding, which is all that a draft head takes.
    pub fn write_embedding(
        &mut self,
        ops: &mut dyn Operations,
        frame: Frame,
        token: TokenId,
    ) -> Result<()> {
        let floats = &mut self.floats[..frame.embedded.width];
        self.embedding.start(&[token]);
        self.embedding.finish(floats)?;
        ops.write(frame.embedded, floats);
        Ok(())
    }
}

fn batch_floats(model: &Model) -> usize {
    let ngrams = model.network().ngrams().map_or(0, |ngrams| ngrams.shards[0].columns);
    Table::BATCH_ROWS * model.network().embedding().columns.max(ngrams)
}
