//! Attention over the key/value cache, cut into tasks by tokens or by spans.

use std::ops::Range;

use spillway_ops::{Attention, KeyValueBits, Picked, Rotation};

use crate::grid::{Grid, run};
use crate::kernels::attention::{
    Bias, Queries, SPAN, STATISTICS, attend_span, copy_positions, remember, remember_bytes,
    span_words,
};
use crate::kernels::elementwise::{blend, gate_by_sigmoid, scale};
use crate::kernels::simd::Isa;
use crate::key_values::KeyValues;
use crate::memory::{carve, room};
use crate::pool::Pool;
use crate::weights::Dense;

/// The most tokens, and query heads, that a task takes through a span while it is in the cache.
const TASK_TOKENS: usize = 16;
const TASK_HEADS: usize = 8;
const MOST_WIDTH: usize = 512;
const MOST_PICKED_WIDTH: usize = 256;

/// The floats that one token's spans may leave between two merges: a span of the widest model, and
/// dozens of a usual one.
pub const ROUND_FLOATS: usize = 64 * TASK_HEADS * (MOST_WIDTH + STATISTICS);

/// The workspace that attention needs, besides a token's own queries.
pub fn workspace_bytes() -> usize {
    room::<f32>(ROUND_FLOATS)
}

/// An attention operation with its rows resolved.
pub struct Attend<'a, S> {
    pub isa: S,
    pub operation: &'a Attention,
    pub layer: KeyValues,
    pub dense: &'a Dense,
    /// The floats of [`Picked::groups`].
    pub groups: &'a [f32],
    /// Those of the operation's biases.
    pub bias_weights: &'a [f32],
    pub sinks: &'a [f32],
}

/// Some query heads that share a key/value head.
struct Group {
    first: usize,
    heads: usize,
    stored_head: usize,
}

