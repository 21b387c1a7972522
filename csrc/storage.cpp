// The memory that tensors share, held weakly.

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>

#include "barrier.hpp"
#include "handle.hpp"

namespace flodl {
namespace {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

c10::Storage upgrade(flodl_storage* storage) {
  auto strong = WeakStorage::reclaim_copy(impl(storage)).lock();
  TORCH_CHECK(strong, "the tensor's memory is gone");
  return c10::Storage(std::move(strong));
}

}  // namespace
}  // namespace flodl

flodl_storage* flodl_storage_retain_weak(flodl_tensor* tensor) {
  if (!flodl::impl(tensor)->has_storage()) return nullptr;
  c10::StorageImpl* storage = flodl::impl(tensor)->unsafe_storage().unsafeGetStorageImpl();
  return reinterpret_cast<flodl_storage*>(c10::raw::intrusive_ptr::make_weak(storage));
}

void flodl_storage_release_weak(flodl_storage* storage) {
  c10::raw::weak_intrusive_ptr::decref(flodl::impl(storage));
}

size_t flodl_storage_holders(flodl_storage* storage) {
  return flodl::WeakStorage::reclaim_copy(flodl::impl(storage)).use_count();
}

flodl_error* flodl_storage_view(flodl_storage* handle, const flodl_form* form, flodl_tensor** out) {
  return flodl::guarded([&] {
    c10::Storage storage = flodl::upgrade(handle);
    const c10::IntArrayRef sizes(form->sizes, form->rank), strides(form->strides, form->rank);
    const auto dtype = c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(form->dtype));
    const size_t reach =
        at::detail::computeStorageNbytes(sizes, strides, dtype.itemsize(), form->offset);
    TORCH_CHECK(reach <= storage.nbytes(), "a view needs ", reach, " bytes of ", storage.nbytes());
    const c10::DispatchKeySet keys(c10::computeDispatchKey({}, c10::kStrided, storage.device()));
    at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
    view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, form->offset);
    view._set_conj(form->is_conj);
    view._set_neg(form->is_neg);
    *out = flodl::give(std::move(view));
  });
}

flodl_error* flodl_storage_swap(flodl_storage* first, flodl_storage* second) {
  return flodl::guarded([&] {
    const c10::Storage a = flodl::upgrade(first), b = flodl::upgrade(second);
    TORCH_CHECK(a.nbytes() == b.nbytes() && a.device() == b.device(), "cannot swap ", a.nbytes(),
                " bytes on ", a.device(), " for ", b.nbytes(), " on ", b.device());
    std::swap(a.mutable_data_ptr(), b.mutable_data_ptr());
  });
}

flodl_error* flodl_storage_free(flodl_storage* storage) {
  return flodl::guarded([&] {
    const c10::Storage strong = flodl::upgrade(storage);
    strong.set_data_ptr_noswap(c10::DataPtr(nullptr, strong.device()));
  });
}

flodl_error* flodl_storage_refill(flodl_storage* storage) {
  return flodl::guarded([&] {
    const c10::Storage strong = flodl::upgrade(storage);
    if (strong.data() || !strong.allocator()) return;
    const c10::DeviceGuard on_device(strong.device());
    strong.set_data_ptr_noswap(strong.allocator()->allocate(strong.nbytes()));
  });
}
