// Page-locked host memory. libtorch's own allocator for it doubles sizes and never shrinks.

#include "runtime.hpp"

flodl_error* flodl_cuda_pinned_new(size_t size, void** out) {
  return flodl::on_any_device(
      [&] { flodl::check(cudaHostAlloc(out, size, cudaHostAllocPortable)); });
}

void flodl_cuda_pinned_free(void* memory) {
  flodl::ignore(flodl::on_any_device([&] { flodl::check(cudaFreeHost(memory)); }));
}

flodl_error* flodl_cuda_is_pinned(const void* memory, bool* out) {
  return flodl::on_any_device([&] {
    cudaPointerAttributes attributes{};
    flodl::check(cudaPointerGetAttributes(&attributes, memory));
    *out = attributes.type == cudaMemoryTypeHost;
  });
}
