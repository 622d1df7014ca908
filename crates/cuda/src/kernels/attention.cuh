// Attention in spans of 128 entries, counted from the start of the context and merged in order. An
// entry is a position, or, in sparse attention, one of the positions that a token has picked.
//
// A block has 32 rows, each a query head of a token, which share a key/value head. It reads keys
// and values straight into the operands of the matrix instructions. In prefill it goes through all
// the spans. For a few tokens each span has a block of its own, and `merge` does the same merging.
//
// A stored head is `width` halves. At eight bits it is `width` bytes that each have 128 added, and then
// its scale as a half, twice. Those become halves as they are read, so nothing after that differs.
#pragma once
#include "common.cuh"

HOST constexpr int SPAN = 128;
HOST constexpr int QUERY_ROWS = 32;
// Of a head's output: a block's share, of which each warp has 32.
HOST constexpr int BLOCK_WIDTH = 32 * WARPS;

constexpr u32 UNSEEN = 0xffffffff;

// A range of entries.
struct Sight {
    u32 first, end;
};

// `blockIdx.z` counts calls, each with a cursor and `tokens` rows.
HOST struct Attention {
    float* queries;
    const float *keys, *values, *angles, *query_norm, *key_norm, *sinks, *groups;
    // The biases, if there are any: `rank` profiles of `extent` distances.
    const float *profiles, *profile_weights, *own_sinks;
    float* out;
    const Cursor* cursors;
    // For each span and head: the weighted values, the top score and the sum of weights.
    float* partials;
    // From a sequence's state to this layer's first position, which is keys and then values.
    u64 state_offset;
    u32 position_bytes, tokens, heads, key_heads, width, gated, angle_count, adjacent;
    float query_epsilon, key_epsilon, scale;
    u32 split;
    // The positions that the state holds and that a token sees, which may be more than there are.
    u32 ring, window, causal;
    // A token has picked `group_count` groups of `1 << group_shift` positions.
    u32 group_count, group_shift;
    // The tokens between a cursor and the first row.
    u32 skipped;
    u32 eight_bits, head_bytes, rank, extent;

    DEVICE u64 row(u32 token) const { return blockIdx.z * tokens + token; }
    DEVICE float* query(u32 token, u32 head) const { return queries + (row(token) * heads + head) * (width << gated); }

    DEVICE u32 position(const Cursor& cursor, u32 token) const { return cursor.position + skipped + token; }

    DEVICE Sight sight(const Cursor& cursor, u32 token) const {
        u32 end = position(cursor, token) + 1, complete = end >> group_shift;
        if (groups) return {0, end - ((complete - min(complete, group_count)) << group_shift)};
        return {end - min(end, window), causal ? end : position(cursor, tokens)};
    }

    // Where the state has an entry that a token sees.
    DEVICE u32 place(const Cursor& cursor, u32 token, u32 entry) const {
        if (!groups) return entry % ring;
        u32 complete = (position(cursor, token) + 1) >> group_shift, index = entry >> group_shift, group = complete;
        if (index < min(complete, group_count)) group = min((u32)groups[row(token) * group_count + index], complete - 1);
        return entry + ((group - index) << group_shift);
    }

    DEVICE u8* stored(const Cursor& cursor, u32 place, u32 head) const {
        return cursor.state + state_offset + (u64)place * position_bytes + head * head_bytes;
    }

    // `span` counts from the first that the call sees.
    DEVICE float* partial(const Cursor& cursor, u32 span, u32 token, u32 head) const {
        return partials + (((u64)(cursor.first_span + span) * tokens + token) * heads + head) * (width + 2);
    }

    // The top score and the sum of weights before any span.
    DEVICE float2 start(u32 token, u32 head) const {
        if (own_sinks) return make_float2(own_sinks[row(token) * heads + head], 1);
        return sinks ? make_float2(sinks[head], 1) : make_float2(lowest(), 0);
    }

    // Adds to the scores of four entries, of which the first lies so far back. That wraps for a later one.
    DEVICE void add_biases(float (&scores)[4], u32 token, u32 head, u32 distance) const {
        if (distance >= extent + 3) return;
        const float* weights = profile_weights + (row(token) * heads + head) * rank;
#pragma unroll 4
        for (u32 profile = 0; profile < rank; profile++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float value = profiles[profile * extent + min(distance - i, extent - 1)];
                scores[i] = fmaf(weights[profile], distance - i < extent ? value : 0, scores[i]);
            }
        }
    }

    DEVICE void finish(u32 token, u32 head, u32 column, float sum, float total) const {
        float gate = gated ? sigmoid(query(token, head)[width + column]) : 1.0f;
        out[(row(token) * heads + head) * width + column] = __fdividef(sum, total) * gate;
    }
};

