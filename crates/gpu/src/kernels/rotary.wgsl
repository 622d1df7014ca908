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
    // The positions that the state holds before it starts again.
    ring: u32,
    // Weights, or NONE.
    query_norm: u32,
    key_norm: u32,
    query_epsilon: f32,
    key_epsilon: f32,
    adjacent: u32,
}

// For each position, every head's key and then every head's value.
@group(1) @binding(0) var<storage, read_write> state: array<u32>;

const THREADS = 64u;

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

    let angles = arguments.angles + token * 2u * arguments.angle_count;
    load_head(source, width, thread);
    prepare_head(width, norm, epsilon, Turn(angles, arguments.angle_count, arguments.adjacent != 0u), thread);
    if is_query {
        store_head(query, width, thread);
        return;
    }
    let words = width / 2u;
    let key = ((arguments.position + token) % arguments.ring * 2u * arguments.key_heads + key_head) * words;
    let value = key + arguments.key_heads * words;
    for (var word = thread; word < words; word += THREADS) {
        state[key + word] = pack_head(2u * word);
        state[value + word] = pack_arena(arguments.values + key_offset + 2u * word);
    }
}
