#include <ATen/cuda/Sleep.h>
#include <torch/library.h>

#include "runtime.hpp"

namespace flodl {
namespace {

// A kernel on the current stream that does nothing for about that long.
void stall(c10::Device device, double seconds) {
  int kilohertz = 0;
  // This query is slow.
  if (seconds > 0) check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, device.index()));
  const c10::cuda::CUDAGuard on_device(device);
  at::cuda::sleep(static_cast<int64_t>(seconds * 1e3 * kilohertz));
}

TORCH_LIBRARY_FRAGMENT(flodl, library) {
  library.def("stall(Device device, float seconds) -> ()");
  library.impl("stall", c10::DispatchKey::CompositeExplicitAutograd, &stall);
}

}  // namespace
}  // namespace flodl

flodl_error* flodl_cuda_stream_new(int32_t device, bool high_priority, flodl_stream** out) {
  return flodl::guarded([&] {
    const c10::cuda::CUDAGuard on_device(flodl::index_of(device));
    int lowest = 0, highest = 0;
    flodl::check(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    cudaStream_t stream = nullptr;
    flodl::check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                              high_priority ? highest : lowest));
    *out = reinterpret_cast<flodl_stream*>(stream);
  });
}

flodl_error* flodl_cuda_stream_device(flodl_stream* stream, int32_t* out) {
  return flodl::on_any_device(
      [&] { flodl::check(cudaStreamGetDevice(flodl::native(stream), out)); });
}

flodl_error* flodl_cuda_stream_current(int32_t device, flodl_stream** out) {
  return flodl::guarded([&] {
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(flodl::index_of(device));
    *out = reinterpret_cast<flodl_stream*>(stream);
  });
}

flodl_error* flodl_cuda_stream_set_current(int32_t device, flodl_stream* stream) {
  return flodl::guarded(
      [&] { c10::cuda::setCurrentCUDAStream(flodl::torch_stream(device, stream)); });
}

flodl_error* flodl_cuda_stream_query(int32_t device, flodl_stream* stream, bool* complete) {
  return flodl::on_device(
      device, [&] { *complete = flodl::is_ready(cudaStreamQuery(flodl::native(stream))); });
}

flodl_error* flodl_cuda_stream_synchronize(int32_t device, flodl_stream* stream) {
  return flodl::on_device(device,
                          [&] { flodl::check(cudaStreamSynchronize(flodl::native(stream))); });
}

flodl_error* flodl_cuda_stream_wait(int32_t device, flodl_stream* stream, flodl_event* event) {
  return flodl::on_device(device, [&] {
    flodl::check(cudaStreamWaitEvent(flodl::native(stream), flodl::native(event), 0));
  });
}

flodl_error* flodl_cuda_stream_stall(int32_t device, flodl_stream* stream, double seconds) {
  return flodl::guarded([&] {
    const c10::cuda::CUDAStreamGuard current(flodl::torch_stream(device, stream));
    flodl::stall(current.current_device(), seconds);
  });
}
