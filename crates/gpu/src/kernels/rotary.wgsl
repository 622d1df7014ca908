// The first step of attention: a workgroup norms and rotates one head of one token. A query goes
// back where it was. A key goes into the state as f16 or as bytes, with its value.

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
    in_bytes: u32,
}

// For each position, every head's key and then every head's value.
@group(1) @binding(0) var<storage, read_write> state: array<u32>;

const THREADS = 64u;

// The highest magnitudes of the key and of the value, as bits, among which a NaN is the highest.
var<workgroup> peaks: array<atomic<u32>, 2>;

// `position` is where it starts in the state, and `value` where the value is in the arena.
fn store_bytes(position: u32, key_head: u32, value: u32, thread: u32) {
    var own = vec2(0u);
    for (var index = thread; index < arguments.width; index += THREADS) {
        own = max(own, bitcast<vec2<u32>>(vec2(head[index], arena[value + index])) & vec2(0x7fffffffu));
    }
    if thread < 2u {
        atomicStore(&peaks[thread], 0u);
    }
    workgroupBarrier();
    atomicMax(&peaks[0], own.x);
    atomicMax(&peaks[1], own.y);
    workgroupBarrier();
    let least = vec2(bitcast<u32>(1e-30f));
    let peak = bitcast<vec2<f32>>(max(vec2(atomicLoad(&peaks[0]), atomicLoad(&peaks[1])), least));
    let words = arguments.width / 4u;
    for (var word = thread; word < words; word += THREADS) {
        let key = vec4(head[4u * word], head[4u * word + 1u], head[4u * word + 2u], head[4u * word + 3u]);
        let at = position + key_head * words + word;
        state[at] = round4(key, 127.0 / peak.x);
        state[at + arguments.key_heads * words] = round4(arena4(value + 4u * word), 127.0 / peak.y);
    }
    if thread < 2u {
        let scale = select(peak.x, peak.y, thread == 1u) * (1.0 / 127.0);
        state[position + 2u * (arguments.key_heads * words + key_head) + thread] = bitcast<u32>(scale);
    }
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

    let angles = arguments.angles + token * 2u * arguments.angle_count;
    load_head(source, width, thread);
    prepare_head(width, norm, epsilon, Turn(angles, arguments.angle_count, arguments.adjacent != 0u), thread);
    if is_query {
        store_head(query, width, thread);
        return;
    }
    let heads_before = (arguments.position + token) % arguments.ring * 2u * arguments.key_heads;
    if arguments.in_bytes != 0u {
        store_bytes(heads_before * (width / 4u + 1u), key_head, arguments.values + key_offset, thread);
        return;
    }
    let words = width / 2u;
    let key = (heads_before + key_head) * words;
    let value = key + arguments.key_heads * words;
    for (var word = thread; word < words; word += THREADS) {
        state[key + word] = pack_head(2u * word);
        state[value + word] = pack_arena(arguments.values + key_offset + 2u * word);
    }
}
