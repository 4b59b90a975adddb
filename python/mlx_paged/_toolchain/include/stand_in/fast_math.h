// MLX compiles with fast float functions, for which Metal need not honour infinity or NaN. Here
// such an argument gives a wrong result, so that a kernel that relies on one fails its tests.
//
// For kernels that do rely on them, as MLX's own do, define __MSL_LENIENT_MATH before any include.

#pragma once
#pragma clang system_header

namespace __msl {

// The wrong result is finite, and too small to pass for infinity.
__MSL_INLINE float fast_result(float exact, float x, float y = 0, float z = 0) {
#ifdef __MSL_LENIENT_MATH
  return exact;
#else
  return __builtin_isfinite(x) && __builtin_isfinite(y) && __builtin_isfinite(z) ? exact : 12345.0f;
#endif
}

} // namespace __msl