// How the sums so far and a span's are weighed. A span that is all masked changes nothing.
struct Blend {
    float kept, added;

    DEVICE float operator()(float so_far, float span) const { return fmaf(span, added, so_far * kept); }
};

DEVICE Blend raise_top(float& top, float span_top) {
    float before = top;
    top = fmaxf(top, span_top);
    if (top == lowest()) return {1, 0};
    return {__expf(before - top), __expf(span_top - top)};
}

// One block's rows. The padding of each array spreads its rows over the banks.
struct QueryTile {
    alignas(16) float scores[QUERY_ROWS][SPAN + 8];
    alignas(16) u32 weights[QUERY_ROWS][SPAN / 2 + 4];
    Blend blends[QUERY_ROWS];
    float tops[QUERY_ROWS], totals[QUERY_ROWS];
    // Of the entries of this span and of the next, or UNSEEN where no row sees one.
    alignas(8) u32 places[2][SPAN];
};

// Four stored bytes as halves. Under a high byte of 0x64, a byte is a half of 1,024 more.
DEVICE uint2 four_halves(u32 bytes, u32 scales) {
    auto two = [&](u32 selectors) { return scaled_difference(__byte_perm(bytes, 0x64, selectors), 0x64806480, scales); };
    return make_uint2(two(0x4140), two(0x4342));
}

// Each warp scores 16 entries. `keys` are those of place zero. Only a `full` tile has over 16 rows.
DEVICE void score_span(QueryTile& tile, const Attention& a, const u16* queries, const u8* keys, const u32* places, bool full) {
    float sums[2][2][4] = {};
    const u8* rows[2];
#pragma unroll
    for (int n = 0; n < 2; n++) {
        u64 place = places[16 * warp() + 8 * n + quad()];
        rows[n] = keys + (place == UNSEEN ? 0 : place) * a.position_bytes;
    }
#pragma unroll 1
    for (u32 first = 0; first < a.width / 16; first += 8) {
        uint2 key[8][2];
        auto four = [&](int step) { return 4 * min(first + step, a.width / 16 - 1); };
        if (a.eight_bits) {
            u32 scales[2] = {__ldg((const u32*)(rows[0] + a.width)), __ldg((const u32*)(rows[1] + a.width))};
#pragma unroll
            for (int i = 0; i < 16; i++) {
                key[i / 2][i % 2] = four_halves(__ldg((const u32*)rows[i % 2] + quarter() + four(i / 2)), scales[i % 2]);
            }
        } else {
#pragma unroll
            for (int i = 0; i < 16; i++) key[i / 2][i % 2] = __ldg((const uint2*)rows[i % 2] + quarter() + four(i / 2));
        }
#pragma unroll
        for (int step = 0; step < 8; step++) {
            if (first + step >= a.width / 16) break;
#pragma unroll
            for (int m = 0; m < 2; m++) {
                if (m == 1 && !full) break;
                const u16* query = queries + (16 * m + quad()) * (a.width + 16) + 16 * (first + step) + 4 * quarter();
                uint2 upper = *(const uint2*)query, lower = *(const uint2*)(query + 8 * (a.width + 16));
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
        float* scores = &tile.scores[16 * m + 8 * half + quad()][16 * warp() + 8 * n + 2 * quarter()];
        *(float2*)scores = make_float2(sums[m][n][2 * half], sums[m][n][2 * half + 1]);
    }
}

// A warp turns the scores that a row sees into weights. Gives their top and the weights' sum.
DEVICE float2 weigh_row(QueryTile& tile, const Attention& a, u32 row, uint2 token_and_head, u32 span, Sight sight) {
    auto is_seen = [&](int i) { return span * SPAN + 4 * lane() + i - sight.first < sight.end - sight.first; };
    float4 four = ((const float4*)tile.scores[row])[lane()];
    float scores[4] = {four.x, four.y, four.z, four.w}, top = lowest(), total = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) scores[i] *= a.scale;
    if (a.profiles) a.add_biases(scores, token_and_head.x, token_and_head.y, sight.end - 1 - span * SPAN - 4 * lane());
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (is_seen(i)) top = fmaxf(top, scores[i]);
    }
    top = max_lanes(top);
    u32 halves[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        halves[i] = is_seen(i) ? to_half(__expf(scores[i] - top)) : 0;
        total += from_half(halves[i]);
    }
    ((uint2*)tile.weights[row])[lane()] = make_uint2(halves[0] | halves[1] << 16, halves[2] | halves[3] << 16);
    return make_float2(top, sum_lanes(total));
}

