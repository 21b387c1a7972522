// The one door into libtorch's operators.

#include "op.hpp"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "barrier.hpp"
#include "closure.hpp"
#include "host_allocator.hpp"
#include "value.hpp"

namespace flodl {
namespace {

using OperatorTable = std::unordered_map<std::string_view, const Operator*>;

// Never freed, so that it outlives any thread that runs during exit.
OperatorTable& operators() {
  static auto* table = new OperatorTable;
  return *table;
}

// There are a few dozen distinct ones, and they are never freed either.
const char* type_name(const c10::Argument& argument) {
  static auto* names = new std::unordered_set<std::string>;
  return names->insert(argument.real_type()->str()).first->c_str();
}

// These update running statistics without their schemas saying so.
bool keeps_statistics(const std::string& op) {
  return op == "aten::native_batch_norm" || op == "aten::cudnn_batch_norm" ||
         op == "aten::batch_norm" || op == "aten::instance_norm" ||
         op == "aten::batch_norm_update_stats" || op.starts_with("aten::batch_norm_gather_stats");
}

// These look only at shapes, which schemas have no way to say.
bool ignores_elements(const std::string& op) {
  return op.ends_with("_like") || op.starts_with("aten::new_") || op.starts_with("aten::sym_") ||
         op == "aten::_unsafe_view" || op == "aten::is_same_size";
}

// Those that change a shape in place count too, unless they may need more memory for it.
bool is_view_operator(const c10::FunctionSchema& schema) {
  static const std::unordered_set<std::string> unannotated = {
      "aten::_unsafe_view", "aten::as_strided_", "aten::detach_", "aten::record_stream",
      "aten::set_",         "aten::squeeze_",    "aten::t_",      "aten::transpose_",
      "aten::unsqueeze_"};
  const auto is_alias = [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  };
  return unannotated.contains(schema.name()) ||
         (!schema.returns().empty() && std::ranges::all_of(schema.returns(), is_alias));
}

// Rust can name a tensor's dtype without failing only if no other kind of tensor reaches it.
void check_representable(const c10::IValue& result) {
  if (result.isList()) {
    for (const auto& item : result.toListRef()) check_representable(item);
  }
  if (!result.isTensor() || !result.toTensor().defined()) return;
  const auto type = result.toTensor().scalar_type();
  const bool known = type == c10::kBFloat16 || type == c10::kFloat8_e4m3fn ||
                     type == c10::kFloat8_e5m2 || (type <= c10::kBool && type != c10::kComplexHalf);
  TORCH_CHECK_TYPE(known, "the result would have the dtype ", type, ", which is not supported");
}

torch::jit::Stack bind(const c10::FunctionSchema& schema, c10::ArrayRef<flodl_value> args) {
  const auto& parameters = schema.arguments();
  TORCH_CHECK_VALUE(args.size() <= parameters.size(), args.size(), " arguments given to ", schema);
  torch::jit::Stack stack;
  stack.reserve(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (i < args.size() && args[i].kind != FLODL_VALUE_DEFAULT) {
      stack.push_back(to_ivalue(args[i], *parameters[i].type()));
      continue;
    }
    const auto& fallback = parameters[i].default_value();
    TORCH_CHECK_VALUE(fallback, "no value for `", parameters[i].name(), "` in ", schema);
    stack.push_back(*fallback);
  }
  return stack;
}

// libtorch refuses this too, but only after it has written.
void check_writable(const flodl_op& op, const torch::jit::Stack& stack) {
  const bool in_place = (op.writes & 1) && stack[0].isTensor() && stack[0].toTensor().defined();
  TORCH_CHECK(!in_place || !stack[0].toTensor().is_inference() || c10::InferenceMode::is_enabled(),
              "an inference tensor cannot be changed outside inference mode; change a copy");
}

// libtorch counts a write only if it succeeds, but one that fails may be half done. Some backward
// passes trust the indices that they saved.
void note_failed_writes(const flodl_op& op, c10::ArrayRef<flodl_value> args) {
  for (size_t i = 0; i < std::min<size_t>(args.size(), 64); ++i) {
    if (!(op.writes >> i & 1) || args[i].kind != FLODL_VALUE_TENSOR) continue;
    c10::TensorImpl* tensor = impl(static_cast<flodl_tensor*>(const_cast<void*>(args[i].pointer)));
    const bool is_index =
        c10::isIntegralType(tensor->dtype().toScalarType(), /*includeBool=*/false);
    if (is_index && !tensor->is_inference()) tensor->bump_version();
  }
}

}  // namespace

Operator::Operator(const c10::OperatorHandle& handle) : flodl_op{}, handle(handle) {
  const auto& schema = handle.schema();
  full_name = schema.name();
  if (!schema.overload_name().empty()) full_name += "." + schema.overload_name();
  name = full_name.c_str();
  for (const auto& argument : schema.arguments()) argument_names.push_back(argument.name().c_str());
  for (const auto& argument : schema.arguments()) argument_types.push_back(type_name(argument));
  arguments = argument_names.data();
  types = argument_types.data();
  argument_count = argument_names.size();
  for (size_t i = 0; i < std::min<size_t>(schema.arguments().size(), 64); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    const c10::AliasInfo* alias = argument.alias_info();
    const uint64_t bit = uint64_t{1} << i;
    if (alias ? !alias->isWrite() : ignores_elements(schema.name())) untouched |= bit;
    // Fused optimizers write to gradients only when they are given a scale to divide by, and
    // flodl gives none.
    const bool only_read = schema.name().starts_with("aten::_fused_") && argument.name() == "grads";
    if (alias && alias->isWrite() && !only_read) writes |= bit;
    if (keeps_statistics(schema.name()) && argument.name().starts_with("running_")) {
      writes |= bit;
      statistics |= bit;
    }
    // cuDNN works in it, which the schema does not say.
    if (schema.name() == "aten::_cudnn_rnn_backward" && argument.name() == "reserve") writes |= bit;
    if (argument.name() == "training") training = bit;
    if (argument.name() == "non_blocking") non_blocking = bit;
  }
  for (const auto& result : schema.returns()) returns_rng_state |= result.name() == "rng_state";
  is_view = is_view_operator(schema);
  is_random = handle.hasTag(at::Tag::nondeterministic_seeded);
  // `index` is tagged for the sake of masks; with integer indices it needs nothing on the host.
  reads_values = handle.hasTag(at::Tag::data_dependent_output) ||
                 (handle.hasTag(at::Tag::dynamic_output_shape) && schema.name() != "aten::index");
}

}  // namespace flodl

