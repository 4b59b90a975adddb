// From stored bytes to numbers. Bytes travel in 32-bit words, two elements of which become one
// lane's share of a matrix in a few instructions.

#pragma once

#include "common.h"
#include "shared/params.h"
#include "simd/tile.h"

// N neighbouring dims of a cache.
template <typename Format, int N>
struct RawVector {
  typedef typename Format::Stored Stored;
  STATIC_CONST int kSize = sizeof(Stored);
  STATIC_CONST int kBytes = N / Format::kPacking * kSize;
  STATIC_CONST int kWords = (kBytes + 3) / 4;

  uint words[kWords];

  METAL_FUNC Element at(int i) const thread {
    const int byte = i / Format::kPacking * kSize;
    return Element{words[byte / 4], byte % 4, i % Format::kPacking};
  }

  // Fills the stored elements from `first` on, in order, with one aligned load of `bytes`.
  METAL_FUNC void load(int first, const device Stored* source, int bytes) thread {
    const int word = first * kSize / 4;
    if (kBytes >= 16 && bytes == 16) {
      const uint4 loaded = load_from_row(reinterpret_cast<const device uint4*>(source));
      words[word] = loaded.x;
      words[(word + 1) % kWords] = loaded.y;
      words[(word + 2) % kWords] = loaded.z;
      words[(word + 3) % kWords] = loaded.w;
    } else if (kBytes >= 8 && bytes == 8) {
      const uint2 loaded = *reinterpret_cast<const device uint2*>(source);
      words[word] = loaded.x;
      words[(word + 1) % kWords] = loaded.y;
    } else if (bytes == 4) {
      words[word] = *reinterpret_cast<const device uint*>(source);
    } else {
      const int shift = first * kSize % 4 * 8;
      const uint loaded =
          bytes == 2 ? uint(*reinterpret_cast<const device ushort*>(source)) : uint(*source);
      words[word] = shift == 0 ? loaded : words[word] | (loaded << shift);
    }
  }
};

#ifndef HAS_FP8_CONVERSION
// An e4m3 code's bits, moved into a half, stand for 1/256 of its value, subnormals included.
METAL_FUNC half2 decode_fp8(Element first, Element second) {
  const uint both = pair_of_bytes(first, second, 0u, 0u);
  const uint sizes = both & 0x007f007fu;
  const uint nans = (sizes + 0x00010001u) & 0x00800080u; // completes the exponent of code 0x7f
  const uint bits = ((sizes | nans) << 7) | ((both & 0x00800080u) << 8);
  return as_type<half2>(bits) * half2(half(256.0f), half(256.0f));
}
#endif

// A half whose upper byte is 0x64 has the value 1024 + its lower byte.
METAL_FUNC half2 decode_integers(Element first, Element second, bool is_signed) {
  const uint bits = pair_of_bytes(first, second, is_signed ? 0x80u : 0u, 0x64u);
  return as_type<half2>(bits) - half2(half(1152.0f), half(1152.0f));
}

// In a half from 512 to 1024, bit 1 is worth 1. So with a code put there, the half is 512 + code,
// and the result is the code less 7.5.
METAL_FUNC half2 levels_at_bit_1(uint codes) {
  return as_type<half2>(masked_or(codes, 0x001e001eu, 0x60006000u)) -
         half2(half(519.5f), half(519.5f));
}

// The same for a half from 32 to 64, in which bit 5 is worth 1.
METAL_FUNC half2 levels_at_bit_5(uint codes) {
  return as_type<half2>(masked_or(codes, 0x01e001e0u, 0x50005000u)) -
         half2(half(39.5f), half(39.5f));
}

METAL_FUNC Element nibble_at_bit_1(Element code) {
  return Element{code.nibble == 0 ? code.word << 1 : code.word >> 3, code.byte, 0};
}

// Any two codes, from bit 1 of each half.
METAL_FUNC uint nibbles_at_bit_1(Element first, Element second) {
  return spread_bytes(nibble_at_bit_1(first), nibble_at_bit_1(second));
}

// Codes at the same place in their 16 bits take least work: four such pairs share all but a mask
// and a subtraction.
METAL_FUNC half2 decode_nibbles(Element first, Element second) {
  if (first.byte % 2 != second.byte % 2 || first.nibble != second.nibble) {
    return levels_at_bit_1(nibbles_at_bit_1(first, second));
  }
  // The first way leaves nothing to do if the two are in one word.
  const uint both = first.byte < second.byte ? (first.word & 0xffffu) | (second.word & 0xffff0000u)
                                             : pair_of_halves(
                                                   Element{first.word, first.byte & 2, 0},
                                                   Element{second.word, second.byte & 2, 0});
  const uint codes = first.byte % 2 == 0 ? both << 1 : both >> 7;
  return first.nibble == 0 ? levels_at_bit_1(codes) : levels_at_bit_5(codes);
}

template <typename T>
struct IsHalf {
  STATIC_CONST bool kValue = false;
};
template <>
struct IsHalf<half> {
  STATIC_CONST bool kValue = true;
};

// Makes one lane's share of a matrix of T.
template <typename T>
struct Pair {
  static METAL_FUNC vec<T, 2> from_bits(Element first, Element second) {
    return as_type<vec<T, 2>>(pair_of_halves(first, second));
  }

