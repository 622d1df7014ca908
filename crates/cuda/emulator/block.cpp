#include "block.h"

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

Index threadIdx, blockIdx;
uint8_t* dynamic_memory;
const Kernel* running;

// Leaves this stack's top in `from`, and goes on where the stack `to` left off. For x86-64.
extern "C" void switch_stacks(void** from, void* to);
asm(R"(
.text
switch_stacks:
    .irp register, rbx, rbp, r12, r13, r14, r15
    push %\register
    .endr
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    .irp register, r15, r14, r13, r12, rbp, rbx
    pop %\register
    .endr
    pop %rax
    jmp *%rax
)");

namespace {

constexpr size_t MOST_THREADS = 256, SHARED_BYTES = 64 << 10;

struct Fiber {
    // The odd size spreads the stacks' tops over the cache's sets.
    alignas(16) void* stack[4096 + 40];
    void* top;
    bool ended;
    // What it waits at; without one, the block's barrier.
    Instruction instruction;
    Operands* operands;
} fibers[MOST_THREADS];

void* scheduler;
const void* running_arguments;

void start() {
    running->run(running_arguments);
    fibers[threadIdx.x].ended = true;
    meet_block();
}

// Runs a warp up to the block's next barrier. False once it has ended.
bool run_warp(unsigned first, bool backwards) {
    for (Fiber* lanes = fibers + first;;) {
        Operands* operands[32];
        bool alive = false;
        for (unsigned step = 0; step < 32; step++) {
            unsigned lane = backwards ? 31 - step : step;
            threadIdx.x = first + lane;
            if (!lanes[lane].ended) switch_stacks(&scheduler, lanes[lane].top);
            operands[lane] = lanes[lane].operands;
            alive |= !lanes[lane].ended;
        }
        for (unsigned lane = 1; lane < 32; lane++) {
            require(lanes[lane].instruction == lanes[0].instruction, "a warp's lanes meet at one instruction");
        }
        if (!lanes[0].instruction) return alive;
        lanes[0].instruction(operands);
    }
}

// An access after this faults.
uint8_t* end_of_shared_memory() {
    auto* start = (uint8_t*)mmap(nullptr, 2 * SHARED_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start, SHARED_BYTES, PROT_READ | PROT_WRITE);
    return start + SHARED_BYTES;
}

}  // namespace

void require(bool holds, const char* rule) {
    if (holds) return;
    fprintf(stderr, "the emulated card requires that %s (last kernel: %s)\n", rule, running ? running->name : "none");
    abort();
}

void meet_warp(Instruction instruction, Operands& operands) {
    Fiber& fiber = fibers[threadIdx.x];
    fiber.instruction = instruction, fiber.operands = &operands;
    switch_stacks(&fiber.top, scheduler);
}

void meet_block() {
    Operands none;
    meet_warp(nullptr, none);
}

void run_block(const Kernel& kernel, const void* arguments, unsigned threads, size_t shared_bytes, bool backwards) {
    static uint8_t* shared_end = end_of_shared_memory();
    running = &kernel, running_arguments = arguments;
    require(threads % 32 == 0 && threads <= MOST_THREADS, "a block is one to eight whole warps");
    dynamic_memory = shared_end - (shared_bytes + 15) / 16 * 16;
    memset(dynamic_memory, 0xff, shared_bytes);
    for (Fiber* fiber = fibers; fiber < fibers + threads; fiber++) {
        // Six registers and then `start`, which finds the stack aligned as after a call.
        fiber->top = fiber->stack + 4096, fiber->stack[4096 + 6] = (void*)start, fiber->ended = false;
    }
    for (bool alive = true; alive;) {
        alive = false;
        for (unsigned first = 0; first < threads; first += 32) {
            alive |= run_warp(backwards ? threads - 32 - first : first, backwards);
        }
    }
}
