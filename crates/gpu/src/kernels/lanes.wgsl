// Values that neighbouring threads hand to each other: through their subgroup if that is wide
// enough, and otherwise through workgroup memory, so every thread of the workgroup must take part.
// The sums have one order either way. A subgroup's own sums have none, and are not used.

// Two halves, so that a thread can write one while slower threads still read the other.
var<workgroup> exchange: array<f32, select(2u * THREADS, 1u, SUBGROUP_THREADS >= 32u)>;
var<private> exchange_side = 0u;

// The `x` of thread `thread ^ mask`. `mask` is a constant power of two, up to 16.
fn swapped(x: f32, thread: u32, mask: u32) -> f32 {
    if mask < SUBGROUP_THREADS {
        return shuffled(x, mask);
    }
    exchange_side = THREADS - exchange_side;
    exchange[exchange_side + thread] = x;
    workgroupBarrier();
    return exchange[exchange_side + (thread ^ mask)];
}

fn sum_two(x: f32, thread: u32, mask: u32) -> f32 {
    return x + swapped(x, thread, mask);
}

// Of two threads, the lower gets the sum of their `low`, and the higher that of their `high`.
fn sum_apart(low: f32, high: f32, thread: u32, mask: u32) -> f32 {
    let is_high = (thread & mask) != 0u;
    return select(low, high, is_high) + swapped(select(high, low, is_high), thread, mask);
}

// Eight threads share a vector, a slice each. They are every second one of sixteen, since workgroup
// memory is twice as fast when two neighbours read the same address.
fn slice_of(thread: u32) -> u32 {
    return thread / 2u % 8u;
}

fn eight_of(thread: u32) -> u32 {
    return thread / 16u * 2u + thread % 2u;
}

fn sum_slices(x: f32, thread: u32) -> f32 {
    return sum_two(sum_two(sum_two(x, thread, 2u), thread, 4u), thread, 8u);
}
