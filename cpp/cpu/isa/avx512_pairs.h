// Operands whose lanes are pairs of bfloat16, so that one instruction does two multiply-adds.
// The instructions that this source's target lacks are in assembly, so one build serves all.

#pragma once

#include "cpu/simd/formats.h"
#include "cpu/simd/panel.h"

namespace mlx_paged::cpu::ISA {

// Only AMD's cores are known to run the dot product as fast as a multiply-add.
inline bool pairs_are_fast() {
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_supports("avx512vbmi");
}

INLINE inline void multiply_add(Bits left, Bits right, Floats& sums) {
  Floats result = sums; // GCC would keep the whole array of sums in memory
  asm("vdpbf16ps %2, %1, %0" : "+v"(result) : "v"(left), "v"(right));
  sums = result;
}

// Each index picks one of the 128 bytes of `low` and `high`.
INLINE inline __m512i pick_bytes(__m512i indices, __m512i low, __m512i high) {
  asm("vpermi2b %2, %1, %0" : "+v"(indices) : "v"(low), "v"(high));
  return indices;
}

// A register of Elements, of which the ith is entry(i).
template <class Element, class Entry>
INLINE inline __m512i table(Entry) {
  static constexpr auto kTable = [] {
    std::array<Element, sizeof(Bits) / sizeof(Element)> entries{};
    for (size_t i = 0; i < entries.size(); ++i) {
      entries[i] = Element(Entry()(i));
    }
    return entries;
  }();
  return _mm512_loadu_si512(kTable.data());
}

inline __m512i load_lower_half(const void* source) {
  return _mm512_castsi256_si512(_mm256_loadu_si256(static_cast<const __m256i*>(source)));
}

// Every 8-bit code is exactly a bfloat16. This is the one for a code's size, before kUnit.
template <class Format>
constexpr uint32_t bfloat16_of(int size) {
  float value = size;
  if constexpr (std::is_same_v<Format, Fp8>) {
    if (size == 0x7f) {
      return 0x7fc0;
    }
    value = (size < 8 ? size : (8 + size % 8) << (size / 8 - 1)) / 512.0f;
  }
  return std::bit_cast<uint32_t>(value / Format::kUnit) >> 16;
}

template <class Format, int Shift>
INLINE inline __m512i look_up_byte(__m512i sizes) {
  return pick_bytes(
      sizes, table<uint8_t>([](int i) { return bfloat16_of<Format>(i) >> Shift; }),
      table<uint8_t>([](int i) { return bfloat16_of<Format>(64 + i) >> Shift; }));
}

// Of every 16 codes, the first 8 go to the first vector, and the others to the second.
template <class Format, int Count = 2>
INLINE inline void decode_codes(__m512i codes, Bits* target) {
  const __m512i sign = _mm512_set1_epi8(-128);
  if constexpr (std::is_same_v<Format, Uint8>) {
    codes ^= sign;
  }
  const __m512i sizes = kIsInteger<Format> ? _mm512_abs_epi8(codes) : codes;
  const __m512i low = look_up_byte<Format, 0>(sizes);
  __m512i high = look_up_byte<Format, 8>(sizes);
  if constexpr (kIsInteger<Format>) {
    // A size of 128 wraps to the entry for 0, which has the right low byte. This mends the other.
    const __m512i gap = _mm512_set1_epi8(128 - (bfloat16_of<Format>(128) >> 8));
    high = _mm512_max_epu8(high, _mm512_subs_epu8(sizes, gap));
  }
  high |= codes & sign;
  target[0] = Bits(_mm512_unpacklo_epi8(low, high));
  if constexpr (Count == 2) {
    target[1] = Bits(_mm512_unpackhi_epi8(low, high));
  }
}

// The members are those of Singles.
struct Pairs {
  using Vector = Bits;
  using OwnFormat = BFloat16;
  static constexpr int kPerLane = 2;

  template <class Format>
  static constexpr int kDecodedAtOnce = kIsScaled<Format> ? 2 : 1;

  template <class Format, int Count>
  INLINE static void decode(const typename Format::Stored* source, Bits* target) {
    if constexpr (kIsScaled<Format>) {
      static_assert(Count <= 2);
      const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
      const __m512i codes = Count == 2 ? _mm512_loadu_si512(source) : load_lower_half(source);
      decode_codes<Format, Count>(_mm512_permutexvar_epi64(order, codes), target);
    } else {
      UNROLL
      for (int i = 0; i < Count; ++i) {
        target[i] = Bits(_mm512_loadu_si512(source + 2 * i * kLanes));
      }
    }
  }

  template <class Format, int Count>
  INLINE static void decode_across(const typename Format::Stored* const* rows, Bits* target) {
    UNROLL
    for (int i = 0; i < Count; i += 2) {
      interleave<Format>(rows[0] + i * kLanes, rows[1] + i * kLanes, target + i);
    }
  }

  // Rounds them, as the GPU's matrix products do.
  template <int Width>
  static void pack_weights(int width, int count, float* weights) {
    constexpr int kRows = Width == kWide ? kLanes : Width; // in one vector
    const __m512i order = table<uint16_t>(
        [](int i) { return (i / (2 * kRows) * 2 + i % 2) * kRows + i / 2 % kRows; });
    const int step = std::max(width, kLanes);
    for (int first = 0; first < count * width; first += 2 * step) {
      for (int i = 0; i < step; i += kLanes) {
        __m512i rounded;
        asm("vcvtne2ps2bf16 %1, %2, %0"
            : "=v"(rounded)
            : "v"(load(weights + first + i)), "v"(load(weights + first + step + i)));
        store(weights + first / 2 + i, Floats(_mm512_permutexvar_epi16(order, rounded)));
      }
    }
  }

  static Bits broadcast(float pair) { return Bits(_mm512_set1_ps(pair)); }

 private:
  // Gives two vectors.
  template <class Format, class Stored>
  INLINE static void interleave(const Stored* even, const Stored* odd, Bits* target) {
    if constexpr (kIsScaled<Format>) {
      const __m512i order = table<uint8_t>(
          [](int i) { return i % 2 * 64 + i / 8 % 2 * kLanes + i / 16 * 4 + i % 8 / 2; });
      decode_codes<Format>(pick_bytes(order, load_lower_half(even), load_lower_half(odd)), target);
    } else {
      __m512i a = _mm512_loadu_si512(even), b = _mm512_loadu_si512(odd);
      asm("" : "+v"(a), "+v"(b)); // or GCC loads them for each use
      const __m512i order = table<uint16_t>([](int i) { return i % 2 * 32 + i / 2; });
      target[0] = Bits(_mm512_permutex2var_epi16(a, order, b));
      target[1] = Bits(_mm512_permutex2var_epi16(a, order | _mm512_set1_epi16(kLanes), b));
    }
  }
};

} // namespace mlx_paged::cpu::ISA
