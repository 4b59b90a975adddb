// Packs a bool mask into bits. A step of a prompt's row then takes one load, and not one per key.

#pragma once

#include "common.h"
#include "shared/mask_bits.h"

// A thread makes a word. It takes only the rows of q that the piece's tiles can reach.
template <int NUM_THREADS>
[[kernel, max_total_threads_per_threadgroup(NUM_THREADS)]] void pack_mask(
    const constant TiledAttentionParams& piece [[buffer(0)]],
    const device uchar* mask [[buffer(1)]],
    device uint* bits [[buffer(2)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  const constant MaskParams& at = piece.attention.mask;
  const MaskBitsShape shape = mask_bits_shape(&piece.attention);
  const uint per_token = uint(shape.heads * shape.words);
  const uint index = uint(piece.first_query) * per_token + position.x * uint(NUM_THREADS) +
                     simdgroup * uint(kSimdSize) + lane;
  if (index >= uint(piece.end_query) * per_token) {
    return;
  }
  const int64_t token = index / per_token;
  const int64_t head = index % per_token / uint(shape.words);
  const int first_key = int(index % uint(shape.words)) * kKeysPerWord;
  const device uchar* row = mask + (token * at.token_stride + head * at.head_stride);
  uint word = 0;
  UNROLL
  for (int i = 0; i < kKeysPerWord; ++i) {
    // No query sees a key past the mask's end, so its bit does not matter.
    const int64_t column = min(first_key + i, at.width - 1);
    word |= uint(row[column * at.key_stride] != 0) << i;
  }
  bits[index] = word;
}
