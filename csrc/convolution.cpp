// On CPUs with instructions for 16-bit floats, oneDNN's convolutions can give wrong results and
// write out of bounds if an axis is shorter than the filter. So those calls are made in `f32`.

#include <ATen/ops/convolution_backward_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/convolution_compositeexplicitautograd_dispatch.h>
#include <torch/library.h>

#include <algorithm>

namespace flodl::convolution {
namespace {

using at::Tensor;
using Sizes = c10::SymIntArrayRef;
namespace libtorch = at::compositeexplicitautograd;

// The arguments are not checked yet. libtorch gets those that do not fit together as they are.
bool is_at_risk(const Tensor& images, const Tensor& weight, Sizes dilation) {
  if ((weight.dtype() != at::kBFloat16 && weight.dtype() != at::kHalf) ||
      images.dim() != weight.dim()) {
    return false;
  }
  for (int64_t axis = 2; axis < weight.dim() && !dilation.empty(); ++axis) {
    const size_t setting = std::min<size_t>(axis - 2, dilation.size() - 1);
    const double step = static_cast<double>(dilation[setting].expect_int());
    if (images.size(axis) <= (weight.size(axis) - 1) * step) return true;
  }
  return false;
}

Tensor widened(const Tensor& tensor, const Tensor& weight) {
  TORCH_CHECK(tensor.dtype() == weight.dtype(), "expected ", weight.dtype(),
              " like the weight, but got ", tensor.dtype());
  return tensor.to(at::kFloat);
}

Tensor forward(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
               Sizes stride, Sizes padding, Sizes dilation, bool transposed, Sizes output_padding,
               c10::SymInt groups) {
  const bool widens = is_at_risk(input, weight, dilation);
  const auto given = [&](const Tensor& own) {
    return widens && own.defined() ? widened(own, weight) : own;
  };
  const Tensor result =
      libtorch::convolution_symint(given(input), given(weight), given(bias.value_or(Tensor())),
                                   stride, padding, dilation, transposed, output_padding, groups);
  return widens ? result.to(weight.scalar_type()) : result;
}

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad, const Tensor& input,
                                            const Tensor& weight,
                                            at::OptionalSymIntArrayRef bias_sizes, Sizes stride,
                                            Sizes padding, Sizes dilation, bool transposed,
                                            Sizes output_padding, c10::SymInt groups,
                                            std::array<bool, 3> wanted) {
  const bool widens = is_at_risk(input, weight, dilation) || is_at_risk(grad, weight, dilation);
  const auto given = [&](const Tensor& own) { return widens ? widened(own, weight) : own; };
  const auto [of_input, of_weight, of_bias] = libtorch::convolution_backward_symint(
      given(grad), given(input), given(weight), bias_sizes, stride, padding, dilation, transposed,
      output_padding, groups, wanted);
  const auto rounded = [&](const Tensor& own) {
    return widens && own.defined() ? own.to(weight.scalar_type()) : own;
  };
  return {rounded(of_input), rounded(of_weight), rounded(of_bias)};
}

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("convolution", &forward);
  library.impl("convolution_backward", &backward);
}

}  // namespace
}  // namespace flodl::convolution
