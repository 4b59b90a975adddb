// From numbers to the bytes of an 8-bit cache. Shared by the GPU and the CPU kernels.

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

// Paddle's factor for a head whose largest magnitude has these bits.
inline float paddle_quant_scale(uint32_t largest) {
  const float quant = 127.0f / as_type<float>(largest);
  return magnitude_bits(quant) < 0x7f800000u ? quant : 1.0f;
}