// Adds eight steps of `value` from step `first` on, by pairs of `weights` in halves. `sums` are as in `add_values`.
template <int STRIDE>
DEVICE void add_weighted(float (&sums)[2][4][4], const u32 (&weights)[QUERY_ROWS][STRIDE], const uint2 (&value)[8][2],
                         u32 first, bool full) {
#pragma unroll
    for (int i = 0; i < 16; i++) {
        int step = i / 2, m = i % 2, pair = 4 * (first + step) + quarter();
        if (m == 1 && !full) continue;
        u32 upper = weights[16 * m + quad()][pair], lower = weights[16 * m + 8 + quad()][pair];
        uint2 even = value[step][0], odd = value[step][1];
        multiply_halves(sums[m][0], upper, lower, __byte_perm(even.x, odd.x, 0x5410));
        multiply_halves(sums[m][1], upper, lower, __byte_perm(even.x, odd.x, 0x7632));
        multiply_halves(sums[m][2], upper, lower, __byte_perm(even.y, odd.y, 0x5410));
        multiply_halves(sums[m][3], upper, lower, __byte_perm(even.y, odd.y, 0x7632));
    }
}

// A lane reads four columns from `column` on, one for each instruction. So `sums[m][j][2 * half + e]`
// is column `8 * quarter() + 4 * e + j` of the warp's 32, in row `16 * m + 8 * half + quad()`.
DEVICE void add_values(float (&sums)[2][4][4], const QueryTile& tile, const Attention& a, const u8* values,
                       u32 column, const u32* places, bool full) {
    const u8* own = values + (a.eight_bits ? column : 2 * column);
#pragma unroll 1
    for (int first = 0; first < SPAN / 8; first += 8) {
        uint2 value[8][2];
        auto load = [&](bool eight_bits) {
#pragma unroll
            for (int i = 0; i < 16; i++) {
                // What was forgotten may be a NaN, which a weight of zero would not silence.
                u32 place = places[8 * (first + i / 2) + 2 * quarter() + i % 2];
                value[i / 2][i % 2] = make_uint2(0, 0);
                if (place == UNSEEN) continue;
                u64 at = (u64)place * a.position_bytes;
                value[i / 2][i % 2] = eight_bits ? make_uint2(__ldg((const u32*)(own + at)), __ldg((const u32*)(values + a.width + at)))
                                                 : __ldg((const uint2*)(own + at));
            }
        };
        if (a.eight_bits) {
            load(true);
#pragma unroll
            for (int i = 0; i < 16; i++) value[i / 2][i % 2] = four_halves(value[i / 2][i % 2].x, value[i / 2][i % 2].y);
        } else {
            load(false);
        }
        add_weighted(sums, tile.weights, value, first, full);
    }
}

KERNEL(attend, THREADS, 2, Attention) {
    __shared__ QueryTile tile;
    const Cursor cursor = a.cursors[blockIdx.z];
    // Tokens that have picked their own entries cannot share a tile.
    u32 group = a.heads / a.key_heads, run_rows = a.groups ? group : a.tokens * group;
    u32 run_tiles = divide_up(run_rows, QUERY_ROWS), tiles = a.groups ? a.tokens * run_tiles : run_tiles;
    // The last tokens have the most to do, so they start first.
    u32 number = tiles - 1 - blockIdx.x % tiles, run_row = number % run_tiles * QUERY_ROWS;
    u32 first_row = number / run_tiles * run_rows + run_row, rows = min((u32)QUERY_ROWS, run_rows - run_row);
    u32 key_head = blockIdx.y % a.key_heads, first_column = blockIdx.y / a.key_heads * BLOCK_WIDTH + 32 * warp();
    auto token = [&](u32 row) { return (first_row + row) / group; };
    auto head = [&](u32 row) { return key_head * group + (first_row + row) % group; };
    Sight all = {a.sight(cursor, token(0)).first, a.sight(cursor, token(rows - 1)).end};
    u32 first_span = all.first / SPAN, last_span = (all.end - 1) / SPAN;
    if (a.split) {
        u32 own = a.sight(cursor, 0).first / SPAN + blockIdx.x / tiles;
        if (own < first_span || own > last_span) return;
        first_span = last_span = own;
    }
    const u8* keys = a.stored(cursor, 0, key_head);
    const u8* values = a.stored(cursor, 0, a.key_heads + key_head);
    auto find_places = [&](u32 span) {
        u32 entry = span * SPAN + threadIdx.x / 2;
        u32 place = all.first <= entry && entry < all.end ? a.place(cursor, token(0), entry) : UNSEEN;
        if (threadIdx.x % 2 == 0) tile.places[span % 2][threadIdx.x / 2] = place;
        return place;
    };
    u32 place = find_places(first_span);
    if (a.split && place != UNSEEN) {
        const u8* entry = (threadIdx.x % 2 ? values : keys) + (u64)place * a.position_bytes;
#pragma unroll 1
        for (u32 at = 0; at < a.head_bytes; at += 64) prefetch(entry + at);
    }

    u16* queries = (u16*)launch_memory();
    bool full = rows > 16;
#pragma unroll 1
    for (u32 row = warp(); row < (full ? QUERY_ROWS : 16); row += WARPS) {
        const float* query = a.query(token(row), head(row));
#pragma unroll 1
        for (u32 start = lane(); start < a.width; start += 8 * 32) {
            float floats[8];
#pragma unroll
            for (int i = 0; i < 8; i++) floats[i] = row < rows ? query[min(start + 32 * i, a.width - 1)] : 0;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                if (start + 32 * i < a.width) queries[row * (a.width + 16) + start + 32 * i] = to_half(floats[i]);
            }
        }
        float2 start = a.split || row >= rows ? make_float2(lowest(), 0) : a.start(token(row), head(row));
        if (lane() == 0) tile.tops[row] = start.x, tile.totals[row] = start.y;
    }
    __syncthreads();

    float totals[2][4][4] = {};
