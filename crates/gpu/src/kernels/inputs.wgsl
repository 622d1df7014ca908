// Makes a product's input ready, a stretch of up to STRETCH_RUNS runs at a time: norms or gates it,
// and rounds it. `matvec` does that for itself, and `ready` does it for the others.

const STRETCH_RUNS = THREADS / 4u;

struct Stretch {
    member: u32,
    first_run: u32,
    runs: u32,
    // If not NONE, the row of the arena that also gets the floats.
    kept: u32,
}

// A float after each run keeps the threads that read a run each on different memory banks.
var<workgroup> staged: array<f32, STRETCH_RUNS * 33u>;

fn columns_of(thread: u32, half: u32) -> vec4<u32> {
    return thread + THREADS * (4u * half + vec4(0u, 1u, 2u, 3u));
}

// Past the end of the stretch a thread loads the last float again.
fn fetch(stretch: Stretch, thread: u32) -> mat4x4<f32> {
    let first = stretch.first_run * 32u;
    let last = vec4(stretch.runs * 32u - 1u);
    let low = fetch4(stretch.member, first + min(columns_of(thread, 0u), last));
    let high = fetch4(stretch.member, first + min(columns_of(thread, 1u), last));
    return mat4x4(low[0], low[1], high[0], high[1]);
}

fn stage4(half: u32, x: vec4<f32>, thread: u32) {
    let first = thread + thread / 32u;
    for (var step = 0u; step < 4u; step++) {
        staged[first + (4u * half + step) * (THREADS + THREADS / 32u)] = x[step];
    }
}

// The norm's, which waits until the first stretch has asked for all that it loads.
var<private> factor: f32;

fn stage(stretch: Stretch, thread: u32, fetched: mat4x4<f32>) {
    if stretch.first_run == 0u {
        let end = vec4(stretch.runs * 32u);
        let low = select(vec4(0.0), fetched[0], columns_of(thread, 0u) < end);
        let high = select(vec4(0.0), fetched[2], columns_of(thread, 1u) < end);
        factor = input_factor(stretch.member, mat2x4(low, high), thread);
    }
    stage4(0u, finish4(fetched[0], fetched[1], factor), thread);
    if stretch.runs > STRETCH_RUNS / 2u {
        stage4(1u, finish4(fetched[2], fetched[3], factor), thread);
    }
    workgroupBarrier();
    if stretch.kept != NONE {
        for (var column = thread; column < stretch.runs * 32u; column += THREADS) {
            arena[stretch.kept + stretch.first_run * 32u + column] = staged[column + column / 32u];
        }
    }
}

fn staged4(at: u32) -> vec4<f32> {
    return vec4(staged[at], staged[at + 1u], staged[at + 2u], staged[at + 3u]);
}

fn staged16(at: u32) -> mat4x4<f32> {
    return mat4x4(staged4(at), staged4(at + 4u), staged4(at + 8u), staged4(at + 12u));
}

fn staged_run(run: u32) -> Run {
    return Run(staged16(run * 33u), staged16(run * 33u + 16u));
}

var<workgroup> quarters: array<vec2<u32>, 4u * STRETCH_RUNS>;
var<workgroup> scales: array<f32, STRETCH_RUNS>;
// Of the bytes of each half of a run.
var<workgroup> half_sums: array<f32, 2u * STRETCH_RUNS>;

fn byte_sum(bytes: u32) -> f32 {
    if BYTE_PRODUCTS {
        return f32(dot4I8Packed(bytes, 0x01010101u));
    }
    return dot(raised_bytes(bytes), vec4(1.0)) - 4.0 * RAISE;
}

// Four threads round each staged run. Those past the end of the stretch take the last again.
fn round_stretch(stretch: Stretch, thread: u32) {
    let at = min(thread / 4u, stretch.runs - 1u) * 33u + thread % 4u * 8u;
    let low = staged4(at);
    let high = staged4(at + 4u);
    let four = max(abs(low), abs(high));
    var peak = max(max(max(four.x, four.y), max(four.z, four.w)), 1e-30);
    peak = max(peak, swapped(peak, thread, 1u));
    peak = max(peak, swapped(peak, thread, 2u));
    let bytes = vec2(round4(low, 127.0 / peak), round4(high, 127.0 / peak));
    let sum = sum_two(byte_sum(bytes.x) + byte_sum(bytes.y), thread, 1u);
    quarters[thread] = bytes;
    if thread % 2u == 0u {
        half_sums[thread / 2u] = sum;
    }
    if thread % 4u == 0u {
        scales[thread / 4u] = peak * (1.0 / 127.0);
    }
    workgroupBarrier();
}

// Those of `Rounded`.
fn factors_of(run: u32) -> vec4<f32> {
    let sums = vec2(half_sums[2u * run], half_sums[2u * run + 1u]);
    return vec4(scales[run], sums.x + sums.y, sums);
}

fn rounded_half(half: u32) -> vec4<u32> {
    return vec4(quarters[2u * half], quarters[2u * half + 1u]);
}

// A workgroup for each member of each tile.
@compute @workgroup_size(THREADS)
fn ready(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = find_task(vec3(group.x, 0u, 0u), TILE);
    if group.y >= task.count {
        return;
    }
    let member = member_of(task, group.y);
    for (var first_run = 0u; first_run < arguments.runs; first_run += STRETCH_RUNS) {
        let runs = min(STRETCH_RUNS, arguments.runs - first_run);
        let stretch = Stretch(member, first_run, runs, kept_at(member));
        stage(stretch, thread, fetch(stretch, thread));
        if INTEGERS {
            round_stretch(stretch, thread);
            if thread < 3u * runs {
                let run = thread / 3u;
                let half = rounded_half(2u * run + min(thread % 3u, 1u));
                let factors = bitcast<vec4<u32>>(factors_of(run));
                rounded[rounded_at(member) + first_run * 3u + thread] = select(half, factors, thread % 3u == 2u);
            }
        }
        workgroupBarrier();
    }
}
