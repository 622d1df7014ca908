// Ends a compute pass with proof that it ran: see `receipts.rs`.

struct Arguments {
    word: u32,
    stamp: u32,
}

@group(1) @binding(0) var<storage, read_write> ring: array<u32>;

@compute @workgroup_size(1)
fn receipt() {
    ring[arguments.word] = arguments.stamp;
}
