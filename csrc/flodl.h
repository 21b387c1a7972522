// The C interface between Rust and libtorch.
//
// A function that can fail returns null on success, or an error for `flodl_error_free`. No
// exception leaves any function. A device is a CUDA index, or FLODL_CPU.
//
// `flodl_cuda_*` functions are built from `cuda/` into a second shared object, so that the rest
// still loads where libtorch's CUDA libraries do not.

#ifndef FLODL_H
#define FLODL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { FLODL_CPU = -1 };

typedef struct flodl_tensor flodl_tensor;        // c10::TensorImpl
typedef struct flodl_storage flodl_storage;      // c10::StorageImpl
typedef struct flodl_generator flodl_generator;  // c10::GeneratorImpl
typedef struct flodl_event flodl_event;          // what a cudaEvent_t points to
typedef struct flodl_stream flodl_stream;        // what a cudaStream_t points to
typedef struct flodl_range flodl_range;          // at::RecordFunction
typedef struct flodl_answer flodl_answer;
typedef struct flodl_graph flodl_graph;
typedef struct flodl_store flodl_store;
typedef struct flodl_backend flodl_backend;
typedef struct flodl_work flodl_work;

// ---- error.cpp

enum {
  FLODL_ERROR_OTHER = 0,
  FLODL_ERROR_INDEX = 1,
  FLODL_ERROR_VALUE = 2,
  FLODL_ERROR_TYPE = 3,
  FLODL_ERROR_NOT_IMPLEMENTED = 4,
  FLODL_ERROR_OUT_OF_MEMORY = 5,
  FLODL_ERROR_CUDA = 6,
};

typedef struct flodl_error {
  int32_t kind;
  int32_t cuda_code;  // with FLODL_ERROR_CUDA
  char* message;
} flodl_error;

void flodl_error_free(flodl_error* error);

// ---- value.hpp: an argument or a result of an operator. It borrows all that it points to.

enum {
  FLODL_VALUE_DEFAULT = 0,  // whatever the schema gives
  FLODL_VALUE_NONE = 1,
  FLODL_VALUE_BOOL = 2,       // integer
  FLODL_VALUE_INT = 3,        // integer
  FLODL_VALUE_SIZE = 4,       // integer, to be read as unsigned
  FLODL_VALUE_FLOAT = 5,      // real
  FLODL_VALUE_COMPLEX = 6,    // real, imaginary
  FLODL_VALUE_DEVICE = 7,     // integer
  FLODL_VALUE_TENSOR = 8,     // pointer
  FLODL_VALUE_GENERATOR = 9,  // pointer
  FLODL_VALUE_STRING = 10,    // pointer to `integer` bytes
  FLODL_VALUE_INTS = 11,      // pointer to `integer` int64_t
  FLODL_VALUE_SIZES = 12,     // pointer to `integer` size_t
  FLODL_VALUE_LIST = 13,      // pointer to `integer` flodl_value
  FLODL_VALUE_OPAQUE = 14,    // something that has no form here
};

typedef struct flodl_value {
  int32_t kind;
  int64_t integer;
  double real;
  double imaginary;
  const void* pointer;
} flodl_value;

// ---- op.cpp

// Lives as long as the process. In each mask, bit i stands for argument i.
typedef struct flodl_op {
  const char* name;              // "aten::add.Tensor"
  const char* const* arguments;  // their names
  const char* const* types;      // as the schema writes them, such as "SymInt[]?"
  size_t argument_count;
  uint64_t untouched;   // only its shape matters, or a view is made of it
  uint64_t writes;      // its elements may be written
  uint64_t statistics;  // among those, written only if `training` is not given as false
  uint64_t training;
  uint64_t non_blocking;
  bool is_random;     // draws from a generator
  bool reads_values;  // the host needs a tensor's values, for a result or for its shape
  bool is_view;       // it makes views or changes a shape, and touches no element
} flodl_op;

typedef void (*flodl_receiver)(void* context, const flodl_value* results, size_t count);

