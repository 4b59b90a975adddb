// Where a tile's results go: to `out` and `lse`, or if it is split to the scratch, for the reduce.

#pragma once

#include "attention/score_rules.h"
#include "plan/work.h"
#include "shared/scratch.h"

template <typename T>
struct Destination {
  device T* out;
  device float* lse;
  device float* scratch;
  const device float* sinks;

  static METAL_FUNC bool is_split(const thread RowTile& tile) {
    return use_partitioning && tile.item.parts > 1;
  }

  // Takes a row's state over all the item's keys, and keeps it if this thread `stores`. Returns
  // what the output that goes with that state must be multiplied by.
  METAL_FUNC float finish_row(
      const constant TiledAttentionParams& params,
      const thread RowTile& tile,
      int row,
      Softmax state,
      bool stores) const thread {
    const constant BatchParams& batch = params.attention.batch;
    if (is_split(tile)) {
      if (stores) {
        device float* first_state = scratch + scratch_layout(&params).states;
        reinterpret_cast<device float2*>(first_state)[tile.scratch_row(params, row)] =
            float2(state.reference, state.sum);
      }
      return 1.0f;
    }
    const Normaliser end =
        normaliser(state, sink_of(params.attention, sinks, tile.head(batch, row)));
    if (use_lse && stores) {
      lse[tile.output_row(batch, row)] = end.lse;
    }
    return end.factor;
  }

  // Of the output's row, in `out` or in the scratch.
  static METAL_FUNC int64_t
  row_index(const constant TiledAttentionParams& params, const thread RowTile& tile, int row) {
    return is_split(tile) ? tile.scratch_row(params, row)
                          : tile.output_row(params.attention.batch, row);
  }

  METAL_FUNC device float* partial_outputs(
      const constant TiledAttentionParams& params) const thread {
    return scratch + scratch_layout(&params).outputs;
  }
};
