// A launch is an operator, so that whatever observes or profiles operators sees it too.

#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/util/SmallVector.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "driver.hpp"

namespace flodl {
namespace {

CUtensorMapDataType map_type(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case c10::kHalf:
      return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case c10::kBFloat16:
      return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case c10::kFloat:
      return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    case c10::kDouble:
      return CU_TENSOR_MAP_DATA_TYPE_FLOAT64;
    case c10::kShort:
      return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case c10::kInt:
      return CU_TENSOR_MAP_DATA_TYPE_INT32;
    default:
      return tensor.itemsize() == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_INT64;
  }
}

// `bits` is as for FLODL_ARGUMENT_MAP. CUDA lists the axes from the last to the first.
std::array<int64_t, 16> map_of(const at::Tensor& tensor, const void* memory, int64_t bits) {
  std::array<cuuint64_t, 5> sizes{}, strides{};
  std::array<cuuint32_t, 5> box{}, steps{1, 1, 1, 1, 1};
  for (int64_t i = 0; i < tensor.dim(); ++i) {
    sizes.at(i) = tensor.size(-1 - i);
    strides.at(i) = tensor.stride(-1 - i) * tensor.itemsize();
    box.at(i) = bits >> 9 * i & 511;
  }
  const auto swizzle = static_cast<CUtensorMapSwizzle>(std::bit_width(uint64_t(bits) >> 48 >> 5));
  CUtensorMap map;
  DRIVER(cuTensorMapEncodeTiled, &map, map_type(tensor), tensor.dim(), const_cast<void*>(memory),
         sizes.data(), &strides[1], box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
         swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return std::bit_cast<std::array<int64_t, 16>>(map);
}

// `shape` is the blocks and the threads along three axes each, and the dynamic shared memory. It
// may go on with the blocks of a cluster along three axes, whether the launch is cooperative, and
// whether the kernel itself waits for the previous one.
void launch(int64_t kernel, c10::Device device, c10::IntArrayRef shape, at::TensorList read,
            at::TensorList written, c10::IntArrayRef words) {
  const c10::cuda::CUDAGuard on_device(device);
  // A parameter of fewer than eight bytes has the low ones, which come first.
  c10::SmallVector<int64_t, 32> values;
  c10::SmallVector<size_t, 32> starts;
  size_t next_read = 0, next_written = 0;
  for (size_t i = 0; i + 1 < words.size(); i += 2) {
    const int64_t kind = words[i], bits = words[i + 1];
    if (!(kind & FLODL_ARGUMENT_MORE)) starts.push_back(values.size());
    if (!(kind & (FLODL_ARGUMENT_READ | FLODL_ARGUMENT_WRITTEN))) {
      values.push_back(bits);
      continue;
    }
    const bool is_read = kind & FLODL_ARGUMENT_READ;
    const at::Tensor& tensor = is_read ? read.at(next_read++) : written.at(next_written++);
    const void* memory = is_read ? tensor.const_data_ptr() : tensor.mutable_data_ptr();
    if (kind & FLODL_ARGUMENT_MAP) {
      // The driver's call needs the context to be current, which a new thread's is not.
      check(cudaSetDevice(device.index()));
      std::ranges::copy(map_of(tensor, memory, bits), std::back_inserter(values));
    } else {
      values.push_back(reinterpret_cast<int64_t>(memory));
    }
  }
  c10::SmallVector<void*, 32> parameters;
  for (const size_t start : starts) parameters.push_back(&values[start]);

  const auto sizes = [&](size_t at) {
    return dim3(shape.at(at), shape.at(at + 1), shape.at(at + 2));
  };
  std::array<cudaLaunchAttribute, 3> attributes{};
  cudaLaunchConfig_t config{sizes(0),
                            sizes(3),
                            static_cast<size_t>(shape.at(6)),
                            c10::cuda::getCurrentCUDAStream(device.index()),
                            attributes.data(),
                            0};
  if (const dim3 cluster = shape.size() > 7 ? sizes(7) : dim3();
      cluster.x * cluster.y * cluster.z > 1) {
    attributes[config.numAttrs++] = {.id = cudaLaunchAttributeClusterDimension,
                                     .pad = {},
                                     .val = {.clusterDim = {cluster.x, cluster.y, cluster.z}}};
  }
  if (shape.size() > 7 && shape.at(10)) {
    attributes[config.numAttrs++] = {
        .id = cudaLaunchAttributeCooperative, .pad = {}, .val = {.cooperative = 1}};
  }
  if (shape.size() > 11 && shape.at(11)) {
    attributes[config.numAttrs++] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                     .pad = {},
                                     .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), parameters.data()));
}

}  // namespace
}  // namespace flodl

