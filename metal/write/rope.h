// Rotary embedding, with angles that stay exact at any position.

#pragma once

#include "shared/function_constants.h"
#include "shared/params.h"

// A number as the sum of two floats.
struct Wide {
  float high;
  float low;
};

METAL_FUNC Wide multiply(Wide a, Wide b) {
  // Not a * b: a compiler may fuse that product into a later sum, and so undo its rounding.
  const float high = fma(a.high, b.high, 0.0f);
  return Wide{high, fma(a.high, b.high, -high) + (a.high * b.low + a.low * (b.high + b.low))};
}

METAL_FUNC Wide divide_wide(Wide a, float b) {
  const float high = a.high / b;
  return Wide{high, (fma(-high, b, a.high) + a.low) / b};
}

METAL_FUNC float rope_angle(
    const constant RopeParams& rope, const device float* freqs, int position, int pair) {
  const Wide exact_position = Wide{float(position), float(position - int(float(position)))};
  Wide revolutions = multiply(exact_position, Wide{rope.rate_high, rope.rate_low});
  if (use_rope_freqs) {
    // An infinite period means no rotation.
    const float period = freqs[int64_t(pair) * rope.freqs_stride];
    revolutions = period == INFINITY || period == -INFINITY ? Wide{0.0f, 0.0f}
                                                            : divide_wide(revolutions, period);
  } else {
    Wide power = Wide{rope.ratio_high, rope.ratio_low};
    for (int bits = pair; bits > 0; bits /= 2) {
      if (bits % 2 == 1) {
        revolutions = multiply(revolutions, power);
      }
      power = multiply(power, power);
    }
  }
  constexpr float kRadiansPerRevolution = 6.28318530717958648f;
  return (revolutions.high - rint(revolutions.high) + (revolutions.low - rint(revolutions.low))) *
         kRadiansPerRevolution;
}

// Rounds to T, so that the result is what a separate rotation would hand to the cache.
template <typename T>
METAL_FUNC void rotate_row(
    const constant RopeParams& rope,
    const device float* freqs,
    int position,
    threadgroup float* row,
    int lane) {
  for (int pair = lane; pair < rope.dims / 2; pair += kSimdSize) {
    const int first = rope.traditional != 0 ? 2 * pair : pair;
    const int second = rope.traditional != 0 ? first + 1 : first + rope.dims / 2;
    const float angle = rope_angle(rope, freqs, position, pair);
    const float cosine = precise::cos(angle);
    const float sine = precise::sin(angle);
    const float x = row[first];
    const float y = row[second];
    row[first] = float(T(x * cosine - y * sine));
    row[second] = float(T(x * sine + y * cosine));
  }
}
