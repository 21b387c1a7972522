#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include "barrier.hpp"
#include "handle.hpp"

flodl_error* flodl_manual_seed(uint64_t seed) {
  return flodl::guarded([&] { at::manual_seed(seed); });
}

flodl_error* flodl_generator_new(int32_t device, uint64_t seed, flodl_generator** out) {
  return flodl::guarded([&] {
    at::Generator generator =
        device == FLODL_CPU
            ? at::detail::createCPUGenerator()
            : at::detail::getCUDAHooks().getNewGenerator(flodl::to_device(device).index());
    generator.set_current_seed(seed);
    *out = reinterpret_cast<flodl_generator*>(generator.unsafeReleaseGeneratorImpl());
  });
}

flodl_error* flodl_generator_default(int32_t device, flodl_generator** out) {
  return flodl::guarded([&] {
    at::Generator generator = at::globalContext().defaultGenerator(flodl::to_device(device));
    *out = reinterpret_cast<flodl_generator*>(generator.unsafeReleaseGeneratorImpl());
  });
}

flodl_error* flodl_generator_state(flodl_generator* handle, flodl_tensor** out) {
  return flodl::guarded([&] {
    at::Generator generator = flodl::share(handle);
    const std::scoped_lock alone(generator.mutex());
    *out = flodl::give(generator.get_state());
  });
}

flodl_error* flodl_generator_set_state(flodl_generator* handle, flodl_tensor* state) {
  return flodl::guarded([&] {
    at::Generator generator = flodl::share(handle);
    const std::scoped_lock alone(generator.mutex());
    generator.set_state(flodl::share(state));
  });
}

void flodl_generator_retain(flodl_generator* generator) {
  c10::raw::intrusive_ptr::incref(flodl::impl(generator));
}

void flodl_generator_release(flodl_generator* generator) {
  c10::raw::intrusive_ptr::decref(flodl::impl(generator));
}
