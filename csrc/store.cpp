#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "barrier.hpp"
#include "c10d.hpp"

flodl_error* flodl_store_new(const char* host, uint32_t port, int32_t listener, double timeout,
                             flodl_store** out) {
  return flodl::guarded([&] {
    c10d::TCPStoreOptions options;
    options.port = static_cast<uint16_t>(port);
    options.timeout = flodl::milliseconds(timeout);
    // This counts the caller in, which a Python server waits for, and itself waits for nobody.
    options.numWorkers = 1;
    // Left to itself, the server would listen on every interface.
    options.isServer = listener >= 0;
    if (options.isServer) options.masterListenFd = listener;
    *out = new flodl_store{c10::make_intrusive<c10d::TCPStore>(host, options)};
  });
}

void flodl_store_free(flodl_store* store) { delete store; }

flodl_error* flodl_store_set(flodl_store* store, const char* key, const char* value) {
  return flodl::guarded([&] { store->store->set(key, std::string(value)); });
}

flodl_error* flodl_store_claim(flodl_store* store, const char* key, const char* value) {
  return flodl::guarded([&] { store->store->compareSet(key, std::string(), std::string(value)); });
}

flodl_error* flodl_store_get(flodl_store* store, const char* key, char* out, size_t room,
                             size_t* length) {
  return flodl::guarded([&] {
    const std::string value = store->store->check({key}) ? store->store->get_to_str(key) : "";
    *length = value.copy(out, room);
  });
}
