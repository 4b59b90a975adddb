// SSE2, which every x86-64 processor has. It has no instructions for float16.

#ifdef __x86_64__

#include <emmintrin.h>

#include "cpu/isa/isa.h"

#define ISA baseline

namespace mlx_paged::cpu::ISA {

constexpr char kName[] = "baseline";
constexpr int kLanes = 4;
constexpr int kRegisters = 16;

// Four of them, in the lowest lanes.
inline __m128i load_halves(const uint16_t* source) {
  return _mm_loadl_epi64(reinterpret_cast<const __m128i*>(source));
}

inline __m128i to_upper_halves(__m128i halves) {
  return _mm_unpacklo_epi16(_mm_setzero_si128(), halves);
}

inline __m128 load_bfloat16(const uint16_t* source) {
  return _mm_castsi128_ps(to_upper_halves(load_halves(source)));
}

inline __m128i load_as_upper_bytes(const uint8_t* source) {
  int32_t bytes;
  std::memcpy(&bytes, source, sizeof bytes);
  return _mm_unpacklo_epi8(_mm_setzero_si128(), _mm_cvtsi32_si128(bytes));
}

inline __m128i load_int8_as_halves(const uint8_t* source) {
  return _mm_srai_epi16(load_as_upper_bytes(source), 8);
}

inline __m128i fill_with_int8_as_halves(const uint8_t* source) {
  return _mm_unpacklo_epi64(load_int8_as_halves(source), load_int8_as_halves(source + kLanes));
}

inline __m128i lower_lanes(__m128i halves) {
  return halves;
}

inline __m128i upper_lanes(__m128i halves) {
  return _mm_unpackhi_epi64(halves, halves);
}

inline __m128i load_int8(const uint8_t* source) {
  return _mm_srai_epi32(to_upper_halves(load_as_upper_bytes(source)), 24);
}

inline __m128i load_uint8(const uint8_t* source) {
  return _mm_srli_epi32(to_upper_halves(load_as_upper_bytes(source)), 24);
}

inline __m128i load_bytes_twice(const uint8_t* source) {
  return _mm_setr_epi32(source[0] << 8, source[0] << 8, source[1] << 8, source[1] << 8);
}

} // namespace mlx_paged::cpu::ISA

#include "cpu/simd/vector.h"

namespace mlx_paged::cpu::ISA {

constexpr uint32_t kBiasDifference = (127 - 15) << 23;

inline Floats from_float16(__m128i halves) {
  const Bits bits = Bits(to_upper_halves(halves));
  const Bits rebiased = ((bits & ~kSignBit) >> 3) + kBiasDifference;
  const Floats normal = Floats(rebiased);
  const Floats subnormal = 2 * normal - 0x1p-14f; // takes the implicit one away
  const Floats not_finite = Floats(rebiased + kBiasDifference);
  return copy_sign(
      normal < 0x1p-14f  ? subnormal
      : normal < 0x1p16f ? normal
                         : not_finite,
      Floats(bits));
}

inline void store_float16(uint16_t* target, Floats values) {
  const Floats size = abs(values);
  const Bits normal = round_off<13>(Bits(size) - kBiasDifference);
  const Bits subnormal = Bits(size + 0.5f); // floats near 0.5 are as far apart as subnormal halves
  const Bits not_finite = size == size ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits bits = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : not_finite;
  store_low_halves(target, bits | (Bits(values) & kSignBit) >> 16);
}

} // namespace mlx_paged::cpu::ISA

#include "cpu/simd/kernels.h"

const mlx_paged::cpu::Isa mlx_paged::cpu::kBaseline = ISA::kKernels;

#endif