#pragma unroll 1
    for (u32 span = first_span; span <= last_span; span++) {
        score_span(tile, a, queries, keys, tile.places[span % 2], full);
        __syncthreads();
        if (span < last_span) find_places(span + 1);
#pragma unroll 1
        for (u32 row = warp(); row < rows; row += WARPS) {
            float2 weighed = weigh_row(tile, a, row, make_uint2(token(row), head(row)), span, a.sight(cursor, token(row)));
            if (lane() > 0) continue;
            tile.blends[row] = raise_top(tile.tops[row], weighed.x);
            tile.totals[row] = tile.blends[row](tile.totals[row], weighed.y);
        }
        __syncthreads();
        if (first_column >= a.width) continue;
        float sums[2][4][4] = {};
        add_values(sums, tile, a, values, min(first_column + 4 * quad(), a.width - 4), tile.places[span % 2], full);
#pragma unroll
        for (int i = 0; i < 32; i++) {
            int m = i / 16, j = i / 4 % 4, cell = i % 4;
            totals[m][j][cell] = tile.blends[16 * m + cell / 2 * 8 + quad()](totals[m][j][cell], sums[m][j][cell]);
        }
    }

    u32 column = first_column + 8 * quarter();
#pragma unroll
    for (int i = 0; i < 4; i++) {
        u32 row = 8 * i + quad();
        if (row >= rows || column >= a.width) break;
        float* partial = a.partial(cursor, blockIdx.x / tiles, token(row), head(row));
        if (a.split && column == 0) partial[a.width] = tile.tops[row], partial[a.width + 1] = tile.totals[row];
#pragma unroll
        for (int j = 0; j < 8; j++) {
            float sum = totals[i / 2][j % 4][i % 2 * 2 + j / 4];
            if (a.split) {
                partial[column + j] = sum;
            } else {
                a.finish(token(row), head(row), column + j, sum, tile.totals[row]);
            }
        }
    }
}

// A thread for each column. `blockIdx.y` counts the heads of all tokens.
KERNEL(merge, 64, 4, Attention) {
    const Cursor cursor = a.cursors[blockIdx.z];
    u32 column = blockIdx.x * 64 + threadIdx.x, token = blockIdx.y / a.heads, head = blockIdx.y % a.heads;
    if (column >= a.width) return;
    Sight sight = a.sight(cursor, token);
    u32 skipped_spans = a.sight(cursor, 0).first / SPAN, last = (sight.end - 1) / SPAN - skipped_spans;
    float2 start = a.start(token, head);
    float top = start.x, total = start.y, sum = 0;
#pragma unroll 1
    for (u32 first = sight.first / SPAN - skipped_spans; first <= last; first += 16) {
        float sums[16];
        float2 weighed[16];
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const float* partial = a.partial(cursor, min(first + i, last), token, head);
            sums[i] = partial[column], weighed[i] = *(const float2*)(partial + a.width);
        }
#pragma unroll
        for (int i = 0; i < 16; i++) {
            if (first + i > last) break;
            Blend blend = raise_top(top, weighed[i].x);
            total = blend(total, weighed[i].y), sum = blend(sum, sums[i]);
        }
    }
    a.finish(token, head, column, sum, total);
}
