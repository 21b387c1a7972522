#include "runtime.hpp"

flodl_error* flodl_cuda_event_new(int32_t device, bool timed, bool blocking, flodl_event** out) {
  return flodl::on_device(device, [&] {
    const unsigned flags =
        (timed ? 0 : cudaEventDisableTiming) | (blocking ? cudaEventBlockingSync : 0);
    cudaEvent_t event = nullptr;
    flodl::check(cudaEventCreateWithFlags(&event, flags));
    *out = reinterpret_cast<flodl_event*>(event);
  });
}

void flodl_cuda_event_free(flodl_event* event, int32_t device) {
  flodl::ignore(
      flodl::on_device(device, [&] { flodl::check(cudaEventDestroy(flodl::native(event))); }));
}

flodl_error* flodl_cuda_event_record(flodl_event* event, int32_t device, flodl_stream* stream) {
  return flodl::on_device(
      device, [&] { flodl::check(cudaEventRecord(flodl::native(event), flodl::native(stream))); });
}

flodl_error* flodl_cuda_event_record_in_graph(flodl_event* event, flodl_stream* stream) {
  return flodl::guarded([&] {
    flodl::check(cudaEventRecordWithFlags(flodl::native(event), flodl::native(stream),
                                          cudaEventRecordExternal));
  });
}

flodl_error* flodl_cuda_event_query(flodl_event* event, int32_t device, bool* complete) {
  return flodl::on_device(
      device, [&] { *complete = flodl::is_ready(cudaEventQuery(flodl::native(event))); });
}

flodl_error* flodl_cuda_event_synchronize(flodl_event* event, int32_t device) {
  return flodl::on_device(device,
                          [&] { flodl::check(cudaEventSynchronize(flodl::native(event))); });
}

flodl_error* flodl_cuda_event_elapsed(flodl_event* start, flodl_event* end, int32_t device,
                                      float* milliseconds) {
  return flodl::on_device(device, [&] {
    flodl::check(cudaEventElapsedTime(milliseconds, flodl::native(start), flodl::native(end)));
  });
}
