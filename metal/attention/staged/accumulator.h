// One simdgroup's running attention for its query rows, on keys in threadgroup memory.
//
// The products are scores = Q K' and out = weights V. So a matrix's row is a query row, of which a
// lane has one in each tile, and the scores are the second product's left operand as they lie.

#pragma once

#include "attention/online_row.h"
#include "attention/staged/buffers.h"
#include "attention/staged/mask_words.h"

template <typename Sizes, int KEYS, typename Buffers>
struct StagedAccumulator {
  typedef typename Sizes::Query T;
  typedef typename Sizes::ValueFormat ValueFormat;
  typedef Task<T, Sizes::kBlockSize> Work;
  typedef OnlineRow<T, ValueFormat::kHasScales> Row;

  STATIC_CONST int kRowTiles = Sizes::kRowTiles;
  STATIC_CONST int kKeyTiles = KEYS / kTileSize;
  STATIC_CONST int kKeyDims = Buffers::Keys::kSliceDims;
  STATIC_CONST int kValueDims = Buffers::Values::kSliceDims;
  STATIC_CONST int kOutputTiles = kValueDims / kTileSize;

  typedef Matrices<kRowTiles, kKeyTiles> Scores;
  typedef MaskWords<
      Sizes::kSimdgroups / Sizes::kSlices * kRowTiles * kTileSize,
      KEYS,
      Buffers::kSteps>
      Words;

  // By row tile and column tile.
  template <int COLUMNS>
  struct LeftOperands {
    vec<T, 2> at[kRowTiles][COLUMNS];
  };

  int slice;
  Lane lane;
  LeftOperands<kKeyDims / kTileSize> queries;
  Matrices<kRowTiles, kOutputTiles> outputs;
  Row rows[kRowTiles];
  ScoreRules rules[kRowTiles]; // only for `unmasked`: few steps need masks, which take registers
  bool has_huge_reference;

  static METAL_FUNC int first_row(const thread Work& task) {
    return int(uint(task.simdgroup) / uint(Sizes::kSlices)) * (kRowTiles * kTileSize);
  }

  METAL_FUNC int row(const thread Work& task, int t) const thread {
    return first_row(task) + lane.row + t * kTileSize;
  }

  // The first of this lane's two dims in an output tile.
  METAL_FUNC int output_dim(int tile) const thread {
    return slice * kValueDims + tile * kTileSize + 2 * lane.pair;
  }

  METAL_FUNC bool has_output(int tile) const thread {
    return !Buffers::Values::kIsPadded || output_dim(tile) < Sizes::kValueSize;
  }

  METAL_FUNC void start(const constant AttentionParams& params, const thread Work& task) thread {
    typedef typename Bits<sizeof(T)>::type Word;
    slice = Sizes::kSlices > 1 ? task.simdgroup % Sizes::kSlices : 0;
    lane = lane_at(task.lane_index);
    outputs.clear();
    has_huge_reference = false;
    UNROLL
    for (int t = 0; t < kRowTiles; ++t) {
      rows[t].start();
      rules[t] = task.rules(params, row(task, t));
      const device Word* query = reinterpret_cast<const device Word*>(
          task.q + task.tile.query_offset(params, row(task, t)));
      const int lane_dim = slice * kKeyDims + 2 * lane.pair;
      // Rows past the tile's end get zeros, whose products draw less power.
      const bool is_real = row(task, t) < task.tile.count;
      UNROLL
      for (int dim = 0; dim < kKeyDims; dim += kTileSize) {
        RawVector<Format<T, kPlain>, 2> pair = {};
        if (is_real && (!Buffers::Keys::kIsPadded || lane_dim + dim < Sizes::kHeadSize)) {
          load_dims<2>(
              pair, 0, query, DimLayout{0, 0, params.q.dim}, query_load_bytes, lane_dim, dim);
        }
        queries.at[t][dim / kTileSize] = Pair<T>::from_bits(pair.at(0), pair.at(1));
      }
    }
  }

