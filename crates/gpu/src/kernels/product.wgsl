// What the matrix products share, and the order of arithmetic that they all keep.
//
// A row is cut into runs of 32 weights. Each run gives a term, and an output is one chain of fused
// multiply-adds, from zero and from left to right, of each term and the scale of its input.
//
// - With INTEGERS, a quantized run meets an input that is rounded to bytes. Their products are
//   summed exactly, and `term_of` makes that a term.
// - Otherwise the term is a chain of 32 fused multiply-adds from zero, and the scale is one.
//
// Which thread computes which run changes nothing, so all launch geometries round alike.
//
// `dense.wgsl` or `routed.wgsl` says where the weights, the inputs and the outputs are. Each member
// of a product has an output of its own: it is a token, or a token's pick of an expert.

// Rows and members in a tile. An expert gets about a hundred tokens of a long prompt.
const ROWS: u32 = 128u;
const TILE: u32 = 64u;

// `matvec`: the threads that share a row, and the rows that each thread visits.
const FEWEST_LANES: u32 = 16u;
const MOST_LANES: u32 = 64u;
const MOST_DEPTH: u32 = 8u;

// A matrix's code is a byte. Its low bits are the logarithm of the rows of a workgroup. For affine
// encodings, that of the runs in a group follows, and the type of the factors. The last says floats.
const CODE_GROUP: u32 = 3u;
const CODE_FLOAT_TYPE: u32 = 5u;
const CODE_FLOATS: u32 = 7u;
const CODE_ROWS_MASK = (1u << CODE_GROUP) - 1u;

struct Run {
    low: mat4x4<f32>,
    high: mat4x4<f32>,
}

// A run as signed bytes. A weight is `scale * byte + bias`.
struct Quants {
    low: vec4<u32>,
    high: vec4<u32>,
    // The scale and the bias of `low`, and those of `high`.
    factors: vec4<f32>,
}

// A run of an input as signed bytes.
struct Rounded {
    low: vec4<u32>,
    high: vec4<u32>,
    // The scale; and the sums of all the bytes, of `low` and of `high`.
    factors: vec4<f32>,
}

// One workgroup's rows of a matrix, and its members.
struct Task {
    planes: vec4<u32>,
    first_row: u32,
    rows: u32,
    first: u32,
    count: u32,
    // For `store`.
    output: u32,
    stride: u32,
    biases: u32,
}

var<workgroup> codebook: array<u32, max(CODEBOOK_WORDS, 1u)>;

fn load_codebook(thread: u32) {
    if CODEBOOK_WORDS > 0u {
        for (var index = thread; index < CODEBOOK_WORDS; index += THREADS) {
            codebook[index] = control[CODEBOOK + index];
        }
        workgroupBarrier();
    }
}

fn store(task: Task, member: u32, row: u32, total: f32) {
    store_with(task, member, row, total, fetch_addend(task, member, row));
}

fn uniform_run(low: vec4<u32>, high: vec4<u32>, scale: f32, bias: f32) -> Quants {
    return Quants(low, high, vec4(scale, bias, scale, bias));
}

fn has_floats(task: Task) -> bool {
    return FLOATS && (!QUANTS || (task.planes.w >> CODE_FLOATS) != 0u);
}

fn four_weights(bytes: u32, factors: vec2<f32>) -> vec4<f32> {
    return fma(factors.xxxx, vec4<f32>(unpack4xI8(bytes)), factors.yyyy);
}

fn sixteen_weights(bytes: vec4<u32>, factors: vec2<f32>) -> mat4x4<f32> {
    return mat4x4(
        four_weights(bytes.x, factors),
        four_weights(bytes.y, factors),
        four_weights(bytes.z, factors),
        four_weights(bytes.w, factors),
    );
}

// A run of any encoding as floats.
fn float_run(task: Task, run: u32) -> Run {
    if INTEGERS || has_floats(task) {
        return decode_floats(task.planes, run);
    }
    let w = decode(task.planes, run);
    return Run(sixteen_weights(w.low, w.factors.xy), sixteen_weights(w.high, w.factors.zw));
}

fn add_products(w: vec4<u32>, x: vec4<u32>, start: i32) -> i32 {
    let half = start + dot4I8Packed(w.x, x.x) + dot4I8Packed(w.y, x.y);
    return half + dot4I8Packed(w.z, x.z) + dot4I8Packed(w.w, x.w);
}

// From the sums of products of a run's halves. Without HALVES, `low` has them both. `w` and `x` are
// the factors of `Quants` and of `Rounded`.
fn term_of(low: f32, high: f32, w: vec4<f32>, x: vec4<f32>) -> f32 {
    if HALVES {
        var term = high * w.z;
        if BIASED {
            term = fma(w.y, x.z, fma(w.w, x.w, term));
        }
        return fma(low, w.x, term);
    }
    let term = low * w.x;
    return select(term, fma(w.y, x.y, term), BIASED);
}

fn integer_term(w: Quants, x: Rounded) -> f32 {
    let high = add_products(w.high, x.high, 0);
    let low = add_products(w.low, x.low, select(high, 0, HALVES));
    return term_of(f32(low), f32(high), w.factors, x.factors);
}

// Each column of `rows` belongs to one row, and each of `x` and of `sums` to one member.
fn chain_tile(rows: mat4x4<f32>, x: mat4x4<f32>, sums: mat4x4<f32>) -> mat4x4<f32> {
    let w = transpose(rows);
    return mat4x4(
        chain_rows(w, x[0], sums[0]),
        chain_rows(w, x[1], sums[1]),
        chain_rows(w, x[2], sums[2]),
        chain_rows(w, x[3], sums[3]),
    );
}

fn add_float_terms(totals: mat4x4<f32>, terms: mat4x4<f32>) -> mat4x4<f32> {
    let one = vec4(arguments.one);
    return mat4x4(
        fma(terms[0], one, totals[0]),
        fma(terms[1], one, totals[1]),
        fma(terms[2], one, totals[2]),
        fma(terms[3], one, totals[3]),
    );
}
