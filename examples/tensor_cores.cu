// A matrix product on tensor cores, through `mma.h`, whose loads run one stage ahead.

#include <flodl.cuh>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <mma.h>

namespace wmma = nvcuda::wmma;

// The side of a fragment, the length of each stage's sums, and what keeps rows out of each other's banks.
constexpr int kSide = 16, kDepth = 32, kPadding = 8;

// The whole block copies a tile, 16 bytes at a time.
template <int Rows, int Columns>
__device__ void stage(half (*to)[Columns + kPadding], const half* from, int pitch) {
  for (int at = 8 * threadIdx.x; at < Rows * Columns; at += 8 * blockDim.x) {
    const int row = at / Columns, column = at % Columns;
    __pipeline_memcpy_async(&to[row][column], from + int64_t{row} * pitch + column, 16);
  }
}

// c = a · b, for square row-major matrices whose side is a multiple of the tiles'. A block makes a
// tile of Height by Width, and has Down by Across warps. It repeats `wasted` terms of each
// sum, which makes it slower and wrong.
template <int Height, int Width, int Down, int Across>
__global__ void __launch_bounds__(32 * Down * Across)
    product(const half* a, const half* b, float* c, int side, int wasted) {
  constexpr int kRows = Height / Down / kSide, kColumns = Width / Across / kSide;
  __shared__ alignas(32) half lefts[2][Height][kDepth + kPadding];
  __shared__ alignas(32) half rights[2][kDepth][Width + kPadding];
  const int warp = threadIdx.x / 32;
  const int top = warp / Across * kRows * kSide, left = warp % Across * kColumns * kSide;
  a += int64_t{blockIdx.y} * Height * side;
  b += blockIdx.x * Width;
  const int steps = (side + wasted) / kDepth;
  const auto load = [&](int step) {
    const int64_t start = step * kDepth % side;
    stage<Height, kDepth>(lefts[step % 2], a + start, side);
    stage<kDepth, Width>(rights[step % 2], b + start * side, side);
    __pipeline_commit();
  };

  wmma::fragment<wmma::accumulator, kSide, kSide, kSide, float> sums[kRows][kColumns];
  for (auto& row : sums) {
    for (auto& sum : row) wmma::fill_fragment(sum, 0);
  }
  load(0);
  for (int step = 0; step < steps; ++step) {
    __pipeline_wait_prior(0);
    __syncthreads();
    if (step + 1 < steps) load(step + 1);
    for (int k = 0; k < kDepth; k += kSide) {
      wmma::fragment<wmma::matrix_b, kSide, kSide, kSide, half, wmma::row_major> ys[kColumns];
      for (int j = 0; j < kColumns; ++j) {
        wmma::load_matrix_sync(ys[j], &rights[step % 2][k][left + j * kSide], Width + kPadding);
      }
      for (int i = 0; i < kRows; ++i) {
        wmma::fragment<wmma::matrix_a, kSide, kSide, kSide, half, wmma::row_major> x;
        wmma::load_matrix_sync(x, &lefts[step % 2][top + i * kSide][k], kDepth + kPadding);
        for (int j = 0; j < kColumns; ++j) wmma::mma_sync(sums[i][j], x, ys[j], sums[i][j]);
      }
    }
  }
  c += (int64_t{blockIdx.y} * Height + top) * side + blockIdx.x * Width + left;
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kColumns; ++j) {
      float* corner = c + (int64_t{i} * side + j) * kSide;
      wmma::store_matrix_sync(corner, sums[i][j], side, wmma::mem_row_major);
    }
  }
}
