// Reads one query row's `mask`.

#pragma once

#include "shared/function_constants.h"
#include "shared/mask_bits.h"
#include "shared/params.h"

// A finite bias counts as at least this. The most negative float, which many models use to hide a
// key, would overflow in base 2, and a row of nothing else would lose its mean.
STATIC_CONST float kLowestBias = -FLT_MAX / 2;

METAL_FUNC bool is_mask_additive() {
  return mask_type == kFloatMask || mask_type == kHalfMask || mask_type == kBfloatMask;
}

struct MaskRow {
  const device uchar* mask;
  int64_t offset; // in elements
  int stride;

  // For a row whose stride is 1. With that as a constant, its loads share one address.
  METAL_FUNC MaskRow contiguous_from(int position) const thread {
    return MaskRow{mask, offset + position, 1};
  }

  // What to add to a score in base 2; -inf hides the key.
  METAL_FUNC float bias(int position) const thread {
    if (mask_type == kNoMask) {
      return 0.0f;
    }
    if (mask_type == kBitMask) {
      const uint word = at<uint>(position / kKeysPerWord);
      return (word >> mask_bit(position % kKeysPerWord) & 1u) != 0 ? 0.0f : -INFINITY;
    }
    if (mask_type == kBoolMask) {
      return at<uchar>(position) != 0 ? 0.0f : -INFINITY;
    }
    if (mask_type == kHalfMask) {
      return float(at<half>(position)) * M_LOG2E_F;
    }
    const float given = mask_type == kFloatMask ? at<float>(position) : float(at<bfloat>(position));
    return (given < kLowestBias && given != -INFINITY ? kLowestBias : given) * M_LOG2E_F;
  }

  METAL_FUNC float applied(float score, int position) const thread {
    const float added = bias(position);
    // To add -inf would leave the NaN of a hidden key.
    return added == -INFINITY ? added : (is_mask_additive() ? score + added : score);
  }

 private:
  template <typename Stored>
  METAL_FUNC Stored at(int column) const thread {
    return (reinterpret_cast<const device Stored*>(mask) + offset)[int64_t(column) * stride];
  }
};

METAL_FUNC MaskRow
mask_row(const constant AttentionParams& params, const device uchar* mask, int token, int head) {
  const constant MaskParams& at = params.mask;
  const int64_t offset = mask_type == kNoMask ? 0 : token * at.token_stride + head * at.head_stride;
  return MaskRow{mask, offset, at.key_stride};
}
