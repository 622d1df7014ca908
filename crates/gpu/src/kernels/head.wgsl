// Norms and rotates one head in workgroup memory, and rounds keys and values for storing.

var<workgroup> head: array<f32, 512>;

struct Turn {
    // The cosines, and then the sines.
    angles: u32,
    count: u32,
    adjacent: bool,
}

// Rounds to the nearest f16 first, because the packing itself may truncate.
fn pack(pair: vec2<f32>) -> u32 {
    let bits = bitcast<vec2<u32>>(pair);
    let nearest = (bits + 0xfffu + ((bits >> vec2(13u)) & vec2(1u))) & vec2(0xffffe000u);
    let finite = (bits & vec2(0x7f800000u)) != vec2(0x7f800000u);
    return pack2x16float(bitcast<vec2<f32>>(select(bits, nearest, finite)));
}

fn pack_arena(at: u32) -> u32 {
    return pack(vec2(arena[at], arena[at + 1u]));
}

fn pack_head(at: u32) -> u32 {
    return pack(vec2(head[at], head[at + 1u]));
}

fn load_head(at: u32, width: u32, thread: u32) {
    for (var index = thread; index < width; index += THREADS) {
        head[index] = arena[at + index];
    }
}

fn store_head(at: u32, width: u32, thread: u32) {
    for (var index = thread; index < width; index += THREADS) {
        arena[at + index] = head[index];
    }
}

// `norm` may be NONE.
fn prepare_head(width: u32, norm: u32, epsilon: f32, turn: Turn, thread: u32) {
    workgroupBarrier();
    var squares = 0.0;
    for (var index = thread; index < width; index += THREADS) {
        squares = fma(head[index], head[index], squares);
    }
    let mean = workgroup_sum(thread, squares) / f32(width);
    if norm != NONE {
        for (var index = thread; index < width; index += THREADS) {
            head[index] = head[index] * inverseSqrt(mean + epsilon) * vectors[norm + index];
        }
    }
    workgroupBarrier();
    for (var angle = thread; angle < turn.count; angle += THREADS) {
        let pair = select(vec2(angle, angle + turn.count), 2u * angle + vec2(0u, 1u), turn.adjacent);
        let cosine = arena[turn.angles + angle];
        let sine = arena[turn.angles + turn.count + angle];
        let a = head[pair.x];
        let b = head[pair.y];
        head[pair.x] = fma(a, cosine, -b * sine);
        head[pair.y] = fma(a, sine, b * cosine);
    }
    workgroupBarrier();
}
