//! Attention to latents, cut into tasks by tokens or by spans.
//!
//! A token's spans are those of its own state and then those of the compressed rows, each counted
//! from the first row that it sees. So they do not depend on the other tokens of a call.

use std::ops::Range;

use spillway_ops::{
    LatentAttention, LatentRows, Latents, MOST_LATENT_VALUES, MOST_LATENT_WIDTH, Picked, Rotation,
};

use crate::attention::{ROUND_FLOATS, merge, rotate};
use crate::grid::{Grid, run};
use crate::kernels::attention::{SPAN, STATISTICS};
use crate::kernels::elementwise::scale;
use crate::kernels::latent::{MOST_HEADS, TILE_HEADS, attend_rows};
use crate::kernels::selection::to_halves;
use crate::kernels::simd::Isa;
use crate::memory::carve;
use crate::pool::Pool;
use crate::weights::Dense;

/// Where one layer's latents lie in the cache, in 16-bit words. The rows of a span of positions
/// lie together.
#[derive(Clone, Copy)]
pub struct LatentCache {
    pub rows: LatentRows,
    /// From the start of the cache to this layer, and from span to span.
    pub offset: usize,
    pub stride: usize,
}

impl LatentCache {
    pub fn words(&self, row: usize) -> Range<usize> {
        let position = row % self.rows.ring_rows * self.rows.group_positions;
        let within = position % SPAN * self.rows.position_halves();
        let start = self.offset + position / SPAN * self.stride + within;
        start..start + self.rows.width
    }

    /// The bytes of each row that is saved for `positions`: in the cache, and where it is saved.
    pub fn saved(&self, positions: Range<usize>) -> impl Iterator<Item = [Range<usize>; 2]> {
        let (size, pitch) = (self.rows.group_positions, 2 * self.rows.row_halves());
        let rows = match self.rows.is_window() {
            true => 0..self.rows.ring_rows,
            false => positions.start / size..positions.end / size,
        };
        rows.enumerate().map(move |(number, row)| {
            let start = 2 * self.words(row).start;
            [start..start + pitch, number * pitch..(number + 1) * pitch]
        })
    }

    pub fn remember<S: Isa>(
        &self,
        (isa, dense): (S, &Dense),
        latents: &Latents,
        cache: &mut [u16],
        [rows, angles]: [&[f32]; 2],
    ) {
        let LatentRows { width, group_positions, .. } = self.rows;
        let row = &mut [0.0; MOST_LATENT_WIDTH][..width];
        for (token, floats) in rows.chunks_exact(width).enumerate() {
            let position = latents.position + token;
            if (position + 1).is_multiple_of(group_positions) {
                row.copy_from_slice(floats);
                if let Some(norm) = latents.norm {
                    dense.normalize(isa, &mut row[..dense.vector(norm.weight).len()], norm);
                }
                turn_end(row, &angles[token * latents.angles.width..][..latents.angles.width]);
                to_halves(isa, &mut cache[self.words(position / group_positions)], row);
            }
        }
    }
}

fn turn_end(floats: &mut [f32], angles: &[f32]) {
    let start = floats.len() - angles.len();
    rotate(&mut floats[start..], angles, Rotation::Adjacent);
}

/// An attention operation with its rows resolved, once its latents are stored.
pub struct AttendLatents<'a, S> {
    pub isa: S,
    pub operation: &'a LatentAttention,
    pub dense: &'a Dense,
    pub cache: &'a [u16],
    pub own: LatentCache,
    pub compressed: Option<LatentCache>,
    pub queries: &'a [f32],
    pub query_tails: &'a [f32],
    pub angles: &'a [f32],
    /// The floats of [`Picked::groups`].
    pub groups: &'a [f32],
}

