// The emulator's answers to questions about itself: what wgpu finds on Apple silicon, in Vulkan's words.

#include <vulkan/vulkan_core.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "emulator.h"

namespace {

// Vulkan's lists are asked for twice: for their length, and then for their items.
template <class T>
VkResult list(uint32_t* count, T* items, std::vector<T> all) {
    *count = all.size();
    if (items) std::copy(all.begin(), all.end(), items);
    return VK_SUCCESS;
}

// Overwrites the structure in a chain that has the type of `answer`, if there is one.
template <class T>
void tell(void* chain, T answer) {
    for (auto* link = (VkBaseOutStructure*)chain; link; link = link->pNext) {
        if (link->sType == answer.sType) answer.pNext = link->pNext, *(T*)link = answer;
    }
}

void properties(VkPhysicalDevice, VkPhysicalDeviceProperties* all) {
    *all = {.apiVersion = VK_API_VERSION_1_3, .deviceType = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU};
    strcpy(all->deviceName, "Emulated Metal");
    VkPhysicalDeviceLimits& limits = all->limits;
    // Most are about drawing, and only have to be large enough.
    std::fill_n((uint32_t*)&limits, sizeof limits / 4, 1024);
    limits.maxBoundDescriptorSets = IMMEDIATES_SLOT / GROUP_SLOTS;
    limits.maxStorageBufferRange = ~0u;
    limits.maxComputeSharedMemorySize = 32 << 10;
    std::fill_n(limits.maxComputeWorkGroupCount, 3, 65535);
    limits.minStorageBufferOffsetAlignment = 32, limits.minUniformBufferOffsetAlignment = 256;
    limits.bufferImageGranularity = limits.nonCoherentAtomSize = 1;
    limits.optimalBufferCopyOffsetAlignment = limits.optimalBufferCopyRowPitchAlignment = 4;
}

#define TYPE(name) VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##name

void more_properties(VkPhysicalDevice device, VkPhysicalDeviceProperties2* all) {
    properties(device, &all->properties);
    tell(all, VkPhysicalDeviceDriverProperties{.sType = TYPE(DRIVER_PROPERTIES), .conformanceVersion = {1}});
    tell(all, VkPhysicalDeviceMaintenance3Properties{TYPE(MAINTENANCE_3_PROPERTIES), {}, 1024, 1ull << 32});
    tell(all, VkPhysicalDeviceMaintenance4Properties{TYPE(MAINTENANCE_4_PROPERTIES), {}, 1ull << 32});
    tell(all, VkPhysicalDeviceSubgroupProperties{TYPE(SUBGROUP_PROPERTIES), {}, 32, VK_SHADER_STAGE_ALL, 0xff});
    tell(all, VkPhysicalDeviceSubgroupSizeControlProperties{TYPE(SUBGROUP_SIZE_CONTROL_PROPERTIES), {}, 32, 32});
    tell(all, VkPhysicalDeviceExternalMemoryHostPropertiesEXT{TYPE(EXTERNAL_MEMORY_HOST_PROPERTIES_EXT), {}, 4096});
}

// VK_KHR_cooperative_matrix, which is newer than Debian's headers.
struct MatrixFeatures {
    VkStructureType sType = VkStructureType(1000506000);
    void* pNext;
    VkBool32 matrices = true, robust_access;
};
enum Component { HALF, FLOAT };
struct Matrices {
    VkStructureType sType = VkStructureType(1000506001);
    void* pNext;
    uint32_t m = 8, n = 8, k = 8;
    Component a, b = a, c, result = c;
    uint32_t saturates, subgroup_scope = 3;
};

void features(VkPhysicalDevice, VkPhysicalDeviceFeatures* all) {
    *all = {.shaderInt16 = true};
}

void more_features(VkPhysicalDevice device, VkPhysicalDeviceFeatures2* all) {
    features(device, &all->features);
    tell(all, VkPhysicalDeviceTimelineSemaphoreFeatures{TYPE(TIMELINE_SEMAPHORE_FEATURES), {}, true});
    tell(all, VkPhysicalDeviceShaderFloat16Int8Features{TYPE(SHADER_FLOAT16_INT8_FEATURES), {}, true});
    tell(all, VkPhysicalDevice16BitStorageFeatures{TYPE(16BIT_STORAGE_FEATURES), {}, true, true});
    tell(all, VkPhysicalDeviceVulkanMemoryModelFeatures{TYPE(VULKAN_MEMORY_MODEL_FEATURES), {}, true, true});
    tell(all, MatrixFeatures{});
}

void memory(VkPhysicalDevice, VkPhysicalDeviceMemoryProperties* all) {
    // One kind: the device's own, and visible, coherent and cached for the host.
    *all = {1, {{0xf, 0}}, 1, {{16ull << 30, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}}};
}

}  // namespace

void* find_adapter_function(const char* name) {
    static const std::map<std::string, void*> functions = {
        {"vkEnumerateInstanceVersion", (void*)+[](uint32_t* version) { return *version = VK_API_VERSION_1_3, VK_SUCCESS; }},
        {"vkEnumerateInstanceLayerProperties", (void*)+[](uint32_t* count) { return *count = 0, VK_SUCCESS; }},
        {"vkEnumerateInstanceExtensionProperties", (void*)+[](char*, uint32_t* count, VkExtensionProperties* items) {
             return list(count, items, {{"VK_KHR_get_physical_device_properties2"}});
         }},
        {"vkEnumeratePhysicalDevices", (void*)+[](VkInstance, uint32_t* count, VkPhysicalDevice* items) {
             return list(count, items, {VkPhysicalDevice(1)});
         }},
        {"vkEnumerateDeviceExtensionProperties", (void*)+[](void*, char*, uint32_t* count, VkExtensionProperties* items) {
             return list(count, items, {{"VK_EXT_external_memory_host"}, {"VK_KHR_cooperative_matrix"},
                                        {"VK_KHR_16bit_storage"}, {"VK_KHR_timeline_semaphore"}});
         }},
        {"vkGetPhysicalDeviceQueueFamilyProperties", (void*)+[](void*, uint32_t* count, VkQueueFamilyProperties* items) {
             list(count, items, {{VK_QUEUE_GRAPHICS_BIT | VK_QUEUE_COMPUTE_BIT | VK_QUEUE_TRANSFER_BIT, 1}});
         }},
        {"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", (void*)+[](void*, uint32_t* count, Matrices* items) {
             return list(count, items, {{.a = FLOAT, .c = FLOAT}, {.a = HALF, .c = HALF}, {.a = HALF, .c = FLOAT}});
         }},
        {"vkGetPhysicalDeviceProperties", (void*)properties},
        {"vkGetPhysicalDeviceProperties2", (void*)more_properties},
        {"vkGetPhysicalDeviceProperties2KHR", (void*)more_properties},
        {"vkGetPhysicalDeviceFeatures", (void*)features},
        {"vkGetPhysicalDeviceFeatures2", (void*)more_features},
        {"vkGetPhysicalDeviceFeatures2KHR", (void*)more_features},
        {"vkGetPhysicalDeviceMemoryProperties", (void*)memory},
    };
    auto found = functions.find(name);
    return found == functions.end() ? nullptr : found->second;
}
