// Reads one query row's `mask`.

#pragma once

#include "shared/function_constants.h"
#include "shared/mask_bits.h"
#include "shared/params.h"

// What a finite bias is kept within, in base 2. The most negative float, which many models use to
// hide a key, would otherwise overflow, and a row of nothing else would lose its mean.
STATIC_CONST float kLargestBias = FLT_MAX / 2;

METAL_FUNC bool is_mask_additive() {
  return mask_type == kFloatMask || mask_type == kHalfMask || mask_type == kBfloatMask;
}

// In elements.
METAL_FUNC int64_t mask_row_offset(const constant AttentionParams& params, int token, int head) {
  return mask_type == kNoMask ? 0
                              : token * params.mask.token_stride + head * params.mask.head_stride;
}

struct MaskRow {
  const device uchar* mask;
  int64_t offset;

  // What to add to a score in base 2; -inf hides the key.
  METAL_FUNC float bias(const constant AttentionParams& params, int position) const thread {
    if (mask_type == kNoMask) {
      return 0.0f;
    }
    if (mask_type == kBitMask) {
      const uint word = at<uint>(params, position / kKeysPerWord);
      return (word >> (position % kKeysPerWord) & 1u) != 0 ? 0.0f : -INFINITY;
    }
    if (mask_type == kBoolMask) {
      return at<uchar>(params, position) != 0 ? 0.0f : -INFINITY;
    }
    const float given = mask_type == kFloatMask  ? at<float>(params, position)
                        : mask_type == kHalfMask ? float(at<half>(params, position))
                                                 : float(at<bfloat>(params, position));
    const float bias = given * M_LOG2E_F;
    // Comparisons, since min and max would swallow a NaN.
    const float bounded = bias < -kLargestBias ? -kLargestBias : bias;
    return given == -INFINITY ? given : (bias > kLargestBias ? kLargestBias : bounded);
  }

 private:
  template <typename Element>
  METAL_FUNC Element at(const constant AttentionParams& params, int column) const thread {
    const device Element* row = reinterpret_cast<const device Element*>(mask) + offset;
    return row[int64_t(column) * params.mask.key_stride];
  }
};