impl<S: Isa> AttendLatents<'_, S> {
    /// Both ways of dividing the work merge the same spans in the same order.
    pub fn attend(&self, pool: &mut Pool, mut workspace: &mut [u8], out: &mut [f32]) {
        let LatentAttention { queries, heads, .. } = *self.operation;
        if queries.count * heads.div_ceil(MOST_HEADS) >= 4 * pool.threads() {
            return self.by_tokens(pool, Grid::new(out, queries.width));
        }
        let floats = carve(&mut workspace, ROUND_FLOATS);
        let (statistics, partials) = floats.split_at_mut(heads * STATISTICS);
        for (token, out) in out.chunks_exact_mut(queries.width).enumerate() {
            self.by_spans(pool, [out, statistics, partials], token);
        }
    }

    fn by_tokens(&self, pool: &mut Pool, out: Grid) {
        let (width, tokens, size) = (self.value_width(), out.rows(), self.task_heads(1));
        pool.run(tokens * self.operation.heads.div_ceil(size), |task| {
            // The last tokens have the most to do, so they start first.
            let token = tokens - 1 - task % tokens;
            let heads = run(task / tokens, size, self.operation.heads);
            // SAFETY: each task has its own pair of a token and a run of heads.
            let mut out =
                unsafe { out.part(token..token + 1, heads.start * width..heads.end * width) };
            let mut statistics = [[0.0; STATISTICS]; MOST_HEADS];
            let mut partial = [0.0; MOST_HEADS * (MOST_LATENT_VALUES + STATISTICS)];
            let partial = &mut partial[..heads.len() * (width + STATISTICS)];
            self.with_queries(token, heads.clone(), |queries| {
                for span in 0..self.spans(token) {
                    self.partial(partial, queries, token, span);
                    merge(self.isa, (out.row(0), width), &mut statistics, partial, span == 0);
                }
            });
            self.finish(out.row(0), &statistics, token, heads.start);
        });
    }

    /// Each round gives its spans to the threads, and then the heads, to be merged.
    fn by_spans(
        &self,
        pool: &mut Pool,
        [out, statistics, partials]: [&mut [f32]; 3],
        token: usize,
    ) {
        let (width, heads, spans) = (self.value_width(), self.operation.heads, self.spans(token));
        let head_floats = width + STATISTICS;
        let span_floats = heads * head_floats;
        let statistics = Grid::new(statistics.as_chunks_mut().0, 1);
        let rounds = spans.div_ceil(partials.len() / span_floats);
        for round in spillway_ops::batches(spans, spans.div_ceil(rounds)) {
            let size = self.task_heads((4 * pool.threads()).div_ceil(round.len()));
            let (grid, parts) = (Grid::new(partials, span_floats), heads.div_ceil(size));
            pool.run(round.len() * parts, |task| {
                let (span, heads) = (task / parts, run(task % parts, size, heads));
                let columns = heads.start * head_floats..heads.end * head_floats;
                // SAFETY: each task has its own pair of a span and a run of heads.
                let mut partial = unsafe { grid.part(span..span + 1, columns) };
                self.with_queries(token, heads, |queries| {
                    self.partial(partial.row(0), queries, token, round.start + span);
                });
            });
            pool.for_each_row(Grid::new(out, width), round.len() * width, |head, out| {
                // SAFETY: each call has its own head.
                let mut statistics = unsafe { statistics.band(head..head + 1) };
                for (span, partials) in round.clone().zip(partials.chunks_exact(span_floats)) {
                    let partial = &partials[head * head_floats..][..head_floats];
                    merge(self.isa, (out, width), statistics.row(0), partial, span == 0);
                }
                if round.end == spans {
                    self.finish(out, statistics.row(0), token, head);
                }
            });
        }
    }

    /// Gives `work` the whole queries of some heads, turned and scaled.
    fn with_queries(&self, token: usize, heads: Range<usize>, work: impl FnOnce(&[f32])) {
        let (width, value_width) = (self.own.rows.width, self.value_width());
        let tail_stride = self.operation.query_tails.width / self.operation.heads;
        let queries = &mut [0.0; MOST_HEADS * MOST_LATENT_WIDTH][..heads.len() * width];
        for (head, query) in heads.zip(queries.chunks_exact_mut(width)) {
            let number = token * self.operation.heads + head;
            let (value, tail) = query.split_at_mut(value_width);
            value.copy_from_slice(&self.queries[number * value_width..][..value_width]);
            let end = (number + 1) * tail_stride;
            tail.copy_from_slice(&self.query_tails[end - tail.len()..end]);
            turn_end(query, self.angles_of(token));
            scale(query, self.operation.scale);
        }
        work(queries);
    }

    fn partial(&self, out: &mut [f32], queries: &[f32], token: usize, span: usize) {
        let [own, compressed] = self.seen(token);
        let end = self.operation.latents.position + token + 1;
        let mut rows: [&[u16]; SPAN] = [&[]; SPAN];
        let mut find = |cache: LatentCache, entries: Range<usize>, row: &dyn Fn(usize) -> usize| {
            let found = entries.clone().map(|entry| &self.cache[cache.words(row(entry))]);
            rows.iter_mut().zip(found).for_each(|(place, row)| *place = row);
            entries.len()
        };
        let count = match (span.checked_sub(own.div_ceil(SPAN)), self.compressed) {
            (Some(span), Some(cache)) => {
                let complete = end / cache.rows.group_positions;
                find(cache, run(span, SPAN, compressed), &|entry| self.pick(token, entry, complete))
            }
            _ => find(self.own, run(span, SPAN, own), &|entry| match self.operation.picked {
                Some(Picked { group_positions: size, .. })
                    if self.compressed.is_none() && entry < own - end % size =>
                {
                    self.pick(token, entry / size, end / size) * size + entry % size
                }
                _ => end - own + entry,
            }),
        };
        attend_rows(self.isa, out, queries, &rows[..count], self.value_width());
    }

    /// One of the groups that a token sees, among so many `complete` ones.
    fn pick(&self, token: usize, number: usize, complete: usize) -> usize {
        let picked = |it: Picked| self.groups[token * it.groups.width + number] as usize;
        self.operation.picked.map_or(number, picked).min(complete - 1)
    }

    fn finish(
        &self,
        out: &mut [f32],
        statistics: &[[f32; STATISTICS]],
        token: usize,
        first: usize,
    ) {
        let (width, forward) = (self.value_width(), self.angles_of(token));
        let back = &mut [0.0; MOST_LATENT_WIDTH][..forward.len()];
        back.copy_from_slice(forward);
        scale(&mut back[forward.len() / 2..], -1.0);
        for (head, (out, [largest, total])) in
            (first..).zip(out.chunks_exact_mut(width).zip(statistics))
        {
            let sink = self.operation.sinks.map(|sinks| self.dense.vector(sinks)[head]);
            scale(out, (total + sink.map_or(0.0, |sink| (sink - largest).exp())).recip());
            if width == self.own.rows.width {
                turn_end(out, back);
            }
        }
    }

    fn angles_of(&self, token: usize) -> &[f32] {
        let width = self.operation.latents.angles.width;
        &self.angles[token * width..][..width]
    }

    fn value_width(&self) -> usize {
        self.operation.queries.width / self.operation.heads
    }

    /// The heads of a task, in whole tiles, if a token's are to make about so many `parts`.
    fn task_heads(&self, parts: usize) -> usize {
        let heads = self.operation.heads;
        heads.div_ceil(parts.max(heads.div_ceil(MOST_HEADS))).next_multiple_of(TILE_HEADS)
    }

    fn seen(&self, token: usize) -> [usize; 2] {
        self.operation.seen(token, self.own.rows, self.compressed.map(|cache| cache.rows))
    }

    fn spans(&self, token: usize) -> usize {
        self.seen(token).iter().map(|rows| rows.div_ceil(SPAN)).sum()
    }
}
