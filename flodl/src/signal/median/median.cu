// Medians along the middle axis of [outer, length, inner].

#include <flodl.cuh>

template <typename T>
__device__ T infinity() {
  return __int_as_float(0x7f800000);
}

// One line of values, mirrored without end on both sides.
template <typename T>
struct Line {
  const T* __restrict__ first;
  int64_t length, stride;

  __device__ T operator[](int64_t place) const {
    if (place < 0) place = -1 - place;
    if (place >= length) {
      place %= 2 * length;
      if (place >= length) place = 2 * length - 1 - place;
    }
    // Of NaN and a number, `fmin` gives the number.
    return fmin(first[place * stride], infinity<T>());
  }
};

// Each thread gives `run` medians in a row.
template <typename T, int kSize>
__global__ void slide(const T* values, T* medians, int64_t threads, int64_t length, int64_t inner,
                      int64_t run) {
  const int64_t runs = (length + run - 1) / run;
  for (int64_t thread : flodl::indices(threads)) {
    const int64_t start = thread / inner % runs * run, end = min(start + run, length);
    const int64_t first = thread / inner / runs * length * inner + thread % inner;
    const Line<T> line{values + first, length, inner};
    T sorted[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) sorted[i] = infinity<T>();

    for (int64_t middle = start - kSize + 1; middle < end; ++middle) {
      const T leaving = middle > start ? line[middle - kSize / 2 - 1] : infinity<T>();
      const T coming = line[middle + kSize / 2];
      T below = -infinity<T>();
#pragma unroll
      for (int i = 0; i + 1 < kSize; ++i) {
        const T kept = sorted[i] < leaving ? sorted[i] : sorted[i + 1];
        sorted[i] = fmax(below, fmin(kept, coming));
        below = kept;
      }
      sorted[kSize - 1] = fmax(below, coming);
      if (middle >= start) medians[first + middle * inner] = sorted[kSize / 2];
    }
  }
}

// Unsigned numbers in the order of the doubles, and back.
constexpr uint64_t kSign = 1UL << 63;

__device__ uint64_t rank_of(double value) {
  const uint64_t bits = __double_as_longlong(value);
  return bits & kSign ? ~bits : bits | kSign;
}

__device__ double value_of(uint64_t rank) {
  return __longlong_as_double(rank & kSign ? rank ^ kSign : ~rank);
}

// For any size, with no scratch memory: each thread finds one median, bit by bit, by counting.
template <typename T>
__global__ void bisect(const T* values, T* medians, int64_t threads, int64_t length, int64_t inner,
                       int64_t size) {
  for (int64_t thread : flodl::indices(threads)) {
    const int64_t middle = thread / inner % length, half = size / 2;
    const Line<T> line{values + thread - middle * inner, length, inner};
    uint64_t found = 0;
    for (uint64_t bit = kSign; bit != 0; bit >>= 1) {
      int64_t smaller = 0;
      for (int64_t place = middle - half; place <= middle + half; ++place) {
        smaller += rank_of(line[place]) < (found | bit);
      }
      if (smaller <= half) found |= bit;
    }
    medians[thread] = value_of(found);
  }
}
