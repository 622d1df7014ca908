// The calls of libcuda that the back end makes, for a card with 4 GiB and two multiprocessors.
//
// Streams are as awkward as a real card's may be. Work waits until the host asks for it, so a
// buffer that is reused too soon shows; but half of the copies start as soon as their stream lets
// them, so a slot that is overwritten too soon shows too. New memory is full of NaN.
//
// A test may watch the work that is submitted, and have some of it fail: see `emulator_watch`.
#include <sys/mman.h>

#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <vector>

#include "block.h"

namespace {

enum Result { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NOT_FOUND = 500, NOT_READY = 600, NO_RESOURCES = 701, TIMEOUT = 702 };
// A call may be refused; or its work may end the context when its turn comes, as a watchdog does.
enum Fate { RUN, REFUSE, LOSE_CONTEXT };
enum Work { CONTEXT, KERNELS, COPY, EVENT };
constexpr size_t CARD_BYTES = 4ull << 30, PAGE_BYTES = 2 << 20;

std::mutex mutex;
std::minstd_rand coin;
size_t mapped_bytes;
Fate (*watcher)(Work);
size_t context_holders;
bool is_lost;
std::map<char*, size_t> mappings, registered;
std::map<const Kernel*, unsigned> shared_limits;

std::deque<Kernel>& kernels() {
    static std::deque<Kernel> all;
    return all;
}

struct Stream {
    std::deque<std::function<void()>> work;
    size_t done = 0;

    size_t end() const { return done + work.size(); }
    void run_to(size_t place) {
        for (; done < place; done++) {
            if (!is_lost) work.front()();
            work.pop_front();
        }
    }
};
// Never freed, since an event may outlive its stream.
std::deque<Stream> streams;

struct Event {
    Stream* stream;
    size_t place;
};

struct Launch {
    const Kernel* kernel;
    Index blocks, threads;
    unsigned shared_bytes;
    void** arguments;
};
using Graph = std::vector<std::function<void()>>;

std::function<void()> prepare(const Launch& launch) {
    auto [kernel, blocks, threads, shared_bytes, arguments] = launch;
    require(blocks.x && blocks.y && blocks.z && blocks.y < 65536 && blocks.z < 65536, "a grid is within its limits");
    require(threads.x <= kernel->most_threads && shared_bytes <= shared_limits[kernel], "a block is within its limits");
    std::vector<uint64_t> copy((uint64_t*)*arguments, (uint64_t*)*arguments + kernel->argument_bytes / 8);
    return [launch, copy] {
        auto [x, y, z] = launch.blocks;
        bool backwards = coin() & 256;
        for (unsigned step = 0; step < x * y * z; step++) {
            unsigned block = backwards ? x * y * z - 1 - step : step;
            blockIdx = {block % x, block / x % y, block / x / y};
            run_block(*launch.kernel, copy.data(), launch.threads.x, launch.shared_bytes, backwards);
        }
    };
}

bool remap(char* start, size_t bytes, int protection) {
    return mmap(start, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) == start;
}

Result valid(bool is_valid) { return is_valid ? SUCCESS : INVALID_VALUE; }

Result health() { return is_lost ? TIMEOUT : SUCCESS; }

// Whether `stream` takes this work.
Result admit(Work work, Stream* stream) {
    if (is_lost) return TIMEOUT;
    Fate fate = watcher ? watcher(work) : RUN;
    if (fate == LOSE_CONTEXT) stream->work.push_back([] { is_lost = true; });
    return fate == REFUSE ? NO_RESOURCES : SUCCESS;
}
#define ADMIT(work, stream) \
    if (Result refusal = admit(work, stream)) return refusal

}  // namespace

bool enlist(Kernel kernel) {
    for (bool matrix_units : {true, false}) kernel.matrix_units = matrix_units, kernels().push_back(kernel);
    return true;
}

