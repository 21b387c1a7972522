// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), which gives four words for each counter.

__device__ __forceinline__ Run<unsigned, 4> philox(u64 key, u64 counter) {
  unsigned a = counter, b = counter >> 32, c = 0, d = 0, low = key, high = key >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round, low += 0x9e3779b9u, high += 0xbb67ae85u) {
    const u64 first = u64(a) * 0xd2511f53u, second = u64(c) * 0xcd9e8d57u;
    a = unsigned(second >> 32) ^ b ^ low;
    c = unsigned(first >> 32) ^ d ^ high;
    b = second;
    d = first;
  }
  return {{a, b, c, d}};
}

// In [0, 1), with 24 bits. From an unsigned place, the compiler sees that eight neighbours in a
// thread's run share their counter. A word serves two of them, with its halves swapped for the
// second, so the two are independent but for their last eight bits.
template <typename Index>
__device__ __forceinline__ f32 uniform(i64 seed, Index place) {
  const auto [words] = philox(seed, place >> 3);
  const unsigned word = place & 2 ? (place & 1 ? words[3] : words[2]) : (place & 1 ? words[1] : words[0]);
  return f32((place & 4 ? word << 16 | word >> 16 : word) >> 8) * 0x1p-24f;
}
