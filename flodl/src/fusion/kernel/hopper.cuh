// The instructions of compute capability 9.0 that products and attention use. Shared memory is
// named by 32-bit addresses, as they take it.

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// It opens when enough warps have arrived and all the bytes that it expects have come. It then
// closes again, and `phase` is the parity of the opening to wait for.
struct Gate {
  unsigned address;

  __device__ void set_up(unsigned arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }

  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // At the same gate of that block of the cluster.
  __device__ void arrive_in(unsigned block) const {
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address),
        "r"(block)
        : "memory");
  }

  __device__ void arrive_and_expect(unsigned bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  __device__ void wait(unsigned phase) const {
    asm volatile(
        "{ .reg .pred open; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1;"
        "  @!open bra AGAIN; }" ::"r"(address),
        "r"(phase)
        : "memory");
  }
};

// Copies the box of a matrix that starts at these indices to each of `Blocks` blocks of the
// cluster. What lies outside the matrix arrives as zeros.
template <int Blocks>
__device__ __forceinline__ void copy_box(unsigned to, const TensorMap& from, int inner, int outer,
                                         Gate gate) {
  if constexpr (Blocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
        "l"(&from), "r"(inner), "r"(outer), "r"(gate.address)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
        "l"(&from), "r"(inner), "r"(outer), "r"(gate.address),
        "h"(static_cast<unsigned short>((1 << Blocks) - 1))
        : "memory");
  }
}

// How `wgmma` is told of boxes whose lines have 128 bytes and are swizzled. Eight lines follow the
// last eight after 1,024 bytes, and a box follows the last after `box_bytes`.
__device__ __forceinline__ u64 descriptor(unsigned address, unsigned box_bytes) {
  return u64(1) << 62 | u64(1024 >> 4) << 32 | (box_bytes >> 4) << 16 | (address & 0x3ffff) >> 4;
}

__device__ __forceinline__ void begin_multiplying() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void end_multiplying() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Unfinished>
__device__ __forceinline__ void await_multiplying() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Unfinished) : "memory");
}

// Keeps the compiler from moving uses of the sums across the waits for them.
template <int Count>
__device__ __forceinline__ void pin(float (&sums)[Count]) {
#pragma unroll
  for (int at = 0; at < Count; ++at) asm volatile("" : "+f"(sums[at])::"memory");
}

template <typename T>
__device__ __forceinline__ unsigned pair_of(float low, float high) {
  unsigned bits;
  if constexpr (is_same<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

// Stores a warp's 16 × 16 elements. Each thread gives the address of eight of them.
__device__ __forceinline__ void store_square(unsigned address, const unsigned* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// Each thread of four warps gives up registers, or takes some that others gave up.
template <int From, int To>
__device__ __forceinline__ void change_registers() {
  if constexpr (To < From) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(To));
  if constexpr (To > From) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(To));
}

__device__ __forceinline__ void publish_gates() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void cluster_barrier() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
