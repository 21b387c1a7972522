// libtorch locks its cache of cuFFT plans to use a plan, but not to drop one. So each operator that
// reaches the cache takes a lock of ours first, in a backward pass too.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <mutex>

namespace flodl::fft_plans {
namespace {

// Every call passes this key, even one with no tensors.
constexpr auto kKey = c10::DispatchKey::BackendSelect;

void take_turns(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  // Never freed, so that it outlives any thread that runs during exit.
  static auto* turns = new std::recursive_mutex;
  std::unique_lock turn(*turns, std::defer_lock);
  if (!keys.has(c10::DispatchKey::CPU)) turn.lock();
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  for (const char* name : {"_fft_r2c", "_fft_c2r", "_fft_c2c", "_cufft_clear_plan_cache",
                           "_cufft_get_plan_cache_size", "_cufft_set_plan_cache_max_size"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&take_turns>());
  }
}

}  // namespace
}  // namespace flodl::fft_plans