TORCH_LIBRARY(flodl, library) {
  library.def(
      "launch(int kernel, Device device, int[] shape, Tensor[] read, Tensor(a!)[] written, "
      "int[] words) -> ()");
  library.impl("launch", c10::DispatchKey::CompositeExplicitAutograd, &flodl::launch);
  library.impl("launch", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

flodl_error* flodl_cuda_kernel_load(int32_t device, const void* cubin, const char* symbol,
                                    flodl_kernel* out) {
  return flodl::guarded([&] {
    const c10::cuda::CUDAGuard on_device(flodl::index_of(device));
    const c10::cuda::CUDAStreamCaptureModeGuard allowed(cudaStreamCaptureModeRelaxed);
    cudaLibrary_t library = nullptr;
    cudaKernel_t kernel = nullptr;
    flodl::check(cudaLibraryLoadData(&library, cubin, nullptr, nullptr, 0, nullptr, nullptr, 0));
    flodl::check(cudaLibraryGetKernel(&kernel, library, symbol));

    const void* function = kernel;
    cudaFuncAttributes found{};
    int shared = 0;
    flodl::check(cudaFuncGetAttributes(&found, function));
    flodl::check(cudaDeviceGetAttribute(&shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
    shared -= static_cast<int>(found.sharedSizeBytes);
    // Without this, a launch may ask for only 48 KiB.
    flodl::check(
        cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared));
    int has_clusters = 0;
    flodl::check(cudaDeviceGetAttribute(&has_clusters, cudaDevAttrClusterLaunch, device));
    // And without this, for a cluster of only eight blocks.
    if (has_clusters)
      flodl::check(
          cudaFuncSetAttribute(function, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    *out = {.handle = reinterpret_cast<int64_t>(kernel),
            .most_threads = static_cast<size_t>(found.maxThreadsPerBlock),
            .most_shared_bytes = static_cast<size_t>(shared)};
  });
}

flodl_error* flodl_cuda_kernel_occupancy(int32_t device, int64_t kernel, size_t threads,
                                         size_t shared_bytes, int32_t* out) {
  return flodl::on_device(device, [&] {
    flodl::check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        out, reinterpret_cast<const void*>(kernel), threads, shared_bytes));
  });
}

flodl_error* flodl_cuda_tensor_map(int32_t device, size_t address, size_t rank, const size_t* sizes,
                                   const size_t* strides, size_t rows, size_t columns,
                                   uint64_t* out) {
  return flodl::in_context(device, [&] {
    std::array<cuuint64_t, 5> lengths{}, pitches{};
    for (size_t i = 0; i < rank; ++i) {
      lengths.at(i) = sizes[rank - 1 - i];
      pitches.at(i) = 2 * strides[rank - 1 - i];
    }
    const cuuint32_t box[] = {cuuint32_t(columns), cuuint32_t(rows), 1, 1, 1};
    const cuuint32_t steps[] = {1, 1, 1, 1, 1};
    CUtensorMap map;
    DRIVER(cuTensorMapEncodeTiled, &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank,
           reinterpret_cast<void*>(address), lengths.data(), &pitches[1], box, steps,
           CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    std::memcpy(out, &map, sizeof map);
  });
}
