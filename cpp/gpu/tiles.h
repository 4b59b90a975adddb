// The sizes that attention is cut into, for each make of GPU.

#pragma once

#include "gpu/launch.h"
#include "gpu/tuning.h"

namespace mlx_paged::gpu {

Tuning tuning_for(Vendor vendor);

struct Tiles {
  int simdgroups;    // per threadgroup
  int row_tiles;     // of 8 query rows, per simdgroup
  int fma_rows;      // 0: the matrix units do the products
  int resident;      // threadgroups that a core runs at once
  int keys_per_unit; // the planner's grain
  int most_unlisted; // sequences that plan themselves, without a launch of the planner
};

// `rows` is the most query rows that a sequence is expected to have per KV head. In a decode, with
// one query a sequence, that is certain.
Tiles choose_tiles(
    Vendor vendor, int item_size, int head_dim, int value_dim, int64_t rows, bool is_decode);

// How many steps of 16 keys a simdgroup keeps in registers while it sums their attention mass.
int held_key_steps(Vendor vendor, int item_size, int head_dim);

inline int tile_rows(int simdgroups, int row_tiles) {
  return simdgroups * row_tiles * 8;
}

} // namespace mlx_paged::gpu
