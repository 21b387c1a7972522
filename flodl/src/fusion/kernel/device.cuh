// What generated kernels need of a GPU. The tests have a stand-in for this file, which runs them on
// the host. CUDA's own headers for 16-bit numbers would take longer to compile than any kernel
// does.

__device__ __forceinline__ float float_of_bits(unsigned bits) { return __uint_as_float(bits); }

__device__ __forceinline__ unsigned bits_of_float(float value) { return __float_as_uint(value); }

__device__ __forceinline__ double double_of_bits(unsigned long bits) {
  return __longlong_as_double(bits);
}

// The bits of the nearest `bf16`, in the upper half of the result.
__device__ __forceinline__ unsigned upper_bits_of(float value) {
#if __CUDA_ARCH__ >= 800
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(bits) : "f"(value));
  return bits;
#else
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff0000u : (bits + 0x7fffu + (bits >> 16 & 1)) & 0xffff0000u;
#endif
}

__device__ __forceinline__ unsigned short half_bits_of(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ __forceinline__ float float_of_half_bits(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Results too small to be normal are zero, which saves `__expf`'s two instructions for them.
__device__ __forceinline__ float quick_exp(float value) {
  value *= 1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float quick_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

#if __CUDA_ARCH__ >= 800
// Overloads the `maximum` of numbers.cuh with a single instruction.
__device__ __forceinline__ float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// Every access to a tensor goes through the next four.
template <typename T>
__device__ __forceinline__ T load(const T* address) {
  return *address;
}

template <typename T>
__device__ __forceinline__ void store(T* address, const T& value) {
  *address = value;
}

// Other threads may scatter to the same element.
template <bool Adds, typename T>
__device__ __forceinline__ void scatter(T* address, const T& value) {
  if constexpr (Adds) {
    atomicAdd(address, value);
  } else {
    *address = value;
  }
}

// The address is a multiple of 16.
__device__ __forceinline__ void add_four(float* address, const float (&values)[4]) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(values[0]),
               "f"(values[1]), "f"(values[2]), "f"(values[3]));
#else
  for (int at = 0; at < 4; ++at) atomicAdd(address + at, values[at]);
#endif
}

template <typename T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(1024) unsigned char memory[];
  return reinterpret_cast<T*>(memory);
}

// For the threads that run loops. In a product's kernel, those are the first 256.
__device__ __forceinline__ void barrier() {
#ifdef IS_PRODUCT
  asm volatile("bar.sync 1, 256;" ::: "memory");
#else
  __syncthreads();
#endif
}

// Has the cache fetch a block's `each` bytes of the first `end`. All are multiples of 16.
__device__ __forceinline__ void prefetch(const void* start, unsigned long block, unsigned each,
                                         unsigned end) {
#if __CUDA_ARCH__ >= 900
  const unsigned long first = block * each;
  if (threadIdx.x != 0 || first >= end) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                   __cvta_generic_to_global(static_cast<const char*>(start) + first)),
               "r"(min(each, unsigned(end - first))));
#endif
}

// Lets the next kernel be launched, and waits until the previous one's results can be read.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The value of the warp's thread whose number differs from ours in these bits.
template <typename T>
__device__ __forceinline__ T exchange(T value, int bits) {
  return __shfl_xor_sync(0xffffffffu, value, bits);
}

template <typename T>
__device__ __forceinline__ T checked(T value, bool index_is_in_range) {
  assert(index_is_in_range);
  return value;
}
