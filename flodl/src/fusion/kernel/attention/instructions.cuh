// The instructions that only attention uses, beside those of `hopper.cuh`.

// An element of `[batch, heads, rows, columns]`.
struct Corner {
  unsigned batch, head, row, column;
};

__device__ __forceinline__ void copy_box(unsigned to, const TensorMap& from, Corner at, Gate gate) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&from), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(gate.address)
      : "memory");
}

__device__ __forceinline__ void copy_bytes(unsigned to, const void* from, unsigned bytes,
                                           Gate gate) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(gate.address)
      : "memory");
}

// What lies outside the tensor is left out.
__device__ __forceinline__ void store_box(const TensorMap& to, Corner at, unsigned from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
      "cp.async.bulk.commit_group;" ::"l"(&to),
      "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(from)
      : "memory");
}

// Waits until all but this many of the thread's `store_box` calls have read their shared memory.
template <int Unfinished>
__device__ __forceinline__ void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Unfinished) : "memory");
}

// Orders the thread's own accesses to shared memory before the copy engine's later ones.
__device__ __forceinline__ void fence_for_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The reverse of `store_square`. It can transpose each quarter.
template <bool Transposes>
__device__ __forceinline__ void load_square(unsigned* pairs, unsigned address) {
  if constexpr (Transposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  }
}

#define FOUR(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define MULTIPLY(types)                                                                         \
  asm volatile(                                                                                 \
      "{ .reg .pred adds; setp.ne.b32 adds, %37, 0;"                                            \
      "  wgmma.mma_async.sync.aligned.m64n64k16.f32." types                                     \
      "  {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18," \
      "   %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"                    \
      "  {%32, %33, %34, %35}, %36, adds, 1, 1, %38; }"                                         \
      : FOUR(0), FOUR(4), FOUR(8), FOUR(12), FOUR(16), FOUR(20), FOUR(24), FOUR(28)             \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(int(adds)),     \
        "n"(int(!RunsDeep)))

// Four warps multiply 64 × 16 elements in their registers by 16 × 64 in shared memory.
template <typename T, bool RunsDeep>
__device__ __forceinline__ void multiply_step(float* sums, const unsigned* left, u64 right,
                                              bool adds) {
  if constexpr (is_same<T, bf16>) {
    MULTIPLY("bf16.bf16");
  } else {
    MULTIPLY("f16.f16");
  }
}

#undef MULTIPLY
#undef FOUR

__device__ __forceinline__ float quick_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
