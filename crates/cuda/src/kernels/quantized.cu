// The products of one DECODER. It is compiled once for each, so that the driver translates only
// those that a model has.
#include "blocks/affine.cuh"
#include "blocks/coded.cuh"
#include "blocks/grids.cuh"
#include "blocks/k_quants.cuh"
#include "blocks/simple.cuh"
#include "matmul.cuh"
#include "matvec.cuh"

// Small float matrices, such as a router, share the launch of their quantized neighbours.
EAGER_KERNEL(matvec, THREADS, 3, Products) {
    __shared__ Norms norms;
    Work work = find_work(a);
    if (work.tokens == 0) return;
    if (work.part.storage == FLOATS) {
        sum_floats<4, PlainFloats>(work, norms);
    } else {
        sum_quantized<DECODER>(work, norms);
    }
    write_sums(work, norms);
}

KERNEL(matmul, THREADS, 2, Products) {
    Work work = find_work(a);
    if (work.tokens > 0) multiply_tiles<DECODER>(work);
}
