// Between the C interface's handles and libtorch's objects.

#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include "flodl.h"

namespace flodl {

inline c10::TensorImpl* impl(flodl_tensor* handle) {
  return reinterpret_cast<c10::TensorImpl*>(handle);
}

inline c10::StorageImpl* impl(flodl_storage* handle) {
  return reinterpret_cast<c10::StorageImpl*>(handle);
}

inline c10::GeneratorImpl* impl(flodl_generator* handle) {
  return reinterpret_cast<c10::GeneratorImpl*>(handle);
}

// A null handle is the undefined tensor.
inline at::Tensor share(flodl_tensor* handle) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return handle ? at::Tensor(Pointer::reclaim_copy(impl(handle))) : at::Tensor();
}

inline std::vector<at::Tensor> share(flodl_tensors handles) {
  std::vector<at::Tensor> tensors;
  for (size_t i = 0; i < handles.count; ++i) tensors.push_back(share(handles.items[i]));
  return tensors;
}

inline at::Generator share(flodl_generator* handle) {
  return at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(impl(handle)));
}

inline flodl_tensor* lend(const at::Tensor& tensor) {
  return tensor.defined() ? reinterpret_cast<flodl_tensor*>(tensor.unsafeGetTensorImpl()) : nullptr;
}

inline flodl_tensor* give(at::Tensor tensor) {
  if (!tensor.defined()) return nullptr;
  return reinterpret_cast<flodl_tensor*>(tensor.unsafeReleaseTensorImpl());
}

inline void give(std::vector<at::Tensor> tensors, flodl_tensor** out) {
  for (at::Tensor& tensor : tensors) *out++ = give(std::move(tensor));
}

inline c10::Device to_device(int64_t device) {
  if (device == FLODL_CPU) return c10::kCPU;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(device)};
}

inline int32_t from_device(c10::Device device) {
  return device.is_cuda() ? std::max<int32_t>(device.index(), 0) : int32_t{FLODL_CPU};
}

}  // namespace flodl
