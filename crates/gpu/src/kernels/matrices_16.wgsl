// Vulkan's cooperative matrices. They load from arrays of vectors, which are written faster.

const SIDE = 16u;
alias Left = coop_mat16x16<f16, A>;
alias Right = coop_mat16x16<f16, B>;
alias Sums = coop_mat16x16<f32, C>;

// The numbers in an element of those arrays.
const PACKED = 4u;
var<workgroup> operands: array<vec4<f16>, OPERAND_HALVES / 4u>;
var<workgroup> sums: array<vec4<f32>, SUM_FLOATS / 4u>;

fn set_operands(quad: u32, halves: vec4<f16>) {
    operands[quad] = halves;
}

fn get_sums(quad: u32) -> vec4<f32> {
    return sums[quad];
}

fn set_sums(quad: u32, floats: vec4<f32>) {
    sums[quad] = floats;
}

fn get_sum(at: u32) -> f32 {
    return sums[at / 4u][at % 4u];
}
