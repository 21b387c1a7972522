// Named ranges, and libtorch's Kineto profiler.

#include <ATen/record_function.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include "barrier.hpp"

namespace flodl {
namespace {

namespace kineto = torch::autograd::profiler;
namespace profiling = torch::profiler::impl;

// libtorch's CUDA library, if it is loaded, lends its NVTX.
const profiling::ProfilerStubs* nvtx() {
  const auto* stubs = profiling::cudaStubs();
  return stubs->enabled() ? stubs : nullptr;
}

// Null for a range that no profiler sees.
thread_local std::vector<std::unique_ptr<at::RecordFunction>> open_ranges;

std::unique_ptr<at::RecordFunction> record(at::RecordScope scope, std::string_view name) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(scope);
  if (!callbacks) return nullptr;
  auto range = std::make_unique<at::RecordFunction>(std::move(*callbacks));
  range->before(name);
  return range;
}

}  // namespace
}  // namespace flodl

flodl_error* flodl_range_begin(const char* name, size_t length) {
  return flodl::guarded([&] {
    flodl::open_ranges.push_back(flodl::record(at::RecordScope::USER_SCOPE, {name, length}));
    if (const auto* nvtx = flodl::nvtx()) nvtx->rangePush(std::string(name, length).c_str());
  });
}

void flodl_range_end(void) {
  if (const auto* nvtx = flodl::nvtx()) nvtx->rangePop();
  flodl::open_ranges.pop_back();
}

flodl_error* flodl_profiler_mark(const char* name, size_t length) {
  return flodl::guarded([&] { flodl::record(at::RecordScope::FUNCTION, {name, length}); });
}

flodl_error* flodl_profiler_start(bool with_cuda) {
  return flodl::guarded([&] {
    using flodl::profiling::ActivityType;
    std::set<ActivityType> activities{ActivityType::CPU};
    if (with_cuda) activities.insert(ActivityType::CUDA);
    const flodl::profiling::ProfilerConfig config(flodl::profiling::ProfilerState::KINETO);
    flodl::kineto::prepareProfiler(config, activities);
    flodl::kineto::enableProfiler(config, activities);
  });
}

flodl_error* flodl_profiler_stop(flodl_activity_receiver receive, void* context) {
  return flodl::guarded([&] {
    const auto result = flodl::kineto::disableProfiler();
    for (const auto& event : result->events()) {
      const std::string name = event.name();
      const flodl_activity activity{event.activityType(),  event.deviceIndex(),
                                    name.c_str(),          event.deviceResourceId(),
                                    event.startNs(),       event.startNs() + event.durationNs(),
                                    event.correlationId(), event.linkedCorrelationId()};
      receive(context, &activity);
    }
  });
}
