// Keys and values as f16. A chunk is eight of them.

alias Chunk = vec4<u32>;
const CHUNK_WORDS = 4u;
const IN_BYTES = false;

fn floats_of(chunk: Chunk) -> mat2x4<f32> {
    return mat2x4(unpack4(chunk.xy), unpack4(chunk.zw));
}
