// Events and memory that another process can open.

#include <cstring>

#include "driver.hpp"

flodl_error* flodl_cuda_ipc_event_new(int32_t device, void* handle, flodl_event** out) {
  return flodl::on_device(device, [&] {
    cudaEvent_t event = nullptr;
    flodl::check(cudaEventCreateWithFlags(&event, cudaEventInterprocess | cudaEventDisableTiming));
    cudaIpcEventHandle_t found;
    const cudaError_t status = cudaIpcGetEventHandle(&found, event);
    if (status != cudaSuccess) cudaEventDestroy(event);
    flodl::check(status);
    std::memcpy(handle, &found, sizeof found);
    *out = reinterpret_cast<flodl_event*>(event);
  });
}

flodl_error* flodl_cuda_ipc_event_open(int32_t device, const void* handle, flodl_event** out) {
  return flodl::on_device(device, [&] {
    cudaIpcEventHandle_t given;
    std::memcpy(&given, handle, sizeof given);
    cudaEvent_t event = nullptr;
    flodl::check(cudaIpcOpenEventHandle(&event, given));
    *out = reinterpret_cast<flodl_event*>(event);
  });
}

flodl_error* flodl_cuda_ipc_memory_new(int32_t device, size_t bytes, void* handle,
                                       size_t* address) {
  return flodl::on_device(device, [&] {
    void* memory = nullptr;
    flodl::check(cudaMalloc(&memory, bytes));
    cudaIpcMemHandle_t found;
    const cudaError_t status = cudaIpcGetMemHandle(&found, memory);
    if (status != cudaSuccess) cudaFree(memory);
    flodl::check(status);
    std::memcpy(handle, &found, sizeof found);
    *address = reinterpret_cast<size_t>(memory);
  });
}

flodl_error* flodl_cuda_ipc_memory_open(int32_t device, const void* handle, size_t* address,
                                        size_t* bytes) {
  return flodl::in_context(device, [&] {
    cudaIpcMemHandle_t given;
    std::memcpy(&given, handle, sizeof given);
    void* memory = nullptr;
    flodl::check(cudaIpcOpenMemHandle(&memory, given, cudaIpcMemLazyEnablePeerAccess));
    *address = reinterpret_cast<size_t>(memory);
    CUdeviceptr start = 0;
    DRIVER(cuMemGetAddressRange, &start, bytes, *address);
    *bytes -= *address - start;
  });
}

void flodl_cuda_ipc_memory_free(int32_t device, size_t address, bool was_opened) {
  void* memory = reinterpret_cast<void*>(address);
  flodl::ignore(flodl::on_device(device, [&] {
    flodl::check(was_opened ? cudaIpcCloseMemHandle(memory) : cudaFree(memory));
  }));
}
