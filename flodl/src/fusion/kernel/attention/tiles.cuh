// Tiles of 64 × 64 elements, in the registers of four warps and in shared memory.
//
// A warp has 16 rows. Of each eight columns, a thread has two neighbours in its row and two in the
// eighth row below. In shared memory a tile is a box with lines of 128 bytes, which are swizzled.

constexpr int kSide = 64, kLineBytes = 2 * kSide, kTileBytes = kSide * kLineBytes;
constexpr int kWarpRows = 16, kSquares = kSide / 16;
constexpr int kSums = 32;

using Sums = float[kSums];
// The same elements in 16 bits, which is also how a product takes its left factor.
using Pairs = unsigned[kSums / 2];

__device__ __forceinline__ unsigned lane() { return threadIdx.x % 32; }

// Which of the thread's two rows has this one of its sums.
__device__ constexpr int half_of(int at) { return at / 2 % 2; }

__device__ __forceinline__ unsigned row_of(int half) {
  return threadIdx.x % 128 / 32 * kWarpRows + lane() / 4 + 8 * half;
}

__device__ __forceinline__ unsigned column_of(int at) {
  return at / 4 * 8 + lane() % 4 * 2 + at % 2;
}

template <typename T>
__device__ __forceinline__ float element(const Pairs& pairs, int at) {
  if constexpr (is_same<T, bf16>) {
    return float_of_bits(at % 2 ? pairs[at / 2] & 0xffff0000u : pairs[at / 2] << 16);
  } else {
    return widen(T{static_cast<unsigned short>(pairs[at / 2] >> at % 2 * 16)});
  }
}

template <typename T>
__device__ __forceinline__ void round_to(Pairs& pairs, const Sums& sums) {
#pragma unroll
  for (int at = 0; at < kSums; at += 2) pairs[at / 2] = pair_of<T>(sums[at], sums[at + 1]);
}

// Over the four threads that share a row.
__device__ __forceinline__ float row_sum(float value) {
  value += exchange(value, 1);
  return value + exchange(value, 2);
}

__device__ __forceinline__ float row_max(float value) {
  value = fmaxf(value, exchange(value, 1));
  return fmaxf(value, exchange(value, 2));
}

// Where eight elements of a line lie.
__device__ __forceinline__ unsigned swizzled(unsigned line, unsigned eighth) {
  return line * kLineBytes + (eighth ^ line % 8) * 16;
}

// A box with one line repeats it.
template <bool Transposes = false, int Lines = kSide>
__device__ __forceinline__ void load_tile(Pairs& pairs, unsigned box) {
  const unsigned warp = threadIdx.x % 128 / 32;
#pragma unroll
  for (int square = 0; square < kSquares; ++square) {
    const unsigned line =
        Transposes ? 16 * square + lane() / 16 * 8 + lane() % 8 : kWarpRows * warp + lane() % 16;
    const unsigned eighth = Transposes ? 2 * warp + lane() / 8 % 2 : 2 * square + lane() / 16;
    load_square<Transposes>(pairs + 4 * square, box + swizzled(Lines > 1 ? line : 0, eighth));
  }
}

// ptxas (12.8 to 13.0 at least) gives a left factor's registers to the next product's if nothing
// further down in the code reads them, even where a loop comes back to the first product. So this
// reads them after such a loop, in a branch that never runs.
__device__ __forceinline__ void keep_until_here(const Pairs& pairs) {
  if (gridDim.y != 2) return;
#pragma unroll
  for (int square = 0; square < kSquares; ++square)
    store_square(threadIdx.x * 16, pairs + 4 * square);
}

// Starts `sums = left · boxᵀ`.
template <typename T>
__device__ __forceinline__ void multiply_transposed(Sums& sums, const Pairs& left, unsigned box) {
  begin_multiplying();
#pragma unroll
  for (int step = 0; step < kSquares; ++step) {
    multiply_step<T, true>(sums, left + 4 * step, descriptor(box, kTileBytes) + 2 * step, step > 0);
  }
  end_multiplying();
}

// Starts `sums += left · box`.
template <typename T>
__device__ __forceinline__ void add_product(Sums& sums, const Pairs& left, unsigned box) {
  pin(sums);
  begin_multiplying();
#pragma unroll
  for (int step = 0; step < kSquares; ++step) {
    multiply_step<T, false>(sums, left + 4 * step, descriptor(box, kTileBytes) + 128 * step, true);
  }
  end_multiplying();
}

// Stores a warp's rows of tiles, through two buffers in shared memory in turn.
struct TileWriter {
  static constexpr int kBytes = 2 * kWarpRows * kLineBytes;
  // `kBytes` divides the first buffer's address.
  unsigned buffer;

  __device__ __forceinline__ void write(const TensorMap& to, Corner tile, const Pairs& pairs) {
    if (lane() == 0) await_stores<1>();
    __syncwarp();
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      store_square(buffer + swizzled(lane() % 16, 2 * square + lane() / 16), pairs + 4 * square);
    }
    fence_for_copies();
    __syncwarp();
    tile.row += row_of(0);
    if (lane() == 0) store_box(to, tile, buffer);
    buffer ^= kBytes / 2;
  }
};
