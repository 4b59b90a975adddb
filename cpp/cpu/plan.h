// Checks a batch's lengths and block ids, and cuts its attention into pieces of work.

#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "cpu/kernels.h"
#include "metal/shared/sequence.h"

namespace mlx_paged::cpu {

// A row is one query head of one query. This many rows share each read of a tile of keys.
constexpr int kTileRows = 192;
constexpr int kTileKeys = 64;

// A tile of few rows waits for memory. So one task takes several KV heads, which in most layouts
// lie side by side, and reads a tile of keys for each in turn.
constexpr int kMaxTaskHeads = 8;
constexpr int kMaxRowsOfSharedTask = 16;
static_assert(kMaxTaskHeads * kMaxRowsOfSharedTask <= kTileRows);

inline bool has_selection(const AttentionParams& params) {
  return params.selection.span > 0;
}

// Consecutive rows of one sequence, for any one KV head. Rows run over that KV head's query heads
// first, so that neighbours see nearly the same keys. With key_indices, all are of one query.
struct QueryTile {
  int sequence_index;
  Sequence sequence;
  int64_t first_row;
  int num_rows;
  int group;

  // Counted from the sequence's first query.
  int query(int row) const { return (first_row + row) / group; }
  Range queries(Range rows) const { return {query(rows.begin), query(rows.end - 1) + 1}; }

  // The row's place in q.
  int64_t token(int row) const { return sequence.first_query + query(row); }
  int64_t head(int row, int kv_head) const { return kv_head * group + (first_row + row) % group; }
};

// A tile's attention to some of its keys, for each KV head.
struct TileWork {
  static constexpr int kWhole = -1;

  QueryTile tile;
  Range keys;      // positions, or with key_indices, as numbered by Selection
  int first_state; // where its rows' partial results go, or kWhole if these are all the keys
  double work;     // for one KV head
};

// What a thread takes at a time.
struct Task {
  int item;
  Range kv_heads;
};

// A tile whose keys are shared out among items. Their states follow each other in key order.
struct SplitTile {
  QueryTile tile;
  int first_state;
  int num_parts;
};

struct Plan {
  std::vector<TileWork> items;
  std::vector<Task> tasks; // largest first, so that the threads finish together
  std::vector<SplitTile> splits;
  std::vector<Range> invalid_tokens; // rows of q that no item covers, and whose result is NaN
  int num_states = 0;                // per KV head; bounded by the thread count, whatever the batch
  double work = 0;
};

// A sequence with wrong contents is absent, and one without queries has no keys either.
std::vector<std::optional<Sequence>> read_sequences(
    const AttentionParams& params, const AttentionArrays& arrays);

// For each row of q, its heads as one tile of any size. Absent if its sequence has wrong contents.
std::vector<std::optional<QueryTile>> read_queries(
    const AttentionParams& params, const AttentionArrays& arrays);

// Depends on nothing but its arguments, so a call always gives the same bits.
Plan make_plan(const AttentionParams& params, const AttentionArrays& arrays, int threads);

} // namespace mlx_paged::cpu
