// The online softmax of one query row, over the keys that one lane holds.

#pragma once

#include "kv/formats.h"
#include "shared/function_constants.h"
#include "shared/quantise.h"
#include "simd/softmax.h"

// floor(log2(|x|)), kept where 2 to it and to its negative are well inside float's range. The upper
// bound is the least that keeps a weight within float16 under the largest scale of an int8.
METAL_FUNC int exponent_of(float x) {
  return min(max(int(magnitude_bits(x) >> 23) - 127, -100), 114);
}

// The highest of some scores, and about log2 of their highest weight times its value's scale.
struct Peak {
  float score;
  float scaled_score;
};

// A `Weight` is what a weight is rounded to for its product with a value. The value's scale, if
// it has one, goes on that weight and never touches a matrix.
template <typename Weight, bool HAS_SCALES>
struct OnlineRow {
  // A scale could take a weight out of float16's range, so the output then has its own reference.
  // It also has one with float32 weights, where headroom would round the scores. Only bfloat16
  // weights need none.
  STATIC_CONST bool kScalesOutput = HAS_SCALES && (IsHalf<Weight>::kValue || sizeof(Weight) == 4);
  // Weights of float16 have no room to spare, and its values cannot overflow a sum. Nor can an
  // output that has its own reference.
  STATIC_CONST float kHeadroom = IsHalf<Weight>::kValue || kScalesOutput ? 0 : kHeadroomBits;
  // A reference may lag its row's highest score by this much, so that most steps skip the shuffles
  // and the rescaling. Weights then reach 2^7, far inside the range of float16.
  STATIC_CONST float kSlack = 6.0f;

  Softmax state;
  float scaled_reference;

  METAL_FUNC void start() thread {
    state = empty_softmax();
    scaled_reference = kNoScore;
  }

  // The row's output is in units of 2 to this.
  METAL_FUNC float output_reference() const thread {
    return kScalesOutput ? scaled_reference : state.reference;
  }

  // A part's output is stored in the units of its state, which must then have headroom.
  METAL_FUNC Softmax final_state(bool is_part) const thread {
    return kScalesOutput && is_part ? raised(state, state.reference + kHeadroomBits) : state;
  }

  static METAL_FUNC Peak peak_of(float score, float value_scale) {
    return Peak{score, kScalesOutput ? score + float(exponent_of(value_scale)) : 0.0f};
  }

  static METAL_FUNC Peak higher(Peak a, Peak b) {
    return Peak{precise::max(a.score, b.score), precise::max(a.scaled_score, b.scaled_score)};
  }

  METAL_FUNC bool is_outgrown(Peak peak) const thread {
    return peak.score - state.reference > kSlack - kHeadroom ||
           (kScalesOutput && peak.scaled_score - scaled_reference > kSlack);
  }

  // Takes the peak of all the row's lanes. Returns what its output must be multiplied by.
  METAL_FUNC float raise(Peak peak) thread {
    const float before = output_reference();
    state = raised(state, peak.score + kHeadroom);
    scaled_reference = kScalesOutput ? precise::max(before, peak.scaled_score) : kNoScore;
    return precise::exp2(before - output_reference());
  }

  // Counts a key whose score is `product * unit`, and returns what to multiply its value by. That
  // score is not rounded, unlike the peak's, so `unit` must be 1 where the reference `is_huge`.
  METAL_FUNC float weigh(float product, float unit, float value_scale) thread {
    const float weight = precise::exp2(fma(product, unit, -state.reference));
    state.sum += weight;
    if (kScalesOutput) {
      // Under a mask's huge bias, rounding can make this infinite for a scale of 0.
      const float scaled = precise::exp2(fma(product, unit, -scaled_reference));
      return mask_type != kNoMask && value_scale == 0.0f ? 0.0f : scaled * value_scale;
    }
    return HAS_SCALES ? weight * value_scale : weight;
  }

  METAL_FUNC bool is_huge() const thread {
    return magnitude_bits(state.reference) > magnitude_bits(65536.0f);
  }
};
