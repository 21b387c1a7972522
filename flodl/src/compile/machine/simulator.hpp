// Stands in for `device.cuh`, so that generated kernels run on the host.
//
// Each thread of a block is a fiber, which runs until it must wait for others. Every access is
// checked for its bounds, its alignment and races between threads, and shared memory starts out as
// NaN.

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __grid_constant__

struct Place {
  unsigned x, y;
};
extern Place threadIdx, blockIdx, gridDim;

// Of four axes. One with fewer has the last.
struct TensorMap {
  const void* start;
  size_t box_rows, sizes[4], strides[4];
};

enum class Use { kRead, kWrite, kScatter };

void touch(const void* address, size_t size, size_t alignment, Use use);
// A thread that waits for anything else yields, and is woken again while any thread makes progress.
void yield();
void note_progress();
void wait_for_warp();
void barrier();
inline void wait_for_previous_kernel() {}
void fail(const char* fault);
extern unsigned char* shared_bytes;
extern uint64_t exchanged[1024];

template <typename To, typename From>
To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

inline float float_of_bits(unsigned bits) { return bits_as<float>(bits); }
inline unsigned bits_of_float(float value) { return bits_as<unsigned>(value); }
inline double double_of_bits(unsigned long bits) { return bits_as<double>(bits); }

inline unsigned upper_bits_of(float value) {
  const unsigned bits = bits_as<unsigned>(value);
  return value != value ? 0x7fff0000u : (bits + 0x7fffu + (bits >> 16 & 1)) & 0xffff0000u;
}

inline unsigned short half_bits_of(float value) { return bits_as<unsigned short>(_Float16(value)); }
inline float float_of_half_bits(unsigned short bits) { return bits_as<_Float16>(bits); }

inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline double rsqrt(double value) { return 1 / sqrt(value); }
inline float quick_exp(float value) { return expf(value); }
inline float quick_reciprocal(float value) { return 1 / value; }

template <typename T>
T load(const T* address) {
  T value;
  touch(address, sizeof(T), alignof(T), Use::kRead);
  memcpy(&value, address, sizeof(T));
  return value;
}

template <typename T>
void store(T* address, const T& value) {
  touch(address, sizeof(T), alignof(T), Use::kWrite);
  memcpy(address, &value, sizeof(T));
}

template <bool Adds, typename T>
void scatter(T* address, const T& value) {
  touch(address, sizeof(T), alignof(T), Use::kScatter);
  if constexpr (Adds) {
    *address += value;
  } else {
    memcpy(address, &value, sizeof(T));
  }
}

inline void add_four(float* address, const float (&values)[4]) {
  touch(address, sizeof values, sizeof values, Use::kScatter);
  for (int at = 0; at < 4; ++at) address[at] += values[at];
}

template <typename T>
T* shared_memory() {
  return reinterpret_cast<T*>(shared_bytes);
}

template <typename T>
T exchange(T value, int bits) {
  memcpy(&exchanged[threadIdx.x], &value, sizeof(T));
  wait_for_warp();
  memcpy(&value, &exchanged[threadIdx.x ^ bits], sizeof(T));
  wait_for_warp();
  return value;
}

template <typename T>
T checked(T value, bool holds) {
  if (!holds) fail("an assertion failed");
  return value;
}

// Loads the ends of what a GPU would fetch, and so checks their bounds and their alignment.
inline void prefetch(const void* start, unsigned long block, unsigned each, unsigned end) {
  struct alignas(16) Piece {
    char bytes[16];
  };
  const auto at = [&](unsigned long offset) {
    return reinterpret_cast<const Piece*>(static_cast<const char*>(start) + offset);
  };
  if (block * each >= end) return;
  load(at(block * each));
  load(at((block + 1) * each < end ? (block + 1) * each : end) - 1);
}
