// A stand-in for the CUDA runtime and driver of a host with two GPUs, to be preloaded. It runs no
// work. As in CUDA, nearly every call opens a context on the current device, and each of those is
// printed.

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr int kNotReady = 600, kIllegalAddress = 700;

thread_local int current = 0;
std::atomic_bool has_context[2];
// The next queries of events find them pending.
std::atomic_int pending;

int use() {
  if (!has_context[current].exchange(true)) std::fprintf(stderr, "context on GPU %d\n", current);
  return current == 1 && std::getenv("FAULT_ON_GPU_1") ? kIllegalAddress : 0;
}

int make(void** out, size_t bytes = 1) {
  *out = std::aligned_alloc(512, bytes + 511 & ~511);
  return use();
}

}  // namespace

extern "C" {

int cudaDriverGetVersion(int* version) { return *version = 13000, 0; }
int cudaGetDeviceCount(int* count) { return *count = 2, 0; }
int cudaGetLastError() { return 0; }
int cudaGetDevice(int* device) { return *device = current, 0; }
int cudaSetDevice(int device) { return current = device, use(), 0; }
int cudaGetDeviceProperties(char* properties, int) {
  return std::strcpy(properties, "stand-in"), 0;
}
int cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return *lowest = *highest = 0, use();
}
int cudaThreadExchangeStreamCaptureMode(int*) { return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned*, int* is_active) {
  return *is_active = has_context[device], 0;
}

int cudaEventCreateWithFlags(void** event, unsigned) { return make(event); }
int cudaStreamCreateWithPriority(void** stream, unsigned, int) { return make(stream); }
int cudaHostAlloc(void** memory, size_t bytes, unsigned) { return make(memory, bytes); }
int cudaEventRecord(void*, void*) { return pending = 3, use(); }
int cudaEventQuery(void*) { return use() ?: pending-- > 0 ? kNotReady : 0; }
int cudaEventSynchronize(void*) { return pending = 0, use(); }
int cudaEventElapsedTime(float* milliseconds, void*, void*) { return *milliseconds = 1, use(); }
int cudaEventDestroy(void*) { return use(); }
int cudaStreamQuery(void*) { return use(); }
int cudaStreamSynchronize(void*) { return use(); }
int cudaStreamWaitEvent(void*, void*, unsigned) { return use(); }
int cudaDeviceSynchronize() { return use(); }
int cudaFreeHost(void*) { return use(); }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = 1 << 30, use(); }

}  // extern "C"
