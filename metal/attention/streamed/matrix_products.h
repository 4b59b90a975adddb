// Attention's two products on the matrix units, for ROW_TILES x 8 query rows.
//
// Both give and take matrices whose rows are keys and whose columns are query rows.

#pragma once

#include "attention/online_row.h"
#include "attention/task.h"
#include "kv/cache_tiles.h"

// Keeps a compiler from starting the loads below before the products above.
METAL_FUNC void hold_back_loads() {
  if (!has_spare_registers) {
    simdgroup_barrier(mem_flags::mem_none);
  }
}

METAL_FUNC float power_of_two(int exponent) {
  return as_type<float>(uint(exponent + 127) << 23);
}

template <
    typename T,
    typename KeyFormat,
    typename ValueFormat,
    int HEAD_SIZE,
    int VALUE_SIZE,
    int ROW_TILES>
struct MatrixProducts {
  typedef ValueFormat Format;
  typedef typename Format::Operand Operand;
  typedef Operand Weight;
  typedef KeyTiles<KeyFormat, HEAD_SIZE> Keys;
  typedef ValueTiles<Format, VALUE_SIZE> Values;
  typedef typename Keys::template QueryRows<T> QueryRows;

  STATIC_CONST int kRowTiles = ROW_TILES;
  // Products take dim tiles in pairs.
  STATIC_CONST int kKeyTiles = Keys::kPairedTiles;
  STATIC_CONST int kValueTiles = (VALUE_SIZE / kTileSize + 1) / 2 * 2;

  struct Weights {
    vec<Operand, 2> at[ROW_TILES][2];
  };

  vec<Operand, 2> queries[ROW_TILES][kKeyTiles];
  float2 outputs[ROW_TILES][kValueTiles];

  // The row of a tile that the first of a lane's two columns stands for.
  static METAL_FUNC int first_row(Lane lane) { return 2 * lane.pair; }

  // The row of a tile that is the upper (0) or lower (1) one of those that a lane loads.
  static METAL_FUNC int loaded_row(int, Lane lane) { return lane.row; }

  // Returns what the queries of this lane's columns were divided by.
  METAL_FUNC float2 start(
      const constant AttentionParams& params,
      int t,
      const device T* upper,
      const device T* lower,
      int first_dim,
      Lane lane) thread {
    const QueryRows loaded = Keys::load_queries(params, upper, lower, first_dim, lane);
    const int exponent = Format::kHasScales ? excess_exponent(loaded) : 0;
    UNROLL
    for (int i = 0; i < kKeyTiles; ++i) {
      queries[t][i] = transposed_right_operand<Operand>(
          Format::as_operand(loaded.at[i][0], power_of_two(-exponent)), lane);
    }
    UNROLL
    for (int i = 0; i < kValueTiles; ++i) {
      outputs[t][i] = float2(0.0f, 0.0f);
    }
    return Format::kHasScales ? by_column(power_of_two(exponent), lane) : float2(1.0f, 1.0f);
  }

  METAL_FUNC Matrices<ROW_TILES, 2> multiply_keys(
      const constant AttentionParams& params, const thread Keys& keys, Lane lane) const thread {
    Matrices<ROW_TILES, 2> products;
    products.clear();
    UNROLL
    for (int first = 0; first < kKeyTiles; first += Keys::kChunkTiles) {
      hold_back_loads();
      const typename Keys::template Chunk<KeyFormat> k = keys.load(params, first, lane);
      UNROLL
      for (int i = 0; i < Keys::kChunkTiles; i += 2) {
        UNROLL
        for (int t = 0; t < ROW_TILES; ++t) {
          if (first + i < kKeyTiles) {
            multiply_add<Operand>(
                products.at[t][0], products.at[t][1], k.at(i, 0), k.at(i + 1, 0), k.at(i, 1),
                k.at(i + 1, 1), queries[t][first + i], queries[t][first + i + 1]);
          }
        }
      }
    }
    return products;
  }

  METAL_FUNC void rescale(int t, float2 factors) thread {
    UNROLL
    for (int i = 0; i < kValueTiles; ++i) {
      outputs[t][i] = outputs[t][i] * factors;
    }
  }

  static METAL_FUNC Weights as_weights(const thread Matrices<ROW_TILES, 2>& exact, Lane) {
    Weights weights;
    UNROLL
    for (int t = 0; t < ROW_TILES; ++t) {
      UNROLL
      for (int key_tile = 0; key_tile < 2; ++key_tile) {
        weights.at[t][key_tile] =
            as_right_operand<Operand>(rounded<Operand>(exact.at[t][key_tile]));
      }
    }
    return weights;
  }

  METAL_FUNC void add_values(
      const thread typename Values::Chunk& v, int first, const thread Weights& weights) thread {
    UNROLL
    for (int i = 0; i < Values::kChunkTiles; i += 2) {
      UNROLL
      for (int t = 0; t < ROW_TILES; ++t) {
        if (first + i < kValueTiles) {
          multiply_add<Operand>(
              outputs[t][first + i], outputs[t][first + i + 1], v.at(i, 0), v.at(i, 1),
              v.at(i + 1, 0), v.at(i + 1, 1), weights.at[t][0], weights.at[t][1]);
        }
      }
    }
  }

  METAL_FUNC void add_to_output(int t, int dim_tile, float2 terms) thread {
    outputs[t][dim_tile] = outputs[t][dim_tile] + terms;
  }

  // A matrix whose rows are dims.
  METAL_FUNC float2 output(int t, int dim_tile) const thread { return outputs[t][dim_tile]; }

 private:
  // The exponent of the power of two that a query is divided by, to fit a bfloat into a half.
  static METAL_FUNC int excess_exponent(const thread QueryRows& loaded) {
    float largest = 0.0f;
    UNROLL
    for (int i = 0; i < kKeyTiles; ++i) {
      UNROLL
      for (int c = 0; c < 2; ++c) {
        largest = precise::max(largest, as_type<float>(magnitude_bits(float(loaded.at[i][0][c]))));
      }
    }
    // Below 2^7, so that even its product with the largest fp8 fits a half.
    constexpr int kQueryExponent = 6;
    return exponent_of(row_max(largest)) - kQueryExponent;
  }
};
