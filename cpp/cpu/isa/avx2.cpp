#ifdef __x86_64__

#include <immintrin.h>

#include "cpu/isa/isa.h"

#define ISA avx2
BEGIN_TARGET("avx2,fma,f16c")

namespace mlx_paged::cpu::ISA {

constexpr char kName[] = "avx2";
constexpr int kLanes = 8;
constexpr int kRegisters = 16;

inline __m128i load_halves(const uint16_t* source) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
}

// The broadcast is part of the load, which leaves one shuffle where widening would need a shift
// too.
inline __m256 load_bfloat16(const uint16_t* source) {
  const __m256i to_upper_halves = _mm256_setr_epi16(
      -1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1, 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1,
      0x0f0e);
  const __m256i twice = _mm256_broadcastsi128_si256(load_halves(source));
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(twice, to_upper_halves));
}

inline __m256 from_float16(__m128i halves) {
  return _mm256_cvtph_ps(halves);
}

inline __m128i load_bytes(const uint8_t* source) {
  return _mm_loadl_epi64(reinterpret_cast<const __m128i*>(source));
}

inline __m128i load_int8_as_halves(const uint8_t* source) {
  return _mm_cvtepi8_epi16(load_bytes(source));
}

inline __m256i fill_with_int8_as_halves(const uint8_t* source) {
  return _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
}

inline __m128i lower_lanes(__m256i halves) {
  return _mm256_castsi256_si128(halves);
}

inline __m128i upper_lanes(__m256i halves) {
  return _mm256_extracti128_si256(halves, 1);
}

inline __m256i load_int8(const uint8_t* source) {
  return _mm256_cvtepi8_epi32(load_bytes(source));
}

inline __m256i load_uint8(const uint8_t* source) {
  return _mm256_cvtepu8_epi32(load_bytes(source));
}

inline __m256i load_bytes_twice(const uint8_t* source) {
  int32_t bytes;
  std::memcpy(&bytes, source, sizeof bytes);
  const __m256i which = _mm256_setr_epi32(0x000, 0x000, 0x100, 0x100, 0x200, 0x200, 0x300, 0x300);
  return _mm256_shuffle_epi8(_mm256_set1_epi32(bytes), which | _mm256_set1_epi32(0xffff00ff));
}

inline void store_float16(uint16_t* target, __m256 values) {
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(target), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

} // namespace mlx_paged::cpu::ISA

#include "cpu/simd/kernels.h"

END_TARGET

const mlx_paged::cpu::Isa mlx_paged::cpu::kAvx2 = ISA::kKernels;

#endif
