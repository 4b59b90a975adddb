// Reads the dims of one key or value, in any layout.

#pragma once

#include "kv/addressing.h"
#include "kv/formats.h"

struct Caches {
  const device uchar* keys;
  const device uchar* values;
  const device float* key_scales;
  const device float* value_scales;
};

METAL_FUNC DimLayout key_dims(const constant AttentionParams& params) {
  return DimLayout{key_pack, params.k.pack_stride, params.k.dim_stride};
}

METAL_FUNC DimLayout value_dims(const constant AttentionParams& params) {
  return DimLayout{0, 0, params.v.dim_stride};
}

// Puts N dims into `target`, from its element `place` on. They start at `lane_dim + dim`, of which
// only the first term varies with the lane. `widest` is the most bytes that the array's strides
// allow in one load.
template <int N, typename Stored, int SIZE>
METAL_FUNC void load_dims(
    thread RawVector<Stored, SIZE>& target,
    int place,
    const device Stored* row,
    DimLayout layout,
    int widest,
    int lane_dim,
    int dim) {
  constexpr int kSize = sizeof(Stored);
  const int bytes = min(widest, N * kSize);
  layout.dim_stride = widest > kSize ? 1 : layout.dim_stride;
  // Where the two terms' offsets add up, a row's loads share one address and differ by constants.
  const bool adds_up = layout.pack == 0 || N % layout.pack == 0;
  const device Stored* own = adds_up ? row + layout.offset(lane_dim) : row;
  own = bytes == 16 ? as_base(own) : own;
  const int first = adds_up ? dim : lane_dim + dim;
  UNROLL
  for (int i = 0; i < N; ++i) {
    if ((i * kSize & (bytes - 1)) == 0) {
      target.load(place + i, own + layout.offset(first + i), bytes);
    }
  }
}

// One element of V if it is an infinity or a NaN, and else 0.
template <typename Format>
METAL_FUNC float non_finite_value(
    const constant AttentionParams& params, Caches caches, Slot slot, int kv_head, int dim) {
  const device typename Format::Stored* row =
      reinterpret_cast<const device typename Format::Stored*>(caches.values) +
      row_offset(params.v, slot, kv_head);
  const Element element = Element{uint(row[value_dims(params).offset(dim)]), 0};
  uint word = element.word;
  return make_finite<Format>(word) != 0 ? float(Format::decode(element, element).x) : 0.0f;
}
