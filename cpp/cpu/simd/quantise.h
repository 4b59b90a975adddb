// Rows of floats to the bytes of a quantised cache. The rows hold whole vectors.

#pragma once

#include "cpu/simd/formats.h"

namespace mlx_paged::cpu::ISA {

// Of one element, in the thread pool's unit.
constexpr int kQuantiseWork = 8;

// As magnitude_bits gives it. The row's padding must be zeros.
inline uint32_t largest_magnitude(const float* row, int count) {
  Ints largest{};
  for (int i = 0; i < count; i += kLanes) {
    largest = max(Ints(abs(load(row + i))), largest);
  }
  return periodic_max(largest, 1)[0];
}

// With the format and the count of lanes fixed, compilers turn encode_byte into vector code.
template <CacheFormat Format>
[[gnu::noinline]] void encode_bytes(const float* row, int count, uint8_t* bytes) {
  for (int i = 0; i < count; i += kLanes) {
    uint32_t codes[kLanes];
    PRAGMA(GCC unroll 1) // or GCC unrolls the loop before it tries to vectorise it
    for (int lane = 0; lane < kLanes; ++lane) {
      codes[lane] = encode_byte(Format, row[i + lane]);
    }
    Bits bits;
    std::memcpy(&bits, codes, sizeof bits);
    store_low_bytes(bytes + i, bits);
  }
}

// bytes[i] = encode_byte(format, scaled(row[i])), for whole vectors. The row is left scaled.
template <class Scaled>
void quantise_row(int format, float* row, int count, Scaled scaled, uint8_t* bytes) {
  for (int i = 0; i < count; i += kLanes) {
    store(row + i, scaled(load(row + i)));
  }
  (format == kFp8     ? encode_bytes<kFp8>
   : format == kUint8 ? encode_bytes<kUint8>
                      : encode_bytes<kInt8>)(row, count, bytes);
}

// Writes a row of kInt4, and returns its scale. It overwrites `row`.
inline float quantise_to_int4(float* row, int count, uint8_t* bytes) {
  const uint32_t largest = largest_magnitude(row, count);
  const float unit = int4_unit(largest);
  Floats squares{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats numbers = load(row + i) / unit;
    store(row + i, numbers);
    squares += numbers * numbers;
  }
  const float sum = sum_neighbours(squares, kLanes)[0];
  const float steps = int4_steps_per_unit(std::sqrt(sum / count));
  for (int i = 0; i < count / 2; ++i) {
    bytes[i] = round_to_int4(row[2 * i] * steps) | round_to_int4(row[2 * i + 1] * steps) << 4;
  }
  Floats level_squares{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats levels = Int4::decode(bytes + i / 2);
    level_squares += levels * levels;
  }
  return int4_scale(largest, std::sqrt(sum / sum_neighbours(level_squares, kLanes)[0]));
}

} // namespace mlx_paged::cpu::ISA