  // What meets quantised caches in a product. They all fit a half, and convert to it fastest.
  typedef half Partner;
  static METAL_FUNC half2 as_partner(half2 pair) { return pair; }

  static METAL_FUNC vec<T, 2> from_codes(half2 pair) {
    return IsHalf<T>::kValue ? as_type<vec<T, 2>>(pair)
                             : rounded<T>(float2(float(pair.x), float(pair.y)));
  }

  static METAL_FUNC uint4 as_vector(const thread vec<T, 2>* pairs) {
    return uint4{
        as_type<uint>(pairs[0]), as_type<uint>(pairs[1]), as_type<uint>(pairs[2]),
        as_type<uint>(pairs[3])};
  }
};

template <>
struct Pair<float> {
  static METAL_FUNC float2 from_bits(Element first, Element second) {
    return float2(as_type<float>(first.word), as_type<float>(second.word));
  }

  typedef float Partner;
  static METAL_FUNC float2 as_partner(half2 pair) { return float2(float(pair.x), float(pair.y)); }

  static METAL_FUNC float2 from_codes(float2 pair) { return pair; }

  static METAL_FUNC uint4 as_vector(const thread float2* pairs) {
    return uint4{
        as_type<uint>(pairs[0].x), as_type<uint>(pairs[0].y), as_type<uint>(pairs[1].x),
        as_type<uint>(pairs[1].y)};
  }
};

// The bits that are all set in an infinity or a NaN, for each element of a word.
template <typename T>
struct NonFinite;
template <>
struct NonFinite<float> {
  STATIC_CONST uint kBits = 0x7f800000u;
};
template <>
struct NonFinite<half> {
  STATIC_CONST uint kBits = 0x7c007c00u;
};
template <>
struct NonFinite<bfloat> {
  STATIC_CONST uint kBits = 0x7f807f80u;
};

METAL_FUNC bool is_finite(float x) {
  return (as_type<uint>(x) & NonFinite<float>::kBits) != NonFinite<float>::kBits;
}

// Makes each infinity and NaN of `word` some finite number. Returns 0 only if it held none.
template <typename Format>
METAL_FUNC uint make_finite(thread uint& word) {
  constexpr uint kBits = Format::kNonFiniteBits;
  // Adding an element's lowest such bit carries into its sign only if all of them are set.
  const uint signs = ((word & kBits) + (kBits & ~(kBits << 1))) & (kBits << 1) & ~kBits;
  word ^= signs >> 1;
  return signs;
}

template <typename Format, int N>
METAL_FUNC uint make_finite(thread RawVector<Format, N>& vector) {
  uint found = 0;
  UNROLL
  for (int i = 0; i < RawVector<Format, N>::kWords; ++i) {
    found |= make_finite<Format>(vector.words[i]);
  }
  return found;
}

// One cache's format, under queries of type T. Products take `Operand`s, and know nothing of
// scales.
template <typename T, int FORMAT>
struct Format {
  typedef uchar Stored;
  typedef typename Pair<T>::Partner Operand;
  STATIC_CONST int kPacking = packing_of(FORMAT);
  STATIC_CONST bool kHasScales = true;
  STATIC_CONST uint kNonFiniteBits = FORMAT == kFp8 ? 0x7f7f7f7fu : 0u;

  static METAL_FUNC vec<Operand, 2> decode(Element first, Element second) {
    return Pair<T>::as_partner(
        FORMAT == kInt4  ? decode_nibbles(first, second)
        : FORMAT == kFp8 ? decode_fp8(first, second)
                         : decode_integers(first, second, FORMAT == kInt8));
  }

  // Every code is exact in each of the three types.
  static METAL_FUNC vec<T, 2> decode_as_query_type(Element first, Element second) {
#ifdef HAS_BFLOAT_CONVERSION
    if (FORMAT != kFp8 && sizeof(T) == 2 && !IsHalf<T>::kValue) {
      return FORMAT == kInt4 ? levels_at_bit_1_as<T>(nibbles_at_bit_1(first, second))
                             : decode_integers_as<T>(first, second, FORMAT == kInt8);
    }
#endif
    return Pair<T>::from_codes(decode(first, second));
  }

  static METAL_FUNC vec<Operand, 2> as_operand(vec<T, 2> query, float factor) {
    return vec<Operand, 2>(Operand(float(query.x) * factor), Operand(float(query.y) * factor));
  }
};

template <typename T>
struct Format<T, kPlain> {
  typedef typename Bits<sizeof(T)>::type Stored;
  typedef T Operand;
  STATIC_CONST int kPacking = 1;
  STATIC_CONST bool kHasScales = false;
  STATIC_CONST uint kNonFiniteBits = NonFinite<T>::kBits;

  static METAL_FUNC vec<T, 2> decode(Element first, Element second) {
    return Pair<T>::from_bits(first, second);
  }

  static METAL_FUNC vec<T, 2> decode_as_query_type(Element first, Element second) {
    return decode(first, second);
  }

  static METAL_FUNC vec<T, 2> as_operand(vec<T, 2> query, float) { return query; }
};
