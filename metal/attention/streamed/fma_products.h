// Attention's two products in plain arithmetic, for one or two query rows.
//
// An Apple GPU multiplies matrices on its ordinary ALUs, so a tile that is mostly padding wastes
// most of them. Here a lane multiplies just the elements that it loaded. Every pair of columns
// stands for the same rows, so that all else can treat scores and outputs as matrices.

#pragma once

#include "attention/streamed/matrix_products.h"

template <
    typename T,
    typename KeyFormat,
    typename ValueFormat,
    int HEAD_SIZE,
    int VALUE_SIZE,
    int ROWS>
struct FmaProducts {
  typedef ValueFormat Format;
  typedef float Weight;
  typedef KeyTiles<KeyFormat, HEAD_SIZE> Keys;
  typedef ValueTiles<Format, VALUE_SIZE> Values;

  STATIC_CONST int kRowTiles = 1;

  // By row and key tile: those of the two keys whose values this lane loads.
  struct Weights {
    float2 at[ROWS][2];
  };

  vec<T, 2> queries[ROWS][Keys::kTiles]; // the dims that this lane loads of a key
  float outputs[ROWS][Values::kTiles];   // over this lane's keys only

  static METAL_FUNC int first_row(Lane) { return 0; }

  static METAL_FUNC int loaded_row(int index, Lane) { return index; }

  METAL_FUNC float2 start(
      const constant AttentionParams& params,
      int,
      const device T* upper,
      const device T* lower,
      int first_dim,
      Lane lane) thread {
    const typename Keys::template QueryRows<T> loaded =
        Keys::load_queries(params, upper, lower, first_dim, lane);
    UNROLL
    for (int r = 0; r < ROWS; ++r) {
      UNROLL
      for (int i = 0; i < Keys::kTiles; ++i) {
        queries[r][i] = loaded.at[i][r];
      }
      UNROLL
      for (int i = 0; i < Values::kTiles; ++i) {
        outputs[r][i] = 0.0f;
      }
    }
    return float2(1.0f, 1.0f);
  }

  METAL_FUNC Matrices<1, 2> multiply_keys(
      const constant AttentionParams& params, const thread Keys& keys, Lane lane) const thread {
    float sums[2][ROWS] = {};
    UNROLL
    for (int first = 0; first < Keys::kTiles; first += Keys::kChunkTiles) {
      hold_back_loads();
      const typename Keys::template Chunk<KeyFormat> k = keys.load(params, first, lane);
      UNROLL
      for (int i = 0; i < Keys::kChunkTiles; ++i) {
        UNROLL
        for (int r = 0; r < ROWS; ++r) {
          if (first + i < Keys::kTiles) {
            const float2 query = widened(queries[r][first + i]);
            sums[0][r] = add_products(sums[0][r], widened(k.at(i, 0)), query);
            sums[1][r] = add_products(sums[1][r], widened(k.at(i, 1)), query);
          }
        }
      }
    }
    Matrices<1, 2> products;
    products.at[0][0] = sum_rows(sums[0][0], sums[0][ROWS - 1]);
    products.at[0][1] = sum_rows(sums[1][0], sums[1][ROWS - 1]);
    return products;
  }

  METAL_FUNC void rescale(int, float2 factors) thread {
    UNROLL
    for (int r = 0; r < ROWS; ++r) {
      UNROLL
      for (int i = 0; i < Values::kTiles; ++i) {
        outputs[r][i] *= factors[r];
      }
    }
  }

  static METAL_FUNC Weights as_weights(const thread Matrices<1, 2>& exact, Lane lane) {
    Weights weights;
    UNROLL
    for (int r = 0; r < ROWS; ++r) {
      UNROLL
      for (int key_tile = 0; key_tile < 2; ++key_tile) {
        weights.at[r][key_tile] = by_column(exact.at[0][key_tile][r], lane);
      }
    }
    return weights;
  }

  METAL_FUNC void add_values(
      const thread typename Values::Chunk& v, int first, const thread Weights& weights) thread {
    UNROLL
    for (int i = 0; i < Values::kChunkTiles; ++i) {
      UNROLL
      for (int r = 0; r < ROWS; ++r) {
        if (first + i < Values::kTiles) {
          const float sum =
              add_products(outputs[r][first + i], widened(v.at(i, 0)), weights.at[r][0]);
          outputs[r][first + i] = add_products(sum, widened(v.at(i, 1)), weights.at[r][1]);
        }
      }
    }
  }

  METAL_FUNC void add_to_output(int, int dim_tile, float2 terms) thread {
    UNROLL
    for (int r = 0; r < ROWS; ++r) {
      outputs[r][dim_tile] += terms[r];
    }
  }

  METAL_FUNC float2 output(int, int dim_tile) const thread {
    return sum_rows(outputs[0][dim_tile], outputs[ROWS - 1][dim_tile]);
  }

 private:
  template <typename Pair>
  static METAL_FUNC float2 widened(Pair pair) {
    return float2(float(pair.x), float(pair.y));
  }

  static METAL_FUNC float add_products(float sum, float2 a, float2 b) {
    return fma(a.y, b.y, fma(a.x, b.x, sum));
  }

  // A lone row fills both columns.
  static METAL_FUNC float2 sum_rows(float first, float last) {
    const float sum = row_sum(first);
    return float2(sum, ROWS == 1 ? sum : row_sum(last));
  }
};

// FMA_ROWS is 0 for the matrix units.
template <
    typename T,
    typename KeyFormat,
    typename ValueFormat,
    int HEAD_SIZE,
    int VALUE_SIZE,
    int ROW_TILES,
    int FMA_ROWS>
struct ProductsFor {
  typedef FmaProducts<T, KeyFormat, ValueFormat, HEAD_SIZE, VALUE_SIZE, FMA_ROWS> type;
};

template <
    typename T,
    typename KeyFormat,
    typename ValueFormat,
    int HEAD_SIZE,
    int VALUE_SIZE,
    int ROW_TILES>
struct ProductsFor<T, KeyFormat, ValueFormat, HEAD_SIZE, VALUE_SIZE, ROW_TILES, 0> {
  typedef MatrixProducts<T, KeyFormat, ValueFormat, HEAD_SIZE, VALUE_SIZE, ROW_TILES> type;
};
