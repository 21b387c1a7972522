// The caller's code inside the backward pass: hooks, custom functions and stand-ins for saved
// tensors.

#include "closure.hpp"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include "barrier.hpp"
#include "handle.hpp"

namespace flodl {
namespace {

using Tensors = std::vector<at::Tensor>;

class Closure final : public torch::CustomClassHolder {
 public:
  explicit Closure(flodl_closure closure) : closure_(closure) {}
  Closure(const Closure&) = delete;
  ~Closure() override { closure_.drop(closure_.context); }

  Tensors call(const Tensors& given, size_t result_count) const {
    std::vector<flodl_tensor*> lent, returned(result_count);
    for (const auto& tensor : given) lent.push_back(lend(tensor));
    const bool done =
        closure_.call(closure_.context, lent.data(), lent.size(), returned.data(), result_count);
    Tensors results = share({returned.data(), result_count});
    for (flodl_tensor* result : returned) {
      if (result) flodl_tensor_release(result);
    }
    TORCH_CHECK(done, "a closure of the backward pass failed");
    return results;
  }

 private:
  flodl_closure closure_;
};

// The hooks on all of a node's outputs. libtorch gives each tensor an entry in the node's list, and
// a hook that added one would move that list while the backward pass goes through it.
struct OutputHooks final : torch::autograd::FunctionPreHook {
  std::vector<std::pair<size_t, c10::intrusive_ptr<Closure>>> hooks;

  static OutputHooks& of(torch::autograd::Node& node) {
    for (const auto& entry : node.tensor_pre_hooks()) {
      if (auto* ours = dynamic_cast<OutputHooks*>(entry.get())) return *ours;
    }
    node.add_tensor_pre_hook(std::make_unique<OutputHooks>());
    return of(node);
  }

  Tensors operator()(const Tensors& given) override {
    Tensors gradients = given;
    for (const auto& [output, hook] : std::vector(hooks)) {
      at::Tensor replacement = hook->call({gradients[output]}, 1)[0];
      if (replacement.defined()) gradients[output] = std::move(replacement);
    }
    return gradients;
  }
};

struct NodeHook final : torch::autograd::FunctionPostHook {
  explicit NodeHook(c10::intrusive_ptr<Closure> closure) : closure(std::move(closure)) {}

  static bool is_on(torch::autograd::Node& node) {
    return std::ranges::any_of(node.post_hooks(), [](const auto& hook) {
      return dynamic_cast<NodeHook*>(hook.get()) != nullptr;
    });
  }

  Tensors operator()(const Tensors& gave, const Tensors& got) override {
    Tensors all = gave;
    all.insert(all.end(), got.begin(), got.end());
    closure->call(all, gave.size());
    return gave;
  }

  c10::intrusive_ptr<Closure> closure;
};

class Arrival final : public torch::autograd::PostAccumulateGradHook {
 public:
  explicit Arrival(flodl_closure closure) : closure_(closure) {}
  void operator()(const at::Tensor&) override { closure_.call({}, 0); }

 private:
  Closure closure_;
};

// The forward pass has run already, so this only takes note of it.
struct Recorded : torch::autograd::Function<Recorded> {
  struct Call {
    Tensors outputs;
    Tensors saved;
    c10::intrusive_ptr<Closure> backward;
  };

  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList inputs,
                         const Call* call) {
    context->save_for_backward(call->saved);
    context->saved_data["backward"] = c10::IValue::make_capsule(call->backward);
    context->saved_data["inputs"] = std::ssize(inputs);
    return call->outputs;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, Tensors given) {
    for (auto& saved : context->get_saved_variables()) given.push_back(std::move(saved));
    const auto closure = context->saved_data["backward"].toCapsule();
    Tensors gradients =
        static_cast<const Closure&>(*closure).call(given, context->saved_data["inputs"].toInt());
    gradients.emplace_back();  // for `call`
    return gradients;
  }
};

thread_local flodl_packer packer = nullptr;

class StandIn final : public torch::autograd::SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override {
    flodl_closure unpack;
    TORCH_CHECK(packer(lend(tensor), &unpack), "a tensor could not be saved");
    unpack_.emplace(unpack);
    counter_ = tensor.unsafeGetTensorImpl()->version_counter();
    version_ = counter_.current_version();
  }

