// The running state of a softmax, in base 2, and how states merge.

#pragma once

#include "common.h"

// Finite, so that the difference of two empty states' references is no NaN.
STATIC_CONST float kNoScore = -FLT_MAX;

// Stands for the weights exp2(score - reference), of which `sum` is the total. An output that
// goes with it is the sum of those weights times the values.
struct Softmax {
  float reference;
  float sum;
};

METAL_FUNC Softmax empty_softmax() {
  return Softmax{kNoScore, 0.0f};
}

// The state of one natural-log score: a sink, or the lse of a normalised output.
METAL_FUNC Softmax softmax_of(float logit) {
  const float score = logit * M_LOG2E_F;
  return score == -INFINITY ? empty_softmax() : Softmax{score, isnan(score) ? NAN : 1.0f};
}

METAL_FUNC float weight_of(float score, Softmax state) {
  return fast::exp2(score - state.reference);
}

// The same weights, against a reference that is at least `reference`.
METAL_FUNC Softmax raised(Softmax state, float reference) {
  const float highest = max(state.reference, reference);
  return Softmax{highest, state.sum * fast::exp2(state.reference - highest)};
}

METAL_FUNC Softmax merge(Softmax a, Softmax b) {
  Softmax both = raised(a, b.reference);
  both.sum += b.sum * weight_of(b.reference, both);
  return both;
}

// What turns the state's output into the attention result.
METAL_FUNC float normaliser(Softmax state) {
  return state.sum == 0.0f ? 0.0f : 1.0f / state.sum;
}

METAL_FUNC float log_sum_exp(Softmax state) {
  return state.sum == 0.0f ? -INFINITY : state.reference * M_LN2_F + precise::log(state.sum);
}
