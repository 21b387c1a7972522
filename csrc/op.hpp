#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <vector>

#include "flodl.h"

namespace flodl {

struct Operator : flodl_op {
  explicit Operator(const c10::OperatorHandle& handle);
  Operator(const Operator&) = delete;

  c10::OperatorHandle handle;
  std::string full_name;
  std::vector<const char*> argument_names;
  std::vector<const char*> argument_types;
  // Some results are a generator's state, which only its backward pass needs. They are of UInt64,
  // which flodl lacks.
  bool returns_rng_state = false;
};

// Lets `flodl_observe` see this operator.
void make_observable(const Operator& op);

}  // namespace flodl
