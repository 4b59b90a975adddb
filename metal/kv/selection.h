// The keys that key_indices selects for one query. A kernel counts them from 0, in the order of the
// entries, and turns such a key into its position only to address it and to score it.

#pragma once

#include "shared/function_constants.h"
#include "shared/params.h"
#include "shared/sequence.h"

// Stands for the position of a key that is skipped.
STATIC_CONST int kSkipped = -1;

struct Selection {
  const device int* entries; // the query's row of key_indices
  Range visible;             // the positions that causality and the window allow

  METAL_FUNC Range keys(const constant AttentionParams& params) const thread {
    return Range{0, visible.begin < visible.end ? params.selection.count * key_span : 0};
  }

  METAL_FUNC int position_of(const constant AttentionParams& params, int key) const thread {
    const uint span = uint(max(key_span, 1));
    const uint entry = uint(entries[int64_t(uint(key) / span) * params.selection.entry_stride]);
    const uint position = entry * span + uint(key) % span;
    // A negative entry is huge here. The entry is checked as well as the position, since its
    // product with the span may have wrapped around.
    const bool is_visible = entry <= uint(visible.end - 1) / span &&
                            position >= uint(visible.begin) && position < uint(visible.end);
    return is_visible ? int(position) : kSkipped;
  }
};

// `token` is the query's row of q.
METAL_FUNC Selection selection_of(
    const constant AttentionParams& params,
    const device int* key_indices,
    int token,
    int kv_head,
    Range visible) {
  const constant SelectionParams& at = params.selection;
  return Selection{
      key_indices + (key_span > 0 ? token * at.token_stride + kv_head * at.head_stride : 0),
      visible};
}
