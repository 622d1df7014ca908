// The first step of attention: a workgroup norms and rotates one head of one token. A query goes
// back where it was. A key goes into the state as f16, with its value.

struct Arguments {
    queries: u32,
    keys: u32,
    values: u32,
    angles: u32,
    angle_count: u32,
    query_heads: u32,
    // Floats from one query head to the next.
    query_stride: u32,
    key_heads: u32,
    width: u32,
    position: u32,
    // Weights, or NONE.
    query_norm: u32,
    key_norm: u32,
    query_epsilon: f32,
    key_epsilon: f32,
    adjacent: u32,
}
var<immediate> arguments: Arguments;

// For each position, every head's key and then every head's value.
@group(1) @binding(0) var<storage, read_write> state: array<u32>;

const THREADS = 64u;
var<workgroup> head: array<f32, 512>;

// Rounds to the nearest f16 first, because the packing itself may truncate.
fn pack(pair: vec2<f32>) -> u32 {
    let bits = bitcast<vec2<u32>>(pair);
    let rounded = (bits + 0xfffu + ((bits >> vec2(13u)) & vec2(1u))) & vec2(0xffffe000u);
    let finite = (bits & vec2(0x7f800000u)) != vec2(0x7f800000u);
    return pack2x16float(bitcast<vec2<f32>>(select(bits, rounded, finite)));
}

fn rotate(angles: u32, angle: u32) {
    let count = arguments.angle_count;
    let pair = select(vec2(angle, angle + count), 2u * angle + vec2(0u, 1u), arguments.adjacent != 0u);
    let cosine = arena[angles + angle];
    let sine = arena[angles + count + angle];
    let a = head[pair.x];
    let b = head[pair.y];
    head[pair.x] = fma(a, cosine, -b * sine);
    head[pair.y] = fma(a, sine, b * cosine);
}

@compute @workgroup_size(THREADS)
fn rotary(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let width = arguments.width;
    let token = group.y;
    let is_query = group.x < arguments.query_heads;
    let key_head = group.x - arguments.query_heads;
    let key_offset = (token * arguments.key_heads + key_head) * width;
    let query = arguments.queries + (token * arguments.query_heads + group.x) * arguments.query_stride;
    let source = select(arguments.keys + key_offset, query, is_query);
    let norm = select(arguments.key_norm, arguments.query_norm, is_query);
    let epsilon = select(arguments.key_epsilon, arguments.query_epsilon, is_query);

    var squares = 0.0;
    for (var index = thread; index < width; index += THREADS) {
        let x = arena[source + index];
        head[index] = x;
        squares = fma(x, x, squares);
    }
    let mean = workgroup_sum(thread, squares) / f32(width);
    if norm != NONE {
        for (var index = thread; index < width; index += THREADS) {
            head[index] = head[index] * inverseSqrt(mean + epsilon) * vectors[norm + index];
        }
    }
    workgroupBarrier();
    for (var angle = thread; angle < arguments.angle_count; angle += THREADS) {
        rotate(arguments.angles + token * 2u * arguments.angle_count, angle);
    }
    workgroupBarrier();

    if is_query {
        for (var index = thread; index < width; index += THREADS) {
            arena[query + index] = head[index];
        }
        return;
    }
    let words = width / 2u;
    let key = ((arguments.position + token) * 2u * arguments.key_heads + key_head) * words;
    let value = key + arguments.key_heads * words;
    for (var word = thread; word < words; word += THREADS) {
        state[key + word] = pack(vec2(head[2u * word], head[2u * word + 1u]));
        let at = arguments.values + key_offset + 2u * word;
        state[value + word] = pack(vec2(arena[at], arena[at + 1u]));
    }
}
