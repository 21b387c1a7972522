#include "../barrier.hpp"
#include "../c10d.hpp"

// pip's libtorch has these in the wheels beside it. Another may not.
#if __has_include(<nccl.h>) && __has_include(<cusolverDn.h>)

#define USE_C10D_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

namespace flodl {
namespace {

// After an error libtorch would end the process. Its one public switch for that is a variable of
// the environment, which cannot be set safely once there are threads.
struct ErrorHandling : c10d::ProcessGroupNCCL {
  static constexpr auto kMode = &ErrorHandling::asyncErrorHandling_;
};

}  // namespace
}  // namespace flodl

flodl_error* flodl_cuda_nccl_new(const flodl_member* member, flodl_backend** out) {
  return flodl::guarded([&] {
    const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = flodl::milliseconds(member->timeout);
    auto group = c10::make_intrusive<c10d::ProcessGroupNCCL>(flodl::store_of(*member), member->rank,
                                                             member->size, options);
    (*group).*flodl::ErrorHandling::kMode = c10d::CleanUpOnly;
    *out = new flodl_backend{std::move(group)};
  });
}

#else

flodl_error* flodl_cuda_nccl_new(const flodl_member*, flodl_backend**) {
  return flodl::make_error(FLODL_ERROR_NOT_IMPLEMENTED,
                           "flodl was built with a libtorch that has no NCCL headers beside it");
}

#endif
