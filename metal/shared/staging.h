// The threadgroup memory of attention that stages K and V. Plain C++, shared with the host.

#pragma once

#include "shared/mask_bits.h"
#include "shared/params.h"

// Products take a block of 16 keys by 16 dims at a time.
enum { kBlockSide = 16 };

// The dims of each of a head's `slices` slices. Those past the head's end hold zeros.
constexpr int staged_slice_dims(int dims, int slices) {
  return (dims + slices * kBlockSide - 1) / (slices * kBlockSide) * kBlockSide;
}

// From one key to the next, in bytes. The padding puts neighbouring keys in different banks.
constexpr int staged_pitch(int dims, int slices, int item_size) {
  return staged_slice_dims(dims, slices) * slices * item_size + 16;
}

// A buffer holds one step of K or of V. With one, the two use it in turn. With two, each has its
// own. Each further pair lets the copies run one more step ahead of the products.
constexpr int staged_steps(int buffers) {
  return (buffers + 1) / 2;
}

// A latent cache has no buffers of V, and so a `value_pitch` of 0.
constexpr int staged_tile_bytes(int keys, int buffers, int key_pitch, int value_pitch) {
  return buffers == 1 ? keys * (key_pitch > value_pitch ? key_pitch : value_pitch)
                      : keys * (key_pitch + value_pitch) * staged_steps(buffers);
}

// At most what the threadgroup needs beside its tiles: scales, a mask, partial scores, and a few
// numbers for each simdgroup.
constexpr int staged_extra_bytes(int keys, int buffers, int slices, int simdgroups, int row_tiles) {
  const int scales = 2 * keys * staged_steps(buffers);
  const int partial_scores = slices > 1 ? simdgroups * row_tiles * 8 * keys : 2;
  const int mask = simdgroups / slices * row_tiles * 8 * mask_words(keys) * staged_steps(buffers);
  return 4 * (scales + mask + partial_scores + 16 * simdgroups) + 16;
}
