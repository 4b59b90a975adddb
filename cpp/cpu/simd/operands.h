// What the products multiply: float32 numbers, or on some processors pairs of bfloat16.

#pragma once

#include "cpu/simd/formats.h"
#include "cpu/simd/panel.h"

namespace mlx_paged::cpu::ISA {

INLINE inline void multiply_add(auto left, Floats right, Floats& sums) {
  sums += left * right;
}

struct Singles {
  using Vector = Floats;
  using OwnFormat = Float32; // needs no decoding
  static constexpr int kPerLane = 1;

  template <class Format>
  static constexpr int kDecodedAtOnce = std::is_same_v<Format, Fp8> ? 2 : 1;

  template <class Format, int Count>
  INLINE static void decode(const typename Format::Stored* source, Floats* target) {
    if constexpr (kDecodedAtOnce<Format> == 2 && Count % 2 == 0) {
      UNROLL
      for (int i = 0; i < Count; i += 2) {
        Format::decode_two(source + i * kLanes, target + i);
      }
    } else {
      UNROLL
      for (int i = 0; i < Count; ++i) {
        target[i] = Format::decode(source + i * kVectorElements<Format>);
      }
    }
  }

  // Each lane gets the same dim of every row.
  template <class Format, int Count>
  INLINE static void decode_across(const typename Format::Stored* const* rows, Floats* target) {
    decode<Format, Count>(rows[0], target);
  }

  // From weights[key][row] to weights[key / kPerLane][row].
  template <int Width>
  static void pack_weights(int /*width*/, int /*count*/, float*) {}

  static float broadcast(float weight) { return weight; }
};

} // namespace mlx_paged::cpu::ISA

#ifdef PAIRS_HEADER
#include PAIRS_HEADER
#else
namespace mlx_paged::cpu::ISA {

using Pairs = Singles;

inline bool pairs_are_fast() {
  return false;
}

} // namespace mlx_paged::cpu::ISA
#endif

namespace mlx_paged::cpu::ISA {

// Pairs where they apply. Panels of one or two rows would not repay their decoding.
template <int Width, class Format>
using PairsFor = std::conditional_t<
    (Width == kWide || Width == kBlockRows) &&
        (kIsScaled<Format> || std::is_same_v<Format, BFloat16>) && kPacking<Format> == 1,
    Pairs,
    Singles>;

} // namespace mlx_paged::cpu::ISA
