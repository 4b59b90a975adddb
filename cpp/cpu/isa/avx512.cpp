#ifdef __x86_64__

#include <immintrin.h>

#include "cpu/isa/isa.h"

#define ISA avx512
#define PAIRS_HEADER "cpu/isa/avx512_pairs.h"
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")

namespace mlx_paged::cpu::ISA {

constexpr char kName[] = "avx512";
constexpr int kLanes = 16;
constexpr int kRegisters = 32;

inline __m256i load_halves(const uint16_t* source) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
}

inline __m512 load_bfloat16(const uint16_t* source) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_halves(source)), 16));
}

inline __m512 from_float16(__m256i halves) {
  return _mm512_cvtph_ps(halves);
}

inline __m128i load_bytes(const uint8_t* source) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
}

inline __m256i load_int8_as_halves(const uint8_t* source) {
  return _mm256_cvtepi8_epi16(load_bytes(source));
}

inline __m512i fill_with_int8_as_halves(const uint8_t* source) {
  return _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)));
}

inline __m256i lower_lanes(__m512i halves) {
  return _mm512_castsi512_si256(halves);
}

inline __m256i upper_lanes(__m512i halves) {
  return _mm512_extracti64x4_epi64(halves, 1);
}

inline __m512i load_int8(const uint8_t* source) {
  return _mm512_cvtepi8_epi32(load_bytes(source));
}

inline __m512i load_uint8(const uint8_t* source) {
  return _mm512_cvtepu8_epi32(load_bytes(source));
}

inline __m512i load_bytes_twice(const uint8_t* source) {
  int64_t bytes;
  std::memcpy(&bytes, source, sizeof bytes);
  const __m512i which = _mm512_setr_epi32(
      0x000, 0x000, 0x100, 0x100, 0x200, 0x200, 0x300, 0x300, 0x400, 0x400, 0x500, 0x500, 0x600,
      0x600, 0x700, 0x700);
  return _mm512_shuffle_epi8(_mm512_set1_epi64(bytes), which | _mm512_set1_epi32(0xffff00ff));
}

inline void store_float16(uint16_t* target, __m512 values) {
  _mm256_storeu_si256(
      reinterpret_cast<__m256i*>(target), _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

} // namespace mlx_paged::cpu::ISA

#include "cpu/simd/kernels.h"

END_TARGET

const mlx_paged::cpu::Isa mlx_paged::cpu::kAvx512 = ISA::kKernels;

#endif
