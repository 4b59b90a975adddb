// The running state of a softmax, in base 2, and how states merge.
//
// A Mac compiles plain and `fast` float functions without regard for infinity and NaN. Masked
// scores are -inf, so all that may meet one is `precise`.

#pragma once

#include "common.h"

// Finite, so that the difference of two empty states' references is not NaN.
STATIC_CONST float kNoScore = -FLT_MAX;

// Weights are kept 2^kHeadroomBits times too small, so that a sum of large values overflows no
// sooner than their mean does.
STATIC_CONST int kHeadroomBits = 20;

// Stands for the weights exp2(score - reference), of which `sum` is the total. An output that
// goes with it is the sum of those weights times the values.
struct Softmax {
  float reference;
  float sum;
};

METAL_FUNC Softmax empty_softmax() {
  return Softmax{kNoScore, 0.0f};
}

METAL_FUNC float weight_of(float score, Softmax state) {
  return precise::exp2(score - state.reference);
}

// The same weights, against a reference that is at least `reference`.
METAL_FUNC Softmax raised(Softmax state, float reference) {
  const float highest = precise::max(state.reference, reference);
  return Softmax{highest, state.sum * precise::exp2(state.reference - highest)};
}

// The end of a row's softmax.
struct Normaliser {
  float factor; // turns the state's output into the attention result
  float lse;
};

// `sink` is a natural-log score that has no value; -inf for none.
METAL_FUNC Normaliser normaliser(Softmax state, float sink) {
  if (sink != -INFINITY) {
    // A sink near the largest float overflows in base 2, so one that is above the keys' reference
    // is added to the lse unconverted.
    const float lead = sink * M_LOG2E_F - state.reference;
    if (lead > 0.0f || state.sum == 0.0f) {
      const float keys_weight = state.sum == 0.0f ? 0.0f : precise::exp2(-lead);
      const float sum = state.sum * keys_weight + 1.0f;
      return Normaliser{keys_weight / sum, sink + precise::log(sum)};
    }
    state.sum += precise::exp2(lead);
  }
  if (state.sum == 0.0f) {
    return Normaliser{0.0f, -INFINITY};
  }
  return Normaliser{1.0f / state.sum, state.reference * M_LN2_F + precise::log(state.sum)};
}
