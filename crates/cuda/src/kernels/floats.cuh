// The products of float weights, for any number of tokens.
#pragma once
#include "matvec.cuh"

EAGER_KERNEL(floats, THREADS, 2, Products) {
    __shared__ Norms norms;
    Work work = find_work(a);
    if (work.tokens == 0) return;
    sum_floats<TILE>(work, norms);
    write_sums(work, norms);
}
