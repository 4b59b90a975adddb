// Packs a bool mask into bits. A step of a prompt's row then takes one load, and not one per key.

#pragma once

#include "common.h"
#include "shared/mask_bits.h"
#include "shared/sequence.h"

// Takes the 32 x 32 bits that a simdgroup holds in one word a lane, and swaps lanes with bits.
METAL_FUNC uint transposed_bits(uint word, uint lane) {
  uint lower = 0x0000ffffu; // of each run of twice `distance` bits
  UNROLL
  for (uint distance = 16; distance > 0; distance /= 2) {
    const uint other = simd_shuffle_xor(word, ushort(distance));
    word = (lane & distance) == 0 ? (word & lower) | (other & lower) << distance
                                  : (word & ~lower) | (other & ~lower) >> distance;
    lower ^= lower << (distance / 2);
  }
  return word;
}

// A simdgroup makes 32 words of a row, from loads in which neighbouring lanes take neighbouring
// keys. The grid covers only the rows of q from `first_query` to `end_query`.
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
  const int chunks = ceil_div(shape.words, kSimdSize);
  const int index = int(position.x * uint(NUM_THREADS / kSimdSize) + simdgroup);
  const int token = piece.first_query + index / chunks / shape.heads;
  if (token >= piece.end_query) {
    return;
  }
  const int head = index / chunks % shape.heads;
  const int first_word = index % chunks * kSimdSize;
  const device uchar* row = mask + (token * at.token_stride + head * at.head_stride);
  uint column = 0;
  UNROLL
  for (int i = 0; i < kSimdSize; ++i) {
    // No query sees a key past the mask's end, so its bit does not matter.
    const int key = min((first_word + i) * kKeysPerWord + mask_bit(int(lane)), at.width - 1);
    column |= uint(row[int64_t(key) * at.key_stride] != 0) << i;
  }
  const uint word = transposed_bits(column, lane);
  if (first_word + int(lane) < shape.words) {
    bits[(token * shape.heads + head) * shape.words + first_word + int(lane)] = word;
  }
}