impl<S: Isa> Attend<'_, S> {
    /// Norms, rotates and scales the queries and the keys, and stores the keys and the values.
    pub fn store(
        &self,
        pool: &mut Pool,
        cache: &mut [u16],
        [queries, keys, values, angles]: [&mut [f32]; 4],
    ) {
        let Self { isa, operation, layer, dense, .. } = *self;
        let width = layer.width;
        let angles = &*angles;
        let prepare = |token: usize, head: &mut [f32], norm: Option<_>| {
            norm.inspect(|&norm| dense.normalize(isa, head, norm));
            let angles = &angles[token * operation.angles.width..][..operation.angles.width];
            rotate(head, angles, operation.rotation);
        };
        let row_width = operation.queries.width;
        pool.for_each_row(Grid::new(queries, row_width), row_width, |token, row| {
            for head in row.chunks_exact_mut(self.query_stride()) {
                prepare(token, &mut head[..width], operation.query_norm);
                scale(&mut head[..width], operation.scale);
            }
        });
        for (number, (key, value)) in
            keys.chunks_exact_mut(width).zip(values.chunks_exact(width)).enumerate()
        {
            let (token, head) = (number / layer.heads, number % layer.heads);
            prepare(token, key, operation.key_norm);
            let position = operation.position + token;
            let (span, within) = (&mut cache[layer.span(position / SPAN, head)], position % SPAN);
            match layer.bits {
                KeyValueBits::Sixteen => remember(isa, span, within, key, value),
                KeyValueBits::Eight => {
                    remember_bytes(bytemuck::cast_slice_mut(span), within, key, value)
                }
            }
        }
    }

    /// Both ways of dividing the work merge the same spans in the same order.
    pub fn attend(
        &self,
        pool: &mut Pool,
        mut workspace: &mut [u8],
        cache: &[u16],
        (out, queries): (&mut [f32], &[f32]),
    ) {
        let row_width = self.operation.heads * self.layer.width;
        if self.operation.queries.count * self.groups() >= 4 * pool.threads() {
            return self.by_tokens(pool, cache, Grid::new(out, row_width), queries);
        }
        let floats = carve(&mut workspace, ROUND_FLOATS);
        let (statistics, partials) = floats.split_at_mut(self.operation.heads * STATISTICS);
        for (token, out) in out.chunks_exact_mut(row_width).enumerate() {
            self.by_spans(pool, cache, [out, statistics, partials], (queries, token));
        }
    }

    fn by_tokens(&self, pool: &mut Pool, cache: &[u16], out: Grid, queries: &[f32]) {
        let (width, groups) = (self.layer.width, self.groups());
        let size = (out.rows() * groups / (4 * pool.threads())).clamp(1, TASK_TOKENS);
        let runs = out.rows().div_ceil(size);
        pool.run(runs * groups, |task| {
            // The last tokens have the most to do, so they start first.
            let tokens = run(runs - 1 - task % runs, size, out.rows());
            let group = self.group(task / runs);
            let columns = group.first * width..(group.first + group.heads) * width;
            // SAFETY: each task has its own pair of a run of tokens and a group of heads.
            let mut out = unsafe { out.part(tokens.clone(), columns) };
            let mut statistics = [[[0.0; STATISTICS]; TASK_HEADS]; TASK_TOKENS];
            let mut partial = [0.0; TASK_HEADS * (MOST_WIDTH + STATISTICS)];
            let end = tokens.clone().map(|token| self.spans(token).end).fold(0, usize::max);
            for span in self.spans(tokens.start).start..end {
                for (row, token) in tokens.clone().enumerate() {
                    let spans = self.spans(token);
                    if spans.contains(&span) {
                        self.partial(&mut partial, cache, (queries, token), &group, span);
                        merge(
                            self.isa,
                            (out.row(row), width),
                            &mut statistics[row],
                            &partial,
                            span == spans.start,
                        );
                    }
                }
            }
            for (row, token) in tokens.enumerate() {
                self.finish(out.row(row), &statistics[row], (queries, token), group.first);
            }
        });
    }

    /// Each round gives its spans to the threads, and then the heads, to be merged.
    fn by_spans(
        &self,
        pool: &mut Pool,
        cache: &[u16],
        [out, statistics, partials]: [&mut [f32]; 3],
        query: (&[f32], usize),
    ) {
        let (width, groups, spans) = (self.layer.width, self.groups(), self.spans(query.1));
        let head_floats = width + STATISTICS;
        let span_floats = self.operation.heads * head_floats;
        let statistics = Grid::new(statistics.as_chunks_mut().0, 1);
        let round_spans = partials.len() / span_floats;
        for first in spans.clone().step_by(round_spans) {
            let round = first..spans.end.min(first + round_spans);
            let grid = Grid::new(partials, span_floats);
            pool.run(round.len() * groups, |task| {
                let (span, group) = (task / groups, self.group(task % groups));
                let columns = group.first * head_floats..(group.first + group.heads) * head_floats;
                // SAFETY: each task has its own pair of a span and a group of heads.
                let mut partial = unsafe { grid.part(span..span + 1, columns) };
                self.partial(partial.row(0), cache, query, &group, first + span);
            });
            pool.for_each_row(Grid::new(out, width), round.len() * width, |head, out| {
                // SAFETY: each call has its own head.
                let mut statistics = unsafe { statistics.band(head..head + 1) };
                for (span, partials) in round.clone().zip(partials.chunks_exact(span_floats)) {
                    let partial = &partials[head * head_floats..][..head_floats];
                    merge(self.isa, (out, width), statistics.row(0), partial, span == spans.start);
                }
                if round.end == spans.end {
                    self.finish(out, statistics.row(0), query, head);
                }
            });
        }
    }

    fn partial(
        &self,
        out: &mut [f32],
        cache: &[u16],
        (queries, token): (&[f32], usize),
        group: &Group,
        span: usize,
    ) {
        let (width, stride, heads) = (self.layer.width, self.query_stride(), group.heads);
        let floats = &queries[(token * self.operation.heads + group.first) * stride..];
        let (seen, start) = (self.seen(token), span * SPAN);
        let positions = seen.start.saturating_sub(start)..SPAN.min(seen.end - start);
        let out = &mut out[..heads * (width + STATISTICS)];
        let kernel = match self.layer.bits {
            KeyValueBits::Sixteen => attend_span::<S, false>,
            KeyValueBits::Eight => attend_span::<S, true>,
        };
        let bias = self.operation.biases.map(|biases| Bias {
            weights: &self.bias_weights
                [(token * self.operation.heads + group.first) * biases.rank()..],
            profiles: self.dense.vector(biases.profiles),
            rank: biases.rank(),
            farthest: seen.end - 1 - start,
        });
        let mut attend = |stored: &[u16]| {
            kernel(
                self.isa,
                out,
                Queries { floats, heads, width, stride, bias },
                stored,
                positions.clone(),
            );
        };
        match self.picked(token) {
            None => attend(&cache[self.layer.span(span, group.stored_head)]),
            Some(picked) => {
                self.gather(cache, (token, picked), (span, group.stored_head), &mut attend)
            }
        }
    }

    /// Gives `attend` one span of the positions that a token picked, moved together.
    #[inline(never)]
    fn gather(
        &self,
        cache: &[u16],
        (token, Picked { groups, group_positions }): (usize, Picked),
        (span, head): (usize, usize),
        attend: &mut dyn FnMut(&[u16]),
    ) {
        let KeyValues { width, bits, .. } = self.layer;
        let gathered = &mut [0; 2 * SPAN * MOST_PICKED_WIDTH][..span_words(width, bits)];
        let picks =
            self.groups[token * groups.width..][..groups.width].iter().map(|&group| group as usize);
        let (end, per_span) = (self.operation.position + token + 1, SPAN / group_positions);
        let own = (!end.is_multiple_of(group_positions)).then_some(end / group_positions);
        for (number, group) in picks.chain(own).skip(span * per_span).take(per_span).enumerate() {
            let position = group * group_positions;
            let from = (&cache[self.layer.span(position / SPAN, head)], position % SPAN);
            copy_positions(
                (gathered, number * group_positions),
                from,
                group_positions,
                (width, bits),
            );
        }
        attend(gathered);
    }

    fn finish(
        &self,
        out: &mut [f32],
        statistics: &[[f32; STATISTICS]],
        (queries, token): (&[f32], usize),
        first_head: usize,
    ) {
        let width = self.layer.width;
        for (head, (out, [largest, total])) in
            (first_head..).zip(out.chunks_exact_mut(width).zip(statistics))
        {
            let sink = self.operation.sinks.map(|sinks| self.dense.vector(sinks)[head]);
            let sink = sink.or(self.sinks.get(token * self.operation.heads + head).copied());
            scale(out, (total + sink.map_or(0.0, |sink| (sink - largest).exp())).recip());
            if self.operation.gated {
                let gate = (token * self.operation.heads + head) * self.query_stride() + width;
                gate_by_sigmoid(self.isa, out, &queries[gate..gate + width]);
            }
        }
    }

    fn query_stride(&self) -> usize {
        self.operation.queries.width / self.operation.heads
    }

    /// The limit on what a token sees, unless it has picked everything.
    fn picked(&self, token: usize) -> Option<Picked> {
        let end = self.operation.position + token + 1;
        self.operation.picked.filter(|picked| end / picked.group_positions > picked.groups.width)
    }

    /// The positions that a token sees. Those that it picked count as if they lay together from zero.
    fn seen(&self, token: usize) -> Range<usize> {
        let Attention { position, causal, queries, .. } = *self.operation;
        let end = position + token + 1;
        if let Some(Picked { groups, group_positions }) = self.picked(token) {
            return 0..groups.width * group_positions + end % group_positions;
        }
        let start = self.layer.window.map_or(0, |window| end.saturating_sub(window.positions));
        start..if causal { end } else { position + queries.count }
    }

    fn spans(&self, token: usize) -> Range<usize> {
        let seen = self.seen(token);
        seen.start / SPAN..seen.end.div_ceil(SPAN)
    }

    fn groups(&self) -> usize {
        self.layer.heads * (self.operation.heads / self.layer.heads).div_ceil(TASK_HEADS)
    }

    fn group(&self, number: usize) -> Group {
        let sharing = self.operation.heads / self.layer.heads;
        let parts = sharing.div_ceil(TASK_HEADS);
        let (stored_head, heads) = (number / parts, run(number % parts, TASK_HEADS, sharing));
        Group { first: stored_head * sharing + heads.start, heads: heads.len(), stored_head }
    }
}

