// Attention and its gradients on Hopper's tensor cores, for heads of up to 64 features. No scores
// are stored (Dao, Fu, Ermon, Rudra and Ré, 2022).
//
//   forward           p = softmax(q kᵀ · scale + bias)      o = p v
//   query_gradient    ds = p · (do vᵀ - delta)              dq = ds k · scale     delta = Σ do · o
//   key_gradients     the same ds, transposed               dk = dsᵀ q · scale    dv = pᵀ do
//
// Both gradient kernels work out `p` and `ds`. That is seven products where one kernel would do
// five, but no block adds to another's result: there is no `f32` sum to clear and to round, and the
// results have the same bits in each run.
//
// `log_sums` and `deltas` have a number for each query, and each head's are padded to whole tiles.
// Logarithms have the base 2.

constexpr float kLog2E = 1.44269504f;

// A kernel has only those that it uses. `of_x` is the gradient of `x`.
struct Tensors {
  float *log_sums, *deltas;
  const TensorMap *query, *key, *value, *bias, *output;
  const TensorMap *of_output, *of_query, *of_bias, *of_key, *of_value;
};

template <typename Settings>
struct Attention {
  using T = typename Settings::Element;
  using Ring = Pipeline<Settings>;
  static constexpr bool kIsCausal = Settings::kIsCausal, kHasBias = Settings::kBiasRows > 0;
  static constexpr int kGroups = Settings::kGroups, kBiasRows = Settings::kBiasRows;
  static constexpr int kStreamedBytes = 2 * kTileBytes + kGroups * kBiasRows * kLineBytes;

  Shape shape;
  Tensors tensors;
  Ring ring;

  __device__ static float minus_infinity() { return float_of_bits(0xff800000u); }

  __device__ u64 first_number(const Item& item, unsigned tile) const {
    return ((u64(item.batch) * shape.heads + item.head) * tiles_of(shape.queries) + tile) * kSide;
  }

  // How many tiles of keys the queries see, up to this tile of theirs.
  __device__ unsigned keys_seen(unsigned tile) const {
    return kIsCausal ? min(tile + 1, tiles_of(shape.keys)) : tiles_of(shape.keys);
  }

  __device__ unsigned keys_copied(const Item& item) const {
    return keys_seen(item.first + kGroups - 1);
  }

  template <typename Work>
  __device__ __forceinline__ void each_item_of_queries(Work work) const {
    ring.each_item(shape.batch, shape.heads, shape.queries, work);
  }

  // A bias with one row is the same for all queries, as a padding mask is.
  __device__ void copy_bias(int group, const Item& item, unsigned queries, unsigned keys) const {
    if constexpr (kHasBias) {
      ring.copy(2 + group, *tensors.bias, item.corner(kBiasRows > 1 ? queries : 0, keys * kSide));
    }
  }

  __device__ __forceinline__ void copy_keys(const Item& item) {
    const unsigned head = item.head / shape.group;
#pragma unroll 1
    for (unsigned tile = 0; tile < keys_copied(item); ++tile) {
      ring.claim(kStreamedBytes);
      ring.copy(0, *tensors.key, {item.batch, head, tile * kSide, 0});
      ring.copy(1, *tensors.value, {item.batch, head, tile * kSide, 0});
      for (int at = 0; at < kGroups; ++at) copy_bias(at, item, item.first + at, tile);
    }
  }

  // What turns a score into an exponent of 2. `add_bias` does that itself, so that a row's greatest
  // exponent less its reference is exactly zero, however large a mask has made them.
  __device__ float exponent_scale() const { return kHasBias ? 1 : shape.scale * kLog2E; }

  template <bool Transposed>
  __device__ __forceinline__ void add_bias(Sums& scores, const Item& item) const {
    if constexpr (kHasBias) {
      Pairs bias;
      load_tile<Transposed, kBiasRows>(bias, ring.box(2 + item.place));
#pragma unroll
      for (int at = 0; at < kSums; ++at) {
        scores[at] = fmaf(scores[at], shape.scale * kLog2E, element<T>(bias, at) * kLog2E);
      }
    }
  }

  // Hides the keys that come after their query, and those beyond the last.
  __device__ __forceinline__ void hide_keys(Sums& scores, const Item& item, unsigned tile) const {
    if (!(kIsCausal && tile == item.tile()) && (tile + 1) * kSide <= shape.keys) return;
#pragma unroll
    for (int at = 0; at < kSums; ++at) {
      const unsigned query = item.tile() * kSide + row_of(half_of(at));
      const unsigned end = kIsCausal ? query + 1 : shape.keys;
      if (int(column_of(at) - column_of(0)) >= int(end - tile * kSide - column_of(0))) {
        scores[at] = minus_infinity();
      }
    }
  }

