// How the blocks of an attention kernel share the work, and how tiles reach their threads.
//
// A block stays on its multiprocessor and takes one item after another. An item is a few tiles of
// one head's queries, or of its keys: one tile for each group of four warps, which keeps it in its
// registers. The other side's tiles then stream past, through a ring of stages in shared memory
// that one more thread fills. `attention/mod.rs` writes the `Settings`.

struct Shape {
  // Each head of the keys serves `group` heads of the queries.
  unsigned batch, heads, group, queries, keys;
  float scale;
};

__device__ __forceinline__ unsigned tiles_of(unsigned length) {
  return (length + kSide - 1) / kSide;
}

struct Item {
  unsigned batch, head;
  // The first tile, and how far after it this group's own comes.
  unsigned first, place;

  __device__ unsigned tile() const { return first + place; }
  __device__ Corner corner(unsigned tile, unsigned column = 0) const {
    return {batch, head, tile * kSide, column};
  }
};

template <typename Settings>
struct Pipeline {
  static constexpr int kGroups = Settings::kGroups, kStages = Settings::kStages;
  // A stage has two streamed tiles, and then each group's bias. Or it has each group's own tile.
  static constexpr int kStreamed = 2 + (Settings::kBiasRows > 0 ? kGroups : 0);
  static constexpr int kStageBytes = (kStreamed > kGroups ? kStreamed : kGroups) * kTileBytes;
  // With it come two numbers for each query.
  static constexpr int kNumberBytes = 2 * kSide * sizeof(float);
  static constexpr int kWritersStart = kStages * kStageBytes;
  static constexpr int kNumbersStart = kWritersStart + 4 * kGroups * TileWriter::kBytes;
  static constexpr int kGatesStart = kNumbersStart + kStages * kNumberBytes;

  unsigned start = __cvta_generic_to_shared(shared_memory<u8>());
  // Taken from one lane, it is known to be the same for all, and so stays out of their registers.
  unsigned warp = __shfl_sync(0xffffffffu, threadIdx.x / 32, 0);
  unsigned stage = kStages - 1, phase = 1;

  __device__ unsigned box(unsigned number) const {
    return start + stage * kStageBytes + number * kTileBytes;
  }
  __device__ unsigned numbers_start() const { return kNumbersStart + stage * kNumberBytes; }
  // The first or the second number for the column of this one of the thread's sums.
  __device__ float number(int which, int at) const {
    const auto* pairs =
        reinterpret_cast<const Run<float, 2>*>(shared_memory<u8>() + numbers_start());
    return pairs[which * kSide / 2 + at / 4 * 4 + lane() % 4].at[at % 2];
  }
  __device__ Gate filled() const { return {start + kGatesStart + 16 * stage}; }
  __device__ Gate spent() const { return {filled().address + 8}; }
  __device__ TileWriter writer() const {
    return {start + kWritersStart + warp * TileWriter::kBytes};
  }

  __device__ void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }

  // The copying thread goes to the next stage, to put so many bytes there.
  __device__ void claim(unsigned bytes) {
    advance();
    spent().wait(phase ^ 1);
    filled().arrive_and_expect(bytes);
  }

  __device__ void copy(unsigned number, const TensorMap& from, Corner at) const {
    copy_box(box(number), from, at, filled());
  }

  __device__ void copy_own_tiles(const TensorMap& from, const Item& item) {
    claim(kGroups * kTileBytes);
    for (int at = 0; at < kGroups; ++at) copy(at, from, item.corner(item.first + at));
  }

  // A group goes to the next stage, once it is filled.
  __device__ void take() {
    advance();
    filled().wait(phase);
  }

  __device__ static void release(Gate spent) {
    __syncwarp();
    if (lane() == 0) spent.arrive();
  }

  __device__ void take_own_tile(Pairs& pairs, const Item& item) {
    take();
    load_tile(pairs, box(item.place));
    fence_for_copies();
    release(spent());
  }

  // Passes over stages that only other groups need.
  __device__ void skip(unsigned count) {
#pragma unroll 1
    for (unsigned at = 0; at < count; ++at) take(), release(spent());
  }

  // Takes a stage for each of these tiles, of which there must be one, and calls in turn:
  //
  //   multiply()        starts two products, the scores and the gradient of the weights
  //   weigh(tile)       needs only the first
  //   finish(tile)      needs both
  //   accumulate(box)   starts `Accumulations` products, with that stage's boxes
  //
  // The last is put off until the next tile's `multiply`, so that tensor cores work during `weigh`.
  template <int Accumulations, typename Multiply, typename Weigh, typename Finish,
            typename Accumulate>
  __device__ __forceinline__ void stream(unsigned first, unsigned end, Multiply multiply,
                                         Weigh weigh, Finish finish, Accumulate accumulate) {
    take();
    multiply();
    await_multiplying<1>();
    weigh(first);
    await_multiplying<0>();
    finish(first);
#pragma unroll 1
    for (unsigned tile = first + 1; tile < end; ++tile) {
      const unsigned previous_box = box(0);
      const Gate previous = spent();
      take();
      multiply();
      accumulate(previous_box);
      await_multiplying<1 + Accumulations>();
      weigh(tile);
      // This gate is open, but the branch keeps ptxas from moving `weigh` below the next wait.
      filled().wait(phase);
      await_multiplying<0>();
      release(previous);
      finish(tile);
    }
    accumulate(box(0));
    await_multiplying<0>();
    release(spent());
  }

  // Causal items differ in length, so a block takes each together with its mirror image.
  template <typename Work>
  __device__ __forceinline__ void each_item(unsigned batch, unsigned heads, unsigned length,
                                            Work work) const {
    const unsigned items = (tiles_of(length) + kGroups - 1) / kGroups;
    const unsigned turns = Settings::kIsCausal ? (items + 1) / 2 : items;
#pragma unroll 1
    for (unsigned at = blockIdx.x; at < batch * heads * turns; at += gridDim.x) {
      const unsigned turn = at % turns, head = at / turns, mirror = items - 1 - turn;
#pragma unroll 1
      for (int side = 0; side < 1 + (Settings::kIsCausal && mirror != turn); ++side) {
        work(Item{head / heads, head % heads, (side ? mirror : turn) * kGroups,
                  side ? kGroups - 1 - warp / 4 : warp / 4});
      }
    }
  }

  template <typename Copy, typename Compute>
  __device__ __forceinline__ void run(Copy copy, Compute compute) {
    if (threadIdx.x == 0) {
      for (int at = 0; at < kStages; ++at) {
        const unsigned gates = start + kGatesStart + 16 * at;
        Gate{gates}.set_up(1);
        Gate{gates + 8}.set_up(4 * kGroups);
      }
      publish_gates();
    }
    barrier();
    // The copying thread's group gives most of its registers to the others.
    constexpr int kAtStart = 512 / (kGroups + 1) / 8 * 8, kToCopy = 32;
    constexpr int kToCompute = (kAtStart * (kGroups + 1) - kToCopy) / kGroups / 8 * 8;
    if (warp < 4 * kGroups) {
      change_registers<kAtStart, kToCompute>();
      compute();
      await_stores<0>();
    } else {
      change_registers<kAtStart, kToCopy>();
      if (threadIdx.x == 128 * kGroups) copy();
    }
  }
};