/// Adds a span's result to that of the spans before it, on the scale of their largest score.
pub fn merge<S: Isa>(
    isa: S,
    (out, width): (&mut [f32], usize),
    statistics: &mut [[f32; STATISTICS]],
    partial: &[f32],
    is_first: bool,
) {
    let heads = out.chunks_exact_mut(width).zip(partial.chunks_exact(width + STATISTICS));
    for ((out, partial), [largest, total]) in heads.zip(statistics) {
        let (values, span_largest, span_total) =
            (&partial[..width], partial[width], partial[width + 1]);
        if is_first {
            out.copy_from_slice(values);
            (*largest, *total) = (span_largest, span_total);
            continue;
        }
        let new_largest = largest.max(span_largest);
        let (keep, add) = ((*largest - new_largest).exp(), (span_largest - new_largest).exp());
        blend(isa, out, values, keep, add);
        (*largest, *total) = (new_largest, *total * keep + span_total * add);
    }
}

pub fn rotate(head: &mut [f32], angles: &[f32], rotation: Rotation) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let turn = |((a, b), (cosine, sine)): ((&mut f32, &mut f32), (&f32, &f32))| {
        (*a, *b) = (*a * cosine - *b * sine, *b * cosine + *a * sine);
    };
    let angles = cosines.iter().zip(sines);
    match rotation {
        Rotation::Halves => {
            let (first, second) = head.split_at_mut(cosines.len());
            first.iter_mut().zip(second).zip(angles).for_each(turn);
        }
        Rotation::Adjacent => {
            head.as_chunks_mut().0.iter_mut().map(|[a, b]| (a, b)).zip(angles).for_each(turn);
        }
    }
}