  // Whether a packed mask shows all the step's keys to all the simdgroup's rows, or hides them all.
  static METAL_FUNC bool is_uniform(
      bool is_seen, const thread Work& task, Words words, int stage, int step) {
    const int row = first_row(task) + (task.lane_index & (kRowTiles * kTileSize - 1));
    return !simd_any(!words.is_uniform(is_seen, stage, row, step));
  }

  // q . k without its scale, over the simdgroup's dims.
  METAL_FUNC Scores multiply_keys(typename Buffers::Keys keys) const thread {
    Scores scores;
    scores.clear();
    UNROLL
    for (int dim = 0; dim < kKeyDims; dim += kBlockSide) {
      UNROLL
      for (int key = 0; key < KEYS; key += kBlockSide) {
        multiply_block(
            scores, key / kTileSize, queries, dim / kTileSize,
            keys.template block<true>(slice, key, dim, lane));
      }
    }
    return scores;
  }

  // From the products of the keys from `step` on, to their weights.
  METAL_FUNC LeftOperands<kKeyTiles> weigh(
      const constant AttentionParams& params,
      const thread Work& task,
      const threadgroup ParkedTask* parked,
      Words words,
      Buffers buffers,
      int stage,
      Scores scores,
      int step) thread {
    // Scores are in units of this. A plain scale can wait for the exponential's multiply-add.
    float unit = use_linear_scores ? params.score.scale * M_LOG2E_F : 1.0f;
    UNROLL
    for (int j = 0; j < kKeyTiles; ++j) {
      const float2 scales =
          ValueFormat::kHasScales ? buffers.key_scale(params, stage, pair_of(j)) : float2(1.0f);
      UNROLL
      for (int t = 0; t < kRowTiles; ++t) {
        UNROLL
        for (int c = 0; c < 2; ++c) {
          const float product = scores.at[t][j][c] * scales[c];
          scores.at[t][j][c] =
              use_linear_scores
                  ? product
                  : rules[t].unmasked(params, product, position_of(params, task, step, 2 * j + c));
        }
      }
    }
    if (mask_type == kBitMask && !is_uniform(true, task, words, stage, step)) {
      hide_by_bits(task, words, stage, scores, step);
    }
    if (task.is_masked(step, KEYS) || has_unpacked_mask() || key_span > 0) {
      Work whole = task;
      whole.unpark(parked);
      if (has_unpacked_mask() && key_span == 0 && params.mask.key_stride == 1 &&
          !task.is_masked(step, KEYS)) {
        apply_contiguous_mask(params, whole, scores, step);
      } else {
        mask(params, whole, scores, step);
      }
    }

    float2 value_scales[kKeyTiles];
    UNROLL
    for (int j = 0; j < kKeyTiles; ++j) {
      value_scales[j] =
          ValueFormat::kHasScales ? buffers.value_scale(params, stage, pair_of(j)) : float2(1.0f);
    }
    raise_references(scores, unit, value_scales);

    LeftOperands<kKeyTiles> weights;
    UNROLL
    for (int j = 0; j < kKeyTiles; ++j) {
      UNROLL
      for (int t = 0; t < kRowTiles; ++t) {
        const float first = rows[t].weigh(scores.at[t][j].x, unit, value_scales[j].x);
        const float second = rows[t].weigh(scores.at[t][j].y, unit, value_scales[j].y);
        weights.at[t][j] = rounded<T>(float2(first, second));
      }
    }
    return weights;
  }

  METAL_FUNC void add_values(
      typename Buffers::Values values, const thread LeftOperands<kKeyTiles>& weights) thread {
    UNROLL
    for (int key = 0; key < KEYS; key += kBlockSide) {
      UNROLL
      for (int dim = 0; dim < kValueDims; dim += kBlockSide) {
        multiply_block(
            outputs, dim / kTileSize, weights, key / kTileSize,
            values.template block<false>(slice, key, dim, lane));
      }
    }
  }