// Sets up the operators, the host's allocator and the autograd engine. Call it once, before
// anything uses libtorch.
flodl_error* flodl_init(void);
flodl_error* flodl_op_find(const char* name, size_t length, const flodl_op** out);
// Arguments left off the end take their defaults. `receive` is lent the results. It is an
// error if one has a dtype that Rust has no name for.
flodl_error* flodl_op_call(const flodl_op* op, const flodl_value* args, size_t count,
                           flodl_receiver receive, void* context);
// The same from where an observer sees a call: below autograd and autocast, unobserved, and for any
// dtype.
flodl_error* flodl_op_call_kernel(const flodl_op* op, const flodl_value* args, size_t count,
                                  bool grad_enabled, flodl_receiver receive, void* context);

// ---- observe.cpp

// Called with an operator's arguments before it runs, and with its results and no `answer`
// afterwards. Returning false makes the operator fail.
typedef bool (*flodl_observer)(const flodl_op* op, flodl_answer* answer, const flodl_value* values,
                               size_t count);

// The operator then does not run, and has these results.
flodl_error* flodl_answer_give(flodl_answer* answer, const flodl_value* results, size_t count);

// Shows this thread's operators below autograd to `observer`, or to nobody if it is null.
void flodl_observe(flodl_observer observer);

// ---- tensor.cpp

// The pointers are valid until the next call that is given the tensor.
typedef struct flodl_tensor_info {
  const int64_t* sizes;
  const int64_t* strides;
  size_t rank;
  int64_t numel;
  int64_t offset;
  const flodl_storage* storage;
  void* storage_data;
  size_t storage_bytes;
  size_t element_size;
  int32_t dtype;  // c10::ScalarType
  int32_t device;
  uint32_t holders;       // how many references to the tensor there are
  uint32_t version;       // counts writes in place
  uint32_t hook_changes;  // counts gradient hooks added and removed
  bool requires_grad;
  bool is_contiguous;
  bool is_dense;   // no gaps and no overlap, in any order of axes
  bool is_number;  // libtorch made it of a number, and it has no say in a result's dtype
  bool is_conj;
  bool is_neg;
} flodl_tensor_info;

void flodl_tensor_retain(flodl_tensor* tensor);
void flodl_tensor_release(flodl_tensor* tensor);
void flodl_tensor_describe(flodl_tensor* tensor, flodl_tensor_info* out);
// Both copy exactly the tensor's elements, in row-major order. A written bool is 0 or 1.
flodl_error* flodl_tensor_copy_from_host(flodl_tensor* tensor, const void* source);
flodl_error* flodl_tensor_copy_to_host(flodl_tensor* tensor, void* destination);
// Only queues the copy, on the current stream. `host` must be pinned, and outlive the copy.
flodl_error* flodl_tensor_queue_copy(flodl_tensor* tensor, void* host, bool to_host);
// Another tensor over the same elements, with no history. No observer sees this.
flodl_error* flodl_tensor_alias(flodl_tensor* tensor, flodl_tensor** out);
flodl_error* flodl_tensor_set_data(flodl_tensor* tensor, flodl_tensor* data);

// A weak reference keeps an address from being reused, but not the memory of the elements.
void flodl_tensor_retain_weak(flodl_tensor* tensor);
void flodl_tensor_release_weak(flodl_tensor* tensor);
flodl_tensor* flodl_tensor_upgrade(flodl_tensor* tensor);  // null if it is gone

// ---- storage.cpp

// How a tensor reads a storage.
typedef struct flodl_form {
  const int64_t* sizes;
  const int64_t* strides;
  size_t rank;
  int64_t offset;
  int32_t dtype;  // c10::ScalarType
  bool is_number;
  bool is_conj;
  bool is_neg;
} flodl_form;

flodl_storage* flodl_storage_retain_weak(flodl_tensor* tensor);  // null if it has none
void flodl_storage_release_weak(flodl_storage* storage);
size_t flodl_storage_holders(flodl_storage* storage);
// A tensor with no history. It fails if the storage is gone or too small.
flodl_error* flodl_storage_view(flodl_storage* storage, const flodl_form* form, flodl_tensor** out);
// A vector of bytes in a new storage, over memory that it does not own. It keeps `owner` alive,
// which may be null.
flodl_error* flodl_storage_wrap(int32_t device, size_t address, size_t bytes, flodl_tensor* owner,
                                flodl_tensor** out);
