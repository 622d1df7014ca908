// Attention to latents, bound by the latency of its loads. A token's spans are those of its own state
// and then those of the compressed rows, each counted from the first row that it sees.
//
// A block has up to 32 heads of one token. It reads each stored row straight into the operands of the
// matrix instructions, as a key and then as a value. In prefill it goes through all the spans. For a
// few tokens each span has a block of its own, and `merge_latents` does the same merging.
#pragma once
#include "attention.cuh"

HOST constexpr int MOST_LATENT_WIDTH = 640;
// Of the values, a warp has so many runs of 32 columns.
HOST constexpr int VALUE_TURNS = 2;

// A row of `1 << group_shift` positions lies in as many pieces, one in each position's room.
HOST struct LatentState {
    // From a sequence's state to the first row.
    u64 offset;
    u32 position_bytes, position_halves, group_shift, ring;

    DEVICE u64 row_at(u32 row) const { return offset + ((u64)(row % ring) << group_shift) * position_bytes; }
    // From the start of a row. Each four halves lie together.
    DEVICE u32 at(u32 element) const { return element / position_halves * position_bytes + element % position_halves * 2; }
};

// `blockIdx.z` counts calls, each with a cursor and `tokens` rows.
HOST struct Latents {
    const float *rows, *norm, *angles;
    const Cursor* cursors;
    LatentState state;
    u32 tokens, width, normed_width, angle_count;
    float epsilon;
    // The tokens between a cursor and the first row.
    u32 skipped;

    DEVICE u64 row(u32 token) const { return blockIdx.z * tokens + token; }
    // The position after a token.
    DEVICE u32 end(const Cursor& cursor, u32 token) const { return cursor.position + skipped + token + 1; }

    // Turns the pair that starts at `column` forward, or with a `direction` of -1, back.
    DEVICE float2 turned(float2 pair, u32 token, u32 column, float direction) const {
        if (column + 2 * angle_count < width) return pair;
        const float* angle = angles + row(token) * 2 * angle_count + angle_count - (width - column) / 2;
        float cosine = angle[0], sine = direction * angle[angle_count];
        return make_float2(fmaf(pair.x, cosine, -pair.y * sine), fmaf(pair.y, cosine, pair.x * sine));
    }
};

DEVICE u32 two_halves(float2 pair) { return to_half(pair.x) | to_half(pair.y) << 16; }

// A block for each token.
KERNEL(remember, 128, 8, Latents) {
    const Cursor cursor = a.cursors[blockIdx.z];
    u32 token = blockIdx.x, end = a.end(cursor, token);
    if (end % (1 << a.state.group_shift) != 0) return;
    const float* x = a.rows + a.row(token) * a.width;
    float factor = a.norm ? head_norm_factor(x, a.normed_width, a.epsilon) : 1.0f;
    auto normed = [&](u32 at) { return at < a.normed_width ? x[at] * factor * a.norm[at] : x[at]; };
    u8* stored = cursor.state + a.state.row_at((end - 1) >> a.state.group_shift);
#pragma unroll 1
    for (u32 at = 2 * threadIdx.x; at < a.width; at += 256) {
        *(u32*)(stored + a.state.at(at)) = two_halves(a.turned(make_float2(normed(at), normed(at + 1)), token, at, 1));
    }
}

// The rows that a token sees: of its own state, and compressed.
struct Seen {
    u32 own, compressed;

    DEVICE u32 own_spans() const { return divide_up(own, SPAN); }
    DEVICE u32 spans() const { return own_spans() + divide_up(compressed, SPAN); }
};