  __device__ __forceinline__ void forward() {
    const auto copy = [&](const Item& item) {
      ring.copy_own_tiles(*tensors.query, item);
      copy_keys(item);
    };
    TileWriter writer = ring.writer();
    const auto compute = [&](const Item& item) {
      Pairs query, weights;
      Sums scores, result = {};
      // For each row, the weights are relative to `reference`, an exponent near the greatest.
      float reference[2] = {minus_infinity(), minus_infinity()}, total[2] = {};
      ring.take_own_tile(query, item);
      if (item.tile() >= tiles_of(shape.queries)) return ring.skip(keys_copied(item));
#pragma unroll 1
      for (unsigned tile = 0, end = keys_seen(item.tile()); tile < end; ++tile) {
        ring.take();
        multiply_transposed<T>(scores, query, ring.box(0));
        await_multiplying<0>();
        pin(scores), pin(result);
        add_bias<false>(scores, item);
        hide_keys(scores, item, tile);
        follow_maximum(scores, reference, total, result);
#pragma unroll
        for (int at = 0; at < kSums; ++at) {
          const float own = reference[half_of(at)], shift = own == minus_infinity() ? 0 : own;
          scores[at] = quick_exp2(fmaf(scores[at], exponent_scale(), -shift));
          total[half_of(at)] += scores[at];
        }
        round_to<T>(weights, scores);
        add_product<T>(result, weights, ring.box(1));
        await_multiplying<0>();
        ring.release(ring.spent());
      }
      ring.skip(keys_copied(item) - keys_seen(item.tile()));
      keep_until_here(query);
      pin(result);
      // A query that sees no key gets zeros, as it does from libtorch's kernels.
      float share[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sum = row_sum(total[half]);
        share[half] = sum == 0 ? 0 : quick_reciprocal(sum);
        if (lane() % 4 == 0) {
          store(tensors.log_sums + first_number(item, item.tile()) + row_of(half),
                sum == 0 ? -minus_infinity() : reference[half] + log2f(sum));
        }
      }
#pragma unroll
      for (int at = 0; at < kSums; ++at) result[at] *= share[half_of(at)];
      round_to<T>(weights, result);
      writer.write(*tensors.output, item.corner(item.tile()), weights);
    };
    ring.run([&] { each_item_of_queries(copy); }, [&] { each_item_of_queries(compute); });
  }

