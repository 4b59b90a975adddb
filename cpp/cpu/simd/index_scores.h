// The indexer's scores. A task owns some keys of one query, whose heads are the rows of its tile.

#pragma once

#include "cpu/simd/key_sums.h"

namespace mlx_paged::cpu::ISA {

// Enough to repay packing a query's heads, and few enough to stay cached for the next query.
constexpr int kIndexKeysPerTask = 32 * kTileKeys;

// NaN passes the relu.
inline Floats index_term(Floats products, Floats weights) {
  return (products < 0 ? Floats{} : products) * weights;
}

inline void score_index(FloatType type, const ScoreParams& params, const IndexArrays& arrays) {
  AttentionParams unscaled = params.attention;
  unscaled.score = {.scale = 1};
  const BatchParams& batch = unscaled.batch;
  const RowNumbers weights{arrays.weights, params.per_row_token_stride, params.per_row_head_stride};
  try {
    const std::vector<std::optional<QueryTile>> queries = read_queries(unscaled, arrays.attention);
    const auto run = [&](int64_t task, ScoreWorkspace& workspace) {
      const int64_t token = task % batch.num_queries;
      const int first = task / batch.num_queries * kIndexKeysPerTask;
      const Range own{first, first + std::min(kIndexKeysPerTask, params.width - first)};
      float* scores = arrays.scores + token * params.width;
      std::fill(scores + own.begin, scores + own.end, queries[token] ? -kInfinity : kNan);
      if (!queries[token]) {
        return;
      }
      const QueryTile& query = *queries[token];
      const Range keys = overlap(
          own, visible_keys(query.sequence, query.queries({0, 1}), batch.causal, batch.window));
      if (keys.begin >= keys.end) {
        return;
      }
      std::fill(scores + keys.begin, scores + keys.end, 0.0f);
      for (int head = 0; head < batch.group; head += kTileRows) {
        QueryTile tile = query;
        tile.first_row += head;
        tile.num_rows = std::min(kTileRows, batch.group - head);
        KeySums(type, unscaled, arrays.attention, tile, 0, weights, workspace)
            .add<index_term>(keys, scores);
      }
    };
    const double work =
        (1 + batch.group / 4.0) * batch.num_queries * params.width * unscaled.head_dim;
    parallel_with_workspace<ScoreWorkspace>(
        int64_t{batch.num_queries} * ceil_div(params.width, kIndexKeysPerTask), work, run);
  } catch (const std::bad_alloc&) {
    std::fill_n(arrays.scores, int64_t{batch.num_queries} * params.width, kNan);
  }
}

} // namespace mlx_paged::cpu::ISA
