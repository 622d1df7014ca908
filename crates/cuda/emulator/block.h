// One block of a launch, on the host. Each thread is a fiber, which runs until it meets the others.
#pragma once
#include <cstddef>
#include <cstdint>

struct Index {
    unsigned x, y, z;
};
extern Index threadIdx, blockIdx;

struct Kernel {
    // The file that holds its module's PTX.
    const char* ptx;
    const char* name;
    unsigned most_threads;
    size_t argument_bytes;
    void (*run)(const void* arguments);
    // What the module was told when it was loaded.
    bool matrix_units;
};
bool enlist(Kernel kernel);
extern const Kernel* running;

// What a lane gives to an instruction of its whole warp, and gets back.
struct Operands {
    uint32_t inputs[3], results[4];
};
using Instruction = void (*)(Operands* const* lanes);

void meet_warp(Instruction instruction, Operands& operands);
void meet_block();
extern uint8_t* dynamic_memory;

// With `backwards`, the last warp and the last lane go first, so that a missing barrier shows.
void run_block(const Kernel& kernel, const void* arguments, unsigned threads, size_t shared_bytes, bool backwards);
void require(bool holds, const char* rule);
