// bcryptprimitives.dll, from which Rust takes random numbers. Wine 8.0 does not have it.

#pragma comment(lib, "advapi32")

// RtlGenRandom.
__declspec(dllimport) unsigned char SystemFunction036(void* bytes, unsigned count);

__declspec(dllexport) int ProcessPrng(void* bytes, unsigned long long count) {
    return count <= ~0u && SystemFunction036(bytes, count);
}
