// One simdgroup's running attention for its query rows, on keys that it loads itself.

#pragma once

#include "attention/streamed/fma_products.h"
#include "attention/task.h"

// `Products` is a MatrixProducts or an FmaProducts.
template <typename T, typename Products>
struct Accumulator {
  typedef typename Products::Format Format;
  typedef typename Products::Keys Keys;
  typedef typename Products::Values Values;
  typedef OnlineRow<typename Products::Weight, Format::kHasScales> Row;

  STATIC_CONST int kRowTiles = Products::kRowTiles;
  STATIC_CONST int kChunkTiles = Values::kChunkTiles;

  typedef Matrices<kRowTiles, 2> Scores; // by row tile and key tile

  Products products;
  // A lane has two columns, and so two rows, of each tile.
  Row rows[kRowTiles][2];
  ScoreRules rules[kRowTiles][2];
  float2 query_units[kRowTiles]; // what the queries were divided by, to meet a quantised cache
  bool met_non_finite;

  template <int BLOCK_SIZE>
  METAL_FUNC void start(
      const constant AttentionParams& params,
      const thread Task<T, BLOCK_SIZE>& task,
      int first_row,
      int first_dim,
      Lane lane) thread {
    met_non_finite = false;
    UNROLL
    for (int t = 0; t < kRowTiles; ++t) {
      const int top = first_row + t * kTileSize;
      const device T* sources[2];
      UNROLL
      for (int c = 0; c < 2; ++c) {
        sources[c] = task.q + task.tile.query_offset(params, top + Products::loaded_row(c, lane));
        rules[t][c] = task.rules(params, top + Products::first_row(lane) + c);
        rows[t][c].start();
      }
      query_units[t] = products.start(params, t, sources[0], sources[1], first_dim, lane);
    }
  }

  // q . k, over the simdgroup's dims.
  METAL_FUNC Scores multiply_keys(
      const constant AttentionParams& params, const thread Keys& keys, Lane lane) const thread {
    Scores scores = products.multiply_keys(params, keys, lane);
    if (Format::kHasScales) {
      UNROLL
      for (int t = 0; t < kRowTiles; ++t) {
        UNROLL
        for (int key_tile = 0; key_tile < 2; ++key_tile) {
          scores.at[t][key_tile] =
              scores.at[t][key_tile] * (query_units[t] * float2(keys.key_scales[key_tile]));
        }
      }
    }
    return scores;
  }

  // From q . k of the 16 keys from `step` on, to their weights.
  template <int BLOCK_SIZE>
  METAL_FUNC typename Products::Weights weigh(
      const constant AttentionParams& params,
      const thread Addressing<BLOCK_SIZE>& addressing,
      const thread Keys& keys,
      Scores scores,
      int step,
      Lane lane) thread {
    Peak peaks[kRowTiles][2];
    bool is_outgrown = false;
    UNROLL
    for (int t = 0; t < kRowTiles; ++t) {
      UNROLL
      for (int c = 0; c < 2; ++c) {
        UNROLL
        for (int key_tile = 0; key_tile < 2; ++key_tile) {
          const int key = addressing.position_of(params, step + key_in_step(key_tile, lane.row));
          const float score = rules[t][c].score(params, scores.at[t][key_tile][c], key);
          scores.at[t][key_tile][c] = score;
          const Peak peak = Row::peak_of(score, keys.value_scales[key_tile]);
          peaks[t][c] = key_tile == 0 ? peak : Row::higher(peaks[t][c], peak);
        }
        is_outgrown = rows[t][c].is_outgrown(peaks[t][c]) || is_outgrown;
      }
    }
    if (simd_any(is_outgrown)) {
      UNROLL
      for (int t = 0; t < kRowTiles; ++t) {
        const float first = rows[t][0].raise(of_column(peaks[t][0]));
        products.rescale(t, float2(first, rows[t][1].raise(of_column(peaks[t][1]))));
      }
    }
    UNROLL
    for (int t = 0; t < kRowTiles; ++t) {
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const float score = scores.at[t][i / 2][i % 2];
        // A hidden key's scale may be NaN.
        const float scale = score == -INFINITY ? 0.0f : keys.value_scales[i / 2];
        scores.at[t][i / 2][i % 2] = rows[t][i % 2].weigh(score, 1.0f, scale);
      }
    }
    return Products::as_weights(scores, lane);
  }

  METAL_FUNC void add_values(
      typename Values::Chunk values,
      int first_tile,
      const thread typename Products::Weights& weights,
      bool is_masked) thread {
    if (is_masked && Format::kNonFiniteBits != 0) {
      met_non_finite = make_finite(values.elements) != 0 || met_non_finite;
    }
    products.add_values(values, first_tile, weights);
  }

  // Adds a key's infinite and NaN values to the rows that see it.
  template <int BLOCK_SIZE>
  METAL_FUNC void add_non_finite(
      const constant AttentionParams& params,
      thread Task<T, BLOCK_SIZE>& task,
      int key,
      int first_dim,
      Lane lane) thread {
    const Slot slot = task.addressing.slot_of(params, key);
    const int position = task.addressing.position_of(params, key);
    UNROLL
    for (int i = 0; i < Values::kTiles; ++i) {
      const float value = non_finite_value<Format>(
          params, task.caches, slot, task.tile.kv_head, first_dim + Values::dim(i, lane.row));
      UNROLL
      for (int t = 0; t < kRowTiles; ++t) {
        products.add_to_output(
            t, i,
            float2(
                rules[t][0].sees(params, position) ? value : 0.0f,
                rules[t][1].sees(params, position) ? value : 0.0f));
      }
    }
  }

 private:
  static METAL_FUNC Peak of_column(Peak peak) {
    return Peak{column_max(peak.score), Row::kScalesOutput ? column_max(peak.scaled_score) : 0.0f};
  }
};