typedef void (*flodl_storage_release)(void* context);
// Likewise, over another library's memory, and it cannot be resized. `release` is called once, on
// any thread, even if this fails.
flodl_error* flodl_storage_borrow(int32_t device, size_t address, size_t bytes, void* context,
                                  flodl_storage_release release, flodl_tensor** out);
// These three are for a placeholder: a storage that wraps an address which nothing reads.
// Gives it memory of its own, with any values.
flodl_error* flodl_placeholder_allocate(flodl_storage* storage);
// Makes each later use of its elements fail with this message.
flodl_error* flodl_placeholder_poison(flodl_storage* storage, const char* message);
// Gives a tensor other sizes and strides, and its storage at least `bytes`.
flodl_error* flodl_placeholder_resize(flodl_tensor* tensor, const flodl_form* form, size_t bytes);

// ---- map.cpp

// A vector of bytes over a private mapping of part of an open file. `size` is not zero.
flodl_error* flodl_tensor_map(int32_t file, uint64_t offset, size_t size, flodl_tensor** out);

// ---- copy.cpp

// memcpy, on libtorch's threads.
flodl_error* flodl_copy_bytes(void* to, const void* from, size_t count);

// ---- autograd.cpp

flodl_error* flodl_set_requires_grad(flodl_tensor* tensor, bool required);
flodl_error* flodl_is_leaf(flodl_tensor* tensor, bool* out);
flodl_tensor* flodl_grad(flodl_tensor* tensor);                         // null if it has none
flodl_error* flodl_set_grad(flodl_tensor* tensor, flodl_tensor* grad);  // null unsets it
// The tensor that autograd knows this one to be a view of, or null.
flodl_tensor* flodl_view_base(flodl_tensor* tensor);
// Counts a write that libtorch did not see, so that a backward pass which needs the old values
// fails.
flodl_error* flodl_note_write(flodl_tensor* tensor);
flodl_error* flodl_retain_grad(flodl_tensor* tensor);

typedef struct flodl_pass {
  flodl_tensor* root;
  flodl_tensor* gradient;  // may be null
  bool retain_graph;
  bool create_graph;
} flodl_pass;

flodl_error* flodl_backward(const flodl_pass* pass);
// Accumulates nothing. `out` gets the gradient of each input, or null if it is unused.
flodl_error* flodl_differentiate(const flodl_pass* pass, flodl_tensor* const* inputs, size_t count,
                                 flodl_tensor** out);

// ---- closure.cpp: the caller's code, inside the backward pass.

// It is lent `given`, and may put tensors that it gives away in `results`, which are null at first.
// Returning false makes the pass fail.
typedef bool (*flodl_closure_call)(void* context, flodl_tensor* const* given, size_t count,
                                   flodl_tensor** results, size_t result_count);
typedef void (*flodl_closure_drop)(void* context);

// A function that is given one owns it, even if it fails.
typedef struct flodl_closure {
  void* context;
  flodl_closure_call call;
  flodl_closure_drop drop;
} flodl_closure;

// The hook is given the gradient, and has one result: another gradient, or null. Only a leaf's hook
// gets an `id`, by which it can be removed.
flodl_error* flodl_add_hook(flodl_tensor* tensor, const flodl_closure* hook, uint32_t* id);
flodl_error* flodl_remove_hook(flodl_tensor* tensor, uint32_t id);
// A leaf has at most one of these, which is called with nothing once its gradient has been added
// to. Null removes it.
flodl_error* flodl_set_arrival_hook(flodl_tensor* tensor, const flodl_closure* hook);

// The number that this thread's next autograd node gets.
uint64_t flodl_next_node(void);
// That of the node which this thread is running. It is UINT64_MAX for none, and for one that adds
// to a leaf's gradient.
uint64_t flodl_running_node(void);
// The hook is called after each node of the tensor's history whose number is `first` or more. It is
// given the gradients that the node gave and then those that it got, and has a result for each of
// the former, which is not used.
flodl_error* flodl_hook_nodes(flodl_tensor* tensor, uint64_t first, const flodl_closure* hook);

