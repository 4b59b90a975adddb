// One simdgroup's sums over many query rows, for STEPS x 16 keys.
//
// The keys stay in registers while the queries stream past, so the product is the other way round
// from attention's: a row is a query, and a column a key. Each sum has one owner and one order.

#pragma once

#include "kv/cache_tiles.h"

STATIC_CONST int kQueriesPerStep = 2 * kTileSize;

template <typename T, int HEAD_SIZE, int STEPS, int FORMAT>
struct HeldKeys {
  typedef Format<T, FORMAT> KeyFormat;
  typedef KeyTiles<KeyFormat, HEAD_SIZE> Keys;

  STATIC_CONST int kTiles = Keys::kPairedTiles;

  // By dim tile and row tile. As bits, or a compiler may unpack the pairs between steps.
  struct Queries {
    typedef typename Bits<2 * sizeof(T)>::type Packed;
    Packed bits[kTiles][2];

    METAL_FUNC vec<T, 2> at(int dim_tile, int row_tile) const thread {
      return as_type<vec<T, 2>>(bits[dim_tile][row_tile]);
    }
  };

  // By step, key tile and row tile.
  struct Products {
    float2 at[STEPS][2][2];
  };

  int first_key;
  vec<T, 2> keys[STEPS][kTiles][2];
  float2 scales[STEPS][2];
  float sums[STEPS][kKeysPerQuad]; // over this lane's rows only

  METAL_FUNC int key(int step, int index, Lane lane) const thread {
    return first_key + step * kKeysPerStep + lane.pair * kKeysPerQuad + index;
  }

  METAL_FUNC void load_keys(
      const constant AttentionParams& params,
      Caches caches,
      thread Addressing<0>& addressing,
      int kv_head,
      Lane lane) thread {
    UNROLL
    for (int step = 0; step < STEPS; ++step) {
      Keys tiles;
      tiles.first_dim = 0;
      tiles.template seek<0>(
          params, caches, addressing, kv_head, first_key + step * kKeysPerStep, lane);
      UNROLL
      for (int first = 0; first < kTiles; first += Keys::kChunkTiles) {
        keep_keys(tiles.load(params, first, lane), step, first, lane);
      }
      UNROLL
      for (int key_tile = 0; key_tile < 2; ++key_tile) {
        scales[step][key_tile] = KeyFormat::kHasScales ? by_column(tiles.key_scales[key_tile], lane)
                                                       : float2(1.0f, 1.0f);
      }
    }
  }

  // The 16 rows from `first`, which lie `stride` apart. Those from `end` on repeat the last.
  static METAL_FUNC Queries load_queries(
      const constant AttentionParams& params,
      const device T* q,
      int64_t stride,
      int first,
      int end,
      Lane lane) {
    const device T* upper = q + min(first + lane.row, end - 1) * stride;
    const device T* lower = q + min(first + kTileSize + lane.row, end - 1) * stride;
    const typename Keys::template QueryRows<T> loaded =
        Keys::load_queries(params, upper, lower, 0, lane);
    Queries queries;
    UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      queries.bits[tile][0] = as_type<typename Queries::Packed>(loaded.at[tile][0]);
      queries.bits[tile][1] = as_type<typename Queries::Packed>(loaded.at[tile][1]);
    }
    return queries;
  }

  METAL_FUNC void clear() thread {
    UNROLL
    for (int step = 0; step < STEPS; ++step) {
      UNROLL
      for (int i = 0; i < kKeysPerQuad; ++i) {
        sums[step][i] = 0.0f;
      }
    }
  }

  METAL_FUNC Products multiply(const thread Queries& queries) const thread {
    Products products;
    UNROLL
    for (int i = 0; i < kTiles; i += 2) {
      UNROLL
      for (int step = 0; step < STEPS; ++step) {
        UNROLL
        for (int key_tile = 0; key_tile < 2; ++key_tile) {
          thread float2* product = products.at[step][key_tile];
          if (i == 0) {
            product[0] = float2(0.0f, 0.0f);
            product[1] = float2(0.0f, 0.0f);
          }
          multiply_add<T>(
              product[0], product[1], queries.at(i, 0), queries.at(i + 1, 0), queries.at(i, 1),
              queries.at(i + 1, 1), keys[step][i][key_tile], keys[step][i + 1][key_tile]);
        }
      }
    }
    return products;
  }

  // q . k of this lane's row in `row_tile`, and its key `index` in a step.
  METAL_FUNC float product(
      const thread Products& products, int row_tile, int step, int index) const thread {
    return products.at[step][index / 2][row_tile][index % 2] * scales[step][index / 2][index % 2];
  }

  // Keys from `first_hidden` on get -inf.
  METAL_FUNC void store(device float* out, int width, int first_hidden, Lane lane) const thread {
    UNROLL
    for (int step = 0; step < STEPS; ++step) {
      UNROLL
      for (int i = 0; i < kKeysPerQuad; ++i) {
        const float sum = column_sum(sums[step][i]);
        if (lane.row == i && key(step, i, lane) < width) {
          out[key(step, i, lane)] = key(step, i, lane) < first_hidden ? sum : -INFINITY;
        }
      }
    }
  }

 private:
  // Every code is exact in each of the three types.
  METAL_FUNC void keep_keys(
      typename Keys::template Chunk<KeyFormat> chunk, int step, int first, Lane lane) thread {
    UNROLL
    for (int i = 0; i < Keys::kChunkTiles; ++i) {
      UNROLL
      for (int key_tile = 0; key_tile < 2; ++key_tile) {
        if (first + i < kTiles) {
          keys[step][first + i][key_tile] =
              transposed_right_operand<T>(converted(chunk.at(i, key_tile)), lane);
        }
      }
    }
  }

  static METAL_FUNC vec<T, 2> converted(vec<typename KeyFormat::Operand, 2> pair) {
    return KeyFormat::kHasScales ? rounded<T>(float2(float(pair.x), float(pair.y)))
                                 : as_type<vec<T, 2>>(pair);
  }
};
