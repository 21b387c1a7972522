// Kernels that use CUDA's larger headers, and the features of compute capability 9.0.

#include <flodl.cuh>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cub/block/block_scan.cuh>
#include <cuda/barrier>
#include <cuda/ptx>
#include <cuda/std/array>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_pipeline.h>
#include <mma.h>

namespace cg = cooperative_groups;

// One warp multiplies two matrices of 16 by 16.
__global__ void tile_product(const half* a, const half* b, float* c) {
  using namespace nvcuda::wmma;
  fragment<matrix_a, 16, 16, 16, half, row_major> left;
  fragment<matrix_b, 16, 16, 16, half, row_major> right;
  fragment<accumulator, 16, 16, 16, float> sum;
  fill_fragment(sum, 0);
  load_matrix_sync(left, a, 16);
  load_matrix_sync(right, b, 16);
  mma_sync(sum, left, right, sum);
  store_matrix_sync(c, sum, 16, mem_row_major);
}

// The running sums of 128 values, which are copied asynchronously and rounded to 8 bits.
__global__ void scan(const float* x, float* y) {
  using Scan = cub::BlockScan<float, 128>;
  __shared__ Scan::TempStorage room;
  __shared__ cuda::std::array<float, 128> staged;
  __pipeline_memcpy_async(&staged[threadIdx.x], x + threadIdx.x, sizeof(float));
  __pipeline_commit();
  __pipeline_wait_prior(0);
  Scan(room).InclusiveSum(float(__nv_fp8_e4m3(staged[threadIdx.x])), y[threadIdx.x]);
}

// Each block adds its threads' numbers, and then reads the whole grid's total.
__global__ void across_grid(int* total, int64_t* seen) {
  const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  const int sum = cg::reduce(warp, int(threadIdx.x), cg::plus<int>());
  if (warp.thread_rank() == 0) atomicAdd(total, sum);
  cg::this_grid().sync();
  seen[blockIdx.x] = *total;
}

struct Affine {
  bool is_negated;
  float2 line;
  const float* x;
  int64_t counts[2];
  float* y;
};

__global__ void affine(Affine of, float more) {
  for (int64_t i : flodl::indices(of.counts[0] * of.counts[1])) {
    of.y[i] = (of.is_negated ? -1 : 1) * (of.line.x * of.x[i] + of.line.y) + more;
  }
}

#if __CUDA_ARCH__ >= 900

// Each block reads the number of the next one of its cluster from that one's shared memory.
__global__ void across_cluster(int* next) {
  __shared__ int own;
  const auto cluster = cg::this_cluster();
  own = blockIdx.x;
  cluster.sync();
  next[blockIdx.x] = *cluster.map_shared_rank(&own, (cluster.block_rank() + 1) % cluster.num_blocks());
  cluster.sync();
}

// Copies the box of 8 rows and 16 columns at a place of one tensor to the corner of another.
__global__ void move_box(const __grid_constant__ flodl::TensorMap from, int row, int column,
                         const __grid_constant__ flodl::TensorMap to) {
  namespace ptx = cuda::ptx;
  __shared__ alignas(128) float box[8 * 16];
  __shared__ uint64_t arrived;
  const int32_t place[] = {column, row}, corner[] = {0, 0};
  ptx::mbarrier_init(&arrived, 1);
  ptx::fence_proxy_async();
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &arrived, sizeof box);
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, box, &from, place, &arrived);
  while (!ptx::mbarrier_try_wait_parity(&arrived, 0)) {
  }
  ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &to, corner, box);
  ptx::cp_async_bulk_commit_group();
  ptx::cp_async_bulk_wait_group(ptx::n32_t<0>());
}

#endif
