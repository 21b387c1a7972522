#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <flodl.cuh>

template <typename T>
__global__ void scale(const T* x, T* y, int64_t count, T factor) {
  for (int64_t i : flodl::indices(count)) y[i] = x[i] * factor;
}

// One block turns a row around in shared memory.
__global__ void reverse(float* row, int count) {
  float* copy = flodl::shared_memory<float>();
  for (int i = threadIdx.x; i < count; i += blockDim.x) copy[i] = row[i];
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) row[i] = copy[count - 1 - i];
}

// Writes the last index, of more than 32 bits.
__global__ void last(int64_t* found, int64_t count) {
  for (int64_t i : flodl::indices(count)) {
    if (i == count - 1) *found = i;
  }
}

extern "C" __global__ void number(int* cells, int width, int height, const int* offset) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x < width && y < height) cells[y * width + x] = y * width + x + (offset ? *offset : 0);
}
