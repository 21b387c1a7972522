// Named ranges, and libtorch's Kineto profiler.

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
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

// Null if no profiler is listening.
std::unique_ptr<at::RecordFunction> record(at::RecordScope scope, std::string_view name) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(scope);
  if (!callbacks) return nullptr;
  auto range = std::make_unique<at::RecordFunction>(std::move(*callbacks));
  range->before(name);
  return range;
}

bool profiling_cuda = false;

// Kineto describes the GPUs even in a profile of the CPU, and prints an error if there is no
// driver. No header that ships has its log level.
std::unique_ptr<kineto::ProfilerResult> stop_quietly() {
  auto* level =
      static_cast<std::atomic_int*>(dlsym(RTLD_DEFAULT, "_ZN9libkineto6Logger14severityLevel_E"));
  if (!level) return kineto::disableProfiler();
  const auto back =
      c10::make_scope_exit([level, before = level->exchange(INT_MAX)] { *level = before; });
  return kineto::disableProfiler();
}

}  // namespace
}  // namespace flodl

flodl_error* flodl_range_begin(const char* name, size_t length, flodl_range** out) {
  return flodl::guarded([&] {
    auto range = flodl::record(at::RecordScope::USER_SCOPE, {name, length});
    if (const auto* nvtx = flodl::nvtx()) nvtx->rangePush(std::string(name, length).c_str());
    *out = reinterpret_cast<flodl_range*>(range.release());
  });
}

void flodl_range_end(flodl_range* range) {
  if (const auto* nvtx = flodl::nvtx()) nvtx->rangePop();
  delete reinterpret_cast<at::RecordFunction*>(range);
}

flodl_error* flodl_profiler_mark(const char* name, size_t length) {
  return flodl::guarded([&] { flodl::record(at::RecordScope::FUNCTION, {name, length}); });
}

flodl_error* flodl_profiler_start(bool with_cuda) {
  return flodl::guarded([&] {
    using flodl::profiling::ActivityType;
    std::set<ActivityType> activities{ActivityType::CPU};
    if (with_cuda) activities.insert(ActivityType::CUDA);
    flodl::profiling_cuda = with_cuda;
    const flodl::profiling::ProfilerConfig config(flodl::profiling::ProfilerState::KINETO);
    flodl::kineto::prepareProfiler(config, activities);
    flodl::kineto::enableProfiler(config, activities);
  });
}

flodl_error* flodl_profiler_stop(flodl_activity_receiver receive, void* context) {
  return flodl::guarded([&] {
    const auto result =
        flodl::profiling_cuda ? flodl::kineto::disableProfiler() : flodl::stop_quietly();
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
