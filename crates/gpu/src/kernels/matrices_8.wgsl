// Metal's cooperative matrices. They load only from arrays of numbers.

const SIDE = 8u;
alias Left = coop_mat8x8<f16, A>;
alias Right = coop_mat8x8<f16, B>;
alias Sums = coop_mat8x8<f32, C>;

// The numbers in an element of those arrays.
const PACKED = 1u;
var<workgroup> operands: array<f16, OPERAND_HALVES>;
var<workgroup> sums: array<f32, SUM_FLOATS>;

fn set_operands(quad: u32, halves: vec4<f16>) {
    operands[4u * quad] = halves.x;
    operands[4u * quad + 1u] = halves.y;
    operands[4u * quad + 2u] = halves.z;
    operands[4u * quad + 3u] = halves.w;
}

fn get_sums(quad: u32) -> vec4<f32> {
    return vec4(sums[4u * quad], sums[4u * quad + 1u], sums[4u * quad + 2u], sums[4u * quad + 3u]);
}

fn set_sums(quad: u32, floats: vec4<f32>) {
    sums[4u * quad] = floats.x;
    sums[4u * quad + 1u] = floats.y;
    sums[4u * quad + 2u] = floats.z;
    sums[4u * quad + 3u] = floats.w;
}

fn get_sum(at: u32) -> f32 {
    return sums[at];
}
