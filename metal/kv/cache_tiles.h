// Loads one step of keys and values from a cache straight into matrix operands.

#pragma once

#include "kv/addressing.h"
#include "kv/formats.h"
#include "simd/lanes.h"

// Some of a head's matrices, by dim tile and key tile; those past its end are zero. Loading a head
// in slices bounds the registers that loads hold at any head size.
template <typename Format>
struct Slice {
  typedef typename Format::Operand Operand;
  STATIC_CONST int kTiles = sizeof(typename Format::Stored) == 1 ? 16 : 8;

  vec<Operand, 2> at[kTiles][2];

  METAL_FUNC void clear() thread {
    UNROLL
    for (int i = 0; i < kTiles; ++i) {
      at[i][0] = vec<Operand, 2>(Operand(0.0f), Operand(0.0f));
      at[i][1] = at[i][0];
    }
  }
};

// The dims from `lane_dim + dim`, of which only the first term varies with the lane. `widest` is
// the most bytes that the array's strides allow in one load.
template <int N, typename Stored>
METAL_FUNC RawVector<Stored, N> load_dims(
    const device Stored* row, DimLayout layout, int widest, int lane_dim, int dim) {
  constexpr int kSize = sizeof(Stored);
  const int bytes = min(widest, N * kSize);
  layout.dim_stride = widest > kSize ? 1 : layout.dim_stride;
  // Where the two terms' offsets add up, a row's loads share one address and differ by constants.
  const bool adds_up = layout.pack == 0 || N % layout.pack == 0;
  const device Stored* own = adds_up ? row + layout.offset(lane_dim) : row;
  own = bytes == 16 ? as_base(own) : own;
  const int first = adds_up ? dim : lane_dim + dim;
  RawVector<Stored, N> vector;
  UNROLL
  for (int i = 0; i < N; ++i) {
    if ((i * kSize & (bytes - 1)) == 0) {
      vector.load(i, own + layout.offset(first + i), bytes);
    }
  }
  return vector;
}

template <int BLOCK_SIZE>
METAL_FUNC Slot locate_in_step(
    const constant AttentionParams& params,
    thread Addressing<BLOCK_SIZE>& addressing,
    int step,
    int quad,
    int offset) {
  return BLOCK_SIZE % kKeysPerStep == 0
             ? addressing.template locate<kKeysPerStep>(params, step, quad * kKeysPerQuad + offset)
             : addressing.template locate<kKeysPerQuad>(params, step + quad * kKeysPerQuad, offset);
}

struct Caches {
  const device uchar* keys;
  const device uchar* values;
  const device float* key_scales;
  const device float* value_scales;
};

// K: a row is a key, and a column a dim.
template <typename KeyFormat, int DIMS>
struct KeyTiles {
  typedef typename KeyFormat::Stored Stored;
  typedef DimVectors<Stored, DIMS, kTileSize / 2> Vectors;
  STATIC_CONST int kTiles = DIMS / kTileSize;
  STATIC_CONST int kPairedTiles = (kTiles + 1) / 2 * 2; // products take dim tiles in pairs

  // By key tile. A lane's scores are for the same keys, so it also holds their values' scales.
  const device Stored* rows[2];
  float key_scales[2];
  float value_scales[2];

  // Which of its elements a lane takes for a tile. Bytes 0 and 2 of a word pair up at no cost.
  static METAL_FUNC int element(int dim_tile, int half_index) {
    const bool skips = sizeof(Stored) == 1 && Vectors::kLength >= 4;
    return skips ? dim_tile / 2 * 4 + dim_tile % 2 + 2 * half_index : 2 * dim_tile + half_index;
  }

  static METAL_FUNC int dim(int dim_tile, int column) {
    return Vectors::dim(element(dim_tile, column % 2), column / 2);
  }

  template <int BLOCK_SIZE>
  METAL_FUNC void seek(
      const constant AttentionParams& params,
      Caches caches,
      thread Addressing<BLOCK_SIZE>& addressing,
      int kv_head,
      int step,
      Lane lane) thread {
    UNROLL
    for (int key_tile = 0; key_tile < 2; ++key_tile) {
      const int offset = key_in_step(key_tile, lane.row % 2);
      const Slot slot = locate_in_step(params, addressing, step, lane.row / 2, offset);
      rows[key_tile] =
          reinterpret_cast<const device Stored*>(caches.keys) + row_offset(params.k, slot, kv_head);
      key_scales[key_tile] = use_key_scales
                                 ? caches.key_scales[row_offset(params.k_scale, slot, kv_head)]
                                 : params.k_scale.value;
      value_scales[key_tile] = use_value_scales
                                   ? caches.value_scales[row_offset(params.v_scale, slot, kv_head)]
                                   : params.v_scale.value;
    }
  }

  METAL_FUNC Slice<KeyFormat> load(
      const constant AttentionParams& params, int first_tile, Lane lane) const thread {
    const DimLayout layout = {key_pack, params.k.pack_stride, params.k.dim_stride};
    return load_rows<KeyFormat>(rows[0], rows[1], layout, key_load_bytes, first_tile, lane);
  }

  // Two rows of q, with their dims in the order of the keys', and zeros after them.
  template <typename T>
  struct QueryRows {
    vec<T, 2> at[kPairedTiles][2];
  };