typedef struct flodl_tensors {
  flodl_tensor* const* items;
  size_t count;
} flodl_tensors;

// Gives in `out` the outputs with a history. `backward` is given their gradients and then the saved
// tensors, and has a result for each input.
flodl_error* flodl_record_function(flodl_tensors inputs, flodl_tensors outputs, flodl_tensors saved,
                                   const flodl_closure* backward, flodl_tensor** out);

// Is lent a tensor that is being saved for the backward pass, and makes a closure whose one result
// stands in for it then. Returning false makes the operator fail.
typedef bool (*flodl_packer)(flodl_tensor* tensor, flodl_closure* out);

// For this thread; null for none.
void flodl_set_packer(flodl_packer packer);

// ---- switch.cpp

enum {
  // Per thread:
  FLODL_SWITCH_GRAD = 0,
  FLODL_SWITCH_INFERENCE = 1,
  FLODL_SWITCH_AUTOCAST = 2,
  FLODL_SWITCH_AUTOCAST_F16 = 3,  // or else bf16
  FLODL_SWITCH_FP8 = 4,
  // Per process:
  FLODL_SWITCH_DETERMINISTIC = 5,
  FLODL_SWITCH_CUDNN_BENCHMARK = 6,
  FLODL_SWITCH_MATMUL_TF32 = 7,
  FLODL_SWITCH_CUDNN_TF32 = 8,
  FLODL_SWITCH_FUSED_ATTENTION = 9,
  FLODL_SWITCH_COUNT = 10,
};

bool flodl_switch(int32_t which);
flodl_error* flodl_set_switch(int32_t which, bool on);

// ---- threads.cpp

int32_t flodl_threads(void);
flodl_error* flodl_set_threads(int32_t count);
// Operators that this thread calls will use no other.
void flodl_work_alone(void);

// ---- generator.cpp

flodl_error* flodl_manual_seed(uint64_t seed);
flodl_error* flodl_generator_new(int32_t device, uint64_t seed, flodl_generator** out);
flodl_error* flodl_generator_default(int32_t device, flodl_generator** out);
// The state is a tensor of bytes on the CPU.
flodl_error* flodl_generator_state(flodl_generator* generator, flodl_tensor** out);
flodl_error* flodl_generator_set_state(flodl_generator* generator, flodl_tensor* state);
void flodl_generator_retain(flodl_generator* generator);
void flodl_generator_release(flodl_generator* generator);

// ---- profiler.cpp

// A named range of this thread, for NVTX and the profiler. Ranges nest, and each must be ended,
// even if it is null.
flodl_error* flodl_range_begin(const char* name, size_t length, flodl_range** out);
void flodl_range_end(flodl_range* range);
// A point in this thread's operators, for the profiler alone.
flodl_error* flodl_profiler_mark(const char* name, size_t length);

// The numbers are Kineto's.
enum {
  FLODL_ACTIVITY_OP = 0,
  FLODL_ACTIVITY_RANGE = 1,
  FLODL_ACTIVITY_COPY = 3,
  FLODL_ACTIVITY_FILL = 4,
  FLODL_ACTIVITY_KERNEL = 5,
  FLODL_ACTIVITY_RUNTIME_CALL = 7,
  FLODL_ACTIVITY_DRIVER_CALL = 8,
};

typedef struct flodl_activity {
  int32_t kind;
  int32_t device;
  const char* name;
  int64_t track;  // a thread or a stream
  uint64_t start_ns;
  uint64_t end_ns;
  uint64_t id;     // operators have one series, and CUDA's calls share another with their work
  uint64_t op_id;  // of the operator that asked for this, or zero
} flodl_activity;

typedef void (*flodl_activity_receiver)(void* context, const flodl_activity* activity);

// At most one thread may profile at a time, and the same must stop.
flodl_error* flodl_profiler_start(bool with_cuda);
flodl_error* flodl_profiler_stop(flodl_activity_receiver receive, void* context);

