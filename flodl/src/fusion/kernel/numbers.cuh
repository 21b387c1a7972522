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
struct f8e4m3 {
  unsigned char bits;
};
struct f8e5m2 {
  unsigned char bits;
};

template <typename A, typename B>
constexpr bool is_same = false;
template <typename A>
constexpr bool is_same<A, A> = true;
template <typename T>
constexpr bool is_real = is_same<T, f32> || is_same<T, f64>;

// To the type that kernels compute in.
template <typename T>
__device__ __forceinline__ auto widen(T element) {
  if constexpr (is_same<T, bf16>) {
    return float_of_bits(unsigned(element.bits) << 16);
  } else if constexpr (is_same<T, f16>) {
    return float_of_half_bits(element.bits);
  } else if constexpr (is_same<T, f8e5m2>) {
    return float_of_half_bits(element.bits << 8);
  } else if constexpr (is_same<T, f8e4m3>) {
    const unsigned sign = element.bits >> 7, rest = element.bits & 0x7f;
    return float_of_half_bits(rest == 0x7f ? 0x7fff : sign << 15 | rest << 7) * 256;
  } else if constexpr (is_same<T, bool> || is_real<T>) {
    return element;
  } else {
    return i64(element);
  }
}

// Towards zero. C++ leaves a number out of range undefined, which lets an optimizer assume that there
// is none. These are the instructions that libtorch's own casts compile to.
template <typename T, typename Real>
__device__ __forceinline__ T truncated(Real value) {
#ifdef __CUDA_ARCH__
  if constexpr (is_same<Real, f32>) {
    return sizeof(T) == 8 ? __float2ll_rz(value) : __float2int_rz(value);
  } else {
    return sizeof(T) == 8 ? __double2ll_rz(value) : __double2int_rz(value);
  }
#else
  return T(value);
#endif
}

// The bits of the nearest 8-bit float, or `Overflow` if that is too large, as libtorch's cast gives.
template <int Fraction, int Bias, unsigned Overflow>
__device__ __forceinline__ unsigned char byte_of(f32 value) {
#if __CUDA_ARCH__ >= 890
  // The instruction stops at the largest finite number, which comes just before `Overflow`.
  unsigned short pair;
  if constexpr (Fraction == 3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(value));
    return pair + (fabsf(value) > 464);
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(value));
    return pair + (fabsf(value) >= 61440);
  }
#else
  const f32 magnitude = fminf(fabsf(value), 0x1p17f);
  // In a sum with this power of two, the last bit is worth as much as the result's.
  const unsigned exponent = bits_of_float(fmaxf(magnitude, 2.f / (1 << Bias))) & 0x7f800000u;
  const f32 anchor = float_of_bits(exponent + ((23 - Fraction) << 23));
  const f32 rebased = (magnitude + anchor - anchor) * float_of_bits(Bias << 23);
  const unsigned bits = bits_of_float(rebased) >> (23 - Fraction);
  return (value != value ? 0x7f : bits < Overflow ? bits : Overflow) | bits_of_float(value) >> 31 << 7;
#endif
}

template <typename T, typename Value>
__device__ __forceinline__ T narrow(Value value) {
  if constexpr (is_same<T, f8e4m3>) {
    return {byte_of<3, 7, 0x7f>(value)};
  } else if constexpr (is_same<T, f8e5m2>) {
    return {byte_of<2, 15, 0x7c>(value)};
  } else if constexpr (is_same<T, bf16>) {
    return {static_cast<unsigned short>(upper_bits_of(f32(value)) >> 16)};
  } else if constexpr (is_same<T, f16>) {
    return {half_bits_of(f32(value))};
  } else if constexpr (is_real<T> || is_same<T, bool> || !is_real<Value>) {
    return T(value);
  } else if constexpr (is_same<T, i64> || is_same<T, u8>) {
    return T(truncated<i64>(value));
  } else {
    return T(truncated<i32>(value));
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

// Integers must wrap, and C++ defines that only for unsigned ones. The instructions are the same.
template <typename T>
__device__ __forceinline__ T wrapping(T value) {
  return value;
}
__device__ __forceinline__ u64 wrapping(i64 value) { return value; }

template <typename T>
__device__ __forceinline__ T plus(T a, T b) {
  return wrapping(a) + wrapping(b);
}

template <typename T>
__device__ __forceinline__ T minus(T a, T b) {
  return wrapping(a) - wrapping(b);
}

template <typename T>
__device__ __forceinline__ T times(T a, T b) {
  return wrapping(a) * wrapping(b);
}

template <typename T>
__device__ __forceinline__ T negated(T value) {
  return -wrapping(value);
}

__device__ __forceinline__ f32 mul_add(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
__device__ __forceinline__ f64 mul_add(f64 a, f64 b, f64 c) { return fma(a, b, c); }
__device__ __forceinline__ i64 mul_add(i64 a, i64 b, i64 c) { return plus(times(a, b), c); }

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
