#ifdef __aarch64__

#include <arm_neon.h>

#include "cpu/isa/isa.h"

#define ISA neon

namespace mlx_paged::cpu::ISA {

constexpr char kName[] = "neon";
constexpr int kLanes = 4;
constexpr int kRegisters = 32;

inline float32x4_t load_bfloat16(const uint16_t* source) {
  return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(source), 16));
}

inline uint16x4_t load_halves(const uint16_t* source) {
  return vld1_u16(source);
}

inline float32x4_t from_float16(uint16x4_t halves) {
  return vcvt_f32_f16(vreinterpret_f16_u16(halves));
}

// Four bytes, in the lowest lanes.
inline uint8x8_t load_bytes(const uint8_t* source) {
  uint32_t bytes;
  std::memcpy(&bytes, source, sizeof bytes);
  return vcreate_u8(bytes);
}

inline uint16x4_t load_int8_as_halves(const uint8_t* source) {
  return vreinterpret_u16_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_bytes(source)))));
}

inline uint16x8_t fill_with_int8_as_halves(const uint8_t* source) {
  return vreinterpretq_u16_s16(vmovl_s8(vreinterpret_s8_u8(vld1_u8(source))));
}

inline uint16x4_t lower_lanes(uint16x8_t halves) {
  return vget_low_u16(halves);
}

inline uint16x4_t upper_lanes(uint16x8_t halves) {
  return vget_high_u16(halves);
}

inline int32x4_t load_int8(const uint8_t* source) {
  return vmovl_s16(vreinterpret_s16_u16(load_int8_as_halves(source)));
}

// One look-up, where clang would make four instructions of widening twice. Index 255 gives zero.
inline uint32x4_t load_uint8(const uint8_t* source) {
  uint32_t bytes;
  std::memcpy(&bytes, source, sizeof bytes);
  const uint32x4_t indices{0xffffff00, 0xffffff01, 0xffffff02, 0xffffff03};
  return vreinterpretq_u32_u8(
      vqtbl1q_u8(vreinterpretq_u8_u32(vdupq_n_u32(bytes)), vreinterpretq_u8_u32(indices)));
}

inline uint32x4_t load_bytes_twice(const uint8_t* source) {
  uint16_t bytes;
  std::memcpy(&bytes, source, sizeof bytes);
  const uint32x4_t indices{0xffff00ff, 0xffff00ff, 0xffff01ff, 0xffff01ff};
  return vreinterpretq_u32_u8(
      vqtbl1q_u8(vreinterpretq_u8_u16(vdupq_n_u16(bytes)), vreinterpretq_u8_u32(indices)));
}

inline void store_float16(uint16_t* target, float32x4_t values) {
  vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(values)));
}

} // namespace mlx_paged::cpu::ISA

#include "cpu/simd/kernels.h"

const mlx_paged::cpu::Isa mlx_paged::cpu::kNeon = ISA::kKernels;

#endif
