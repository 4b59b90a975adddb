// The sizes that attention is cut into, from the shape of a call and the limits of its GPU.

#pragma once

#include "gpu/limits.h"

namespace mlx_paged::gpu {

// Up to this many rows of a KV head, a simdgroup or two read K and V straight into registers.
inline constexpr int kMostStreamedRows = 16;
inline constexpr int kMostSimdgroups = 8;

struct HeadShape {
  int item_size; // of the queries
  int key_dims;
  int value_dims;
  bool has_scales;
  bool is_latent;
  bool has_int4_values;
};

struct Tiles {
  int simdgroups;           // per threadgroup
  int row_tiles;            // of 8 query rows, per simdgroup
  int slices;               // simdgroups that take slices of the same rows
  int fma_rows;             // 0: the matrix units do the products
  bool has_spare_registers; // as in metal/attention/task.h
  // These are 0 where K and V are streamed.
  int staged_keys;
  int buffers; // as in metal/shared/staging.h
  int staged_bytes;
  int resident; // threadgroups that a core runs at once

  int rows() const { return simdgroups / slices * row_tiles * 8; }

  bool operator==(const Tiles&) const = default;
};

// `rows` is the query rows that a sequence is expected to have per KV head. In a decode, with one
// query a sequence, that is certain.
Tiles choose_tiles(
    const Limits& limits,
    HeadShape head,
    int rows,
    bool is_decode,
    int most_simdgroups = kMostSimdgroups);

// How many steps of 16 keys a simdgroup keeps in registers while it sums their attention mass.
int held_key_steps(const Limits& limits, int item_size, int head_dim);

} // namespace mlx_paged::gpu
