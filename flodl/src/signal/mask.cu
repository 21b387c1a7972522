// `soft_mask` both ways, and the products with the spectrum, in one pass.

#include <flodl.cuh>

template <typename T>
struct alignas(2 * sizeof(T)) Complex {
  T real, imaginary;
  __device__ Complex operator*(T factor) const { return {real * factor, imaginary * factor}; }
};

template <typename T>
__device__ T soft_mask(T own, T rival, T power) {
  if (own == rival) return 0.5;
  const T ratio = rival / own;
  return 1 / (1 + (power == 2 ? ratio * ratio : pow(ratio, power)));
}

template <typename T>
__global__ void share_out(const Complex<T>* spectrum, const T* first, const T* second,
                          Complex<T>* parts, int64_t count, double power, double first_margin,
                          double second_margin) {
  for (int64_t i : flodl::indices(count)) {
    const Complex<T> value = spectrum[i];
    const T a = first[i], b = second[i];
    parts[i] = value * soft_mask<T>(a, b * T(first_margin), power);
    parts[count + i] = value * soft_mask<T>(b, a * T(second_margin), power);
  }
}