  // Adds a key's infinite and NaN values to the rows that see it.
  METAL_FUNC void add_non_finite(
      const constant AttentionParams& params, thread Work& task, int key) thread {
    bool sees[kRowTiles];
    bool is_seen = false;
    UNROLL
    for (int t = 0; t < kRowTiles; ++t) {
      sees[t] =
          task.rules(params, row(task, t)).sees(params, task.addressing.position_of(params, key));
      is_seen = sees[t] || is_seen;
    }
    if (!simd_any(is_seen)) {
      return;
    }
    const Slot slot = task.addressing.slot_of(params, key);
    if (Sizes::kIsLatent) {
      // Making the value finite has changed the key too. Its true score was infinite or NaN.
      const bool is_poisoned = has_non_finite_dim(params, task, slot);
      UNROLL
      for (int t = 0; t < kRowTiles; ++t) {
        rows[t].state.sum = sees[t] && is_poisoned ? NAN : rows[t].state.sum;
      }
      return;
    }
    UNROLL
    for (int i = 0; i < 2 * kOutputTiles; ++i) {
      const int dim = min(output_dim(i / 2) + i % 2, Sizes::kValueSize - 1);
      const float value =
          non_finite_value<ValueFormat>(params, task.caches, slot, task.tile.kv_head, dim);
      UNROLL
      for (int t = 0; t < kRowTiles; ++t) {
        outputs.at[t][i / 2][i % 2] += sees[t] ? value : 0.0f;
      }
    }
  }

  METAL_FUNC bool has_finite_outputs() const thread {
    float2 zeros = float2(0.0f);
    UNROLL
    for (int t = 0; t < kRowTiles; ++t) {
      UNROLL
      for (int i = 0; i < kOutputTiles; ++i) {
        zeros = zeros + outputs.at[t][i] * float2(0.0f);
      }
    }
    return is_finite(zeros.x + zeros.y);
  }

  METAL_FUNC void store(
      const constant TiledAttentionParams& params,
      const thread Work& task,
      bool poisoned) const thread {
    const Destination<T> to = task.destination;
    UNROLL
    for (int t = 0; t < kRowTiles; ++t) {
      const Softmax own = rows[t].final_state(to.is_split(task.tile));
      const float sum = row_sum(own.sum);
      const Softmax state = Softmax{own.reference, poisoned ? NAN : sum};
      if (row(task, t) < task.tile.count) {
        const float factor =
            to.finish_row(params, task.tile, row(task, t), state, slice == 0 && lane.pair == 0) *
            weight_of(rows[t].output_reference(), state);
        const int64_t first = to.row_index(params, task.tile, row(task, t)) * Sizes::kValueSize;
        if (to.is_split(task.tile)) {
          store_row<float>(to.partial_outputs(params) + first, t, factor);
        } else {
          store_row<T>(to.out + first, t, factor);
        }
      }
    }
  }

 private:
  // Which pair of a step's keys this lane has in a key tile.
  METAL_FUNC int pair_of(int key_tile) const thread { return key_tile * kTileSize / 2 + lane.pair; }

  // Of this lane's key `index` in the step.
  METAL_FUNC int position_of(
      const constant AttentionParams& params,
      const thread Work& task,
      int step,
      int index) const thread {
    return task.addressing.position_of(params, step + 2 * pair_of(index / 2) + index % 2);
  }

  // Of a latent key. All lanes call this.
  static METAL_FUNC bool has_non_finite_dim(
      const constant AttentionParams& params, const thread Work& task, Slot slot) {
    bool found = false;
    NO_UNROLL
    for (int dim = task.lane_index; dim < Sizes::kHeadSize; dim += kSimdSize) {
      found =
          !is_finite(
              non_finite_value<ValueFormat>(params, task.caches, slot, task.tile.kv_head, dim)) ||
          found;
    }
    return simd_any(found);
  }

  // Adds the product of two tiles of `left`, from `inner` on, to two of `sums`, from `column` on.
  template <typename Sums, typename Left>
  static METAL_FUNC void multiply_block(
      thread Sums& sums, int column, const thread Left& left, int inner, RightOperands<T> right) {
    UNROLL
    for (int t = 0; t < kRowTiles; t += 2) {
      UNROLL
      for (int j = 0; j < 2; ++j) {
        multiply_add<T>(
            sums.at[t][column + j], sums.at[t + 1][column + j], left.at[t][inner],
            left.at[t][inner + 1], left.at[t + 1][inner], left.at[t + 1][inner + 1], right.at[0][j],
            right.at[1][j]);
      }
    }
  }