  template <typename T>
  static METAL_FUNC QueryRows<T> load_queries(
      const constant AttentionParams& params,
      const device T* upper,
      const device T* lower,
      Lane lane) {
    typedef Format<T, kPlain> Plain;
    typedef typename Plain::Stored Word;
    QueryRows<T> queries;
    UNROLL
    for (int first = 0; first < kPairedTiles; first += Slice<Plain>::kTiles) {
      const Slice<Plain> slice = load_rows<Plain>(
          reinterpret_cast<const device Word*>(upper), reinterpret_cast<const device Word*>(lower),
          DimLayout{0, 0, params.q.dim}, query_load_bytes, first, lane);
      UNROLL
      for (int i = 0; i < Slice<Plain>::kTiles; ++i) {
        if (first + i < kPairedTiles) {
          queries.at[first + i][0] = slice.at[i][0];
          queries.at[first + i][1] = slice.at[i][1];
        }
      }
    }
    return queries;
  }

  template <typename RowFormat>
  static METAL_FUNC Slice<RowFormat> load_rows(
      const device typename RowFormat::Stored* upper,
      const device typename RowFormat::Stored* lower,
      DimLayout layout,
      int widest,
      int first_tile,
      Lane lane) {
    Slice<RowFormat> slice;
    slice.clear();
    UNROLL
    for (int i = 0; i < Slice<RowFormat>::kTiles; i += Vectors::kLength / 2) {
      UNROLL
      for (int row = 0; row < 2; ++row) {
        if (first_tile + i < kTiles) {
          const RawVector<typename RowFormat::Stored, Vectors::kLength> vector =
              load_dims<Vectors::kLength>(
                  row == 0 ? upper : lower, layout, widest, dim(0, 2 * lane.pair),
                  dim(first_tile + i, 0));
          UNROLL
          for (int j = 0; j < Vectors::kLength / 2; ++j) {
            slice.at[i + j][row] =
                RowFormat::decode(vector.at(element(j, 0)), vector.at(element(j, 1)));
          }
        }
      }
    }
    return slice;
  }
};

// V transposed: a row is a dim, and a column a key.
template <typename Format, int DIMS>
struct ValueTiles {
  typedef typename Format::Stored Stored;
  typedef DimVectors<Stored, DIMS, kTileSize> Vectors;
  STATIC_CONST int kTiles = DIMS / kTileSize;

  const device Stored* rows[kKeysPerQuad];
  bool whole_quad; // all four keys are in range

  static METAL_FUNC int dim(int dim_tile, int row) {
    return use_value_quads ? dim_tile * kTileSize + row : Vectors::dim(dim_tile, row);
  }

  template <int BLOCK_SIZE>
  METAL_FUNC void seek(
      const constant AttentionParams& params,
      Caches caches,
      thread Addressing<BLOCK_SIZE>& addressing,
      int kv_head,
      int step,
      Lane lane) thread {
    UNROLL
    for (int i = 0; i < kKeysPerQuad; ++i) {
      const Slot slot = locate_in_step(params, addressing, step, lane.pair, i);
      rows[i] = reinterpret_cast<const device Stored*>(caches.values) +
                row_offset(params.v, slot, kv_head);
    }
    const int first = step + lane.pair * kKeysPerQuad;
    whole_quad = first >= addressing.keys.begin && first + kKeysPerQuad <= addressing.keys.end;
  }

  METAL_FUNC Slice<Format> load(
      const constant AttentionParams& params, int first_tile, Lane lane) const thread {
    Slice<Format> slice;
    slice.clear();
    if (!use_value_quads) {
      load_rows<Vectors::kLength>(params, slice, first_tile, lane);
    } else if (whole_quad) {
      load_quads(params, slice, first_tile, lane);
    } else {
      load_rows<1>(params, slice, first_tile, lane);
    }
    return slice;
  }

  template <int N>
  METAL_FUNC void load_rows(
      const constant AttentionParams& params,
      thread Slice<Format>& slice,
      int first_tile,
      Lane lane) const thread {
    const DimLayout layout = {0, 0, params.v.dim_stride};
    UNROLL
    for (int i = 0; i < Slice<Format>::kTiles; i += N) {
      UNROLL
      for (int key_tile = 0; key_tile < 2; ++key_tile) {
        if (first_tile + i < kTiles) {
          const int own = dim(0, lane.row);
          const int first = dim(first_tile + i, 0);
          const RawVector<Stored, N> even =
              load_dims<N>(rows[2 * key_tile], layout, value_load_bytes, own, first);
          const RawVector<Stored, N> odd =
              load_dims<N>(rows[2 * key_tile + 1], layout, value_load_bytes, own, first);
          UNROLL
          for (int j = 0; j < N; ++j) {
            slice.at[i + j][key_tile] = Format::decode(even.at(j), odd.at(j));
          }
        }
      }
    }
  }

  // Where neighbouring tokens are neighbours in memory, as in vLLM's V.
  METAL_FUNC void load_quads(
      const constant AttentionParams& params,
      thread Slice<Format>& slice,
      int first_tile,
      Lane lane) const thread {
    typedef RawVector<Stored, kKeysPerQuad> Quad;
    UNROLL
    for (int i = 0; i < Slice<Format>::kTiles; ++i) {
      if (first_tile + i < kTiles) {
        Quad quad;
        quad.load(0, rows[0] + dim(first_tile + i, lane.row) * params.v.dim_stride, Quad::kBytes);
        slice.at[i][0] = Format::decode(quad.at(0), quad.at(1));
        slice.at[i][1] = Format::decode(quad.at(2), quad.at(3));
      }
    }
  }
};