// ---- store.cpp: c10d's TCP store, for any thread. Times are in seconds.

// A client. Unless `listener` is -1, it also takes over that socket and is the server.
flodl_error* flodl_store_new(const char* host, uint32_t port, int32_t listener, double timeout,
                             flodl_store** out);
void flodl_store_free(flodl_store* store);
flodl_error* flodl_store_set(flodl_store* store, const char* key, const char* value);
// Sets the key unless it is set.
flodl_error* flodl_store_claim(flodl_store* store, const char* key, const char* value);
// As much of the value as fits, and nothing if the key is not set.
flodl_error* flodl_store_get(flodl_store* store, const char* key, char* out, size_t room,
                             size_t* length);

// ---- collective.cpp, which also defines the operator `flodl::collective`.

typedef struct flodl_member {
  flodl_store* store;
  const char* prefix;  // of the backend's keys there
  int32_t rank;
  int32_t size;
  double timeout;
} flodl_member;

// It listens at `address` or, if that is empty, where PyTorch would.
flodl_error* flodl_gloo_new(const flodl_member* member, const char* address, flodl_backend** out);
// `at_once` gives up the work that is under way, and may be asked for by any thread.
flodl_error* flodl_backend_stop(flodl_backend* backend, bool at_once);
// For NCCL: whether it has given up some work.
bool flodl_backend_has_failed(flodl_backend* backend);
void flodl_backend_free(flodl_backend* backend);

enum {
  FLODL_ALL_REDUCE = 0,
  FLODL_BROADCAST = 1,
  FLODL_ALL_GATHER = 2,
  FLODL_REDUCE_SCATTER = 3,
  FLODL_BARRIER = 4,
  FLODL_ALL_TO_ALL = 5,
};

// c10d trusts all ranks to give the same kind, sizes and dtype.
typedef struct flodl_collective {
  int32_t kind;
  int32_t argument;     // the root; or 0 to 3 for sum, product, largest and smallest
  flodl_tensor* input;  // the first two kinds work on the output alone
  flodl_tensor* output;
} flodl_collective;

flodl_error* flodl_work_start(flodl_backend* backend, const flodl_collective* collective,
                              flodl_work** out);
// With zero seconds it has no limit, and NCCL only orders the current stream.
flodl_error* flodl_work_wait(flodl_work* work, double seconds, bool* done);
void flodl_work_free(flodl_work* work);

// ---- cuda/device.cpp

// Each is 1000 times the major number plus 10 times the minor; 0 for a driver that is missing.
flodl_error* flodl_cuda_versions(int32_t* runtime, int32_t* driver);
// Fails with the reason if no device can be used.
flodl_error* flodl_cuda_init(int32_t* device_count);
flodl_error* flodl_cuda_current_device(int32_t* out);
flodl_error* flodl_cuda_set_device(int32_t device);
// Likewise, but it opens no context on a device that has none.
flodl_error* flodl_cuda_restore_device(int32_t device);
flodl_error* flodl_cuda_synchronize(int32_t device);

typedef struct flodl_properties {
  int32_t major;
  int32_t minor;
  int32_t multiprocessors;
  int32_t threads_per_block;
  int32_t threads_per_multiprocessor;
  size_t total_memory;
  size_t l2_cache;
  size_t shared_memory_per_block;
  uint64_t uuid_start;  // the bytes of its UUID, as they lie in memory
  uint64_t uuid_end;
} flodl_properties;

// `name` gets a C string of at most `capacity` bytes.
flodl_error* flodl_cuda_properties(int32_t device, flodl_properties* out, char* name,
                                   size_t capacity);
// The error with which every CUDA call now fails, if there is one.
flodl_error* flodl_cuda_lasting_error(void);

// ---- cuda/event.cpp

