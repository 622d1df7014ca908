// The kernels that do not depend on a quantized format.
#include "attention.cuh"
#include "delta.cuh"
#include "elementwise.cuh"
#include "experts.cuh"
#include "floats.cuh"
#include "rotary.cuh"
