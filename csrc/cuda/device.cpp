#include <ATen/Context.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <array>
#include <bit>
#include <cstdio>

#include "runtime.hpp"

namespace flodl {
namespace {

std::string version_text(int version) { return c10::str(version / 1000, ".", version % 1000 / 10); }

}  // namespace
}  // namespace flodl

flodl_error* flodl_cuda_versions(int32_t* runtime, int32_t* driver) {
  *runtime = CUDART_VERSION;
  return flodl::guarded([&] { flodl::check(cudaDriverGetVersion(driver)); });
}

flodl_error* flodl_cuda_init(int32_t* device_count) {
  return flodl::guarded([&] {
    int driver = 0;
    flodl::check(cudaDriverGetVersion(&driver));
    TORCH_CHECK(driver != 0, "no NVIDIA driver is installed");
    const cudaError_t status = cudaGetDeviceCount(device_count);
    flodl::clear_last_error();
    TORCH_CHECK(status != cudaErrorInsufficientDriver, "the NVIDIA driver supports CUDA ",
                flodl::version_text(driver), " and libtorch needs ",
                flodl::version_text(CUDART_VERSION), "; update the driver");
    TORCH_CHECK(status != cudaErrorNoDevice,
                "the NVIDIA driver finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES");
    flodl::check(status);
    at::globalContext().lazyInitDevice(c10::kCUDA);
  });
}

flodl_error* flodl_cuda_current_device(int32_t* out) {
  return flodl::guarded([&] { *out = c10::cuda::current_device(); });
}

flodl_error* flodl_cuda_set_device(int32_t device) {
  return flodl::guarded([&] { c10::cuda::set_device(flodl::index_of(device)); });
}

flodl_error* flodl_cuda_restore_device(int32_t device) {
  return flodl::guarded([&] { flodl::check(c10::cuda::MaybeSetDevice(flodl::index_of(device))); });
}

flodl_error* flodl_cuda_synchronize(int32_t device) {
  return flodl::guarded([&] {
    const c10::cuda::CUDAGuard on_device(flodl::index_of(device));
    flodl::check(cudaDeviceSynchronize());
  });
}

flodl_error* flodl_cuda_properties(int32_t device, flodl_properties* out, char* name,
                                   size_t capacity) {
  return flodl::guarded([&] {
    cudaDeviceProp found{};
    flodl::check(cudaGetDeviceProperties(&found, device));
    const auto uuid = std::bit_cast<std::array<uint64_t, 2>>(found.uuid);
    *out = {.major = found.major,
            .minor = found.minor,
            .multiprocessors = found.multiProcessorCount,
            .threads_per_block = found.maxThreadsPerBlock,
            .threads_per_multiprocessor = found.maxThreadsPerMultiProcessor,
            .total_memory = found.totalGlobalMem,
            .l2_cache = static_cast<size_t>(found.l2CacheSize),
            .shared_memory_per_block = found.sharedMemPerBlockOptin,
            .uuid_start = uuid[0],
            .uuid_end = uuid[1]};
    std::snprintf(name, capacity, "%s", found.name);
  });
}

flodl_error* flodl_cuda_lasting_error(void) {
  return flodl::guarded([] {
    for (c10::DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
      if (!c10::cuda::hasPrimaryContext(device)) continue;
      const c10::cuda::CUDAGuard on_device(device);
      // Any call that reaches the driver shows it. This stream is never used, so never in a
      // capture.
      const c10::cuda::CUDAStreamCaptureModeGuard allowed(cudaStreamCaptureModeRelaxed);
      flodl::is_ready(cudaStreamQuery(cudaStreamPerThread));
    }
  });
}
