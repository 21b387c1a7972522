// SwiGLU for elements of type `T`, computed in `Wide`.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <flodl.cuh>

// Loads of 16 bytes are what it takes to reach the memory's full speed.
template <typename T>
struct alignas(16) Pack {
  static constexpr int kSize = 16 / sizeof(T);
  T items[kSize];

  __device__ static bool is_whole(const T* first, int64_t left) {
    return left >= kSize && reinterpret_cast<uint64_t>(first) % 16 == 0;
  }

  __device__ static Pack load(const T* first, int64_t left) {
    if (is_whole(first, left)) return *reinterpret_cast<const Pack*>(first);
    Pack pack;
    for (int i = 0; i < kSize; ++i) pack.items[i] = first[i < left ? i : 0];
    return pack;
  }

  __device__ void store(T* first, int64_t left) const {
    if (is_whole(first, left)) {
      *reinterpret_cast<Pack*>(first) = *this;
      return;
    }
    for (int i = 0; i < kSize; ++i) {
      if (i < left) first[i] = items[i];
    }
  }
};

template <typename T, typename Wide>
__global__ void swiglu(const T* gate, const T* up, T* output, int64_t count) {
  using P = Pack<T>;
  for (int64_t pack : flodl::indices((count + P::kSize - 1) / P::kSize)) {
    const int64_t at = pack * P::kSize, left = count - at;
    P gates = P::load(gate + at, left), ups = P::load(up + at, left);
    for (int i = 0; i < P::kSize; ++i) {
      const Wide g = gates.items[i], u = ups.items[i];
      gates.items[i] = g / (1 + exp(-g)) * u;
    }
    gates.store(output + at, left);
  }
}

template <typename T, typename Wide>
__global__ void swiglu_backward(const T* grad, const T* gate, const T* up, T* of_gate, T* of_up,
                                int64_t count) {
  using P = Pack<T>;
  for (int64_t pack : flodl::indices((count + P::kSize - 1) / P::kSize)) {
    const int64_t at = pack * P::kSize, left = count - at;
    P grads = P::load(grad + at, left), gates = P::load(gate + at, left);
    P ups = P::load(up + at, left);
    for (int i = 0; i < P::kSize; ++i) {
      const Wide d = grads.items[i], g = gates.items[i], u = ups.items[i];
      const Wide sigmoid = 1 / (1 + exp(-g));
      gates.items[i] = d * u * sigmoid * (1 + g * (1 - sigmoid));
      ups.items[i] = d * g * sigmoid;
    }
    gates.store(of_gate + at, left);
    ups.store(of_up + at, left);
  }
}
