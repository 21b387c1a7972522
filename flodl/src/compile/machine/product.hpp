// Stands in for `product.cuh`, so that a product's epilogue runs on the host. Each thread works out
// the elements that it asks for.

struct Lengths {
  unsigned rows, depth, columns;
};

template <typename T>
struct Factor {
  const T* start;
  // Along the result's rows or columns, and along the sums.
  u64 outer, deep;

  Factor(TensorMap map, bool runs_deep)
      : start(static_cast<const T*>(map.start)),
        outer(runs_deep ? map.strides[2] : 1),
        deep(runs_deep ? 1 : map.strides[2]) {}

  float at(u64 place, u64 k) const { return widen(start[place * outer + k * deep]); }
};

template <typename T, int Width>
struct Tile {
  unsigned part, column_block;
  Lengths lengths;
  Factor<T> left, right;
  const T* bias;
  mutable bool is_acquired = false;

  void acquire() const { is_acquired = true; }
  void release() const { is_acquired = false; }

  Run<T, 8> run(unsigned row, unsigned lane) const {
    const unsigned column = column_block * Width + lane * 8;
    if (!is_acquired || row >= 128 || lane * 8 >= Width) fail("a tile is misused");
    row += part * 128;
    if (row >= lengths.rows || column >= lengths.columns) fail("a tile's padding is read");
    Run<T, 8> run;
    for (int e = 0; e < 8; ++e) {
      float sum = 0;
      for (unsigned k = 0; k < lengths.depth; ++k) sum += left.at(row, k) * right.at(column + e, k);
      run.at[e] = narrow<T>(bias ? sum + widen(load(bias + column + e)) : sum);
    }
    return run;
  }
};

template <typename Tiling>
struct Product {
  using T = typename Tiling::Element;
  Lengths lengths;

  template <typename Loop>
  void run(TensorMap left, TensorMap right, const T* bias, Loop loop) const {
    const unsigned down = (lengths.rows + 127) / 128;
    const unsigned across = (lengths.columns + Tiling::kWidth - 1) / Tiling::kWidth;
    for (unsigned at = blockIdx.x; at < down * across; at += gridDim.x) {
      const Factor<T> factors[] = {{left, Tiling::kLeftRunsDeep}, {right, Tiling::kRightRunsDeep}};
      loop({at / across, at % across, lengths, factors[0], factors[1], bias});
    }
  }
};
