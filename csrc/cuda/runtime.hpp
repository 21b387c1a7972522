// What every call into the CUDA runtime needs.

#pragma once

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>

#include "../barrier.hpp"

namespace flodl {

// A failed call also leaves its code in a per-thread slot, where libtorch would find it and blame
// its next kernel.
inline void clear_last_error() { static_cast<void>(cudaGetLastError()); }

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  clear_last_error();
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, status,
                              std::string("CUDA error: ") + cudaGetErrorString(status));
}

// For queries, to which "not ready" is an answer.
inline bool is_ready(cudaError_t status) {
  if (status == cudaErrorNotReady) {
    clear_last_error();
    return false;
  }
  check(status);
  return true;
}

inline cudaEvent_t native(flodl_event* event) { return reinterpret_cast<cudaEvent_t>(event); }
inline cudaStream_t native(flodl_stream* stream) { return reinterpret_cast<cudaStream_t>(stream); }

inline c10::DeviceIndex index_of(int32_t device) { return static_cast<c10::DeviceIndex>(device); }

inline c10::cuda::CUDAStream torch_stream(int32_t device, flodl_stream* stream) {
  return stream ? c10::cuda::getStreamFromExternal(native(stream), index_of(device))
                : c10::cuda::getDefaultCUDAStream(index_of(device));
}

// Nearly every call of the runtime opens a context on the current device, whichever device its
// arguments belong to. That takes hundreds of megabytes there.
template <typename Body>
flodl_error* on_device(int32_t device, Body&& body) noexcept {
  return guarded([&] {
    static const bool is_the_only_one = c10::cuda::device_count() == 1;
    if (is_the_only_one) return body();
    const c10::cuda::CUDAGuard current(index_of(device));
    body();
  });
}

// For calls that concern no device in particular, and still need a context.
template <typename Body>
flodl_error* on_any_device(Body&& body) noexcept {
  return guarded([&] {
    c10::cuda::OptionalCUDAGuard current;
    if (const auto device = c10::cuda::getDeviceIndexWithPrimaryContext())
      current.set_index(*device);
    body();
  });
}

// For a call that frees something. It fails after a device fault and during exit, when there is
// nothing left to free.
inline void ignore(flodl_error* error) {
  if (error) std::free(error->message);
  delete error;
}

}  // namespace flodl
