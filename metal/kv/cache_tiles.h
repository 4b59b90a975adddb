// Loads one step of keys and values from a cache straight into matrix operands.

#pragma once

#include "kv/rows.h"
#include "simd/lanes.h"

// A head is loaded in chunks of a few dim tiles, which bounds the registers that loads hold. A
// chunk stays as it was stored until a product needs it: decoded, 8 bits would take twice as many.

template <typename Operand>
METAL_FUNC vec<Operand, 2> zero_pair() {
  return vec<Operand, 2>(Operand(0.0f), Operand(0.0f));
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

// K: a row is a key, and a column a dim.
template <typename KeyFormat, int DIMS>
struct KeyTiles {
  typedef typename KeyFormat::Stored Stored;
  typedef DimVectors<Stored, DIMS, kTileSize / 2> Vectors;
  STATIC_CONST int kTiles = DIMS / kTileSize;
  STATIC_CONST int kPairedTiles = (kTiles + 1) / 2 * 2; // products take dim tiles in pairs

  STATIC_CONST int kChunkTiles = 8;

  int first_dim; // of the simdgroup's slice of the head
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

  // Some dim tiles of two rows.
  template <typename RowFormat>
  struct Chunk {
    RawVector<typename RowFormat::Stored, 2 * kChunkTiles> rows[2];
    int first_tile;

    // Zero past the head's end.
    METAL_FUNC vec<typename RowFormat::Operand, 2> at(int tile, int row) const thread {
      return first_tile + tile < kTiles
                 ? RowFormat::decode(rows[row].at(element(tile, 0)), rows[row].at(element(tile, 1)))
                 : zero_pair<typename RowFormat::Operand>();
    }
  };

  METAL_FUNC Chunk<KeyFormat> load(
      const constant AttentionParams& params, int first_tile, Lane lane) const thread {
    return load_rows<KeyFormat>(
        rows[0], rows[1], key_dims(params), key_load_bytes, first_dim, first_tile, lane);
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
      int first_dim,
      Lane lane) {
    typedef Format<T, kPlain> Plain;
    typedef typename Plain::Stored Word;
    QueryRows<T> queries;
    UNROLL
    for (int first = 0; first < kPairedTiles; first += kChunkTiles) {
      const Chunk<Plain> chunk = load_rows<Plain>(
          reinterpret_cast<const device Word*>(upper), reinterpret_cast<const device Word*>(lower),
          DimLayout{0, 0, params.q.dim}, query_load_bytes, first_dim, first, lane);
      UNROLL
      for (int i = 0; i < kChunkTiles; ++i) {
        if (first + i < kPairedTiles) {
          queries.at[first + i][0] = chunk.at(i, 0);
          queries.at[first + i][1] = chunk.at(i, 1);
        }
      }
    }
    return queries;
  }

  template <typename RowFormat>
  static METAL_FUNC Chunk<RowFormat> load_rows(
      const device typename RowFormat::Stored* upper,
      const device typename RowFormat::Stored* lower,
      DimLayout layout,
      int widest,
      int first_dim,
      int first_tile,
      Lane lane) {
    Chunk<RowFormat> chunk = {{}, first_tile};
    UNROLL
    for (int i = 0; i < kChunkTiles; i += Vectors::kLength / 2) {
      UNROLL
      for (int row = 0; row < 2; ++row) {
        if (first_tile + i < kTiles) {
          load_dims<Vectors::kLength>(
              chunk.rows[row], 2 * i, row == 0 ? upper : lower, layout, widest,
              first_dim + dim(0, 2 * lane.pair), dim(first_tile + i, 0));
        }
      }
    }
    return chunk;
  }
};

// V transposed: a row is a dim, and a column a key.
template <typename Format, int DIMS>
struct ValueTiles {
  typedef typename Format::Stored Stored;
  typedef DimVectors<Stored, DIMS, kTileSize> Vectors;
  STATIC_CONST int kTiles = DIMS / kTileSize;

  STATIC_CONST int kChunkTiles = sizeof(Stored) == 1 ? 16 : 8; // no less than a load

  int first_dim; // of the simdgroup's slice of the head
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

  // Some dim tiles of a lane's four keys, in the order of memory.
  struct Chunk {
    RawVector<Stored, kKeysPerQuad * kChunkTiles> elements;
    int first_tile;

    METAL_FUNC Element element(int tile, int key) const thread {
      return use_value_quads ? elements.at(tile * kKeysPerQuad + key)
                             : elements.at(key * kChunkTiles + tile);
    }

    // Zero past the head's end.
    METAL_FUNC vec<typename Format::Operand, 2> at(int tile, int key_tile) const thread {
      return first_tile + tile < kTiles
                 ? Format::decode(element(tile, 2 * key_tile), element(tile, 2 * key_tile + 1))
                 : zero_pair<typename Format::Operand>();
    }
  };

  METAL_FUNC Chunk
  load(const constant AttentionParams& params, int first_tile, Lane lane) const thread {
    Chunk chunk = {{}, first_tile};
    if (!use_value_quads) {
      load_rows(params, chunk, lane);
    } else if (whole_quad) {
      load_quads<kKeysPerQuad>(params, chunk, lane);
    } else {
      load_quads<1>(params, chunk, lane);
    }
    return chunk;
  }

  METAL_FUNC void load_rows(
      const constant AttentionParams& params, thread Chunk& chunk, Lane lane) const thread {
    UNROLL
    for (int i = 0; i < kChunkTiles; i += Vectors::kLength) {
      UNROLL
      for (int key = 0; key < kKeysPerQuad; ++key) {
        if (chunk.first_tile + i < kTiles) {
          load_dims<Vectors::kLength>(
              chunk.elements, key * kChunkTiles + i, rows[key], value_dims(params),
              value_load_bytes, first_dim + dim(0, lane.row), dim(chunk.first_tile + i, 0));
        }
      }
    }
  }

  // Where neighbouring tokens are neighbours in memory, as in vLLM's V. A load takes KEYS of them.
  template <int KEYS>
  METAL_FUNC void load_quads(
      const constant AttentionParams& params, thread Chunk& chunk, Lane lane) const thread {
    UNROLL
    for (int i = 0; i < kChunkTiles; ++i) {
      UNROLL
      for (int key = 0; key < kKeysPerQuad; key += KEYS) {
        if (chunk.first_tile + i < kTiles) {
          const int64_t offset =
              value_dims(params).offset(first_dim + dim(chunk.first_tile + i, lane.row));
          chunk.elements.load(
              i * kKeysPerQuad + key, rows[key] + offset, KEYS * int(sizeof(Stored)));
        }
      }
    }
  }
};
