#include <c10/cuda/CUDACachingAllocator.h>

#include "runtime.hpp"

flodl_error* flodl_cuda_memory(int32_t device, flodl_memory* out) {
  return flodl::guarded([&] {
    const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(flodl::index_of(device));
    const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    out->allocated = stats.allocated_bytes[all].current;
    out->peak_allocated = stats.allocated_bytes[all].peak;
    out->reserved = stats.reserved_bytes[all].current;
    out->peak_reserved = stats.reserved_bytes[all].peak;
    const c10::cuda::CUDAGuard on_device(flodl::index_of(device));
    flodl::check(cudaMemGetInfo(&out->free, &out->total));
  });
}

flodl_error* flodl_cuda_reset_peak_memory(int32_t device) {
  return flodl::guarded(
      [&] { c10::cuda::CUDACachingAllocator::resetPeakStats(flodl::index_of(device)); });
}

flodl_error* flodl_cuda_empty_cache(void) {
  return flodl::guarded([] { c10::cuda::CUDACachingAllocator::emptyCache(); });
}

flodl_error* flodl_cuda_device_of(size_t address, int32_t* out) {
  return flodl::on_any_device([&] {
    cudaPointerAttributes found{};
    flodl::check(cudaPointerGetAttributes(&found, reinterpret_cast<const void*>(address)));
    const bool is_on_gpu =
        found.type == cudaMemoryTypeDevice || found.type == cudaMemoryTypeManaged;
    *out = is_on_gpu ? found.device : int32_t{FLODL_CPU};
  });
}

flodl_error* flodl_cuda_watch_blocks(size_t least_bytes, flodl_block_watcher watcher) {
  return flodl::guarded([&] {
    c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([=](const auto& entry) {
      if (entry.size_ < least_bytes) return;
      if (entry.action_ == entry.ALLOC) watcher(entry.device_, entry.addr_, entry.size_);
      if (entry.action_ == entry.FREE_REQUESTED) watcher(entry.device_, entry.addr_, 0);
    });
  });
}
