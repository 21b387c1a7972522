// `log_softmax(logits, 1).gather(1, labels)`, a block of rows at a time.
//
// With a large vocabulary, libtorch's cross-entropy holds three to five times the logits' memory.
// This saves only the logits, and writes their gradient over them if nothing else will read them.
// Each pass is one operator, so that fusion sees whole tensors and not blocks.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/_log_softmax_backward_data.h>
#include <ATen/ops/gather.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

namespace flodl::log_probability {
namespace {

using at::Tensor;

Tensor log_softmax(const Tensor& logits) {
  return at::_log_softmax(logits, 1, /*half_to_float=*/false);
}

Tensor pick(const Tensor& logits, const Tensor& labels, int64_t rows) {
  Tensor picked = logits.new_empty(labels.sizes());
  for (int64_t first = 0; first < logits.size(0); first += rows) {
    const auto block = [&](const Tensor& whole) { return whole.slice(0, first, first + rows); };
    Tensor out = block(picked);
    at::gather_out(out, log_softmax(block(logits)), 1, block(labels));
  }
  return picked;
}

Tensor& turn_into_gradient(Tensor& logits, const Tensor& labels, const Tensor& grad, int64_t rows) {
  const Tensor zeros = at::zeros_like(logits.slice(0, 0, rows));
  for (int64_t first = 0; first < logits.size(0); first += rows) {
    const auto block = [&](const Tensor& whole) { return whole.slice(0, first, first + rows); };
    Tensor out = block(logits);
    const Tensor spread = zeros.slice(0, 0, out.size(0)).scatter_(1, block(labels), block(grad));
    at::_log_softmax_backward_data_out(out, spread, log_softmax(out), 1, out.scalar_type());
    spread.scatter_(1, block(labels), 0);
  }
  return logits;
}

template <typename Kernel>
auto operator_named(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Kernel>();
}

struct Pick : torch::autograd::Function<Pick> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& logits,
                        const Tensor& labels, int64_t rows) {
    static const auto op = operator_named<decltype(pick)>("flodl::log_probability");
    // Detached, a view does not hold its base, so the storage's holders tell who else has it.
    context->save_for_backward({logits.detach(), labels});
    context->saved_data["rows"] = rows;
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return op.call(logits, labels, rows);
  }

  static std::vector<Tensor> backward(torch::autograd::AutogradContext* context,
                                      std::vector<Tensor> grads) {
    static const auto op =
        operator_named<decltype(turn_into_gradient)>("flodl::log_probability_backward_");
    const auto saved = context->get_saved_variables();
    const Tensor &logits = saved[0], &labels = saved[1];
    if (at::GradMode::is_enabled()) return {differentiable(logits, labels, grads[0]), {}, {}};
    const bool is_spent =
        !torch::autograd::get_current_graph_task_keep_graph() && logits.storage().use_count() == 1;
    Tensor gradient = is_spent ? logits : logits.clone();
    return {op.call(gradient, labels, grads[0], context->saved_data["rows"].toInt()), {}, {}};
  }

  // For derivatives of higher order, the logits get their history back.
  static Tensor differentiable(const Tensor& detached, const Tensor& labels, const Tensor& grad) {
    const auto history = torch::autograd::get_current_node()->next_edge(0);
    const Tensor logits = torch::autograd::make_variable(detached, history);
    return at::_log_softmax_backward_data(at::zeros_like(logits).scatter(1, labels, grad),
                                          log_softmax(logits), 1, logits.scalar_type());
  }
};

Tensor pick_with_history(const Tensor& logits, const Tensor& labels, int64_t rows) {
  return Pick::apply(logits, labels, rows);
}

TORCH_LIBRARY_FRAGMENT(flodl, library) {
  constexpr auto kAnyDevice = c10::DispatchKey::CompositeExplicitAutograd;
  library.def("log_probability(Tensor logits, Tensor labels, int rows) -> Tensor");
  library.impl("log_probability", kAnyDevice, &pick);
  library.impl("log_probability", c10::DispatchKey::Autograd, &pick_with_history);
  library.def(
      "log_probability_backward_(Tensor(a!) logits, Tensor labels, Tensor grad, int rows) "
      "-> Tensor(a!)");
  library.impl("log_probability_backward_", kAnyDevice, &turn_into_gradient);
}

}  // namespace
}  // namespace flodl::log_probability
