// The attention mass of each key. A task owns some keys of one KV head, so sums have one order.

#pragma once

#include "cpu/simd/key_sums.h"

namespace mlx_paged::cpu::ISA {

// Enough to repay packing the queries, and few enough to stay cached from head to head.
constexpr int kKeysPerTask = 8 * kTileKeys;

inline Floats mass_term(Floats logits, Floats lse) {
  const Floats excess = logits - lse;
  const Floats weights = excess > 88.0f ? splat(kInfinity) : exp(excess);
  return logits == -kInfinity ? Floats{} : weights;
}

inline void add_head_masses(
    FloatType type,
    const ScoreParams& params,
    const ScoreArrays& arrays,
    int index,
    Sequence sequence,
    int head,
    Range keys,
    float* masses,
    ScoreWorkspace& workspace) {
  const BatchParams& batch = params.attention.batch;
  const RowNumbers lse{arrays.lse, params.per_row_token_stride, params.per_row_head_stride};
  const Range queries = queries_that_see(sequence, keys, batch.causal, batch.window);
  for (int first = queries.begin; first < queries.end; first += kTileRows) {
    // As a group of one, the rows are this head's alone.
    const QueryTile tile{index, sequence, first, std::min(kTileRows, queries.end - first), 1};
    const Range seen =
        visible_keys(sequence, tile.queries({0, tile.num_rows}), batch.causal, batch.window);
    KeySums(type, params.attention, arrays.attention, tile, head, lse, workspace)
        .add<mass_term>(overlap(seen, keys), masses);
  }
}

inline void sum_masses(FloatType type, const ScoreParams& params, const ScoreArrays& arrays) {
  const BatchParams& batch = params.attention.batch;
  const int64_t heads = int64_t{batch.num_kv_heads} * batch.group;
  try {
    const std::vector<std::optional<Sequence>> sequences =
        read_sequences(params.attention, arrays.attention);
    const int64_t tasks_per_chunk = int64_t{batch.num_sequences} * batch.num_kv_heads;
    const double work = (batch.num_queries / 4.0 + batch.num_sequences) * heads * params.width *
                        params.attention.head_dim;
    // Early keys first: under a causal mask they have the most queries.
    const auto run = [&](int64_t task, ScoreWorkspace& workspace) {
      const int kv_head = task % batch.num_kv_heads;
      const int index = task % tasks_per_chunk / batch.num_kv_heads;
      const int first = task / tasks_per_chunk * kKeysPerTask;
      const Range own{first, std::min(first + kKeysPerTask, params.width)};
      const Sequence sequence = sequences[index].value_or(Sequence{});
      const Range keys = overlap(
          own, visible_keys(sequence, {0, sequence.num_queries}, batch.causal, batch.window));
      for (int head = kv_head * batch.group; head < (kv_head + 1) * batch.group; ++head) {
        float* masses = arrays.masses + (index * heads + head) * params.width;
        std::fill(masses + own.begin, masses + own.end, sequences[index] ? 0 : kNan);
        if (keys.begin < keys.end) {
          add_head_masses(type, params, arrays, index, sequence, head, keys, masses, workspace);
        }
      }
    };
    parallel_with_workspace<ScoreWorkspace>(
        tasks_per_chunk * ceil_div(params.width, kKeysPerTask), work, run);
  } catch (const std::bad_alloc&) {
    std::fill_n(arrays.masses, batch.num_sequences * heads * params.width, kNan);
  }
}

} // namespace mlx_paged::cpu::ISA
