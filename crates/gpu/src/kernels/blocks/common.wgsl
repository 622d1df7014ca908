// What the block decoders share. A run is 32 weights, and runs are counted through all the rows.
//
// A quantized encoding defines `decode`, and says whether the halves of a run have factors of their
// own (HALVES) and whether there are biases (BIASED). A float encoding defines `decode_floats`.
// Their `planes` are three offsets in bytes, and the matrix's code.

// The weights twice, since not every encoding can be loaded sixteen bytes at a time.
@group(1) @binding(0) var<storage, read> quads: array<vec4<u32>>;
@group(1) @binding(1) var<storage, read> words: array<u32>;

// In two steps, because a shift by 32 is a shift by zero.
fn joined(low: u32, high: u32, at: u32) -> u32 {
    let shift = at % 4u * 8u;
    return (low >> shift) | ((high << 1u) << (31u - shift));
}

// No load touches a word that holds no byte of its own. A load's address is a multiple of its size
// or of QUANTS_ALIGNMENT, whichever is less.
fn load1(at: u32) -> u32 {
    return (words[at / 4u] >> (at % 4u * 8u)) & 255u;
}

// Up to four bytes at any address. The rest of the result is unspecified.
fn load_anywhere(at: u32, bytes: u32) -> u32 {
    return joined(words[at / 4u], words[(at + bytes - 1u) / 4u], at);
}

// The upper half of the result is unspecified.
fn load2(at: u32) -> u32 {
    if QUANTS_ALIGNMENT >= 2u {
        return words[at / 4u] >> (at % 4u * 8u);
    }
    return load_anywhere(at, 2u);
}

fn load4(at: u32) -> u32 {
    if QUANTS_ALIGNMENT >= 4u {
        return words[at / 4u];
    }
    return load_anywhere(at, 4u);
}

fn load_quad(at: u32, aligned: bool) -> vec4<u32> {
    if aligned {
        return quads[at / 16u];
    }
    let word = at / 4u;
    let first = vec4(words[word], words[word + 1u], words[word + 2u], words[word + 3u]);
    return vec4(
        joined(first.x, first.y, at),
        joined(first.y, first.z, at),
        joined(first.z, first.w, at),
        joined(first.w, words[(at + 15u) / 4u], at),
    );
}

fn load16(at: u32) -> vec4<u32> {
    if QUANTS_ALIGNMENT == 4u {
        return vec4(load4(at), load4(at + 4u), load4(at + 8u), load4(at + 12u));
    }
    return load_quad(at, QUANTS_ALIGNMENT == 16u);
}

fn load8(at: u32) -> vec2<u32> {
    return vec2(load4(at), load4(at + 4u));
}

fn load_half(at: u32) -> f32 {
    return unpack2x16float(load2(at)).x;
}

// The bits of `mask`, taken from `shift` bits up in each of sixteen bytes.
fn byte_bits(bytes: vec4<u32>, shift: u32, mask: u32) -> vec4<u32> {
    return (bytes >> vec4(shift)) & vec4(mask * 0x01010101u);
}

// Moves each of the low sixteen bits to the lowest bit of a byte of its own.
fn bits_to_bytes(bits: u32) -> vec4<u32> {
    let nibbles = (vec4(bits) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u);
    return (nibbles * 0x00204081u) & vec4(0x01010101u);
}

// Subtracts `middle` from each of sixteen bytes, with no borrow between them.
fn centered(bytes: vec4<u32>, middle: u32) -> vec4<u32> {
    return (bytes + (128u - middle) * 0x01010101u) ^ vec4(0x80808080u);
}

// Each word of `fours` starts with four quants of so many `bits`, which get a byte each.
fn spread(fours: vec4<u32>, bits: u32) -> vec4<u32> {
    let two = vec4((1u << (2u * bits)) - 1u);
    let one = vec4(((1u << bits) - 1u) * 0x10001u);
    let pairs = (fours & two) | ((fours << vec4(16u - 2u * bits)) & (two << vec4(16u)));
    return (pairs & one) | ((pairs << vec4(8u - bits)) & (one << vec4(8u)));
}

fn two_bits(word: u32) -> vec4<u32> {
    return spread(vec4(word) >> vec4(0u, 8u, 16u, 24u), 2u);
}

// The values of E4M3 floats without their signs. The code of NaN gives 480.
fn e4m3_magnitudes(bytes: vec2<u32>) -> vec2<f32> {
    let codes = bytes & vec2(127u);
    let normal = bitcast<vec2<f32>>((codes + 960u) << vec2(20u));
    return select(normal, vec2<f32>(codes) * (1.0 / 512.0), codes < vec2(8u));
}

// The two halves of a run of Q5_0 or Q5_1, from its 32 fifth bits and the nibbles after them.
fn five_bits(at: u32) -> array<vec4<u32>, 2> {
    let bits = load4(at);
    let nibbles = load16(at + 4u);
    return array(
        byte_bits(nibbles, 0u, 15u) | (bits_to_bytes(bits) << vec4(4u)),
        byte_bits(nibbles, 4u, 15u) | (bits_to_bytes(bits >> 16u) << vec4(4u)),
    );
}

// Those of one run, from the first sixteen bytes of a block of Q4_K or Q5_K.
fn scale_and_minimum(header: vec4<u32>, run: u32) -> vec2<f32> {
    let bytes = header.yzw >> vec3(run % 4u * 8u);
    let early = bytes.xy & vec2(63u);
    let late = (vec2(bytes.z, bytes.z >> 4u) & vec2(15u)) | ((bytes.xy >> vec2(2u)) & vec2(48u));
    return unpack2x16float(header.x) * vec2<f32>(select(late, early, run < 4u));
}

fn widened(bits: u32, float_type: u32) -> f32 {
    let half = select(unpack2x16float(bits).x, bitcast<f32>(bits << 16u), float_type == FLOAT_BF16);
    return select(half, bitcast<f32>(bits), float_type == FLOAT_F32);
}

// What multiplies a matrix's outputs. QUANTS_SCALE and FLOATS_SCALE are a constant, or zero for no
// scale at all, and whether the float in the third plane divides that constant.
fn tensor_scale(task: Task) -> f32 {
    let scale = select(QUANTS_SCALE, FLOATS_SCALE, has_floats(task));
    if scale.x == 0.0 {
        return 1.0;
    }
    let own = bitcast<f32>(load_anywhere(task.planes.z, 4u));
    let whole = select(scale.x * own, scale.x / own, scale.y != 0.0);
    // This changes no bit, but hides the parts from fast math, which would apply them one at a time
    // in some kernels and not in others.
    return bitcast<f32>(bitcast<u32>(whole) ^ bitcast<u32>(arguments.one) ^ 0x3f800000u);
}

// A run with a scale for each half, and no bias.
fn halved_run(low: vec4<u32>, high: vec4<u32>, scales: vec2<f32>) -> Quants {
    return Quants(low, high, vec4(scales.x, 0.0, scales.y, 0.0));
}
