// How many threads an operator uses on the CPU.

#include <ATen/Parallel.h>

#include "barrier.hpp"

// libtorch brings its OpenMP runtime along, where the count is per thread.
extern "C" __attribute__((weak, visibility("default"))) void omp_set_num_threads(int);

int32_t flodl_threads(void) { return at::get_num_threads(); }

flodl_error* flodl_set_threads(int32_t count) {
  return flodl::guarded([&] { at::set_num_threads(count); });
}

void flodl_work_alone(void) {
  at::internal::lazy_init_num_threads();  // or it would undo this later
  if (omp_set_num_threads) omp_set_num_threads(1);
}
