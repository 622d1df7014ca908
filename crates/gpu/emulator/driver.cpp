// A libvulkan.so.1 that runs each shader as Metal would get it. `cargo xtask metal` builds it.
//
// It has only what wgpu needs for kernels and copies. Memory is the host's, a submission has ended
// when its call returns, and nothing but memory is ever freed.

#include <sys/mman.h>
#include <vulkan/vulkan_core.h>
#include <xmmintrin.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "emulator.h"

namespace {

constexpr size_t PAGE_BYTES = 4096, MOST_BYTES = 1ull << 32;

struct Memory {
    uint8_t *start, *mapping;
    size_t mapped_bytes;
};
struct Buffer {
    size_t bytes;
    uint8_t* start;
};
struct Group {
    void* buffers[GROUP_SLOTS];
};
using Module = std::vector<uint32_t>;
struct Pipeline {
    Module module;
    std::string entry_point;
    // It is compiled when it is first used.
    std::once_flag once;
    const Shader* shader;
    Kernel kernel;
};
struct Bound {
    Pipeline* pipeline;
    Launch launch;
    alignas(16) uint8_t immediates[256];
};
struct Commands {
    std::vector<std::function<void()>> list;
    Bound bound;
};
using Semaphore = std::atomic<uint64_t>;

template <class T>
const T* find(const void* chain, VkStructureType type) {
    auto* link = (const VkBaseInStructure*)chain;
    while (link && link->sType != type) link = link->pNext;
    return (const T*)link;
}

VkResult allocate(VkDevice, const VkMemoryAllocateInfo* info, void*, Memory** memory) {
    constexpr auto IMPORT = VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT;
    if (auto* host = find<VkImportMemoryHostPointerInfoEXT>(info, IMPORT)) {
        return *memory = new Memory{(uint8_t*)host->pHostPointer}, VK_SUCCESS;
    }
    if (info->allocationSize > MOST_BYTES) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    // Metal checks no bounds, so an access past the end is made to fault.
    size_t bytes = (info->allocationSize + 15) / 16 * 16, room = (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
    auto* mapping = (uint8_t*)mmap(nullptr, room + PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mprotect(mapping, room, PROT_READ | PROT_WRITE)) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    return *memory = new Memory{mapping + room - bytes, mapping, room + PAGE_BYTES}, VK_SUCCESS;
}

void run(Bound bound) {
    // `arrayLength` would need these.
    static uint32_t sizes[SLOTS];
    static bool is_backwards, is_fast = !strcmp(getenv("METAL_MATH"), "fast");
    bound.launch.buffers[IMMEDIATES_SLOT] = bound.immediates, bound.launch.buffers[SIZES_SLOT] = sizes;
    const Shader& shader = *bound.pipeline->shader;
    unsigned threads = (shader.threads.x * shader.threads.y * shader.threads.z + 31) / 32 * 32;
    // Metal may take subnormal floats for zero.
    constexpr unsigned NO_SUBNORMALS = 0x8040;
    unsigned modes = _mm_getcsr();
    if (is_fast) _mm_setcsr(modes | NO_SUBNORMALS);
    // The order of the groups and of their threads changes, so that a race shows.
    is_backwards = !is_backwards;
    auto [wide, high, deep] = bound.launch.groups;
    for (size_t count = size_t(wide) * high * deep, step = 0; step < count; step++) {
        size_t group = is_backwards ? count - 1 - step : step;
        blockIdx = {unsigned(group % wide), unsigned(group / wide % high), unsigned(group / wide / high)};
        run_block(bound.pipeline->kernel, &bound.launch, threads, shader.shared_bytes, group % 2 != is_backwards);
    }
    _mm_setcsr(modes);
}

void dispatch(Commands* commands, uint32_t wide, uint32_t high, uint32_t deep) {
    Pipeline& it = *commands->bound.pipeline;
    std::call_once(it.once, [&] {
        it.kernel = load(it.module.data(), it.module.size(), it.entry_point.c_str(), &it.shader);
    });
    commands->bound.launch.groups = {wide, high, deep};
    commands->list.push_back([bound = commands->bound] { run(bound); });
}

VkResult submit(VkQueue, uint32_t count, const VkSubmitInfo* infos, VkFence) {
    // There is one set of fibers.
    static std::mutex mutex;
    std::lock_guard lock(mutex);
    for (const VkSubmitInfo* info = infos; info < infos + count; info++) {
        for (uint32_t index = 0; index < info->commandBufferCount; index++) {
            for (auto& command : ((Commands*)info->pCommandBuffers[index])->list) command();
        }
        auto* values = find<VkTimelineSemaphoreSubmitInfo>(info, VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO);
        for (uint32_t index = 0; values && index < values->signalSemaphoreValueCount; index++) {
            *(Semaphore*)info->pSignalSemaphores[index] = values->pSignalSemaphoreValues[index];
        }
    }
    return VK_SUCCESS;
}

VkResult succeed() {
    return VK_SUCCESS;
}

// For an object that has no state here. It is large enough to be a `Semaphore`.
VkResult create(void*, void*, void*, Semaphore** object) {
    return *object = new Semaphore{}, VK_SUCCESS;
}

const std::map<std::string, void*> functions = {
    {"vkCreateInstance", (void*)+[](void*, void*, Semaphore** instance) { return create({}, {}, {}, instance); }},
    {"vkGetDeviceQueue", (void*)create},
    {"vkAllocateMemory", (void*)allocate},
    {"vkFreeMemory", (void*)+[](VkDevice, Memory* memory) {
         if (memory && memory->mapping) munmap(memory->mapping, memory->mapped_bytes);
     }},
    {"vkMapMemory", (void*)+[](VkDevice, Memory* memory, size_t offset, size_t, uint32_t, void** start) {
         return *start = memory->start + offset, VK_SUCCESS;
     }},
    {"vkGetMemoryHostPointerPropertiesEXT", (void*)+[](VkDevice, int, void*, VkMemoryHostPointerPropertiesEXT* host) {
         return host->memoryTypeBits = 1, VK_SUCCESS;
     }},
    {"vkCreateBuffer", (void*)+[](VkDevice, const VkBufferCreateInfo* info, void*, Buffer** buffer) {
         return *buffer = new Buffer{info->size}, VK_SUCCESS;
     }},
    {"vkGetBufferMemoryRequirements", (void*)+[](VkDevice, Buffer* buffer, VkMemoryRequirements* needs) {
         *needs = {buffer->bytes, 256, 1};
     }},
    {"vkBindBufferMemory", (void*)+[](VkDevice, Buffer* buffer, Memory* memory, size_t offset) {
         return buffer->start = memory->start + offset, VK_SUCCESS;
     }},
    {"vkAllocateDescriptorSets", (void*)+[](VkDevice, const VkDescriptorSetAllocateInfo* info, Group** groups) {
         for (uint32_t index = 0; index < info->descriptorSetCount; index++) groups[index] = new Group{};
         return VK_SUCCESS;
     }},
    {"vkUpdateDescriptorSets", (void*)+[](VkDevice, uint32_t count, const VkWriteDescriptorSet* writes) {
         for (auto* write = writes; write < writes + count; write++) {
             require(write->dstBinding < GROUP_SLOTS, "a bind group has at most eight buffers");
             auto [buffer, offset, bytes] = *write->pBufferInfo;
             ((Group*)write->dstSet)->buffers[write->dstBinding] = ((Buffer*)buffer)->start + offset;
         }
     }},
    {"vkCreateShaderModule", (void*)+[](VkDevice, const VkShaderModuleCreateInfo* info, void*, Module** module) {
         return *module = new Module(info->pCode, info->pCode + info->codeSize / 4), VK_SUCCESS;
     }},
    {"vkCreateComputePipelines",
     (void*)+[](VkDevice, void*, uint32_t, const VkComputePipelineCreateInfo* info, void*, Pipeline** pipeline) {
         return *pipeline = new Pipeline{std::move(*(Module*)info->stage.module), info->stage.pName}, VK_SUCCESS;
     }},
    {"vkAllocateCommandBuffers", (void*)+[](VkDevice, const VkCommandBufferAllocateInfo* info, Commands** all) {
         for (uint32_t index = 0; index < info->commandBufferCount; index++) all[index] = new Commands{};
         return VK_SUCCESS;
     }},
    {"vkBeginCommandBuffer", (void*)+[](Commands* commands) { return *commands = {}, VK_SUCCESS; }},
    {"vkCmdBindPipeline", (void*)+[](Commands* commands, int, Pipeline* pipeline) { commands->bound.pipeline = pipeline; }},
    {"vkCmdBindDescriptorSets", (void*)+[](Commands* commands, int, void*, uint32_t first, uint32_t count, Group** groups) {
         for (uint32_t index = 0; index < count; index++) {
             memcpy(commands->bound.launch.buffers + (first + index) * GROUP_SLOTS, groups[index], sizeof(Group));
         }
     }},
    {"vkCmdPushConstants", (void*)+[](Commands* commands, void*, int, uint32_t offset, uint32_t bytes, void* values) {
         require(offset + bytes <= sizeof Bound::immediates, "arguments take at most 256 bytes");
         memcpy(commands->bound.immediates + offset, values, bytes);
     }},
    {"vkCmdDispatch", (void*)dispatch},
    {"vkCmdCopyBuffer", (void*)+[](Commands* commands, Buffer* from, Buffer* to, uint32_t count, VkBufferCopy* copies) {
         for (auto copy : std::vector(copies, copies + count)) {
             commands->list.push_back([=] { memcpy(to->start + copy.dstOffset, from->start + copy.srcOffset, copy.size); });
         }
     }},
    {"vkCmdFillBuffer", (void*)+[](Commands* commands, Buffer* to, size_t offset, size_t bytes, uint32_t word) {
         commands->list.push_back([=] { std::fill_n((uint32_t*)(to->start + offset), bytes / 4, word); });
     }},
    {"vkQueueSubmit", (void*)submit},
    {"vkGetSemaphoreCounterValue", (void*)+[](VkDevice, Semaphore* semaphore, uint64_t* value) {
         return *value = *semaphore, VK_SUCCESS;
     }},
};

// How the names start of the functions that have nothing to do here.
const char* const IDLE[] = {"vkDestroy", "vkFree", "vkReset", "vkUnmap", "vkFlush", "vkInvalidate", "vkEndCommandBuffer",
    "vkCmdPipelineBarrier", "vkWaitSemaphores", "vkQueueWaitIdle", "vkDeviceWaitIdle", "vkGetPhysicalDeviceFormatProperties"};

}  // namespace

// wgpu panics with the name of a function that it calls and that is not here.
extern "C" PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance, const char* letters) {
    std::string name = letters;
    void* function = functions.contains(name) ? functions.at(name) : find_adapter_function(letters);
    if (name == "vkGetDeviceProcAddr") function = (void*)vkGetInstanceProcAddr;
    if (!function && name.starts_with("vkCreate")) function = (void*)create;
    for (const char* start : IDLE) {
        if (!function && name.starts_with(start)) function = (void*)succeed;
    }
    return (PFN_vkVoidFunction)function;
}
