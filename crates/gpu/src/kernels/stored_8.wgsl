// Keys and values as bytes: see `key_values.rs`. A chunk is eight of them, or a head's two scales.

alias Chunk = vec2<u32>;
const CHUNK_WORDS = 2u;
const IN_BYTES = true;

fn floats_of(chunk: Chunk) -> mat2x4<f32> {
    return mat2x4(raised_bytes(chunk.x) - RAISE, raised_bytes(chunk.y) - RAISE);
}
