// Stands in for `hopper.cuh` and `attention/instructions.cuh`, so that attention runs on the host.
//
// A copy into shared memory happens at once, and a product or a store only when its thread waits
// for it. So freeing a stage too early, or reading sums too early, gives wrong values.

inline u8* shared_at(unsigned address) { return shared_bytes + address; }
inline unsigned __cvta_generic_to_shared(const void* at) {
  return static_cast<const u8*>(at) - shared_bytes;
}

// The element of a box with swizzled lines.
inline unsigned short& in_box(unsigned box, unsigned line, unsigned column) {
  const unsigned plain = box + 128 * line + 2 * column;
  return *reinterpret_cast<unsigned short*>(shared_at(plain ^ (plain >> 7 & 7) << 4));
}

inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline float quick_exp2(float value) { return exp2f(value); }
inline void __syncwarp() { wait_for_warp(); }
inline unsigned __shfl_sync(unsigned, unsigned value, unsigned lane) {
  return exchange(value, threadIdx.x % 32 ^ lane);
}
inline bool __any_sync(unsigned, bool holds) {
  for (int bit = 1; bit < 32; bit *= 2) holds |= exchange(holds, bit);
  return holds;
}

struct Gate {
  struct State {
    u8 arrivals, missing, phase;
    int bytes;
  };
  unsigned address;

  State& state() const { return *reinterpret_cast<State*>(shared_at(address)); }
  void set_up(unsigned arrivals) const { state() = {u8(arrivals), u8(arrivals), 0, 0}; }
  void arrive() const { count(1, 0); }
  void arrive_and_expect(unsigned bytes) const { count(1, bytes); }
  void wait(unsigned phase) const {
    while (state().phase == phase) yield();
    note_progress();
  }

  void count(int arrivals, int bytes) const {
    State& own = state();
    own.missing -= arrivals, own.bytes += bytes;
    if (!own.missing && !own.bytes) own.missing = own.arrivals, own.phase ^= 1;
    note_progress();
  }
};

struct Corner {
  unsigned batch, head, row, column;
};

// Calls `move(in_shared, in_tensor)` for each element of a box. Outside the tensor, that is null.
template <typename Move>
void each_element(unsigned box, const TensorMap& map, Corner at, Move move) {
  if (box % 1024) fail("a box is misaligned");
  if (at.batch >= map.sizes[0] || at.head >= map.sizes[1]) fail("a box is of no head");
  auto* head = (unsigned short*)map.start + at.batch * map.strides[0] + at.head * map.strides[1];
  for (unsigned line = 0; line < map.box_rows; ++line) {
    for (unsigned place = 0; place < 64; ++place) {
      const u64 row = at.row + line, column = at.column + place;
      const bool is_inside = row < map.sizes[2] && column < map.sizes[3];
      move(in_box(box, line, place), is_inside ? head + row * map.strides[2] + column : nullptr);
    }
  }
}

inline void copy_box(unsigned to, const TensorMap& from, Corner at, Gate gate) {
  each_element(to, from, at, [](auto& own, auto* theirs) { own = theirs ? *theirs : 0; });
  gate.count(0, -128 * int(from.box_rows));
}

inline void copy_bytes(unsigned to, const void* from, unsigned bytes, Gate gate) {
  touch(from, bytes, 16, Use::kRead);
  memcpy(shared_at(to), from, bytes);
  gate.count(0, -int(bytes));
}

// What a thread has started and not yet waited for, in groups.
template <typename Job>
struct Unfinished {
  static constexpr unsigned kMost = 16;
  Job jobs[kMost];
  unsigned groups[kMost], started, finished, group;

  void add(const Job& job) {
    if (started - finished == kMost) fail("too much is unfinished");
    jobs[started % kMost] = job, groups[started++ % kMost] = group;
  }
  void finish(unsigned but) {
    while (finished != started && groups[finished % kMost] + but < group) {
      jobs[finished++ % kMost].run();
    }
  }
  static Unfinished& own() {
    static Unfinished all[1024];
    return all[threadIdx.x];
  }
};

struct BoxStore {
  const TensorMap* to;
  Corner at;
  unsigned from;

  void run() const {
    each_element(from, *to, at, [](auto& own, auto* theirs) { theirs && (*theirs = own); });
  }
};

inline void store_box(const TensorMap& to, Corner at, unsigned from) {
  Unfinished<BoxStore>::own().add({&to, at, from});
  ++Unfinished<BoxStore>::own().group;
}

template <int But>
void await_stores() {
  Unfinished<BoxStore>::own().finish(But);
}

// A thread's part of one instruction: two rows of the left factor, and their sums.
struct Multiplication {
  float *sums, left[2][16], (*widened)(unsigned short);
  unsigned right;
  bool runs_deep, adds;

  void run() const {
    for (int at = 0; at < 32; ++at) {
      const unsigned column = at / 4 * 8 + threadIdx.x % 4 * 2 + at % 2;
      if (!adds) sums[at] = 0;
      for (int k = 0; k < 16; ++k) {
        const auto bits = runs_deep ? in_box(right, column, k) : in_box(right, k, column);
        sums[at] += left[at / 2 % 2][k] * widened(bits);
      }
    }
  }
};

inline u64 descriptor(unsigned address, unsigned) { return address >> 4; }

template <typename T, bool RunsDeep>
void multiply_step(float* sums, const unsigned* left, u64 right, bool adds) {
  const auto widened = [](unsigned short bits) { return widen(T{bits}); };
  Multiplication job{sums, {}, widened, unsigned(right << 4), RunsDeep, adds};
  for (int other = 0; other < 4; ++other) {
    for (int at = 0; at < 4; ++at) {
      const unsigned pair = exchange(left[at], other);
      float* to = job.left[at % 2] + at / 2 * 8 + (threadIdx.x % 4 ^ other) * 2;
      to[0] = widened(pair), to[1] = widened(pair >> 16);
    }
  }
  Unfinished<Multiplication>::own().add(job);
}

inline void end_multiplying() { ++Unfinished<Multiplication>::own().group; }

template <int But>
void await_multiplying() {
  Unfinished<Multiplication>::own().finish(But);
}

template <typename T>
unsigned pair_of(float low, float high) {
  return narrow<T>(low).bits | unsigned(narrow<T>(high).bits) << 16;
}

// Lane `8 * quarter + row` gives the address of that row.
inline unsigned short& in_square(unsigned address, unsigned quarter, unsigned row,
                                 unsigned column) {
  const unsigned start = __shfl_sync(0, address, 8 * quarter + row);
  return reinterpret_cast<unsigned short*>(shared_at(start))[column];
}

template <bool Transposes>
void load_square(unsigned* pairs, unsigned address) {
  const unsigned row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  const auto element = [&](unsigned quarter, unsigned at) -> unsigned {
    return in_square(address, quarter, Transposes ? at : row, Transposes ? row : at);
  };
  for (int at = 0; at < 4; ++at) pairs[at] = element(at, column) | element(at, column + 1) << 16;
}

inline void store_square(unsigned address, const unsigned* pairs) {
  const unsigned row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int at = 0; at < 4; ++at) memcpy(&in_square(address, at, row, column), pairs + at, 4);
}

inline void begin_multiplying() {}
inline void fence_for_copies() {}
inline void publish_gates() {}
inline void pin(const float*) {}
template <int From, int To>
void change_registers() {}
