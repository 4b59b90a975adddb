// Loads one step of keys and values from a cache straight into matrix operands.

#pragma once

#include "kv/rows.h"
#include "simd/lanes.h"

// A head is loaded in chunks of a few dim tiles, which bounds the registers that loads hold. A
// chunk stays as it was stored until a product needs it: decoded, codes would take many more.

template <typename Operand>
METAL_FUNC vec<Operand, 2> zero_pair() {
  return vec<Operand, 2>(Operand(0.0f), Operand(0.0f));
}

// Where one of a step's keys lies. POOL_DIMS is 0, or the dims of a row in a pool of integers.
//
// Such a pool's strides are known, and it may be read outside `keys`: any code is finite, and a
// hidden key's scales go unused. So where a block holds the step, a lane's rows lie at the same
// distances in each. With four bits, the general way would take a quarter of the loop.
template <int BLOCK_SIZE, int POOL_DIMS>
struct StepRow {
  STATIC_CONST bool kIsInOneBlock = BLOCK_SIZE % kKeysPerStep == 0;

  static METAL_FUNC bool is_direct() {
    return POOL_DIMS > 0 && BLOCK_SIZE > 0 && kIsInOneBlock && key_span == 0 && !use_beams &&
           !use_cyclic_window;
  }

  Slot slot;
  int distance; // from there to the key, in slots

  // Of key `own + distance` in a quad. Only the first term may vary with the lane.
  static METAL_FUNC StepRow locate(
      const constant AttentionParams& params,
      thread Addressing<BLOCK_SIZE>& addressing,
      int step,
      int quad_index,
      int own,
      int distance) {
    const int first = quad_index * kKeysPerQuad;
    if (is_direct()) {
      const int block = addressing.template locate<kKeysPerStep>(params, step, 0).block;
      return StepRow{Slot{block, (step & (BLOCK_SIZE - kKeysPerStep)) + first + own}, distance};
    }
    const int key = own + distance;
    return StepRow{
        kIsInOneBlock ? addressing.template locate<kKeysPerStep>(params, step, first + key)
                      : addressing.template locate<kKeysPerQuad>(params, step + first, key),
        0};
  }

  // In a cache or its scales, whose rows have `row_size` elements if it is a pool's.
  template <typename Layout>
  METAL_FUNC int64_t offset(
      const constant AttentionParams& params,
      const constant Layout& layout,
      int head,
      int row_size) const thread {
    if (!is_direct()) {
      return row_offset(layout, slot, head);
    }
    const int64_t rows_before =
        int64_t(uint(slot.block)) * int64_t(uint(params.batch.num_kv_heads * BLOCK_SIZE));
    return (rows_before + int64_t(uint(head * BLOCK_SIZE + slot.index))) * row_size +
           distance * row_size;
  }
};

// K: a row is a key, and a column a dim.
template <typename KeyFormat, int DIMS>
struct KeyTiles {
  typedef typename KeyFormat::Stored Stored;
  typedef DimVectors<KeyFormat, DIMS, kTileSize / 2> Vectors;
  STATIC_CONST int kTiles = DIMS / kTileSize;
  STATIC_CONST int kPairedTiles = (kTiles + 1) / 2 * 2; // products take dim tiles in pairs

  STATIC_CONST int kChunkTiles = Vectors::kLength > 16 ? 16 : 8; // no less than a load

  int first_dim; // of the simdgroup's slice of the head
  // By key tile. A lane's scores are for the same keys, so it also holds their values' scales.
  const device Stored* rows[2];
  float key_scales[2];
  float value_scales[2];

  // Which of its elements a lane takes for a tile. Those half a word apart pair up at no cost.
  static METAL_FUNC int element(int dim_tile, int half_index) {
    constexpr int kPerHalf = sizeof(Stored) == 1 ? 2 * KeyFormat::kPacking : 1;
    constexpr int kApart = Vectors::kLength >= 2 * kPerHalf ? kPerHalf : 1;
    return (dim_tile / kApart * 2 + half_index) * kApart + dim_tile % kApart;
  }

