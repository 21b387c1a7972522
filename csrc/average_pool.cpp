// On a GPU, libtorch's backward pass of average pooling forgets the padding if the input has its
// channels last. It reads only the input's shape and layout, so it is given a contiguous stand-in.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>

namespace flodl::average_pool {
namespace {

constexpr auto kKey = c10::DispatchKey::BackendSelect;
constexpr size_t kInput = 1, kPadding = 4;

void backward(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto args = stack->end() - op.schema().arguments().size();
  const at::Tensor input = args[kInput].toTensor();
  const auto padding = args[kPadding].toIntVector();
  if (input.is_cuda() && input.suggest_memory_format() == at::MemoryFormat::ChannelsLast &&
      std::ranges::any_of(padding, [](int64_t amount) { return amount != 0; })) {
    args[kInput] = input.new_empty(input.sizes());
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  library.impl("avg_pool2d_backward", torch::CppFunction::makeFromBoxedFunction<&backward>());
}

}  // namespace
}  // namespace flodl::average_pool
