#include <ATen/ops/from_blob.h>
#include <c10/util/error.h>
#include <sys/mman.h>
#include <unistd.h>

#include "barrier.hpp"
#include "handle.hpp"

flodl_error* flodl_tensor_map(int32_t file, uint64_t offset, size_t size, flodl_tensor** out) {
  return flodl::guarded([&] {
    const size_t before = offset % sysconf(_SC_PAGESIZE), whole = before + size;
    void* pages = mmap(nullptr, whole, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, offset - before);
    TORCH_CHECK(pages != MAP_FAILED, "cannot map the file: ", c10::utils::str_error(errno));
    const auto unmap = [=](void*) { munmap(pages, whole); };
    *out = flodl::give(at::from_blob(static_cast<char*>(pages) + before,
                                     {static_cast<int64_t>(size)}, unmap, c10::kByte));
  });
}
