// What `#include <flodl.cuh>` gives a kernel. The host's standard library is not there.

#pragma once

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
// This is set beside those of CUDA's headers that define these two themselves.
#ifdef FLODL_LONG_LONG
using int64_t = long long;
using uint64_t = unsigned long long;
#else
using int64_t = long;
using uint64_t = unsigned long;
#endif

namespace flodl {

// `for (int64_t i : flodl::indices(n))` gives each `i` below `n` to one thread of a grid along x,
// however many blocks that has.
class indices {
 public:
  __device__ explicit indices(int64_t count) : count_(count) {}

  struct Cursor {
    int64_t index;
    __device__ int64_t operator*() const { return index; }
    __device__ void operator++() { index += int64_t{gridDim.x} * blockDim.x; }
    __device__ bool operator!=(Cursor end) const { return index < end.index; }
  };

  __device__ Cursor begin() const { return {int64_t{blockIdx.x} * blockDim.x + threadIdx.x}; }
  __device__ Cursor end() const { return {count_}; }

 private:
  int64_t count_;
};

// The memory that `Grid::shared_bytes` asks for, aligned as a tensor map's copies need it.
template <typename T>
__device__ T* shared_memory() {
  extern __shared__ __align__(128) unsigned char flodl_shared[];
  return reinterpret_cast<T*>(flodl_shared);
}

// What `cuda::TensorMap` is passed as. It is laid out as a `CUtensorMap`.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

}  // namespace flodl
