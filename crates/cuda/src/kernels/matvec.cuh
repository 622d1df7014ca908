// Products of a few tokens, bound by the weights' bytes and by latency. A block asks for all its
// weights first, even before its input exists, and readies that while they come. Warps then take
// one segment of one tile at a time, and leave its sums in shared memory as [token][segment][row].
#pragma once
#include "product.cuh"

// The squares of the input, if it is normed. Only a lone token's is.
struct Norms {
    float sums[WARPS];

    // Nothing before this may read the input.
    DEVICE void measure(const Input& input) {
        if (input.norm && 8 * threadIdx.x < input.columns) prefetch(input.norm + 8 * threadIdx.x);
        await_earlier_kernels();
        if (!input.norm) return;
        sum_squares(sums, input.x, input.columns);
        __syncthreads();
    }

    DEVICE float factor(const Input& input) const {
        return input.norm ? norm_factor(sums, input.columns, input.epsilon) : 1.0f;
    }

    // The block of the first rows writes what later operations read.
    DEVICE void write(const Work& work) const {
        const Input& input = work.part.input;
        if (input.normed && work.first_row == 0) write_normed(input.normed, input.x, input.norm, input.columns, factor(input));
    }
};

DEVICE void prefetch_rows(const Work& work, u32 row_bytes) {
    const u8* start = work.plane(0) + work.weight_row(0) * row_bytes;
#pragma unroll 1
    for (u32 at = 64 * threadIdx.x; at < work.rows * row_bytes; at += 64 * THREADS) prefetch(start + at);
}

DEVICE float& partial(const Work& work, u32 token, u32 segment, u32 row) {
    return ((float*)launch_memory())[(token * work.segments + segment) * work.part.block_rows + row];
}

template <class F>
DEVICE void sum_quantized(const Work& work, Norms& norms) {
    __shared__ uint4 stages[WARPS][TILE * F::STRIDE / 16];
    const Part& part = work.part;
    u32 segments = work.segments, units = divide_up(work.rows, TILE) * segments;
    Fetched<F> fetched;
    if (warp() < units) fetched.load(work, warp() / segments, warp() % segments);
    if (units > WARPS) prefetch_rows(work, part.input.columns * F::BYTES / SEGMENT);
    norms.measure(part.input);

    // The 32 bytes after each token's segments spread the tokens over the banks.
    u8* inputs = (u8*)&partial(work, part.block_tokens, 0, 0);
    auto input = [&](u32 token, u32 segment) {
        return (Segment*)(inputs + 32 * token) + token * segments + segment;
    };
    if (part.quantized) {
        // The warps are dealt out to the tokens, and each has four loads in flight.
        u32 token = warp() % work.tokens, share = warp() / work.tokens, shares = (WARPS - 1 - token) / work.tokens + 1;
        const uint4* from = (const uint4*)(part.quantized + work.input_row(token) * segments);
        uint4* to = (uint4*)input(token, 0);
        u32 words = segments * sizeof(Segment) / 16;
#pragma unroll 1
        for (u32 first = 128 * share + lane(); first < words; first += 128 * shares) {
            uint4 loaded[4];
#pragma unroll
            for (int i = 0; i < 4; i++) loaded[i] = from[min(first + 32 * i, words - 1)];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if (first + 32 * i < words) to[first + 32 * i] = loaded[i];
            }
        }
    } else {
#pragma unroll 1
        for (u32 item = warp(); item < work.tokens * segments; item += WARPS) {
            u32 token = item / segments, segment = item % segments;
            float values[8];
            load_input(values, part.input, work.input_row(token), segment, norms.factor(part.input));
            quantize_segment(input(token, segment)->quants, input(token, segment)->factors, values);
        }
    }
    __syncthreads();

    u32 last = work.tokens - 1, token = 2 * quarter();
#pragma unroll 1
    for (u32 unit = warp(); unit < units; unit += WARPS) {
        u32 tile = unit / segments, segment = unit % segments, next = unit + WARPS;
        Staged row = fetched.store(stages[warp()], part.element);
        __syncwarp();
        if (next < units) fetched.load(work, next / segments, next % segments);
        const Segment *first = input(min(token, last), segment), *second = input(min(token + 1, last), segment);
        float sums[2] = {0, 0};
        if (has_matrix_units()) {
            const u8* quants = (const u8*)input(min((u32)quad(), last), segment)->quants;
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
                float2 a = first->factors[run], b = second->factors[run];
                add_run<F>(sums, decode<F>(row, work, segment, run), load_quants<F>(quants + run * RUN),
                           make_float4(a.x, a.y, b.x, b.y));
            }
        } else {
#pragma unroll 1
            for (int run = 0; run < RUNS; run++) {
                Piece piece = decode<F>(row, work, segment, run);
                if (last == 0) {
                    add_lone_run<F>(sums[0], piece, (const u8*)first->quants + run * RUN, first->factors[run]);
                    continue;
                }
                WholeRun<F> whole(piece);
                whole.add(sums[0], (const u8*)first->quants + run * RUN, first->factors[run]);
                whole.add(sums[1], (const u8*)second->quants + run * RUN, second->factors[run]);
            }
        }
        if (token <= last) partial(work, token, segment, tile * TILE + quad()) = sums[0];
        if (token < last) partial(work, token + 1, segment, tile * TILE + quad()) = sums[1];
        __syncwarp();
    }
}