flodl_error* flodl_cuda_event_new(int32_t device, bool timed, bool blocking, flodl_event** out);
void flodl_cuda_event_free(flodl_event* event, int32_t device);
flodl_error* flodl_cuda_event_record(flodl_event* event, int32_t device, flodl_stream* stream);
// In a capture: each launch of the graph records the event, for the host and all streams to see.
flodl_error* flodl_cuda_event_record_in_graph(flodl_event* event, flodl_stream* stream);
flodl_error* flodl_cuda_event_query(flodl_event* event, int32_t device, bool* complete);
flodl_error* flodl_cuda_event_synchronize(flodl_event* event, int32_t device);
flodl_error* flodl_cuda_event_elapsed(flodl_event* start, flodl_event* end, int32_t device,
                                      float* milliseconds);

// ---- cuda/stream.cpp: a null stream is the device's default one. It also defines the operator
// `flodl::stall`.

// There is no way to destroy it: libtorch's allocators never forget a stream.
flodl_error* flodl_cuda_stream_new(int32_t device, bool high_priority, flodl_stream** out);
flodl_error* flodl_cuda_stream_device(flodl_stream* stream, int32_t* out);
flodl_error* flodl_cuda_stream_current(int32_t device, flodl_stream** out);
flodl_error* flodl_cuda_stream_set_current(int32_t device, flodl_stream* stream);
flodl_error* flodl_cuda_stream_query(int32_t device, flodl_stream* stream, bool* complete);
flodl_error* flodl_cuda_stream_synchronize(int32_t device, flodl_stream* stream);
flodl_error* flodl_cuda_stream_wait(int32_t device, flodl_stream* stream, flodl_event* event);
flodl_error* flodl_cuda_stream_stall(int32_t device, flodl_stream* stream, double seconds);

// ---- cuda/memory.cpp

typedef struct flodl_memory {
  size_t allocated;
  size_t peak_allocated;
  size_t reserved;
  size_t peak_reserved;
  size_t free;
  size_t total;
} flodl_memory;

flodl_error* flodl_cuda_memory(int32_t device, flodl_memory* out);
flodl_error* flodl_cuda_reset_peak_memory(int32_t device);
flodl_error* flodl_cuda_empty_cache(void);
// FLODL_CPU unless a GPU has the memory at this address.
flodl_error* flodl_cuda_device_of(size_t address, int32_t* out);

// It is called under the allocator's lock, with no bytes for a block that is freed.
typedef void (*flodl_block_watcher)(int32_t device, size_t address, size_t bytes);
// For the blocks of at least that size. It fails with the cudaMallocAsync backend.
flodl_error* flodl_cuda_watch_blocks(size_t least_bytes, flodl_block_watcher watcher);

// ---- cuda/ipc.cpp: a handle is the 64 bytes by which another process opens something.

flodl_error* flodl_cuda_ipc_event_new(int32_t device, void* handle, flodl_event** out);
flodl_error* flodl_cuda_ipc_event_open(int32_t device, const void* handle, flodl_event** out);
// An allocation of its own, since a handle opens all of one.
flodl_error* flodl_cuda_ipc_memory_new(int32_t device, size_t bytes, void* handle, size_t* address);
flodl_error* flodl_cuda_ipc_memory_open(int32_t device, const void* handle, size_t* address,
                                        size_t* bytes);
void flodl_cuda_ipc_memory_free(int32_t device, size_t address,
                                bool was_opened);  // waits for the GPU

// ---- cuda/allocator.cpp

typedef void* (*flodl_allocate)(void* context, size_t bytes);  // null leaves it to libtorch
typedef bool (*flodl_release)(void* context, void* memory);    // false if it is not its own

typedef struct flodl_allocator {
  void* context;
  flodl_allocate allocate;
  flodl_release release;
} flodl_allocator;

// This thread's operators ask it first for their GPU memory, until this is called with null.
void flodl_cuda_redirect_allocations(const flodl_allocator* to);

// ---- cuda/addresses.cpp: all addresses and sizes are multiples of 2 MiB.

flodl_error* flodl_cuda_addresses_reserve(int32_t device, size_t bytes, size_t* out);
flodl_error* flodl_cuda_addresses_free(int32_t device, size_t address, size_t bytes);
// Puts new memory behind reserved addresses.
flodl_error* flodl_cuda_addresses_map(int32_t device, size_t address, size_t bytes);
// Repeats the memory of an earlier `map` all over them, which takes no more.
flodl_error* flodl_cuda_addresses_mirror(int32_t device, size_t original, size_t original_bytes,
                                         size_t address, size_t bytes);
