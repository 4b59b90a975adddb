// From numbers to the bytes of a quantised cache. Shared by the GPU and the CPU kernels.

#pragma once

#include "shared/params.h"
#include "shared/portable.h"

// Magnitudes order as these do, with NaN above infinity: a maximum of them loses no NaN.
inline uint32_t magnitude_bits(float x) {
  return as_type<uint32_t>(x) & 0x7fffffffu;
}

inline bool is_nan_magnitude(uint32_t bits) {
  return bits > 0x7f800000u;
}

// Rounds half away from zero and clamps to +-127. NaN gives 0.
inline int round_to_int8(float x) {
  const uint32_t bits = magnitude_bits(x);
  if (is_nan_magnitude(bits)) {
    return 0;
  }
  const float size = as_type<float>(bits) < 127.0f ? as_type<float>(bits) : 127.0f;
  // Not int(size + 0.5): that sum rounds up the float just below a half.
  const int rounded = (int(size * 2.0f) + 1) / 2;
  return x < 0.0f ? -rounded : rounded;
}

// Rounds to the nearest e4m3 code, ties to even, and saturates at 448. NaN stays NaN.
inline uint32_t round_to_fp8(float x) {
  const uint32_t sign = (as_type<uint32_t>(x) >> 24) & 0x80u;
  const uint32_t bits = magnitude_bits(x);
  const float size = as_type<float>(bits);
  if (is_nan_magnitude(bits) || size >= 448.0f) {
    return sign | (is_nan_magnitude(bits) ? 0x7fu : 0x7eu);
  }
  // Codes lie an eighth of a power of two apart, and never closer than at 2^-6. Adding 2^23 such
  // steps leaves the rounded number of steps in the low bits.
  const uint32_t exponent = bits >> 23 > 121u ? bits >> 23 : 121u;
  const uint32_t steps = as_type<uint32_t>(size + as_type<float>((exponent + 20u) << 23)) & 0xffu;
  return sign | ((exponent - 121u) * 8u + steps);
}

// The byte for a value that has been divided by its scale.
inline uint32_t encode_byte(int format, float x) {
  if (format == kFp8) {
    return round_to_fp8(x);
  }
  return uint32_t(round_to_int8(x) + (format == kUint8 ? 128 : 0)) & 0xffu;
}

// The scale of a row whose largest magnitude has these bits.
inline float row_scale(int format, uint32_t largest) {
  const float scale = as_type<float>(largest) / (format == kFp8 ? 448.0f : 127.0f);
  return scale == 0.0f ? 1.0f : scale;
}

// The steps below give a row of kInt4. They take its numbers over their largest magnitude, so that
// no square overflows or vanishes. A row of zeros gets the scale 0, and one that is not finite NaN.

inline float int4_unit(uint32_t largest) {
  return largest < 0x00800000u ? 1.0f : as_type<float>(largest);
}

// Of all evenly spaced grids of 16 levels, the one with this step is closest to a normal
// distribution. Returns 1 over the step.
inline float int4_steps_per_unit(float root_mean_square) {
  return root_mean_square > 0.0f ? 1.0f / (0.3352f * root_mean_square) : 0.0f;
}

// For a number in steps. NaN gives any code.
inline uint32_t round_to_int4(float x) {
  const uint32_t bits = magnitude_bits(x);
  const int size = int(as_type<float>(bits < magnitude_bits(7.0f) ? bits : magnitude_bits(7.0f)));
  return uint32_t(x < 0.0f ? 7 - size : 8 + size);
}

inline float int4_level(uint32_t code) {
  return float(int(code)) - 7.5f;
}

// It gives the decoded row the length of the original. `shrinkage` is the length of the numbers
// over that of their levels.
inline float int4_scale(uint32_t largest, float shrinkage) {
  return largest < 0x7f800000u ? int4_unit(largest) * shrinkage : as_type<float>(0x7fc00000u);
}

// Paddle's factor for a head whose largest magnitude has these bits.
inline float paddle_quant_scale(uint32_t largest) {
  const float quant = 127.0f / as_type<float>(largest);
  return magnitude_bits(quant) < 0x7f800000u ? quant : 1.0f;
}