  // Rescales the sums, but only if a score exceeds their reference by more than `kSlack`.
  __device__ __forceinline__ void follow_maximum(const Sums& scores, float (&reference)[2],
                                                 float (&total)[2], Sums& result) const {
    constexpr float kSlack = 8;
    float most[2] = {scores[0], scores[2]};
#pragma unroll
    for (int at = 0; at < kSums; ++at) most[half_of(at)] = fmaxf(most[half_of(at)], scores[at]);
    most[0] *= exponent_scale(), most[1] *= exponent_scale();
    const bool exceeds = most[0] > reference[0] + kSlack || most[1] > reference[1] + kSlack;
    if (!__any_sync(0xffffffffu, exceeds)) return;
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float next = fmaxf(reference[half], row_max(most[half]));
      factor[half] = next == reference[half] ? 1 : quick_exp2(reference[half] - next);
      reference[half] = next, total[half] *= factor[half];
    }
#pragma unroll
    for (int at = 0; at < kSums; ++at) result[at] *= factor[half_of(at)];
  }

  __device__ __forceinline__ void query_gradient() {
    const auto copy = [&](const Item& item) {
      ring.copy_own_tiles(*tensors.query, item);
      ring.copy_own_tiles(*tensors.of_output, item);
      ring.copy_own_tiles(*tensors.output, item);
      copy_keys(item);
    };
    TileWriter writer = ring.writer();
    const auto compute = [&](const Item& item) {
      const bool is_there = item.tile() < tiles_of(shape.queries);
      const u64 first = first_number(item, item.tile());
      Pairs query, incoming, rounded;
      float log_sum[2], delta[2] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        log_sum[half] = is_there ? load(tensors.log_sums + first + row_of(half)) : 0;
      }
      ring.take_own_tile(query, item);
      ring.take_own_tile(incoming, item);
      ring.take_own_tile(rounded, item);
      if (!is_there) return ring.skip(keys_copied(item));
#pragma unroll
      for (int at = 0; at < kSums; ++at) {
        float& sum = delta[half_of(at)];
        sum = fmaf(element<T>(incoming, at), element<T>(rounded, at), sum);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        delta[half] = row_sum(delta[half]);
        if (lane() % 4 == 0) store(tensors.deltas + first + row_of(half), delta[half]);
      }
      Sums scores, of_weights, result = {};
      const auto multiply = [&] {
        multiply_transposed<T>(scores, query, ring.box(0));
        multiply_transposed<T>(of_weights, incoming, ring.box(1));
      };
      const auto weigh = [&](unsigned tile) {
        pin(scores);
        add_bias<false>(scores, item);
        hide_keys(scores, item, tile);
#pragma unroll
        for (int at = 0; at < kSums; ++at) {
          scores[at] = quick_exp2(fmaf(scores[at], exponent_scale(), -log_sum[half_of(at)]));
        }
        pin(scores);
      };
      const auto finish = [&](unsigned tile) {
        pin(of_weights);
#pragma unroll
        for (int at = 0; at < kSums; ++at) scores[at] *= of_weights[at] - delta[half_of(at)];
        round_to<T>(rounded, scores);
        if constexpr (Settings::kGivesBiasGradient) {
          writer.write(*tensors.of_bias, item.corner(item.tile(), tile * kSide), rounded);
        }
      };
      ring.template stream<1>(0, keys_seen(item.tile()), multiply, weigh, finish,
                              [&](unsigned box) { add_product<T>(result, rounded, box); });
      keep_until_here(query), keep_until_here(incoming);
      ring.skip(keys_copied(item) - keys_seen(item.tile()));
      write_scaled(writer, *tensors.of_query, item, result, shape.scale);
    };
    ring.run([&] { each_item_of_queries(copy); }, [&] { each_item_of_queries(compute); });
  }

  __device__ __forceinline__ static void write_scaled(TileWriter& writer, const TensorMap& to,
                                                      const Item& item, Sums& sums, float scale) {
    Pairs rounded;
    pin(sums);
#pragma unroll
    for (int at = 0; at < kSums; ++at) sums[at] *= scale;
    round_to<T>(rounded, sums);
    writer.write(to, item.corner(item.tile()), rounded);
  }

  // The first tile of queries that sees this tile of keys.
  __device__ unsigned first_query(unsigned tile) const { return kIsCausal ? tile : 0; }

  // `item` has the queries' head.
  __device__ __forceinline__ void copy_queries(const Item& item) {
    constexpr int kHalf = Ring::kNumberBytes / 2;
#pragma unroll 1
    for (unsigned tile = first_query(item.first); tile < tiles_of(shape.queries); ++tile) {
      ring.claim(kStreamedBytes + Ring::kNumberBytes);
      ring.copy(0, *tensors.query, item.corner(tile));
      ring.copy(1, *tensors.of_output, item.corner(tile));
      for (int at = 0; at < kGroups; ++at) copy_bias(at, item, tile, item.first + at);
      const unsigned to = ring.start + ring.numbers_start();
      copy_bytes(to, tensors.log_sums + first_number(item, tile), kHalf, ring.filled());
      copy_bytes(to + kHalf, tensors.deltas + first_number(item, tile), kHalf, ring.filled());
    }
  }

  // Here a tile's rows are keys, and its columns are queries.
  __device__ __forceinline__ void key_gradients() {
    const auto copy = [&](const Item& item) {
      ring.copy_own_tiles(*tensors.key, item);
      ring.copy_own_tiles(*tensors.value, item);
#pragma unroll 1
      for (unsigned member = 0; member < shape.group; ++member) {
        copy_queries({item.batch, item.head * shape.group + member, item.first});
      }
    };
    TileWriter writer = ring.writer();
    const auto compute = [&](const Item& item) {
      Pairs key, value, weights, of_scores;
      Sums scores, of_weights, key_sums = {}, value_sums = {};
      ring.take_own_tile(key, item);
      ring.take_own_tile(value, item);
      const auto multiply = [&] {
        multiply_transposed<T>(scores, key, ring.box(0));
        multiply_transposed<T>(of_weights, value, ring.box(1));
      };
      const auto weigh = [&](unsigned tile) {
        pin(scores);
        add_bias<true>(scores, item);
        if (kIsCausal && tile == item.tile()) {
#pragma unroll
          for (int at = 0; at < kSums; ++at) {
            if (column_of(at) < row_of(half_of(at))) scores[at] = minus_infinity();
          }
        }
#pragma unroll
        for (int at = 0; at < kSums; ++at) {
          scores[at] = quick_exp2(fmaf(scores[at], exponent_scale(), -ring.number(0, at)));
        }
        pin(scores);
      };
      const auto finish = [&](unsigned) {
        pin(of_weights);
        round_to<T>(weights, scores);
#pragma unroll
        for (int at = 0; at < kSums; ++at) scores[at] *= of_weights[at] - ring.number(1, at);
        round_to<T>(of_scores, scores);
      };
      const auto accumulate = [&](unsigned box) {
        add_product<T>(value_sums, weights, box + kTileBytes);
        add_product<T>(key_sums, of_scores, box);
      };
      const unsigned first = first_query(item.first), end = tiles_of(shape.queries);
      if (item.tile() >= tiles_of(shape.keys)) return ring.skip(shape.group * (end - first));
#pragma unroll 1
      for (unsigned member = 0; member < shape.group; ++member) {
        ring.skip(first_query(item.tile()) - first);
        ring.template stream<2>(first_query(item.tile()), end, multiply, weigh, finish, accumulate);
      }
      keep_until_here(key), keep_until_here(value);
      write_scaled(writer, *tensors.of_key, item, key_sums, shape.scale);
      write_scaled(writer, *tensors.of_value, item, value_sums, 1);
    };
    const unsigned heads = shape.heads / shape.group;
    ring.run([&] { ring.each_item(shape.batch, heads, shape.keys, copy); },
             [&] { ring.each_item(shape.batch, heads, shape.keys, compute); });
  }
};
