// From q . k to a score in base 2: scale, cap, ALiBi and masks.

#pragma once

#include "attention/mask.h"
#include "kv/selection.h"
#include "shared/function_constants.h"
#include "shared/params.h"
#include "shared/sequence.h"
#include "simd/softmax.h"

constant bool use_alibi [[function_constant(20)]];
constant bool use_softcap [[function_constant(21)]];

// Whether a score is just q . k times a positive scale.
constant bool use_linear_scores [[function_constant(24)]];

// The arrays of the rules. Each is null unless its function constant is set.
struct RuleArrays {
  const device float* alibi_slopes;
  const device bool* tree_mask;
  const device uchar* mask;
};

// What the rules need to know of one query row. A `key` here is a position in its sequence.
struct ScoreRules {
  Range keys;
  int position;
  float slope;
  const device bool* tree_row;
  int first_query_key;
  MaskRow mask;

  METAL_FUNC float unmasked(
      const constant AttentionParams& params, float product, int key) const thread {
    float result = product * (params.score.scale * M_LOG2E_F);
    if (use_softcap) {
      // Under a tiny cap this ratio overflows, and infinity times a product of 0 would be NaN.
      const float ratio = params.score.scale / params.score.softcap;
      const float finite_ratio = precise::min(precise::max(ratio, -FLT_MAX), FLT_MAX);
      // The fast tanh overflows to NaN.
      result = params.score.softcap * M_LOG2E_F * precise::tanh(product * finite_ratio);
    }
    if (use_alibi) {
      result -= slope * float(abs(position - key));
    }
    return result;
  }

  // Whether all rules but `mask` allow the key.
  METAL_FUNC bool allows(const constant AttentionParams& params, int key) const thread {
    bool visible = key_span > 0 ? key != kSkipped : key >= keys.begin && key < keys.end;
    if (use_tree_mask && visible && key >= first_query_key) {
      visible = tree_row[int64_t(key - first_query_key) * params.tree_stride];
    }
    return visible;
  }

  METAL_FUNC bool sees(const constant AttentionParams& params, int key) const thread {
    return masked(params, 0.0f, key) != -INFINITY;
  }

  // Turns the result of `unmasked` into the score.
  METAL_FUNC float masked(
      const constant AttentionParams& params, float score, int key) const thread {
    // The mask may end with the sequence, and reading some other column needs no branch.
    const float result = mask.applied(score, max(key_span > 0 ? key : min(key, keys.end - 1), 0));
    return allows(params, key) ? result : -INFINITY;
  }

  METAL_FUNC bool sees_all(Range range) const thread {
    return range.begin >= keys.begin && range.end <= keys.end &&
           (!use_tree_mask || range.end <= first_query_key);
  }

  METAL_FUNC float score(
      const constant AttentionParams& params, float product, int key) const thread {
    return masked(params, unmasked(params, product, key), key);
  }
};

METAL_FUNC ScoreRules score_rules(
    const constant AttentionParams& params,
    Sequence sequence,
    int query,
    int head,
    RuleArrays arrays) {
  ScoreRules rules;
  rules.keys = visible_keys(
      sequence, Range{query, query + 1}, params.batch.causal != 0, params.batch.window);
  rules.position = query_position(sequence, query);
  rules.slope =
      use_alibi ? arrays.alibi_slopes[int64_t(head) * params.slopes_stride] * M_LOG2E_F : 0.0f;
  rules.tree_row = arrays.tree_mask +
                   (use_tree_mask ? (sequence.first_query + query) * params.tree_row_stride : 0);
  rules.first_query_key = query_position(sequence, 0);
  rules.mask = mask_row(params, arrays.mask, sequence.first_query + query, head);
  return rules;
}

// The keys that each of the sequence's `queries` sees.
METAL_FUNC Range
keys_seen_by_all(const constant BatchParams& batch, Sequence sequence, Range queries) {
  const bool causal = batch.causal != 0;
  const Range of_first =
      visible_keys(sequence, Range{queries.begin, queries.begin + 1}, causal, batch.window);
  const Range of_last =
      visible_keys(sequence, Range{queries.end - 1, queries.end}, causal, batch.window);
  return Range{
      of_last.begin, use_tree_mask ? min(of_first.end, query_position(sequence, 0)) : of_first.end};
}

// -inf for none.
METAL_FUNC float sink_of(
    const constant AttentionParams& params, const device float* sinks, int head) {
  return use_sinks ? sinks[int64_t(head) * params.sinks_stride] : -INFINITY;
}
