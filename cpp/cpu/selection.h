// Selection: from one query's key_indices to positions in its sequence.

#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/plan.h"

namespace mlx_paged::cpu {

// A query's selected keys are numbered as they are listed, `span` for each entry. This walks some
// of them, for one KV head.
class Selection {
 public:
  Selection(
      const AttentionParams& params,
      const AttentionArrays& arrays,
      const QueryTile& tile,
      int kv_head,
      Range keys)
      : params_(params.selection),
        entries_(arrays.options.key_indices),
        row_(tile.token(0) * params_.token_stride + kv_head * params_.head_stride),
        visible_(visible_keys(
            tile.sequence, tile.queries({0, 1}), params.batch.causal, params.batch.window)),
        entry_(keys.begin / params_.span),
        used_(keys.begin % params_.span),
        left_(keys.end - keys.begin) {}

  bool is_done() const { return left_ == 0; }

  // Moves on by at most `most` keys of one entry, and returns the positions that the query can see.
  Range take(int most) {
    const int count = std::min({most, left_, params_.span - used_});
    const int64_t entry = entries_[row_ + int64_t{entry_} * params_.entry_stride];
    const int64_t first = entry * params_.span + used_;
    left_ -= count;
    used_ += count;
    if (used_ == params_.span) {
      used_ = 0;
      ++entry_;
    }
    const int64_t begin = std::max<int64_t>(first, visible_.begin);
    const int64_t end = std::min<int64_t>(first + count, visible_.end);
    return begin < end ? Range{int(begin), int(end)} : Range{};
  }

 private:
  const SelectionParams params_;
  const int32_t* const entries_;
  const int64_t row_;
  const Range visible_;
  int entry_;
  int used_; // of that entry's keys
  int left_;
};

} // namespace mlx_paged::cpu
