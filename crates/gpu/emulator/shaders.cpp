// From a SPIR-V module to its shader as Metal source, compiled for this processor. The SPIR-V is not
// run: it only carries the WGSL, which wgpu adds for debuggers.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>

#include "emulator.h"

namespace {

std::string source_of(const uint32_t* words, size_t count) {
    constexpr uint32_t HEADER_WORDS = 5, OP_SOURCE_CONTINUED = 2, OP_SOURCE = 3;
    std::string source;
    for (const uint32_t* at = words + HEADER_WORDS; at < words + count; at += *at >> 16) {
        if ((*at & 0xffff) == OP_SOURCE && *at >> 16 > 4) source = (const char*)(at + 4);
        if ((*at & 0xffff) == OP_SOURCE_CONTINUED) source += (const char*)(at + 1);
    }
    require(!source.empty(), "a module has its source, as wgpu gives it with WGPU_DEBUG=1");
    return source;
}

}  // namespace

Kernel load(const uint32_t* words, size_t count, const char* entry_point, const Shader** shader) {
    const char* folder = getenv("METAL_SHADERS");
    require(folder, "`cargo xtask metal` starts the program");
    std::string source = source_of(words, count);
    std::string name = entry_point + ("-" + std::to_string(std::hash<std::string>()(source)));
    std::string stem = folder + ("/" + name);

    // This file also tells `xtask` that the shader has run.
    int lock = open((stem + ".ran").c_str(), O_CREAT | O_WRONLY | O_CLOEXEC, 0644);
    flock(lock, LOCK_EX);
    if (access((stem + ".so").c_str(), F_OK) != 0) {
        std::ofstream(stem + ".wgsl") << source;
        std::string command = "\"$METAL_XTASK\" metal-shader \"$METAL_MATH\" \"$METAL_SHADERS\"/" + name + ".wgsl";
        require(system(command.c_str()) == 0, "a shader compiles");
    }
    flock(lock, LOCK_UN), close(lock);

    void* library = dlopen((stem + ".so").c_str(), RTLD_NOW);
    require(library, library ? "" : dlerror());
    *shader = (const Shader*)dlsym(library, "shader");
    return {.name = strdup(name.c_str()), .run = (*shader)->run};
}