// One call at a time, since the kernels' shared memory is static. The body may return a failure.
#define CALL(name, parameters, ...)      \
    extern "C" __attribute__((visibility("default"))) Result name parameters { \
        std::lock_guard lock(mutex);     \
        __VA_ARGS__;                     \
        return SUCCESS;                  \
    }

CALL(emulator_watch, (Fate (*decide)(Work)), watcher = decide)

CALL(cuInit, (unsigned), {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && !*visible) return NO_DEVICE;
})
CALL(cuDriverGetVersion, (int* version), *version = 12000)
CALL(cuGetErrorString, (int, const char** text), *text = "the emulator refused a call")
CALL(cuDeviceGet, (int* device, int), *device = 0)
CALL(cuDeviceGetName, (char* name, int, int), strcpy(name, "An emulated card"))
CALL(cuDeviceGetAttribute, (int* value, int attribute, int), {
    // Multiprocessors, integrated, the PCI bus and device, threads on each, the capability's two parts, virtual memory.
    *value = std::map<int, int>{{16, 2}, {18, 0}, {33, 1}, {34, 0}, {39, 1024}, {75, 7}, {76, 5}, {102, 1}}.at(attribute);
})
CALL(cuDevicePrimaryCtxRetain, (void** context, int), {
    if (watcher && watcher(CONTEXT) != RUN) return NO_DEVICE;
    *context = &mutex, context_holders++;
})
CALL(cuDevicePrimaryCtxRelease_v2, (int), if (--context_holders == 0) is_lost = false)
CALL(cuCtxSetCurrent, (void*))
CALL(cuCtxSetLimit, (int, size_t))
CALL(cuCtxGetLimit, (size_t* bytes, int), *bytes = 0)

// A module is any one of its kernels.
CALL(cuModuleLoadData, (const Kernel** module, const char* ptx), {
    std::string shipped = ptx;
    bool matrix_units = true;
    for (size_t at; (at = shipped.find("0; //matrix units")) != shipped.npos; matrix_units = false) shipped[at] = '1';
    for (const Kernel& kernel : kernels()) {
        if (kernel.matrix_units != matrix_units || std::filesystem::file_size(kernel.ptx) != shipped.size()) continue;
        std::string text;
        std::getline(std::ifstream(kernel.ptx), text, '\0');
        if (text == shipped) return *module = &kernel, SUCCESS;
    }
    return NOT_FOUND;
})
CALL(cuModuleUnload, (void*))
CALL(cuModuleGetFunction, (const Kernel** function, const Kernel* module, const char* name), {
    for (const Kernel& kernel : kernels()) {
        bool is_there = !strcmp(kernel.ptx, module->ptx) && kernel.matrix_units == module->matrix_units;
        if (is_there && !strcmp(kernel.name, name)) return *function = &kernel, SUCCESS;
    }
    return NOT_FOUND;
})
// The size of a kernel's static shared memory is not known here.
CALL(cuFuncGetAttribute, (int* bytes, int, void*), *bytes = 0)
CALL(cuFuncSetAttribute, (const Kernel* kernel, int, int bytes), shared_limits[kernel] = bytes)