HOST struct LatentAttention {
    Latents latents;
    // Its ring is zero if there are no such rows.
    LatentState compressed;
    const float *queries, *query_tails, *sinks, *groups;
    float* out;
    // For each token, span and head: the weighted values, the top score and the sum of weights.
    float* partials;
    u32 heads, value_width, tail_stride, window;
    // A token picks up to `group_count` groups of `1 << group_shift` positions.
    u32 group_count, group_shift;
    // If each span has a block of its own, the most that a token may have. Otherwise zero.
    u32 split_spans;
    float scale;

    DEVICE bool picks_positions() const { return groups && !compressed.ring; }

    DEVICE Seen seen(u32 end) const {
        u32 complete = end >> group_shift, kept = min(complete, group_count);
        if (picks_positions()) return {end - ((complete - kept) << group_shift), 0};
        return {min(end, window), compressed.ring ? kept : 0};
    }

    DEVICE u32 pick(u32 token, u32 end, u32 number) const {
        if (!groups) return number;
        return min((u32)fmaxf(groups[latents.row(token) * group_count + number], 0.0f), (end >> group_shift) - 1);
    }

    DEVICE u32 own_row(u32 token, u32 end, u32 count, u32 entry) const {
        u32 number = entry >> group_shift;
        if (!picks_positions() || number >= count >> group_shift) return end - count + entry;
        return entry + ((pick(token, end, number) - number) << group_shift);
    }

    // Two floats of a query, turned.
    DEVICE float2 query(u32 token, u32 head, u32 column) const {
        u64 number = latents.row(token) * heads + head;
        const float* from = column < value_width ? queries + number * value_width + column
                                                 : query_tails + (number + 1) * tail_stride - (latents.width - column);
        return latents.turned(make_float2(from[0], from[1]), token, column, 1);
    }

    DEVICE float* partial(u32 token, u32 span, u32 head) const {
        return partials + ((latents.row(token) * split_spans + span) * heads + head) * (value_width + 2);
    }

    // The top score and the sum of weights before any span.
    DEVICE float2 start(u32 head) const { return sinks ? make_float2(sinks[head], 1) : make_float2(lowest(), 0); }

    DEVICE void finish(u32 token, u32 head, u32 column, float2 sums, float total) const {
        float2 pair = latents.turned(make_float2(__fdividef(sums.x, total), __fdividef(sums.y, total)), token, column, -1);
        float* to = out + (latents.row(token) * heads + head) * value_width + column;
        to[0] = pair.x, to[1] = pair.y;
    }
};

struct LatentTile {
    // A head's scores, whose first half its weights then take. The padding spreads the heads over the banks.
    alignas(16) u32 scores[QUERY_ROWS][SPAN + 4];
    Blend blends[QUERY_ROWS];
    float tops[QUERY_ROWS], totals[QUERY_ROWS];
    // This span's rows. Past its end it is the last again, with a weight of zero.
    const u8* rows[SPAN];
    // Where a row has each four halves: one of the token's own state, and a compressed one.
    u32 columns[2][MOST_LATENT_WIDTH / 4];
};

// Each warp scores 16 rows. Only a `full` tile has over 16 heads.
DEVICE void score_latents(LatentTile& tile, const u16* queries, const u32* columns, u32 width, bool full) {
    float sums[2][2][4] = {};
    const u8* rows[2] = {tile.rows[16 * warp() + quad()], tile.rows[16 * warp() + 8 + quad()]};
#pragma unroll 1
    for (u32 first = 0; first < width / 16; first += 12) {
        uint2 key[12][2];
#pragma unroll
        for (int step = 0; step < 12; step++) {
            u32 at = columns[4 * min(first + step, width / 16 - 1) + quarter()];
#pragma unroll
            for (int n = 0; n < 2; n++) key[step][n] = __ldg((const uint2*)(rows[n] + at));
        }
#pragma unroll
        for (int step = 0; step < 12; step++) {
            if (first + step >= width / 16) break;
#pragma unroll
            for (int m = 0; m < 2; m++) {
                if (m == 1 && !full) break;
                const u16* query = queries + (16 * m + quad()) * (width + 16) + 16 * (first + step) + 4 * quarter();
                uint2 upper = *(const uint2*)query, lower = *(const uint2*)(query + 8 * (width + 16));
#pragma unroll
                for (int n = 0; n < 2; n++) {
                    multiply_halves(sums[m][n], upper.x, lower.x, key[step][n].x);
                    multiply_halves(sums[m][n], upper.y, lower.y, key[step][n].y);
                }
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
        int m = i / 4, n = i / 2 % 2, half = i % 2;
        u32* scores = &tile.scores[16 * m + 8 * half + quad()][16 * warp() + 8 * n + 2 * quarter()];
        *(uint2*)scores = make_uint2(__float_as_uint(sums[m][n][2 * half]), __float_as_uint(sums[m][n][2 * half + 1]));
    }
}

// A warp turns a head's first `count` scores into weights. Gives their top and the weights' sum.
DEVICE float2 weigh_latents(u32* scores, u32 count, float scale) {
    uint4 four = ((const uint4*)scores)[lane()];
    u32 bits[4] = {four.x, four.y, four.z, four.w};
    float top = lowest(), total = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (4 * lane() + i < count) top = fmaxf(top, __uint_as_float(bits[i]) * scale);
    }
    top = max_lanes(top);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        bits[i] = 4 * lane() + i < count ? to_half(__expf(__uint_as_float(bits[i]) * scale - top)) : 0;
        total += from_half(bits[i]);
    }
    __syncwarp();
    ((uint2*)scores)[lane()] = make_uint2(bits[0] | bits[1] << 16, bits[2] | bits[3] << 16);
    return make_float2(top, sum_lanes(total));
}