  // libtorch leaves this check to the hooks.
  at::Tensor call_unpack_hook() override {
    TORCH_CHECK(counter_.current_version() == version_,
                "a tensor that is needed for gradient computation has been modified in place");
    return unpack_->call({}, 1)[0];
  }

 private:
  std::optional<Closure> unpack_;
  c10::VariableVersion counter_{c10::VariableVersion::DISABLED};
  uint32_t version_ = 0;
};

// Asking the engine is the only way in which libtorch finds hooks that are not Python's.
struct Engine final : torch::autograd::Engine {
  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return packer ? std::make_unique<StandIn>() : nullptr;
  }
};

}  // namespace

void install_engine() {
  // Never freed, so that it outlives any thread that runs during exit.
  static auto* engine = new Engine;
  torch::autograd::set_default_engine_stub([]() -> torch::autograd::Engine& { return *engine; });
}

}  // namespace flodl

flodl_error* flodl_add_hook(flodl_tensor* tensor, const flodl_closure* hook, uint32_t* id) {
  return flodl::guarded([&] {
    const auto closure = c10::make_intrusive<flodl::Closure>(*hook);
    const at::Tensor hooked = flodl::share(tensor);
    if (const auto node = hooked.grad_fn()) {
      flodl::OutputHooks::of(*node).hooks.emplace_back(hooked.output_nr(), closure);
      return;
    }
    *id = hooked.register_hook([closure](const at::Tensor& gradient) {
      const auto running = closure;  // It may remove itself.
      return running->call({gradient}, 1)[0];
    });
  });
}

flodl_error* flodl_remove_hook(flodl_tensor* tensor, uint32_t id) {
  return flodl::guarded([&] { flodl::share(tensor).remove_hook(id); });
}

flodl_error* flodl_set_arrival_hook(flodl_tensor* tensor, const flodl_closure* hook) {
  return flodl::guarded([&] {
    auto arrival = hook ? std::make_unique<flodl::Arrival>(*hook) : nullptr;
    torch::autograd::impl::set_post_acc_grad_hooks(flodl::share(tensor), std::move(arrival));
  });
}

uint64_t flodl_next_node(void) { return at::sequence_number::peek(); }

uint64_t flodl_running_node(void) {
  const auto node = torch::autograd::get_current_node();
  return node ? node->sequence_nr() : UINT64_MAX;
}

flodl_error* flodl_hook_nodes(flodl_tensor* tensor, uint64_t first, const flodl_closure* hook) {
  return flodl::guarded([&] {
    const auto closure = c10::make_intrusive<flodl::Closure>(*hook);
    std::vector<torch::autograd::Node*> pending{flodl::share(tensor).grad_fn().get()};
    // Asking for a view's node may make it. A leaf's node has the largest number of all.
    const uint64_t end = at::sequence_number::peek();
    while (!pending.empty()) {
      torch::autograd::Node* node = pending.back();
      pending.pop_back();
      if (!node || node->sequence_nr() < first || node->sequence_nr() >= end) continue;
      if (flodl::NodeHook::is_on(*node)) continue;
      node->add_post_hook(std::make_unique<flodl::NodeHook>(closure));
      for (const auto& edge : node->next_edges()) pending.push_back(edge.function.get());
    }
  });
}

flodl_error* flodl_record_function(flodl_tensors inputs, flodl_tensors outputs, flodl_tensors saved,
                                   const flodl_closure* backward, flodl_tensor** out) {
  return flodl::guarded([&] {
    auto closure = c10::make_intrusive<flodl::Closure>(*backward);
    const flodl::Recorded::Call call{flodl::share(outputs), flodl::share(saved), closure};
    flodl::give(flodl::Recorded::apply(at::TensorList(flodl::share(inputs)), &call), out);
  });
}

void flodl_set_packer(flodl_packer packer) { flodl::packer = packer; }
