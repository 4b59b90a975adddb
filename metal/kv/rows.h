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

// The address of dim `lane_dim + dim` of a row, of which only the first term varies with the lane,
// in multiples of N. `widest` is the most bytes that the array's strides allow in one load.
template <int N, typename Stored>
METAL_FUNC const device Stored* dims_at(
    const device Stored* row, DimLayout layout, int widest, int lane_dim, int dim) {
  layout.dim_stride = widest > int(sizeof(Stored)) ? 1 : layout.dim_stride;
  // Where the two terms' offsets add up, a row's loads share one address and differ by constants.
  if (!layout.is_periodic(N)) {
    return row + layout.offset(lane_dim + dim);
  }
  const device Stored* own = row + layout.offset(lane_dim);
  return (widest == 16 && N * sizeof(Stored) >= 16 ? as_base(own) : own) + layout.offset(dim);
}

// The stored element that holds a dim.
template <typename Format>
METAL_FUNC int element_of(int dim) {
  return int(uint(dim) / uint(Format::kPacking));
}

// Puts the N dims from there on into `target`, from its dim `place` on.
template <int N, typename Format, int SIZE>
METAL_FUNC void load_dims(
    thread RawVector<Format, SIZE>& target,
    int place,
    const device typename Format::Stored* row,
    DimLayout layout,
    int widest,
    int lane_dim,
    int dim) {
  constexpr int kSize = sizeof(typename Format::Stored);
  constexpr int kCount = N / Format::kPacking;
  const int bytes = min(widest, kCount * kSize);
  UNROLL
  for (int i = 0; i < kCount; ++i) {
    if ((i * kSize & (bytes - 1)) == 0) {
      target.load(
          element_of<Format>(place) + i,
          dims_at<kCount>(
              row, layout, widest, element_of<Format>(lane_dim), element_of<Format>(dim) + i),
          bytes);
    }
  }
}

// One dim of a row, before its scale.
template <typename Format>
METAL_FUNC float decode_dim(const device typename Format::Stored* row, DimLayout layout, int dim) {
  const uint stored = uint(row[layout.offset(element_of<Format>(dim))]);
  const Element element = Element{stored >> ((dim & (Format::kPacking - 1)) * 4), 0, 0};
  return float(Format::decode(element, element).x);
}

// One element of V if it, or its scale, is an infinity or a NaN, and else 0.
template <typename Format>
METAL_FUNC float non_finite_value(
    const constant AttentionParams& params, Caches caches, Slot slot, int kv_head, int dim) {
  const device typename Format::Stored* row =
      reinterpret_cast<const device typename Format::Stored*>(caches.values) +
      row_offset(params.v, slot, kv_head);
  const float scale =
      use_value_scales ? caches.value_scales[row_offset(params.v_scale, slot, kv_head)] : 1.0f;
  const float value = decode_dim<Format>(row, value_dims(params), dim);
  return is_finite(value) && is_finite(scale) ? 0.0f : value * scale;
}