  METAL_FUNC void mask(
      const constant AttentionParams& params,
      const thread Work& task,
      thread Scores& scores,
      int step) const thread {
    UNROLL
    for (int t = 0; t < kRowTiles; ++t) {
      const ScoreRules own = task.rules(params, row(task, t));
      UNROLL
      for (int i = 0; i < 2 * kKeyTiles; ++i) {
        const int key = position_of(params, task, step, i);
        const float score = scores.at[t][i / 2][i % 2];
        scores.at[t][i / 2][i % 2] = mask_type != kBitMask
                                         ? own.masked(params, score, key)
                                         : (own.allows(params, key) ? score : -INFINITY);
      }
    }
  }

  // For a step in which no other rule hides a key.
  METAL_FUNC void apply_contiguous_mask(
      const constant AttentionParams& params,
      const thread Work& task,
      thread Scores& scores,
      int step) const thread {
    UNROLL
    for (int t = 0; t < kRowTiles; ++t) {
      const MaskRow own =
          task.rules(params, row(task, t)).mask.contiguous_from(step + 2 * lane.pair);
      UNROLL
      for (int i = 0; i < 2 * kKeyTiles; ++i) {
        scores.at[t][i / 2][i % 2] =
            own.applied(scores.at[t][i / 2][i % 2], i / 2 * kTileSize + i % 2);
      }
    }
  }

  METAL_FUNC void hide_by_bits(
      const thread Work& task,
      Words words,
      int stage,
      thread Scores& scores,
      int step) const thread {
    UNROLL
    for (int t = 0; t < kRowTiles; ++t) {
      UNROLL
      for (int i = 0; i < 2 * kKeyTiles; ++i) {
        const uint bits = words.own_bits(stage, row(task, t), i / 8, step, lane.pair);
        const float score = scores.at[t][i / 2][i % 2];
        scores.at[t][i / 2][i % 2] = (bits & (1u << (i % 8))) != 0 ? score : -INFINITY;
      }
    }
  }

  // It may multiply the scores by their unit, and then sets that to 1.
  METAL_FUNC void raise_references(
      thread Scores& scores, thread float& unit, const thread float2* value_scales) thread {
    Peak peaks[kRowTiles];
    bool is_outgrown = has_huge_reference;
    UNROLL
    for (int t = 0; t < kRowTiles; ++t) {
      UNROLL
      for (int i = 0; i < 2 * kKeyTiles; ++i) {
        const float score = scores.at[t][i / 2][i % 2];
        const Peak peak =
            Peak{score, Row::peak_of(score * unit, value_scales[i / 2][i % 2]).scaled_score};
        peaks[t] = i == 0 ? peak : Row::higher(peaks[t], peak);
      }
      peaks[t].score *= unit;
      is_outgrown = rows[t].is_outgrown(peaks[t]) || is_outgrown;
    }
    if (simd_any(is_outgrown)) {
      has_huge_reference = false;
      UNROLL
      for (int t = 0; t < kRowTiles; ++t) {
        const float scaled = Row::kScalesOutput ? row_max(peaks[t].scaled_score) : 0.0f;
        const float factor = rows[t].raise(Peak{row_max(peaks[t].score), scaled});
        has_huge_reference = (use_linear_scores && rows[t].is_huge()) || has_huge_reference;
        UNROLL
        for (int i = 0; i < kOutputTiles; ++i) {
          outputs.at[t][i] = outputs.at[t][i] * float2(factor);
        }
        UNROLL
        for (int j = 0; j < kKeyTiles; ++j) {
          scores.at[t][j] = scores.at[t][j] * float2(unit);
        }
      }
      unit = 1.0f;
    }
  }

  template <typename Output>
  METAL_FUNC void store_row(device Output* target, int t, float factor) const thread {
    UNROLL
    for (int i = 0; i < kOutputTiles; ++i) {
      if (has_output(i)) {
        *reinterpret_cast<device vec<Output, 2>*>(target + output_dim(i)) =
            rounded<Output>(outputs.at[t][i] * float2(factor));
      }
    }
  }
};
