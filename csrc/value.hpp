// Between `flodl_value` and the dispatcher's `IValue`.

#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>
#include <c10/util/SmallVector.h>

#include <forward_list>
#include <vector>

#include "handle.hpp"

namespace flodl {

// No tensor is this long, and libtorch's size arithmetic overflows not far above it.
constexpr uint64_t kLargestSize = uint64_t{1} << 56;

inline int64_t checked_size(uint64_t size) {
  TORCH_CHECK_VALUE(size <= kLargestSize, "the size ", size, " is too large");
  return static_cast<int64_t>(size);
}

template <typename T>
c10::ArrayRef<T> items(const flodl_value& value) {
  if (value.integer == 0) return {};
  return {static_cast<const T*>(value.pointer), static_cast<size_t>(value.integer)};
}

inline const c10::Type& without_optional(const c10::Type& type) {
  const auto* optional = type.castRaw<c10::OptionalType>();
  return optional ? *optional->getElementType() : type;
}

inline c10::IValue to_ivalue(const flodl_value& value, const c10::Type& expected) {
  void* pointer = const_cast<void*>(value.pointer);
  switch (value.kind) {
    case FLODL_VALUE_NONE:
      return expected.kind() == c10::TensorType::Kind ? c10::IValue(at::Tensor()) : c10::IValue();
    case FLODL_VALUE_BOOL:
      return value.integer != 0;
    case FLODL_VALUE_INT:
      return value.integer;
    case FLODL_VALUE_SIZE:
      return checked_size(value.integer);
    case FLODL_VALUE_FLOAT:
      return value.real;
    case FLODL_VALUE_COMPLEX:
      return c10::complex<double>(value.real, value.imaginary);
    case FLODL_VALUE_DEVICE:
      return to_device(value.integer);
    case FLODL_VALUE_TENSOR:
      return share(static_cast<flodl_tensor*>(pointer));
    case FLODL_VALUE_GENERATOR:
      return share(static_cast<flodl_generator*>(pointer));
    case FLODL_VALUE_STRING:
      return std::string(static_cast<const char*>(pointer), value.integer);
    case FLODL_VALUE_SIZES:
      for (uint64_t size : items<uint64_t>(value)) checked_size(size);
      [[fallthrough]];
    case FLODL_VALUE_INTS:
      return c10::List<int64_t>(items<int64_t>(value));
    case FLODL_VALUE_LIST: {
      const auto* type = without_optional(expected).castRaw<c10::ListType>();
      TORCH_CHECK_TYPE(type, "expected ", expected.str(), ", got a list");
      c10::impl::GenericList list(type->getElementType());
      list.reserve(value.integer);
      for (const auto& item : items<flodl_value>(value)) {
        list.push_back(to_ivalue(item, *type->getElementType()));
      }
      return list;
    }
    default:
      TORCH_CHECK_TYPE(false, "expected ", expected.str(), ", got a value of kind ", value.kind);
  }
}

// Lends `IValue`s to C. It must not outlive them.
class Lent {
 public:
  explicit Lent(c10::ArrayRef<c10::IValue> values) {
    for (const auto& value : values) values_.push_back(lend(value));
  }

  const flodl_value* data() const { return values_.data(); }
  size_t size() const { return values_.size(); }

 private:
  static flodl_value make(int32_t kind, int64_t integer = 0, const void* pointer = nullptr) {
    return {kind, integer, 0, 0, pointer};
  }

  flodl_value lend(const c10::IValue& value) {
    if (value.isTensor()) {
      const at::Tensor& tensor = value.toTensor();
      if (!tensor.defined()) return make(FLODL_VALUE_NONE);
      return make(FLODL_VALUE_TENSOR, 0, tensor.unsafeGetTensorImpl());
    }
    if (value.isNone()) return make(FLODL_VALUE_NONE);
    if (value.isBool()) return make(FLODL_VALUE_BOOL, value.toBool());
    if (value.isInt()) return make(FLODL_VALUE_INT, value.toInt());
    if (value.isDouble()) return {FLODL_VALUE_FLOAT, 0, value.toDouble(), 0, nullptr};
    if (value.isComplexDouble()) {
      const auto number = value.toComplexDouble();
      return {FLODL_VALUE_COMPLEX, 0, number.real(), number.imag(), nullptr};
    }
    if (value.isDevice()) return make(FLODL_VALUE_DEVICE, from_device(value.toDevice()));
    if (value.isGenerator()) {
      return make(FLODL_VALUE_GENERATOR, 0, value.toGenerator().unsafeGetGeneratorImpl());
    }
    if (value.isString()) {
      const std::string& text = value.toStringRef();
      return make(FLODL_VALUE_STRING, std::ssize(text), text.data());
    }
    if (value.isList()) {
      auto& list = lists_.emplace_front();
      list.reserve(value.toListRef().size());
      for (const auto& item : value.toListRef()) list.push_back(lend(item));
      return make(FLODL_VALUE_LIST, std::ssize(list), list.data());
    }
    return make(FLODL_VALUE_OPAQUE);
  }

  c10::SmallVector<flodl_value, 8> values_;
  std::forward_list<std::vector<flodl_value>> lists_;
};

}  // namespace flodl
