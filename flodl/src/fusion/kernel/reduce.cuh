// Reductions over the threads of a block, each in a fixed order. All threads must call `add_up`.

struct Sum {
  __device__ static f32 start() { return 0; }
  template <typename T>
  __device__ static T fold(T a, T b) {
    return a + b;
  }
};

struct Max {
  __device__ static f32 start() { return -float_of_bits(0x7f800000u); }
  template <typename T>
  __device__ static T fold(T a, T b) {
    return maximum(a, b);
  }
};

struct Min {
  __device__ static f32 start() { return float_of_bits(0x7f800000u); }
  template <typename T>
  __device__ static T fold(T a, T b) {
    return minimum(a, b);
  }
};

// Across a row of `Lanes` threads, which is a power of two or some whole warps.
template <typename Fold, typename T, int Lanes>
struct Total {
  T own = T(Fold::start());

  __device__ void add(T value) { own = Fold::fold(own, value); }

  template <int Count>
  __device__ void add_lanes() {
#pragma unroll
    for (int bits = Count / 2; bits > 0; bits /= 2) add(exchange(own, bits));
  }

  // Each thread of the row gets the result.
  __device__ T add_up() {
    add_lanes<(Lanes < 32 ? Lanes : 32)>();
    if constexpr (Lanes > 32) {
      T* const warps = shared_memory<T>() + threadIdx.x / Lanes * (Lanes / 32);
      barrier();
      if (threadIdx.x % 32 == 0) warps[threadIdx.x % Lanes / 32] = own;
      barrier();
      if constexpr (Lanes > 4 * 32) {
        own = threadIdx.x % 32 < Lanes / 32 ? warps[threadIdx.x % 32] : T(Fold::start());
        add_lanes<32>();
      } else {
        own = warps[0];
#pragma unroll
        for (int warp = 1; warp < Lanes / 32; ++warp) add(warps[warp]);
      }
    }
    return own;
  }
};

// Down the columns that a thread has.
template <typename Fold, typename T, int Chunks, int Width>
struct Totals {
  T at[Chunks][Width];

  __device__ Totals() {
#pragma unroll
    for (int i = 0; i < Chunks * Width; ++i) at[i / Width][i % Width] = T(Fold::start());
  }

  __device__ void add(int chunk, int e, T value) { at[chunk][e] = Fold::fold(at[chunk][e], value); }

  // The first of the block's `Depth` rows of threads gets the results. `Depth` is a power of two.
  template <int Lanes, int Depth>
  __device__ void add_up() {
    T* const own = shared_memory<T>() + threadIdx.x;
    const int level = threadIdx.x / Lanes;
#pragma unroll
    for (int chunk = 0; chunk < Chunks; ++chunk) {
      // Each round writes where no earlier one of this chunk did, so only the first must wait.
      if (Depth > 1) barrier();
#pragma unroll
      for (int half = Depth / 2; half > 0; half /= 2) {
#pragma unroll
        for (int e = 0; e < Width; ++e) {
          if (level >= half && level < 2 * half) own[e * Lanes * Depth] = at[chunk][e];
        }
        barrier();
#pragma unroll
        for (int e = 0; e < Width; ++e) {
          if (level < half) add(chunk, e, own[e * Lanes * Depth + half * Lanes]);
        }
      }
    }
  }
};
