// Elements as tensors hold them, under the names of their dtypes, and runs of them.

using u8 = unsigned char;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long;
using u64 = unsigned long;
using f32 = float;
using f64 = double;
struct f16 {
  unsigned short bits;
};
struct bf16 {
  unsigned short bits;
};

template <typename A, typename B>
constexpr bool is_same = false;
template <typename A>
constexpr bool is_same<A, A> = true;

// To the type that kernels compute in.
template <typename T>
__device__ __forceinline__ auto widen(T element) {
  if constexpr (is_same<T, bf16>) {
    return float_of_bits(unsigned(element.bits) << 16);
  } else if constexpr (is_same<T, f16>) {
    return float_of_half_bits(element.bits);
  } else if constexpr (is_same<T, bool> || is_same<T, f32> || is_same<T, f64>) {
    return element;
  } else {
    return i64(element);
  }
}

template <typename T, typename Value>
__device__ __forceinline__ T narrow(Value value) {
  if constexpr (is_same<T, bf16>) {
    return {static_cast<unsigned short>(upper_bits_of(f32(value)) >> 16)};
  } else if constexpr (is_same<T, f16>) {
    return {half_bits_of(f32(value))};
  } else if constexpr (is_same<T, u8>) {
    return T(i64(value));
  } else {
    return T(value);
  }
}

template <typename T, typename Value>
__device__ __forceinline__ auto rounded(Value value) {
  if constexpr (is_same<T, bf16>) {
    return float_of_bits(upper_bits_of(f32(value)));
  } else {
    return widen(narrow<T>(value));
  }
}

__device__ __forceinline__ f32 mul_add(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
__device__ __forceinline__ f64 mul_add(f64 a, f64 b, f64 c) { return fma(a, b, c); }
__device__ __forceinline__ i64 mul_add(i64 a, i64 b, i64 c) { return a * b + c; }

// Both give NaN if either number is one.
template <typename T>
__device__ __forceinline__ T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <typename T>
__device__ __forceinline__ T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

template <typename T, int Length>
struct alignas(sizeof(T) * Length < 16 ? sizeof(T) * Length : 16) Run {
  T at[Length];
};

template <int Length, u64 Stride, bool IsWhole, typename T>
__device__ __forceinline__ Run<T, Length> load_run(const T* first) {
  if constexpr (IsWhole) {
    return load(reinterpret_cast<const Run<T, Length>*>(first));
  } else {
    Run<T, Length> run;
#pragma unroll
    for (int e = 0; e < Length; ++e) run.at[e] = load(first + e * Stride);
    return run;
  }
}

template <int Length, u64 Stride, bool IsWhole, typename T>
__device__ __forceinline__ void store_run(T* first, const Run<T, Length>& run) {
  if constexpr (IsWhole) {
    store(reinterpret_cast<Run<T, Length>*>(first), run);
  } else {
#pragma unroll
    for (int e = 0; e < Length; ++e) store(first + e * Stride, run.at[e]);
  }
}
