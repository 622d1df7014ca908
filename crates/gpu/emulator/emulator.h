// What the parts of the emulator share. A threadgroup runs as a block of the CUDA emulator does.
#pragma once
#include "../../cuda/emulator/block.h"

// A kernel's buffers: eight places for each bind group, as `xtask/metal/translation.rs` numbers them.
constexpr unsigned GROUP_SLOTS = 8, IMMEDIATES_SLOT = 24, SIZES_SLOT = 25, SLOTS = 26;

struct Launch {
    void* buffers[SLOTS];
    Index groups;
};

// What the library of a compiled shader exports, as `shader`.
struct Shader {
    Index threads;
    size_t shared_bytes;
    // Runs one thread of a `Launch`.
    void (*run)(const void* launch);
};

// Compiles the WGSL that a SPIR-V module was made from, if that has not been done.
Kernel load(const uint32_t* words, size_t count, const char* entry_point, const Shader** shader);

// One of the functions in `adapter.cpp`, or null.
void* find_adapter_function(const char* name);
