// A libcuda.so in front of the emulated one, with the fault that FAULT names:
//
//   decoder  Q8_0's kernels are those of Q4_0, so they give wrong results
//   crash    loading Q8_0's kernels ends the process
//   full     the card has no memory to give
//
// Every process that starts the driver adds its id to the file that STARTS names.
#include <dlfcn.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <string>

namespace {

bool has(const std::string& fault) { return getenv("FAULT") && fault == getenv("FAULT"); }

std::string ptx_of(const std::string& name) {
    std::string text;
    std::getline(std::ifstream(PTX_FOLDER "/" + name + ".ptx"), text, '\0');
    return text;
}

}  // namespace

#define EMULATED(name) reinterpret_cast<decltype(&name)>(dlsym(dlopen(EMULATOR, RTLD_NOW), #name))

extern "C" int cuInit(unsigned flags) {
    std::ofstream(getenv("STARTS"), std::ios::app) << getpid() << '\n';
    return EMULATED(cuInit)(flags);
}

extern "C" int cuModuleLoadData(void* module, const char* ptx) {
    bool is_struck = ptx == ptx_of("q8_0");
    if (is_struck && has("crash")) raise(SIGKILL);
    return EMULATED(cuModuleLoadData)(module, is_struck && has("decoder") ? ptx_of("q4_0").c_str() : ptx);
}

extern "C" int cuMemCreate(void* handle, size_t bytes, const void* properties, unsigned long long flags) {
    const int OUT_OF_MEMORY = 2;
    return has("full") ? OUT_OF_MEMORY : EMULATED(cuMemCreate)(handle, bytes, properties, flags);
}