// It does not wait for the work that uses them.
flodl_error* flodl_cuda_addresses_unmap(int32_t device, size_t address, size_t bytes);

// ---- cuda/lifetime.cpp

// Once the tensor is freed, its memory is not reused until the current stream's work so far is
// done. The first call on a storage changes it; later ones may come from several threads at once.
flodl_error* flodl_cuda_keep_for_stream(flodl_tensor* tensor);

// ---- cuda/pinned.cpp

flodl_error* flodl_cuda_pinned_new(size_t size, void** out);
void flodl_cuda_pinned_free(void* memory);  // waits for the GPU
flodl_error* flodl_cuda_is_pinned(const void* memory, bool* out);

// ---- cuda/kernel.cpp, which also defines the operator `flodl::launch`.

typedef struct flodl_kernel {
  int64_t handle;  // for the operator
  size_t most_threads;
  size_t most_shared_bytes;
} flodl_kernel;

// What a word of a launch stands for: one of the first three, with any of the flags after them. It
// is followed by a number's bits.
enum {
  FLODL_ARGUMENT_NUMBER = 0,
  FLODL_ARGUMENT_READ = 1,     // the next tensor that is read
  FLODL_ARGUMENT_WRITTEN = 2,  // the next that may be written
  FLODL_ARGUMENT_MORE = 4,     // it is the next eight bytes of the same parameter
  // A tensor map of that tensor. The bits have 9 for each side of a box, from the last axis on, and
  // the bytes of its swizzle from bit 48.
  FLODL_ARGUMENT_MAP = 8,
};

// Fills the 16 words of a `CUtensorMap` for a tensor of 16-bit elements, whose last axis is dense.
// Its boxes have these sides along the last two axes, and lines of 128 bytes, which are swizzled.
flodl_error* flodl_cuda_tensor_map(int32_t device, size_t address, size_t rank, const size_t* sizes,
                                   const size_t* strides, size_t rows, size_t columns,
                                   uint64_t* out);

// It is never unloaded, since a graph may hold it. `cubin` must live as long.
flodl_error* flodl_cuda_kernel_load(int32_t device, const void* cubin, const char* symbol,
                                    flodl_kernel* out);
// How many blocks of this size a multiprocessor can run at once.
flodl_error* flodl_cuda_kernel_occupancy(int32_t device, int64_t kernel, size_t threads,
                                         size_t shared_bytes, int32_t* out);

// ---- cuda/nccl.cpp

flodl_error* flodl_cuda_nccl_new(const flodl_member* member, flodl_backend** out);

// ---- cuda/graph.cpp: capture and replay use the current stream.

// A graph that `is_trial` is never launched, so its capture allows calls that a replay would miss.
flodl_error* flodl_cuda_graph_begin(flodl_generator* const* generators, size_t count, bool is_trial,
                                    flodl_graph** out);
// Must follow every successful begin. CUDA is usable afterwards even if it fails.
flodl_error* flodl_cuda_graph_end(flodl_graph* graph);
// Must come before the first replay.
flodl_error* flodl_cuda_graph_instantiate(flodl_graph* graph);
// Notes this point of a capture.
flodl_error* flodl_cuda_graph_mark(flodl_graph* graph);
// `events` is null, or has one for each mark, which this replay records there.
flodl_error* flodl_cuda_graph_replay(flodl_graph* graph, bool is_random,
                                     flodl_event* const* events);
void flodl_cuda_graph_free(flodl_graph* graph);
// A quicker trial, for work that draws no random numbers. The end must follow a successful begin.
flodl_error* flodl_cuda_trial_begin(void);
flodl_error* flodl_cuda_trial_end(void);

// ---- cuda/attention.cpp

// While it is on, this thread's attention uses cuDNN only if no other fused kernel fits.
void flodl_cuda_avoid_cudnn_attention(bool on);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif  // FLODL_H
