//! Attention of some heads of one token over one span of latents, bound by its multiplications.
//!
//! A stored row is `f16`, and may lie anywhere. Four heads at a time go through the span, which
//! stays in the processor's cache, so decode reads it from memory once for all the heads.

use super::attention::{SPAN, STATISTICS, exponentiate};
use super::simd::{Isa, Lanes, MOST_LANES, prefetch};

/// The heads in a tile of sums.
pub const TILE_HEADS: usize = 4;
/// The most heads in a call.
pub const MOST_HEADS: usize = 6 * TILE_HEADS;

/// Attends over some `rows` with `queries`, which are as wide and already scaled. For each head,
/// `out` gets the weighted sum of the rows' first `value_width` halves and then the [`STATISTICS`].
pub fn attend_rows<S: Isa>(
    isa: S,
    out: &mut [f32],
    queries: &[f32],
    rows: &[&[u16]],
    value_width: usize,
) {
    let (width, heads) = (rows[0].len(), out.len() / (value_width + STATISTICS));
    assert!(rows.len() <= SPAN && rows.iter().all(|row| row.len() == width));
    assert!((1..=MOST_HEADS).contains(&heads) && queries.len() == heads * width);
    assert!((MOST_LANES..=width).contains(&value_width));
    assert!(width.is_multiple_of(MOST_LANES) && value_width.is_multiple_of(MOST_LANES));
    isa.enter(
        #[inline(always)]
        || {
            // SAFETY: `isa` vouches for the instructions, and the sizes were checked above.
            unsafe {
                match S::Wide::COUNT {
                    MOST_LANES => attend::<S::Wide, 4>(out, queries, rows, value_width),
                    _ => attend::<S::Wide, 2>(out, queries, rows, value_width),
                }
            }
        },
    );
}

/// Each head of a tile has `N` vectors of sums, as many as the registers hold. Past the last head,
/// row or column, a tile takes the last again.
#[inline(always)]
unsafe fn attend<L: Lanes, const N: usize>(
    out: &mut [f32],
    queries: &[f32],
    rows: &[&[u16]],
    value_width: usize,
) {
    let (width, out_stride) = (rows[0].len(), value_width + STATISTICS);
    let (heads, out) = (queries.len() / width, out.as_mut_ptr());
    let mut scores = [[0.0; SPAN]; MOST_HEADS];
    for first in (0..heads).step_by(TILE_HEADS) {
        let mut tile = [queries.as_ptr(); TILE_HEADS];
        for head in 0..TILE_HEADS {
            tile[head] = tile[head].add((first + head).min(heads - 1) * width);
        }
        score::<L, N>(&mut scores[first..][..TILE_HEADS], tile, rows, first == 0);
    }
    for head in 0..heads {
        let scores = &mut scores[head][..rows.len().next_multiple_of(L::COUNT)];
        scores[rows.len()..].fill(f32::NEG_INFINITY);
        let statistics = out.add(head * out_stride + value_width).cast::<[f32; STATISTICS]>();
        statistics.write(exponentiate::<L>(scores));
    }
    for start in (0..value_width).step_by(N * L::COUNT) {
        let mut columns = [0; N];
        for vector in 0..N {
            columns[vector] = (start + vector * L::COUNT).min(value_width - L::COUNT);
        }
        for first in (0..heads).step_by(TILE_HEADS) {
            let sums = weigh::<L, N>(&scores[first..][..TILE_HEADS], rows, columns);
            for head in 0..TILE_HEADS {
                if first + head < heads {
                    for vector in 0..N {
                        let to = out.add((first + head) * out_stride + columns[vector]);
                        L::store(to, sums[head][vector]);
                    }
                }
            }
        }
    }
}

/// The first tile finds the rows in memory, and so asks for each tile of them ahead.
#[inline(always)]
unsafe fn score<L: Lanes, const N: usize>(
    scores: &mut [[f32; SPAN]],
    queries: [*const f32; TILE_HEADS],
    rows: &[&[u16]],
    is_first: bool,
) {
    let last = rows.len() - 1;
    for first in (0..rows.len()).step_by(N) {
        let (mut keys, mut ahead) = ([std::ptr::null(); N], [std::ptr::null::<u16>(); N]);
        for row in 0..N {
            keys[row] = rows[(first + row).min(last)].as_ptr();
            ahead[row] = rows[(first + N + row).min(last)].as_ptr();
        }
        let mut sums = [[L::splat(0.0); N]; TILE_HEADS];
        for vector in 0..rows[0].len() / L::COUNT {
            let (column, mut key) = (vector * L::COUNT, [L::splat(0.0); N]);
            for row in 0..N {
                key[row] = L::load_f16(keys[row].add(column));
                if is_first {
                    prefetch(ahead[row].add(column).cast());
                }
            }
            for head in 0..TILE_HEADS {
                let query = L::load(queries[head].add(column));
                for row in 0..N {
                    sums[head][row] = L::fma(query, key[row], sums[head][row]);
                }
            }
        }
        for head in 0..TILE_HEADS {
            for row in 0..N {
                scores[head][first + row] = L::sum(sums[head][row]);
            }
        }
    }
}

#[inline(always)]
unsafe fn weigh<L: Lanes, const N: usize>(
    weights: &[[f32; SPAN]],
    rows: &[&[u16]],
    columns: [usize; N],
) -> [[L::F; N]; TILE_HEADS] {
    let mut sums = [[L::splat(0.0); N]; TILE_HEADS];
    for row in 0..rows.len().min(SPAN) {
        let mut values = [L::splat(0.0); N];
        for vector in 0..N {
            values[vector] = L::load_f16(rows[row].as_ptr().add(columns[vector]));
        }
        for head in 0..TILE_HEADS {
            let weight = L::splat(weights[head][row]);
            for vector in 0..N {
                sums[head][vector] = L::fma(weight, values[vector], sums[head][vector]);
            }
        }
    }
    sums
}
