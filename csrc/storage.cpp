// The memory that tensors share, held weakly, and storages over memory that is not their own.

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

at::Tensor tensor_over(c10::Storage storage, caffe2::TypeMeta dtype) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey({}, c10::kStrided, storage.device()));
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
}

at::Tensor vector_over(c10::Storage storage) {
  const auto bytes = static_cast<int64_t>(storage.nbytes());
  at::Tensor vector = tensor_over(std::move(storage), caffe2::TypeMeta::Make<uint8_t>());
  vector.unsafeGetTensorImpl()->set_sizes_contiguous({bytes});
  return vector;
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
    at::Tensor view = flodl::tensor_over(std::move(storage), dtype);
    view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, form->offset);
    if (form->is_number) view.unsafeGetTensorImpl()->set_wrapped_number(true);
    view._set_conj(form->is_conj);
    view._set_neg(form->is_neg);
    *out = flodl::give(std::move(view));
  });
}

flodl_error* flodl_storage_wrap(int32_t device, size_t address, size_t bytes, flodl_tensor* owner,
                                flodl_tensor** out) {
  return flodl::guarded([&] {
    const c10::Device place = flodl::to_device(device);
    c10::DataPtr memory(
        reinterpret_cast<void*>(address),
        owner ? new c10::Storage(flodl::impl(owner)->storage()) : nullptr,
        [](void* kept) { delete static_cast<c10::Storage*>(kept); }, place);
    c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, std::move(memory),
                         c10::GetAllocator(place.type()), /*resizable=*/true);
    *out = flodl::give(flodl::vector_over(std::move(storage)));
  });
}

flodl_error* flodl_storage_borrow(int32_t device, size_t address, size_t bytes, void* context,
                                  flodl_storage_release release, flodl_tensor** out) {
  return flodl::guarded([&] {
    c10::DataPtr memory(reinterpret_cast<void*>(address), context, release,
                        flodl::to_device(device));
    *out = flodl::give(
        flodl::vector_over({c10::Storage::use_byte_size_t(), bytes, std::move(memory)}));
  });
}

flodl_error* flodl_placeholder_allocate(flodl_storage* storage) {
  return flodl::guarded([&] {
    const c10::Storage strong = flodl::upgrade(storage);
    const c10::DeviceGuard on_device(strong.device());
    strong.set_data_ptr_noswap(strong.allocator()->allocate(strong.nbytes()));
  });
}

flodl_error* flodl_placeholder_poison(flodl_storage* storage, const char* message) {
  return flodl::guarded([&] {
    const c10::Storage strong = flodl::upgrade(storage);
    strong.set_data_ptr_noswap(c10::DataPtr(nullptr, strong.device()));
    strong.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
  });
}

flodl_error* flodl_placeholder_resize(flodl_tensor* handle, const flodl_form* form, size_t bytes) {
  return flodl::guarded([&] {
    c10::TensorImpl* tensor = flodl::impl(handle);
    tensor->storage().set_nbytes(std::max(bytes, tensor->storage().nbytes()));
    tensor->set_sizes_and_strides(c10::IntArrayRef(form->sizes, form->rank),
                                  c10::IntArrayRef(form->strides, form->rank), form->offset);
  });
}