// A lane reads the four columns that lie `at` bytes into each row. `sums` are as in `add_values`.
DEVICE void add_latents(float (&sums)[2][4][4], const LatentTile& tile, u32 at, u32 count, bool full) {
#pragma unroll 1
    for (u32 first = 0; 8 * first < count; first += 8) {
        uint2 value[8][2];
#pragma unroll
        for (int i = 0; i < 16; i++) {
            value[i / 2][i % 2] = __ldg((const uint2*)(tile.rows[8 * (first + i / 2) + 2 * quarter() + i % 2] + at));
        }
        add_weighted(sums, tile.scores, value, first, full);
    }
}

// `blockIdx.x` counts the tiles of all tokens, and `blockIdx.y` any spans.
KERNEL(attend_latents, THREADS, 1, LatentAttention) {
    __shared__ LatentTile tile;
    const Cursor cursor = a.latents.cursors[blockIdx.z];
    // The last tokens have the most to do, so they start first.
    u32 tiles = divide_up(a.heads, QUERY_ROWS), token = a.latents.tokens - 1 - blockIdx.x / tiles;
    u32 first_head = blockIdx.x % tiles * QUERY_ROWS, heads = min((u32)QUERY_ROWS, a.heads - first_head);
    u32 width = a.latents.width, end = a.latents.end(cursor, token);
    Seen seen = a.seen(end);
    if (blockIdx.y >= seen.spans()) return;

    u16* queries = (u16*)launch_memory();
    bool full = heads > 16;
    if (4 * threadIdx.x < width) {
        tile.columns[0][threadIdx.x] = a.latents.state.at(4 * threadIdx.x);
        if (a.compressed.ring) tile.columns[1][threadIdx.x] = a.compressed.at(4 * threadIdx.x);
    }
#pragma unroll 1
    for (u32 head = warp(); head < (full ? QUERY_ROWS : 16); head += WARPS) {
        u32 own = first_head + min(head, heads - 1), pairs[MOST_LATENT_WIDTH / 64];
#pragma unroll
        for (int i = 0; i < MOST_LATENT_WIDTH / 64; i++) pairs[i] = two_halves(a.query(token, own, min(64 * i + 2 * lane(), (int)width - 2)));
#pragma unroll
        for (int i = 0; i < MOST_LATENT_WIDTH / 64; i++) {
            if (64 * i + 2 * lane() < width) ((u32*)(queries + head * (width + 16)))[32 * i + lane()] = pairs[i];
        }
        float2 start = a.split_spans ? make_float2(lowest(), 0) : a.start(own);
        if (lane() == 0) tile.tops[head] = start.x, tile.totals[head] = start.y;
    }

    float totals[VALUE_TURNS][2][4][4] = {};
#pragma unroll 1
    for (u32 span = blockIdx.y; span < (a.split_spans ? blockIdx.y + 1 : seen.spans()); span++) {
        bool is_compressed = span >= seen.own_spans();
        u32 first = (span - is_compressed * seen.own_spans()) * SPAN;
        u32 count = min((u32)SPAN, (is_compressed ? seen.compressed : seen.own) - first);
        __syncthreads();
        if (threadIdx.x < SPAN) {
            u32 entry = first + min(threadIdx.x, count - 1);
            tile.rows[threadIdx.x] = cursor.state + (is_compressed ? a.compressed.row_at(a.pick(token, end, entry))
                                                                   : a.latents.state.row_at(a.own_row(token, end, seen.own, entry)));
        }
        __syncthreads();
        if (16 * warp() < count) score_latents(tile, queries, tile.columns[is_compressed], width, full);
        __syncthreads();
#pragma unroll 1
        for (u32 head = warp(); head < heads; head += WARPS) {
            float2 weighed = weigh_latents(tile.scores[head], count, a.scale);
            if (lane() > 0) continue;
            tile.blends[head] = raise_top(tile.tops[head], weighed.x);
            tile.totals[head] = tile.blends[head](tile.totals[head], weighed.y);
        }
        __syncthreads();
#pragma unroll
        for (int turn = 0; turn < VALUE_TURNS; turn++) {
            u32 column = turn * BLOCK_WIDTH + 32 * warp();
            if (column >= a.value_width) break;
            float sums[2][4][4] = {};
            add_latents(sums, tile, tile.columns[is_compressed][min(column / 4 + quad(), a.value_width / 4 - 1)], count, full);
#pragma unroll
            for (int i = 0; i < 32; i++) {
                int m = i / 16, j = i / 4 % 4, cell = i % 4;
                float& total = totals[turn][m][j][cell];
                total = tile.blends[16 * m + cell / 2 * 8 + quad()](total, sums[m][j][cell]);
            }
        }
    }

#pragma unroll
    for (int i = 0; i < 4 * VALUE_TURNS; i++) {
        u32 head = i % 4 * 8 + quad(), column = i / 4 * BLOCK_WIDTH + 32 * warp() + 8 * quarter();
        if (head >= heads || column >= a.value_width) continue;
        float* partial = a.partial(token, blockIdx.y, first_head + head);
        if (a.split_spans && column == 0) *(float2*)(partial + a.value_width) = make_float2(tile.tops[head], tile.totals[head]);
        auto sum = [&](int j) { return totals[i / 4][i % 4 / 2][j % 4][i % 2 * 2 + j / 4]; };
#pragma unroll
        for (int j = 0; j < 8; j += 2) {
            if (a.split_spans) {
                *(float2*)(partial + column + j) = make_float2(sum(j), sum(j + 1));
            } else {
                a.finish(token, first_head + head, column + j, make_float2(sum(j), sum(j + 1)), tile.totals[head]);
            }
        }
    }
}

// A thread for each pair of columns. `blockIdx.y` counts the heads of all tokens.
KERNEL(merge_latents, 32, 4, LatentAttention) {
    const Cursor cursor = a.latents.cursors[blockIdx.z];
    u32 column = 2 * (blockIdx.x * 32 + threadIdx.x), token = blockIdx.y / a.heads, head = blockIdx.y % a.heads;
    if (column >= a.value_width) return;
    u32 last = a.seen(a.latents.end(cursor, token)).spans() - 1;
    float top = a.start(head).x, total = a.start(head).y;
    float2 sum = make_float2(0, 0);
#pragma unroll 1
    for (u32 first = 0; first <= last; first += 16) {
        float2 sums[16], weighed[16];
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const float* partial = a.partial(token, min(first + i, last), head);
            sums[i] = *(const float2*)(partial + column), weighed[i] = *(const float2*)(partial + a.value_width);
        }
#pragma unroll
        for (int i = 0; i < 16; i++) {
            if (first + i > last) break;
            Blend blend = raise_top(top, weighed[i].x);
            total = blend(total, weighed[i].y), sum = make_float2(blend(sum.x, sums[i].x), blend(sum.y, sums[i].y));
        }
    }
    a.finish(token, head, column, sum, total);
}
