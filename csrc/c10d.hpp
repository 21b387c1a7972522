// What the handles of c10d's objects point to.

#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "flodl.h"

struct flodl_store {
  c10::intrusive_ptr<c10d::Store> store;
};

struct flodl_backend {
  c10::intrusive_ptr<c10d::Backend> backend;
};

struct flodl_work {
  c10::intrusive_ptr<c10d::Work> work;
};

namespace flodl {

inline std::chrono::milliseconds milliseconds(double seconds) {
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

inline c10::intrusive_ptr<c10d::Store> store_of(const flodl_member& member) {
  return c10::make_intrusive<c10d::PrefixStore>(member.prefix, member.store->store);
}

}  // namespace flodl