// Sums each of ROWS values over LANES neighbours, in the order of `sum_lanes`. Row `r` ends in those
// from `r * LANES / ROWS` on.
template <int ROWS, int LANES = 32>
DEVICE float sum_rows(float (&values)[ROWS]) {
#pragma unroll
    for (int kept = ROWS / 2; kept > 0; kept /= 2) {
        int distance = kept * LANES / ROWS;
        bool upper = lane() & distance;
#pragma unroll
        for (int i = 0; i < kept; i++) {
            float mine = upper ? values[kept + i] : values[i], theirs = upper ? values[i] : values[kept + i];
            values[i] = mine + exchange(theirs, distance);
        }
    }
    return sum_lanes<LANES / ROWS>(values[0]);
}

// F32, F16 and BF16.
struct PlainFloats {
    static DEVICE u32 bytes(const Part& part) { return part.element == F32 ? 4 : 2; }

    // The bits of eight weights of each row, as `f32`.
    template <int ROWS>
    static DEVICE void load(uint4 (&words)[ROWS][2], const Work& work, u32 first_row, u32 column) {
        const Part& part = work.part;
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            u64 at = work.weight_row(first_row + row) * part.input.columns + column;
            const uint4* from = (const uint4*)(work.plane(0) + at * bytes(part));
            words[row][0] = __ldg(from);
            words[row][1] = __ldg(from + bytes(part) / 4);
        }
        if (part.element == F32) return;
        auto low = [&](u32 word) { return __float_as_uint(widen(word & 0xffff, part.element)); };
        auto high = [&](u32 word) { return low(word >> 16); };
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            uint4 pairs = words[row][0];
            words[row][0] = make_uint4(low(pairs.x), high(pairs.x), low(pairs.y), high(pairs.y));
            words[row][1] = make_uint4(low(pairs.z), high(pairs.z), low(pairs.w), high(pairs.w));
        }
    }
};

// Float weights meet `f32` inputs. A lane keeps eight columns of ROWS rows through all the tokens.
template <int ROWS, class F>
DEVICE void sum_floats(const Work& work, Norms& norms) {
    const Part& part = work.part;
    u32 columns = part.input.columns;
    prefetch_rows(work, columns * F::bytes(part));
    norms.measure(part.input);
#pragma unroll 1
    for (u32 unit = warp(); unit < divide_up(work.rows, ROWS) * work.segments; unit += WARPS) {
        u32 first_row = unit / work.segments * ROWS, segment = unit % work.segments;
        // Lanes past the end of the row have inputs of zero.
        u32 column = min(segment * SEGMENT + 8 * lane(), columns - 8);
        uint4 words[ROWS][2];
        F::load(words, work, first_row, column);
#pragma unroll 1
        for (u32 token = 0; token < work.tokens; token++) {
            float x[8], sums[ROWS];
            load_input(x, part.input, work.input_row(token), segment, norms.factor(part.input));
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                uint4 a = words[row][0], b = words[row][1];
                u32 weights[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
                sums[row] = 0;
#pragma unroll
                for (int i = 0; i < 8; i++) sums[row] = fmaf(__uint_as_float(weights[i]), x[i], sums[row]);
            }
            float sum = sum_rows(sums);
            if (lane() % (32 / ROWS) == 0) partial(work, token, segment, first_row + lane() / (32 / ROWS)) = sum;
        }
    }
}

DEVICE void write_sums(const Work& work, const Norms& norms) {
    const Part& part = work.part;
    float scale = work.tensor_scale();
    __syncthreads();
#pragma unroll 1
    for (u32 item = threadIdx.x; item < work.tokens * work.rows; item += THREADS) {
        u32 token = item / work.rows, row = item % work.rows;
        u64 at = (u64)work.out_row(token) * part.rows + work.first_row + row;
        float before = part.sum ? part.sum[at] : 0, total = 0;
#pragma unroll 4
        for (u32 segment = 0; segment < work.segments; segment++) total += partial(work, token, segment, row);
        total *= scale;
        part.out[at] = total;
        if (part.sum) part.sum[at] = fmaf(part.sum_scale, total, before);
    }
    norms.write(work);
}
