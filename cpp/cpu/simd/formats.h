// Formats: between stored elements and float32, one vector at a time.

#pragma once

#include "cpu/simd/vector.h"

namespace mlx_paged::cpu::ISA {

struct Float32 {
  using Stored = float;
  static Floats decode(const Stored* source) { return load(source); }
  static void encode(Stored* target, Floats values) { store(target, values); }
};

struct Float16 {
  using Stored = uint16_t;
  static Floats decode(const Stored* source) { return from_float16(load_halves(source)); }
  static void encode(Stored* target, Floats values) { store_float16(target, values); }
};

struct BFloat16 {
  using Stored = uint16_t;
  static Floats decode(const Stored* source) { return load_bfloat16(source); }
  static void encode(Stored* target, Floats values) {
    // Rounding could carry a NaN's payload into its sign.
    store_low_halves(target, values == values ? round_off<16>(Bits(values)) : Bits{} + 0x7fc0);
  }
};

// The quantised formats. A code stands for decode(code) * kUnit * its scale.

struct Int8 {
  using Stored = uint8_t;
  static constexpr float kUnit = 1;
  static Floats decode(const Stored* source) { return to_floats(Ints(load_int8(source))); }
};

struct Uint8 {
  using Stored = uint8_t;
  static constexpr float kUnit = 1;
  static Floats decode(const Stored* source) { return to_floats(Ints(load_uint8(source)) - 128); }
};

// With a zero put before its exponent, an e4m3 code is a float16 of 1/256 its value, subnormals
// included. NaN needs a one there, and is the only code where an increment carries that far.
struct Fp8 {
  using Stored = uint8_t;
  static constexpr float kUnit = 256;
  static Floats decode(const Stored* source) {
    return from_float16(to_halves(load_int8_as_halves(source)));
  }

  // Two vectors' halves fill one register, and so share the work on their bits.
  static void decode_two(const Stored* source, Floats* target) {
    const auto halves = to_halves(fill_with_int8_as_halves(source));
    target[0] = from_float16(lower_lanes(halves));
    target[1] = from_float16(upper_lanes(halves));
  }

 private:
  template <class Register>
  static Register to_halves(Register extended) {
    typedef uint16_t Halves __attribute__((vector_size(sizeof(Register))));
    const Halves two_signs = Halves(extended) << 7;
    return Register(two_signs ^ ((two_signs + 0x80) & 0x4000));
  }
};

struct Int4 {
  using Stored = uint8_t;
  static constexpr float kUnit = 1;
  static Floats decode(const Stored* source) { return decode(source, kEachLane); }

 private:
  // Two neighbouring lanes get the same byte, as their second. Under the exponent of 2^15 that
  // counts in ones, and under that of 2^11 in sixteenths. The same mask covers its other code.
  template <int... Lane>
  static Floats decode(const Stored* source, std::integer_sequence<int, Lane...>) {
    const Floats zero_code{(Lane % 2 ? 2048 + 15 / 16.0f : 32768.0f + 240)...};
    return Floats(Bits(load_bytes_twice(source)) | Bits(zero_code)) - (zero_code + 7.5f);
  }
};

template <class Format>
constexpr int kPacking = std::is_same_v<Format, Int4> ? packing_of(kInt4) : 1;

// The stored elements of one vector.
template <class Format>
constexpr int kVectorElements = kLanes / kPacking<Format>;

template <class Format>
constexpr bool kIsScaled = sizeof(typename Format::Stored) == 1;

template <class Format>
constexpr bool kIsInteger = kIsScaled<Format> && !std::is_same_v<Format, Fp8>;

template <class Format>
constexpr int kVectorBytes = kVectorElements<Format> * sizeof(typename Format::Stored);

template <class Visit>
void with_format(FloatType type, Visit visit) {
  switch (type) {
    case FloatType::float32:
      return visit(Float32{});
    case FloatType::float16:
      return visit(Float16{});
    case FloatType::bfloat16:
      return visit(BFloat16{});
  }
}

// `format` is the CacheFormat of one cache, and Plain the format of q.
template <class Plain, class Visit>
void with_cache_format(int format, Visit visit) {
  switch (format) {
    case kInt8:
      return visit(Int8{});
    case kUint8:
      return visit(Uint8{});
    case kFp8:
      return visit(Fp8{});
    case kInt4:
      return visit(Int4{});
    default:
      return visit(Plain{});
  }
}

// Calls visit(the format of the keys, that of the values).
template <class Plain, class Visit>
void with_cache_formats(int format, Visit visit) {
  if (format == kK8V4) {
    return visit(Int8{}, Int4{});
  }
  with_cache_format<Plain>(format, [&](auto both) { visit(both, both); });
}

// Room for one head in float32, in whole vectors.
using Row = float[kMaxHeadSize];
static_assert(kMaxHeadSize % kLanes == 0);

// Reads source[i * stride] for i < count, times `factor`. The last vector is filled up, with zeros
// if the format is a float. Int4 comes only in whole vectors, and without a stride.
template <class Format>
void decode_row(
    const typename Format::Stored* source, int64_t stride, int count, float factor, float* row) {
  if constexpr (kIsScaled<Format>) {
    factor *= Format::kUnit;
  }
  int i = 0;
  for (; stride == 1 && i + kLanes <= count; i += kLanes) {
    store(row + i, Format::decode(source + i / kPacking<Format>) * factor);
  }
  for (; i < count; i += kLanes) {
    typename Format::Stored gathered[kLanes] = {};
    copy_elements(source + i * stride, stride, gathered, 1, std::min(kLanes, count - i));
    store(row + i, Format::decode(gathered) * factor);
  }
}

// Writes target[i] for i < count, times `factor`. The row holds whole vectors.
template <class Format>
void encode_row(const float* row, int count, float factor, typename Format::Stored* target) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Format::encode(target + i, load(row + i) * factor);
  }
  if (i < count) {
    typename Format::Stored last[kLanes];
    Format::encode(last, load(row + i) * factor);
    std::copy_n(last, count - i, target + i);
  }
}

// The same two, for the row that starts at array[first].

inline void decode_row(
    FloatType type,
    const void* array,
    int64_t first,
    int64_t stride,
    int count,
    float factor,
    float* row) {
  with_format(type, [=]<class Format>(Format) {
    const auto* source = static_cast<const typename Format::Stored*>(array) + first;
    decode_row<Format>(source, stride, count, factor, row);
  });
}

inline void encode_row(
    FloatType type, void* array, int64_t first, int count, float factor, const float* row) {
  with_format(type, [=]<class Format>(Format) {
    encode_row<Format>(row, count, factor, static_cast<typename Format::Stored*>(array) + first);
  });
}

// Rounds the vectors that hold the row's first `count` numbers to the format.
template <class Format>
void round_row(float* row, int count) {
  for (int i = 0; i < count; i += kLanes) {
    typename Format::Stored rounded[kLanes];
    Format::encode(rounded, load(row + i));
    store(row + i, Format::decode(rounded));
  }
}

} // namespace mlx_paged::cpu::ISA
