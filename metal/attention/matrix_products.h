// Attention's two products on the matrix units, for ROW_TILES x 8 query rows.
//
// Both give and take matrices whose rows are keys and whose columns are query rows.

#pragma once

#include "kv/cache_tiles.h"
#include "shared/quantise.h"

// floor(log2(|x|)), kept where 2 to it and to its negative are far from float's limits.
METAL_FUNC int exponent_of(float x) {
  return min(max(int(magnitude_bits(x) >> 23) - 127, -100), 100);
}

METAL_FUNC float power_of_two(int exponent) {
  return as_type<float>(uint(exponent + 127) << 23);
}

// Scores or weights, by row tile and key tile.
template <int ROW_TILES>
struct StepMatrices {
  float2 at[ROW_TILES][2];
};

template <typename T, typename CacheFormat, int HEAD_SIZE, int VALUE_SIZE, int ROW_TILES>
struct MatrixProducts {
  typedef CacheFormat Format;
  typedef typename Format::Operand Operand;
  typedef KeyTiles<Format, HEAD_SIZE> Keys;
  typedef ValueTiles<Format, VALUE_SIZE> Values;
  typedef typename Keys::template QueryRows<T> QueryRows;

  STATIC_CONST int kRowTiles = ROW_TILES;
  // Products take dim tiles in pairs.
  STATIC_CONST int kKeyTiles = Keys::kPairedTiles;
  STATIC_CONST int kValueTiles = (VALUE_SIZE / kTileSize + 1) / 2 * 2;
  STATIC_CONST int kSliceTiles = Slice<Format>::kTiles;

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
      Lane lane) thread {
    const QueryRows loaded = Keys::load_queries(params, upper, lower, lane);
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

  METAL_FUNC StepMatrices<ROW_TILES> multiply_keys(
      const constant AttentionParams& params, const thread Keys& keys, Lane lane) const thread {
    StepMatrices<ROW_TILES> products;
    UNROLL
    for (int t = 0; t < ROW_TILES; ++t) {
      products.at[t][0] = float2(0.0f, 0.0f);
      products.at[t][1] = float2(0.0f, 0.0f);
    }
    UNROLL
    for (int first = 0; first < kKeyTiles; first += kSliceTiles) {
      const Slice<Format> k = keys.load(params, first, lane);
      UNROLL
      for (int i = 0; i < kSliceTiles; i += 2) {
        UNROLL
        for (int t = 0; t < ROW_TILES; ++t) {
          if (first + i < kKeyTiles) {
            multiply_add<Operand>(
                products.at[t][0], products.at[t][1], k.at[i][0], k.at[i + 1][0], k.at[i][1],
                k.at[i + 1][1], queries[t][first + i], queries[t][first + i + 1]);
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

  static METAL_FUNC Weights as_weights(const thread StepMatrices<ROW_TILES>& exact, Lane) {
    Weights weights;
    UNROLL
    for (int t = 0; t < ROW_TILES; ++t) {
      UNROLL
      for (int key_tile = 0; key_tile < 2; ++key_tile) {
        const float2 pair = exact.at[t][key_tile];
        weights.at[t][key_tile] =
            as_right_operand<Operand>(vec<Operand, 2>(Operand(pair.x), Operand(pair.y)));
      }
    }
    return weights;
  }

  METAL_FUNC void add_values(Slice<Format> v, int first, const thread Weights& weights) thread {
    UNROLL
    for (int i = 0; i < kSliceTiles; i += 2) {
      UNROLL
      for (int t = 0; t < ROW_TILES; ++t) {
        if (first + i < kValueTiles) {
          multiply_add<Operand>(
              outputs[t][first + i], outputs[t][first + i + 1], v.at[i][0], v.at[i][1],
              v.at[i + 1][0], v.at[i + 1][1], weights.at[t][0], weights.at[t][1]);
        }
      }
    }
  }

  // A matrix whose rows are dims.
  METAL_FUNC float2 output(int t, int dim_tile) const thread { return outputs[t][dim_tile]; }

 private:
  // Of the power of two that a query is divided by, to fit a bfloat into a half.
  static METAL_FUNC int excess_exponent(const thread QueryRows& loaded) {
    float largest = 0.0f;
    UNROLL
    for (int i = 0; i < kKeyTiles; ++i) {
      largest = max(largest, max(abs(float(loaded.at[i][0].x)), abs(float(loaded.at[i][0].y))));
    }
    // Below 2^7, so that even its product with the largest fp8 fits a half.
    constexpr int kQueryExponent = 6;
    return exponent_of(row_max(largest)) - kQueryExponent;
  }
};
