// Attention for a whole batch: runs the plan's items on the threads, and joins split tiles.

#pragma once

#include "cpu/simd/tile_attention.h"

namespace mlx_paged::cpu::ISA {

inline void write_row(
    FloatType type,
    const AttentionParams& params,
    const AttentionArrays& arrays,
    const RowState& state,
    int64_t row) {
  state.write_output(type, arrays.out, row * params.value_dim);
  arrays.lse[row] = state.lse();
}

inline void write_nan(
    FloatType type, const AttentionParams& params, const AttentionArrays& arrays, Range tokens) {
  const int64_t heads = int64_t{params.batch.num_kv_heads} * params.batch.group;
  RowState state;
  state.clear(params.value_dim);
  state.poison();
  for (int64_t row = tokens.begin * heads; row < tokens.end * heads; ++row) {
    write_row(type, params, arrays, state, row);
  }
}

class BatchAttention {
 public:
  BatchAttention(FloatType type, const AttentionParams& params, const AttentionArrays& arrays)
      : type_(type),
        params_(params),
        arrays_(arrays),
        kv_heads_(params.batch.num_kv_heads),
        heads_(kv_heads_ * params.batch.group),
        plan_(make_plan(params, arrays, num_threads())),
        partial_states_(new RowState[kv_heads_ * plan_.num_states]) {}

  // Throws std::bad_alloc, on the calling thread, if any thread lacks a workspace.
  void run() const {
    parallel_with_workspace<Workspace>(
        plan_.tasks.size(), plan_.work, [this](int64_t index, Workspace& workspace) {
          const Task task = plan_.tasks[index];
          attend_item(plan_.items[task.item], task.kv_heads, workspace);
        });
    const double join_work =
        double(sizeof(float)) * kv_heads_ * plan_.num_states * params_.value_dim;
    parallel_for(plan_.splits.size() * kv_heads_, join_work, [this](int64_t task) {
      join_parts(plan_.splits[task / kv_heads_], task % kv_heads_);
    });
    for (const Range tokens : plan_.invalid_tokens) {
      write_nan(type_, params_, arrays_, tokens);
    }
  }

 private:
  RowState* partial_states(int kv_head, int first) const {
    return &partial_states_[kv_head * plan_.num_states + first];
  }

  void attend_item(const TileWork& item, Range kv_heads, Workspace& workspace) const {
    const bool is_whole = item.first_state == TileWork::kWhole;
    const HeadStates states =
        is_whole ? HeadStates{workspace.states, item.tile.num_rows}
                 : HeadStates{partial_states(kv_heads.begin, item.first_state), plan_.num_states};
    TileAttention attention(type_, params_, arrays_, item.tile, kv_heads, workspace);
    with_format(type_, [&]<class Plain>(Plain) {
      with_cache_formats<Plain>(
          params_.format, [&]<class K, class V>(K, V) { attention.run<K, V>(item.keys, states); });
    });
    for (int kv_head = kv_heads.begin; is_whole && kv_head < kv_heads.end; ++kv_head) {
      finish(item.tile, kv_head, states.of(kv_head - kv_heads.begin));
    }
  }

  // Always in key order, whichever thread finished first.
  void join_parts(const SplitTile& split, int kv_head) const {
    RowState* states = partial_states(kv_head, split.first_state);
    const int rows = split.tile.num_rows;
    for (int i = rows; i < split.num_parts * rows; ++i) {
      states[i % rows].merge(states[i]);
    }
    finish(split.tile, kv_head, states);
  }

  void finish(const QueryTile& tile, int kv_head, RowState* states) const {
    for (int row = 0; row < tile.num_rows; ++row) {
      const int64_t head = tile.head(row, kv_head);
      if (arrays_.options.sinks) {
        states[row].merge(arrays_.options.sinks[head * params_.sinks_stride], 1, nullptr);
      }
      write_row(type_, params_, arrays_, states[row], tile.token(row) * heads_ + head);
    }
  }

  const FloatType type_;
  const AttentionParams& params_;
  const AttentionArrays& arrays_;
  const int64_t kv_heads_;
  const int64_t heads_;
  const Plan plan_;
  const std::unique_ptr<RowState[]> partial_states_;
};

inline void attend(FloatType type, const AttentionParams& params, const AttentionArrays& arrays) {
  try {
    BatchAttention(type, params, arrays).run();
  } catch (const std::bad_alloc&) {
    write_nan(type, params, arrays, {0, params.batch.num_queries});
  }
}

} // namespace mlx_paged::cpu::ISA
