// A bool mask, packed into a bit for each key. Plain C++, shared with the host.

#pragma once

#include "shared/params.h"

enum { kKeysPerWord = 32 };

// The bit of a word's key, and also the key of a bit. Byte p has the keys that a lane holds if it
// has pair p of each 8 columns, so that lane needs no shift.
constexpr int mask_bit(int key) {
  return key % 8 / 2 * 8 + key / 8 * 2 + key % 2;
}

// The words that hold a step of so many keys.
constexpr int mask_words(int keys) {
  return (keys + kKeysPerWord - 1) / kKeysPerWord;
}

// An axis along which the mask is broadcast stays so.
struct MaskBitsShape {
  int tokens;
  int heads;
  int words;
};

template <typename ParamsPointer>
inline MaskBitsShape mask_bits_shape(ParamsPointer p) {
  const int keys = p->mask.width < p->batch.capacity ? p->mask.width : p->batch.capacity;
  // An even number of words, so that the longest step, of 64 keys, never leaves its row.
  return MaskBitsShape{
      p->mask.token_stride == 0 ? 1 : p->batch.num_queries,
      p->mask.head_stride == 0 ? 1 : p->batch.num_kv_heads * p->batch.group,
      (mask_words(keys) + 1) / 2 * 2};
}
