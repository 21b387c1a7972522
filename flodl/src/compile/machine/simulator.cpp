// Runs the threads of a kernel that was compiled against `simulator.hpp`.

#include "simulator.hpp"

#include <stdlib.h>
#include <ucontext.h>

// One of a kernel's parameters, and the buffer that it points into.
struct Range {
  unsigned char *pointer, *start;
  size_t size;
};

Place threadIdx, blockIdx, gridDim;
unsigned char* shared_bytes;
uint64_t exchanged[1024];

namespace {

constexpr unsigned kMostThreads = 1024, kMany = ~0u;
constexpr size_t kStack = 1 << 16, kGuard = 1 << 16;

// Who has touched a byte. Threads and blocks count from one, and `kMany` is more than one of them.
struct Shadow {
  unsigned writer, reader, reading_block, barriers_then;
};

struct Fiber {
  void *entry[5], *resume[5];
  bool is_ready, has_begun, is_over;
};

struct Gate {
  unsigned arrived, openings;
};

void (*kernel)(void**);
// The kernel's pointers, and then its sizes.
void* arguments[1024];
const Range* ranges;
Shadow* shadows[1024];
size_t range_count;
unsigned threads, progress;
Fiber fibers[kMostThreads];
// One for each warp, and the last for the block.
Gate gates[kMostThreads / 32 + 1];
Gate& block_gate = gates[kMostThreads / 32];
void* scheduler[5];
const char* fault;

// It and `yield` switch stacks without the system call that `swapcontext` makes.
[[gnu::noipa, noreturn]] void jump(void** to) { __builtin_longjmp(to, 1); }

// Each jump to a fiber's entry runs one thread on its stack.
void enter_fiber() {
  if (__builtin_setjmp(fibers[threadIdx.x].entry)) {
    kernel(arguments);
    fibers[threadIdx.x].is_over = true;
    ++progress;
  }
  jump(scheduler);
}

[[gnu::noipa]] void take_turn() {
  Fiber& fiber = fibers[threadIdx.x];
  if (__builtin_setjmp(scheduler)) return;
  if (!fiber.is_ready) {
    static ucontext_t context;
    fiber.is_ready = true;
    getcontext(&context);
    context.uc_stack = {malloc(kStack), 0, kStack};
    makecontext(&context, enter_fiber, 0);
    setcontext(&context);
  }
  const bool has_begun = fiber.has_begun;
  fiber.has_begun = true;
  jump(has_begun ? fiber.resume : fiber.entry);
}

// Runs a warp until none of its threads can go on.
void run_warp(unsigned warp) {
  for (unsigned before = progress - 1; progress != before && !fault;) {
    before = progress;
    for (unsigned lane = 0; lane < 32 && !fault; ++lane) {
      threadIdx.x = warp * 32 + lane;
      if (!fibers[threadIdx.x].is_over) take_turn();
    }
  }
}

// Each warp runs as far as it can before the next starts, and neighbouring blocks take their warps
// in opposite orders, so that a missing barrier gives wrong values.
void run_block() {
  memset(gates, 0, sizeof gates);
  for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
    if (!fibers[threadIdx.x].is_ready) take_turn();
    fibers[threadIdx.x].has_begun = fibers[threadIdx.x].is_over = false;
  }
  for (unsigned before = progress - 1; progress != before && !fault;) {
    before = progress;
    for (unsigned turn = 0; turn < threads / 32; ++turn) {
      run_warp(blockIdx.x % 2 ? turn : threads / 32 - 1 - turn);
    }
  }
  for (unsigned thread = 0; thread < threads && !fault; ++thread) {
    if (!fibers[thread].is_over) fault = "some threads wait for others that never come";
  }
}

void wait_at(Gate& gate, unsigned count) {
  const unsigned openings = gate.openings;
  ++progress;
  if (++gate.arrived == count) gate = {0, openings + 1};
  while (gate.openings == openings) yield();
}

void note(Shadow& byte, Use use) {
  const unsigned block = blockIdx.x + 1, thread = blockIdx.x * threads + threadIdx.x + 1;
  if (use == Use::kScatter) {
    if (byte.reader || (byte.writer && byte.writer != kMany))
      fail("a scatter meets another access");
    byte.writer = kMany;
    return;
  }
  if (byte.writer && byte.writer != thread) fail("a thread touches what another wrote");
  if (use == Use::kWrite) {
    const bool is_behind = byte.reading_block == block && byte.barriers_then < block_gate.openings;
    if (byte.reader && byte.reader != thread && !is_behind)
      fail("a thread writes what another reads");
    byte.writer = thread;
  } else {
    byte.reader = !byte.reader || byte.reader == thread ? thread : kMany;
    byte.reading_block = !byte.reading_block || byte.reading_block == block ? block : kMany;
    byte.barriers_then = block_gate.openings;
  }
}

}  // namespace

void fail(const char* what) {
  fault = what;
  jump(scheduler);
}

[[gnu::noipa]] void yield() {
  if (!__builtin_setjmp(fibers[threadIdx.x].resume)) jump(scheduler);
}

void note_progress() { ++progress; }

void wait_for_warp() { wait_at(gates[threadIdx.x / 32], 32); }

void barrier() { wait_at(block_gate, threads); }

void touch(const void* address, size_t size, size_t alignment, Use use) {
  if (reinterpret_cast<uintptr_t>(address) % alignment) fail("an access is misaligned");
  for (size_t at = 0; at < range_count; ++at) {
    const size_t offset = static_cast<const unsigned char*>(address) - ranges[at].start;
    if (offset >= ranges[at].size || offset + size > ranges[at].size) continue;
    for (size_t byte = 0; byte < size; ++byte) note(shadows[at][offset + byte], use);
    return;
  }
  fail("an access is out of bounds");
}

// Returns what went wrong, or null. Only one may run at a time.
extern "C" const char* launch(void (*entry)(void**), const Range* parameters, size_t count,
                              const uint64_t* sizes, size_t size_count, size_t blocks,
                              size_t block_threads, size_t shared_size) {
  static unsigned char guard[kGuard];
  kernel = entry, ranges = parameters, range_count = count, threads = block_threads,
  fault = nullptr, gridDim.x = blocks;
  for (size_t at = 0; at < count; ++at) {
    arguments[at] = ranges[at].pointer;
    shadows[at] = static_cast<Shadow*>(calloc(ranges[at].size, sizeof(Shadow)));
  }
  for (size_t at = 0; at < size_count; ++at) {
    arguments[count + at] = reinterpret_cast<void*>(sizes[at]);
  }
  memset(guard, 0xff, kGuard);
  shared_bytes = static_cast<unsigned char*>(malloc(shared_size + kGuard));
  memset(shared_bytes + shared_size, 0xff, kGuard);
  for (blockIdx.x = 0; blockIdx.x < blocks && !fault; ++blockIdx.x) {
    memset(shared_bytes, 0xff, shared_size);
    run_block();
  }
  if (memcmp(shared_bytes + shared_size, guard, kGuard)) fault = "shared memory is too small";
  free(shared_bytes);
  for (size_t at = 0; at < count; ++at) free(shadows[at]);
  return fault;
}