  static METAL_FUNC int dim(int dim_tile, int column) {
    return Vectors::dim(element(dim_tile, column % 2), column / 2);
  }

  template <int POOL_DIMS, int BLOCK_SIZE>
  METAL_FUNC void seek(
      const constant AttentionParams& params,
      Caches caches,
      thread Addressing<BLOCK_SIZE>& addressing,
      int kv_head,
      int step,
      Lane lane) thread {
    typedef StepRow<BLOCK_SIZE, POOL_DIMS> Row;
    is_loaded = false;
    UNROLL
    for (int key_tile = 0; key_tile < 2; ++key_tile) {
      const Row row = Row::locate(
          params, addressing, step, lane.row / 2, lane.row % 2, key_in_step(key_tile, 0));
      rows[key_tile] = reinterpret_cast<const device Stored*>(caches.keys) +
                       row.offset(params, params.k, kv_head, POOL_DIMS / KeyFormat::kPacking);
      key_scales[key_tile] = use_key_scales
                                 ? caches.key_scales[row.offset(params, params.k_scale, kv_head, 1)]
                                 : params.k_scale.value;
      value_scales[key_tile] =
          use_value_scales ? caches.value_scales[row.offset(params, params.v_scale, kv_head, 1)]
                           : params.v_scale.value;
    }
  }

  // Some dim tiles of two rows.
  template <typename RowFormat>
  struct Chunk {
    RawVector<RowFormat, 2 * kChunkTiles> rows[2];
    int first_tile;

    // Zero past the head's end.
    METAL_FUNC vec<typename RowFormat::Operand, 2> at(int tile, int row) const thread {
      return first_tile + tile < kTiles
                 ? RowFormat::decode(rows[row].at(element(tile, 0)), rows[row].at(element(tile, 1)))
                 : zero_pair<typename RowFormat::Operand>();
    }
  };

  // Where all the tiles are one chunk, that can be loaded ahead of its use.
  Chunk<KeyFormat> loaded;
  bool is_loaded;

  METAL_FUNC void load_ahead(const constant AttentionParams& params, Lane lane) thread {
    loaded = load(params, 0, lane);
    is_loaded = true;
  }

  METAL_FUNC Chunk<KeyFormat> load(
      const constant AttentionParams& params, int first_tile, Lane lane) const thread {
    if (is_loaded) {
      return loaded;
    }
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
  typedef DimVectors<Format, DIMS, kTileSize> Vectors;
  STATIC_CONST int kTiles = DIMS / kTileSize;

  STATIC_CONST int kChunkTiles =
      Vectors::kLength > 16 ? 32 : (sizeof(Stored) == 1 ? 16 : 8); // no less than a load

  int first_dim; // of the simdgroup's slice of the head
  const device Stored* rows[kKeysPerQuad];
  bool whole_quad; // all four keys are in range

  static METAL_FUNC int dim(int dim_tile, int row) {
    return use_value_quads ? dim_tile * kTileSize + row : Vectors::dim(dim_tile, row);
  }

  template <int POOL_DIMS, int BLOCK_SIZE>
  METAL_FUNC void seek(
      const constant AttentionParams& params,
      Caches caches,
      thread Addressing<BLOCK_SIZE>& addressing,
      int kv_head,
      int step,
      Lane lane) thread {
    typedef StepRow<BLOCK_SIZE, POOL_DIMS> Row;
    UNROLL
    for (int i = 0; i < kKeysPerQuad; ++i) {
      const Row row = Row::locate(params, addressing, step, lane.pair, 0, i);
      rows[i] = reinterpret_cast<const device Stored*>(caches.values) +
                row.offset(params, params.v, kv_head, POOL_DIMS / Format::kPacking);
    }
    const int first = step + lane.pair * kKeysPerQuad;
    whole_quad = first >= addressing.keys.begin && first + kKeysPerQuad <= addressing.keys.end;
  }

  // Some dim tiles of a lane's four keys, in the order of memory.
  struct Chunk {
    RawVector<Format, kKeysPerQuad * kChunkTiles> elements;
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