flodl_error* flodl_init(void) {
  return flodl::guarded([] {
    flodl::install_host_allocator();
    flodl::install_engine();
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const auto& name : dispatcher.getAllOpNames()) {
      const auto handle = dispatcher.findSchema(name);
      if (!handle) continue;
      const auto* op = new flodl::Operator(*handle);
      flodl::operators().emplace(op->full_name, op);
      flodl::make_observable(*op);
    }
  });
}

flodl_error* flodl_op_find(const char* name, size_t length, const flodl_op** out) {
  return flodl::guarded([&] {
    const std::string_view wanted(name, length);
    const auto found = flodl::operators().find(wanted);
    TORCH_CHECK_NOT_IMPLEMENTED(found != flodl::operators().end(), "libtorch has no ", wanted);
    *out = found->second;
  });
}

flodl_error* flodl_op_call(const flodl_op* op, const flodl_value* args, size_t count,
                           flodl_receiver receive, void* context) {
  return flodl::guarded([&] {
    const auto& handle = static_cast<const flodl::Operator*>(op)->handle;
    auto stack = flodl::bind(handle.schema(), {args, count});
    flodl::check_writable(*op, stack);
    try {
      handle.callBoxed(stack);
    } catch (...) {
      flodl::note_failed_writes(*op, {args, count});
      throw;
    }
    if (static_cast<const flodl::Operator*>(op)->returns_rng_state) {
      const auto is_state = [](const c10::IValue& result) {
        return result.isTensor() && result.toTensor().defined() &&
               result.toTensor().scalar_type() == c10::kUInt64;
      };
      std::ranges::replace_if(stack, is_state, c10::IValue(at::Tensor()));
    }
    std::ranges::for_each(stack, flodl::check_representable);
    const flodl::Lent results(stack);
    receive(context, results.data(), results.size());
  });
}

flodl_error* flodl_op_call_kernel(const flodl_op* op, const flodl_value* args, size_t count,
                                  bool grad_enabled, flodl_receiver receive, void* context) {
  return flodl::guarded([&] {
    const auto& handle = static_cast<const flodl::Operator*>(op)->handle;
    auto stack = flodl::bind(handle.schema(), {args, count});
    const c10::AutoGradMode grad_mode(grad_enabled);
    const c10::impl::ExcludeDispatchKeyGuard below(
        (c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset)
            .add(c10::DispatchKey::Python));
    handle.callBoxed(stack);
    const flodl::Lent results(stack);
    receive(context, results.data(), results.size());
  });
}