CALL(cuMemGetInfo_v2, (size_t* free, size_t* total), *free = CARD_BYTES - mapped_bytes, *total = CARD_BYTES)
CALL(cuMemAddressReserve, (char** start, size_t bytes), {
    // The page after it stays unmapped.
    *start = (char*)mmap(nullptr, bytes + 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return valid(bytes % PAGE_BYTES == 0 && *start != MAP_FAILED);
})
CALL(cuMemAddressFree, (char* start, size_t bytes), munmap(start, bytes + 4096))
CALL(cuMemCreate, (size_t* handle, size_t bytes), {
    *handle = bytes;
    return mapped_bytes + bytes > CARD_BYTES ? OUT_OF_MEMORY : valid(bytes % PAGE_BYTES == 0);
})
CALL(cuMemRelease, (size_t))
CALL(cuMemMap, (char* start, size_t bytes, size_t, size_t handle), {
    mapped_bytes += bytes;
    return valid(handle == bytes && mappings.emplace(start, bytes).second);
})
CALL(cuMemSetAccess, (char* start, size_t bytes), remap(start, bytes, PROT_READ | PROT_WRITE), memset(start, 0xff, bytes))
CALL(cuMemUnmap, (char* start, size_t bytes), {
    mapped_bytes -= bytes;
    return valid(mappings[start] == bytes && mappings.erase(start) && remap(start, bytes, PROT_NONE));
})
CALL(cuMemHostAlloc, (void** start, size_t bytes), *start = malloc(bytes))
CALL(cuMemFreeHost, (void* start), free(start))
CALL(cuMemHostGetDevicePointer_v2, (void** address, void* start), *address = start)
CALL(cuMemHostRegister_v2, (char* start, size_t bytes), return valid(registered.emplace(start, bytes).second))
CALL(cuMemHostUnregister, (char* start), return valid(registered.erase(start)))
CALL(cuMemcpyHtoDAsync_v2, (char* to, char* from, size_t bytes, Stream* stream), {
    for (auto [start, length] : registered) {
        bool outside = from + bytes <= start || start + length <= from;
        if (!outside && (from < start || from + bytes > start + length)) return INVALID_VALUE;
    }
    ADMIT(COPY, stream);
    stream->work.push_back([=] { memcpy(to, from, bytes); });
    if (coin() & 256) stream->run_to(stream->end());
})

CALL(cuStreamCreate, (Stream** stream), *stream = &streams.emplace_back())
CALL(cuStreamDestroy_v2, (Stream* stream), stream->run_to(stream->end()))
CALL(cuStreamSynchronize, (Stream* stream), stream->run_to(stream->end()); return health())
CALL(cuStreamQuery, (Stream* stream), {
    if (!stream->work.empty()) return stream->run_to(stream->done + 1), NOT_READY;
    return health();
})
CALL(cuEventCreate, (Event** event), *event = new Event{})
CALL(cuEventDestroy_v2, (Event* event), delete event)
CALL(cuEventRecord, (Event* event, Stream* stream), ADMIT(EVENT, stream); *event = {stream, stream->end()})
CALL(cuEventQuery, (Event* event), {
    Stream* stream = event->stream;
    if (stream && stream->done < event->place) return stream->run_to(coin() & 256 ? event->place : stream->done + 1), NOT_READY;
    return health();
})
CALL(cuStreamWaitEvent, (Stream* stream, Event* event), {
    ADMIT(EVENT, stream);
    if (event->stream) stream->work.push_back([mark = *event] { mark.stream->run_to(mark.place); });
})

CALL(cuLaunchKernel,
     (const Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned,
      unsigned shared_bytes, Stream* stream, void** arguments),
     ADMIT(KERNELS, stream); stream->work.push_back(prepare({kernel, {x, y, z}, {threads}, shared_bytes, arguments})))
CALL(cuGraphCreate, (Graph** graph), *graph = new Graph)
CALL(cuGraphDestroy, (Graph* graph), delete graph)
CALL(cuGraphAddKernelNode_v2, (size_t* node, Graph* graph, const size_t* after, size_t count, const Launch* launch), {
    require(graph->empty() ? count == 0 : count == 1 && *after == graph->size(), "a graph is a chain");
    graph->push_back(prepare(*launch));
    *node = graph->size();
})
CALL(cuGraphInstantiateWithFlags, (Graph** instance, Graph* graph), *instance = new Graph(*graph))
CALL(cuGraphExecDestroy, (Graph* instance), delete instance)
CALL(cuGraphLaunch, (Graph* graph, Stream* stream), {
    ADMIT(KERNELS, stream);
    stream->work.insert(stream->work.end(), graph->begin(), graph->end());
})
