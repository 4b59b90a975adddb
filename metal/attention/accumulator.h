// One simdgroup's running attention for its query rows.
//
// Scales never touch a matrix: that of a key multiplies its score, and that of a value its weight.

#pragma once

#include "attention/fma_products.h"
#include "attention/score_rules.h"
#include "plan/work.h"
#include "simd/softmax.h"

// A reference may lag its row's highest score by this much, so that most steps skip the shuffles
// and the rescaling. Weights then reach 2^7, far inside the range of float16.
STATIC_CONST float kReferenceSlack = 6.0f;

struct QueryRow {
  ScoreRules rules;
  Softmax state; // its sum covers only this lane's keys
  // Only with scales, which could take operands out of float16's range:
  float query_unit;       // what the query was divided by
  float output_reference; // follows the highest weight times scale, as the state's does the weight
};

// `Products` is a MatrixProducts or an FmaProducts.
template <typename T, typename Products>
struct Accumulator {
  typedef typename Products::Format Format;
  typedef typename Products::Keys Keys;
  typedef typename Products::Values Values;

  STATIC_CONST int kRowTiles = Products::kRowTiles;
  STATIC_CONST int kSliceTiles = Slice<Format>::kTiles;

  typedef StepMatrices<kRowTiles> Scores;

  Products products;
  QueryRow rows[kRowTiles][2]; // a lane has two columns, and so two rows, of each tile

  // The row's output is in units of 2 to this.
  static METAL_FUNC float output_reference(const thread QueryRow& row) {
    return Format::kHasScales ? row.output_reference : row.state.reference;
  }

  METAL_FUNC void start(
      const constant AttentionParams& params,
      const thread RowTile& tile,
      Sequence sequence,
      int first_row,
      const device T* q,
      const device float* alibi_slopes,
      const device bool* tree_mask,
      Lane lane) thread {
    UNROLL
    for (int t = 0; t < kRowTiles; ++t) {
      const int top = first_row + t * kTileSize;
      const device T* sources[2];
      UNROLL
      for (int c = 0; c < 2; ++c) {
        sources[c] = q + tile.query_offset(params, top + Products::loaded_row(c, lane));
        const int row = top + Products::first_row(lane) + c;
        rows[t][c].rules = score_rules(
            params, sequence, tile.query(params.batch, row), tile.head(params.batch, row),
            alibi_slopes, tree_mask);
        rows[t][c].state = empty_softmax();
        rows[t][c].output_reference = kNoScore;
      }
      const float2 units = products.start(params, t, sources[0], sources[1], lane);
      rows[t][0].query_unit = units.x;
      rows[t][1].query_unit = units.y;
    }
  }

  // Takes in the 16 keys from `step` on.
  METAL_FUNC void attend(
      const constant AttentionParams& params,
      const thread Keys& keys,
      const thread Values& values,
      int step,
      Lane lane) thread {
    // Few values wait for memory together with the keys. More take the keys' registers after them,
    // and still all at once: memory is slower to give a row in two halves. To ask for all of K and
    // V at once, or to look a block up a step early, only holds more registers, and is no faster.
    constexpr bool kAreFew = Values::kTiles <= kSliceTiles;
    Slice<Format> first_values;
    if (kAreFew) {
      first_values = values.load(params, 0, lane);
    }
    Scores scores = products.multiply_keys(params, keys, lane);
    if (!kAreFew) {
      first_values = values.load(params, 0, lane);
    }
    const Slice<Format> second_values = values.load(params, kSliceTiles, lane);
    if (simd_any(apply_rules(params, keys, scores, step, lane))) {
      raise_references(keys, scores);
    }
    weigh(keys, scores);
    const typename Products::Weights weights = Products::as_weights(scores, lane);
    products.add_values(first_values, 0, weights);
    products.add_values(second_values, kSliceTiles, weights);
    UNROLL
    for (int first = 2 * kSliceTiles; first < Values::kTiles; first += kSliceTiles) {
      products.add_values(values.load(params, first, lane), first, weights);
    }
  }

 private:
  // About log2 of a key's weight times its value's scale.
  static METAL_FUNC float scaled_score(const thread Keys& keys, int key_tile, float score) {
    return score + float(exponent_of(keys.value_scales[key_tile]));
  }

  // Returns whether a score has outgrown a reference.
  METAL_FUNC bool apply_rules(
      const constant AttentionParams& params,
      const thread Keys& keys,
      thread Scores& scores,
      int step,
      Lane lane) const thread {
    float lead = 0.0f;
    UNROLL
    for (int t = 0; t < kRowTiles; ++t) {
      UNROLL
      for (int key_tile = 0; key_tile < 2; ++key_tile) {
        UNROLL
        for (int c = 0; c < 2; ++c) {
          const thread QueryRow& row = rows[t][c];
          const float unit = Format::kHasScales ? row.query_unit * keys.key_scales[key_tile] : 1.0f;
          const int key = step + key_in_step(key_tile, lane.row);
          const float score = row.rules.score(params, scores.at[t][key_tile][c] * unit, key);
          scores.at[t][key_tile][c] = score;
          lead = max(lead, score - row.state.reference);
          if (Format::kHasScales) {
            lead = max(lead, scaled_score(keys, key_tile, score) - row.output_reference);
          }
        }
      }
    }
    return lead > kReferenceSlack;
  }

  METAL_FUNC void raise_references(const thread Keys& keys, const thread Scores& scores) thread {
    UNROLL
    for (int t = 0; t < kRowTiles; ++t) {
      float factors[2];
      UNROLL
      for (int c = 0; c < 2; ++c) {
        thread QueryRow& row = rows[t][c];
        const float before = output_reference(row);
        const float first = scores.at[t][0][c];
        const float second = scores.at[t][1][c];
        row.state = raised(row.state, column_max(max(first, second)));
        if (Format::kHasScales) {
          const float highest = max(scaled_score(keys, 0, first), scaled_score(keys, 1, second));
          row.output_reference = max(before, column_max(highest));
        }
        factors[c] = fast::exp2(before - output_reference(row));
      }
      products.rescale(t, float2(factors[0], factors[1]));
    }
  }

  // Chains scores into weights.
  METAL_FUNC void weigh(const thread Keys& keys, thread Scores& scores) thread {
    UNROLL
    for (int t = 0; t < kRowTiles; ++t) {
      UNROLL
      for (int key_tile = 0; key_tile < 2; ++key_tile) {
        UNROLL
        for (int c = 0; c < 2; ++c) {
          thread QueryRow& row = rows[t][c];
          const float score = scores.at[t][key_tile][c];
          float weight = weight_of(score, row.state);
          row.state.sum += weight;
          if (Format::kHasScales) {
            weight = fast::exp2(score - row.output_reference) * keys.value_scales[key_tile];
          }
          scores.at[t][key_tile][c] = weight;
        }
      }
    }
  }
};
