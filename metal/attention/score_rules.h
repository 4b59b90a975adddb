// From q . k to a score in base 2: scale, cap, ALiBi and masks.

#pragma once

#include "shared/function_constants.h"
#include "shared/params.h"
#include "shared/sequence.h"
#include "simd/softmax.h"

constant bool use_alibi [[function_constant(20)]];
constant bool use_softcap [[function_constant(21)]];

// What the rules need to know of one query row.
struct ScoreRules {
  Range keys;
  int position;
  float slope;
  const device bool* tree_row;
  int first_query_key;

  METAL_FUNC float unmasked(
      const constant AttentionParams& params, float product, int key) const thread {
    float result = product * (params.score.scale * M_LOG2E_F);
    if (use_softcap) {
      // The fast tanh overflows to NaN.
      result = params.score.softcap * M_LOG2E_F *
               precise::tanh(product * (params.score.scale / params.score.softcap));
    }
    if (use_alibi) {
      result -= slope * float(abs(position - key));
    }
    return result;
  }

  METAL_FUNC bool sees(const constant AttentionParams& params, int key) const thread {
    bool visible = key >= keys.begin && key < keys.end;
    if (use_tree_mask && visible && key >= first_query_key) {
      visible = tree_row[int64_t(key - first_query_key) * params.tree_stride];
    }
    return visible;
  }

  METAL_FUNC bool sees_all(Range range) const thread {
    return range.begin >= keys.begin && range.end <= keys.end &&
           (!use_tree_mask || range.end <= first_query_key);
  }

  METAL_FUNC float score(
      const constant AttentionParams& params, float product, int key) const thread {
    const float result = unmasked(params, product, key);
    return sees(params, key) ? result : -INFINITY;
  }
};

METAL_FUNC ScoreRules score_rules(
    const constant AttentionParams& params,
    Sequence sequence,
    int query,
    int head,
    const device float* alibi_slopes,
    const device bool* tree_mask) {
  ScoreRules rules;
  rules.keys = visible_keys(
      sequence, Range{query, query + 1}, params.batch.causal != 0, params.batch.window);
  rules.position = query_position(sequence, query);
  rules.slope = use_alibi ? alibi_slopes[int64_t(head) * params.slopes_stride] * M_LOG2E_F : 0.0f;
  rules.tree_row =
      tree_mask + (use_tree_mask ? (sequence.first_query + query) * params.tree_row_stride : 0);
  rules.first_query_key = query_position(sequence, 0);
  return rules;
}

// Merge it once per row, with the state of all its keys.
METAL_FUNC Softmax
sink_of(const constant AttentionParams& params, const device float* sinks, int head) {
  return use_sinks ? softmax_of(sinks[int64_t(head) * params.sinks_stride]) : empty_softmax();
}
