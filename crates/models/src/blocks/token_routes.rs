//! Hash routing: in the first layers, a table names each token's experts.
//!
//! The router still weighs them. So the caller writes a mask for each token, which takes the other
//! experts' logits so low that their scores are zero.

use std::sync::OnceLock;

use spillway_formats::{Extent, IntegerTable, Result};

use super::ExpertsConfig;
use crate::loader::{Loader, ReadBytes};
use crate::settings::Name;

const TABLE: Name = Name("ffn.gate.tid2eid", "ffn_gate_tid2eid.weight");
/// Not infinite, since a shader may assume that nothing is.
const MASKED: f32 = -1e9;
/// The entries that are read at a time.
const PIECE: usize = 1 << 15;

#[derive(Debug)]
pub struct TokenRoutes {
    /// That of mixture `i` is number `i`.
    tables: Vec<IntegerTable>,
    tokens: usize,
    pub experts: usize,
    per_token: usize,
    /// `[layer][token][pick]`, once they are read.
    picks: OnceLock<Vec<u16>>,
}

impl TokenRoutes {
    pub(crate) fn load(
        loader: &mut Loader,
        layers: usize,
        tokens: usize,
        ExpertsConfig { experts, experts_per_token: per_token, .. }: ExpertsConfig,
    ) -> Result<Self> {
        let table =
            |layer| loader.in_layer(layer, |it| it.integer_table(TABLE, &[tokens, per_token]));
        let tables = (0..layers).map(table).collect::<Result<_>>()?;
        Ok(Self { tables, tokens, experts, per_token, picks: OnceLock::new() })
    }

    pub fn layers(&self) -> usize {
        self.tables.len()
    }

    /// The memory of the tables, and of reading them.
    pub fn bytes(&self) -> usize {
        self.layers() * self.tokens * self.per_token * size_of::<u16>() + PIECE * size_of::<i64>()
    }

    pub(crate) fn read_constants(&self, read: ReadBytes) -> Result<(), String> {
        if self.picks.get().is_some() {
            return Ok(());
        }
        let (entries, mut bytes) = (self.tokens * self.per_token, Vec::new());
        let mut picks = Vec::with_capacity(self.layers() * entries);
        for &IntegerTable { extent, entry_bytes } in &self.tables {
            for some in spillway_ops::batches(entries, PIECE) {
                bytes.resize(some.len() * entry_bytes, 0);
                let offset = extent.offset + (some.start * entry_bytes) as u64;
                read(Extent { offset, bytes: bytes.len(), ..extent }, &mut bytes)?;
                picks.extend(bytes.chunks_exact(entry_bytes).map(|entry| match *entry {
                    [low, high, ref rest @ ..] if rest.iter().all(|&byte| byte == 0) => {
                        u16::from_le_bytes([low, high])
                    }
                    _ => u16::MAX,
                }));
            }
        }
        let is_sound = |picks: &[u16]| {
            let mut each = picks.iter().enumerate();
            each.all(|(at, pick)| usize::from(*pick) < self.experts && !picks[..at].contains(pick))
        };
        if let Some(row) = picks.chunks(self.per_token).position(|picks| !is_sound(picks)) {
            let (layer, token) = (row / self.tokens, row % self.tokens);
            return Err(format!(
                "routes token {token} in layer {layer} to a missing expert, or to one twice"
            ));
        }
        _ = self.picks.set(picks);
        Ok(())
    }

    /// The experts of a token.
    pub fn picks(&self, layer: usize, token: u32) -> &[u16] {
        let picks = self.picks.get().expect("the constants were read");
        &picks[(layer * self.tokens + token as usize) * self.per_token..][..self.per_token]
    }

    /// Fills a row for each of the `tokens`, to be written to [`crate::Frame::masks_of`].
    pub fn mask(&self, layer: usize, tokens: impl Iterator<Item = u32>, rows: &mut [f32]) {
        rows.fill(MASKED);
        for (token, row) in tokens.zip(rows.chunks_exact_mut(self.experts)) {
            self.picks(layer, token).iter().for_each(|&expert| row[usize::from(expert)] = 0.0);
        }
    }
}
