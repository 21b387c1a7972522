// How many threads an operator uses on the CPU.

#include <ATen/Parallel.h>

#include "barrier.hpp"

// libtorch brings its OpenMP runtime along, where the count is per thread.
extern "C" __attribute__((weak, visibility("default"))) void omp_set_num_threads(int);
// On x86-64 it has MKL too, which keeps a count of its own.
extern "C" __attribute__((weak, visibility("default"))) int MKL_Set_Num_Threads_Local(int);

int32_t flodl_threads(void) { return at::get_num_threads(); }

flodl_error* flodl_set_threads(int32_t count) {
  return flodl::guarded([&] { at::set_num_threads(count); });
}

void flodl_work_alone(void) {
  // libtorch sets a thread's count when it first asks for it, which would undo this. Its inline
  // `lazy_init_num_threads` would not do: each shared object has its own flag for that.
  at::get_num_threads();
  if (omp_set_num_threads) omp_set_num_threads(1);
  if (MKL_Set_Num_Threads_Local) MKL_Set_Num_Threads_Local(1);
}
