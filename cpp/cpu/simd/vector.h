// Vectors of kLanes numbers, as the compiler's own types.

#pragma once

// For code whose variables must stay in registers.
#define INLINE __attribute__((always_inline))
#define UNROLL PRAGMA(GCC unroll 16)

namespace mlx_paged::cpu::ISA {

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr uint32_t kSignBit = 1u << 31;

constexpr int vectors_for(int count) {
  return (count + kLanes - 1) / kLanes;
}

inline Floats load(const float* source) {
  Floats values;
  std::memcpy(&values, source, sizeof values);
  return values;
}

inline void store(float* target, Floats values) {
  std::memcpy(target, &values, sizeof values);
}

using LowHalves = uint16_t __attribute__((vector_size(2 * kLanes)));

inline void store_low_halves(uint16_t* target, Bits bits) {
  const LowHalves halves = __builtin_convertvector(bits, LowHalves);
  std::memcpy(target, &halves, sizeof halves);
}

// In two steps, since GCC would convert from 32 bits to 8 one lane at a time.
inline void store_low_bytes(uint8_t* target, Bits bits) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(__builtin_convertvector(bits, LowHalves), Bytes);
  std::memcpy(target, &bytes, sizeof bytes);
}

// Drops the lowest bits, rounding to nearest and ties to even.
template <int Count>
Bits round_off(Bits bits) {
  return (bits + ((1u << (Count - 1)) - 1) + (bits >> Count & 1)) >> Count;
}

inline Floats splat(float value) {
  return value - Floats{};
}

inline Floats to_floats(Ints values) {
  return __builtin_convertvector(values, Floats);
}

inline Floats abs(Floats values) {
  return Floats(Bits(values) & ~kSignBit);
}

inline Floats copy_sign(Floats size, Floats sign) {
  return Floats(Bits(abs(size)) | (Bits(sign) & kSignBit));
}

// Either operand, where one is NaN.
template <class Vector>
Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}

template <int Distance, class Vector, int... Lane>
Vector swap_lanes(Vector values, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(values, values, (Lane ^ Distance)...);
}

// The lowest lanes, each Times in a row.
template <int Times, int... Lane>
Floats repeat_lanes(Floats values, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(values, values, (Lane / Times)...);
}

template <int First, int... Lane>
Floats every_other_lane(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, b, (First + 2 * Lane)...);
}

// rows[row][0][lane] = source[lane * Rows + row], where Rows is a power of two.
template <int Rows>
INLINE inline void load_deinterleaved(const float* source, Floats (&rows)[Rows][1]) {
  UNROLL
  for (int row = 0; row < Rows; ++row) {
    rows[row][0] = load(source + row * kLanes);
  }
  UNROLL
  for (int round = 1; round < Rows; round *= 2) {
    Floats before[Rows];
    std::memcpy(before, rows, sizeof before);
    UNROLL
    for (int i = 0; i < Rows / 2; ++i) {
      rows[i][0] = every_other_lane<0>(before[2 * i], before[2 * i + 1], kEachLane);
      rows[i + Rows / 2][0] = every_other_lane<1>(before[2 * i], before[2 * i + 1], kEachLane);
    }
  }
}

template <int First, int... Lane>
Floats zip_lanes(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
}

// The other way: afterwards the vectors, read as one array, hold [lane][row].
template <int Rows>
INLINE inline void interleave(Floats (&rows)[Rows]) {
  UNROLL
  for (int round = 1; round < Rows; round *= 2) {
    Floats before[Rows];
    UNROLL
    for (int i = 0; i < Rows; ++i) {
      before[i] = rows[i];
    }
    UNROLL
    for (int i = 0; i < Rows / 2; ++i) {
      rows[2 * i] = zip_lanes<0>(before[i], before[i + Rows / 2], kEachLane);
      rows[2 * i + 1] = zip_lanes<kLanes / 2>(before[i], before[i + Rows / 2], kEachLane);
    }
  }
}

template <class Half, int... Lane>
auto concatenate(Half low, Half high, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(low, high, Lane...);
}

// Count chunks that are `stride` elements apart, side by side in one register.
template <int Count, class T>
INLINE inline auto join_chunks(const T* first, int64_t stride) {
  if constexpr (Count == 1) {
    uint64_t __attribute__((vector_size(kChunkBytes))) chunk;
    std::memcpy(&chunk, first, sizeof chunk);
    return chunk;
  } else {
    return concatenate(
        join_chunks<Count / 2>(first, stride),
        join_chunks<Count / 2>(first + Count / 2 * stride, stride),
        std::make_integer_sequence<int, Count * kChunkBytes / sizeof(uint64_t)>());
  }
}

// Gives each lane the maximum of the lanes that are a multiple of `period`, a power of two, away.
template <int Distance = kLanes / 2, class Vector>
Vector periodic_max(Vector values, int period) {
  if constexpr (Distance > 0) {
    if (Distance >= period) {
      return periodic_max<Distance / 2>(
          max(values, swap_lanes<Distance>(values, kEachLane)), period);
    }
  }
  return values;
}

// Gives each lane the sum of its aligned group of `count` lanes, a power of two.
template <int Distance = 1>
Floats sum_neighbours(Floats values, int count) {
  if constexpr (Distance < kLanes) {
    if (Distance < count) {
      return sum_neighbours<2 * Distance>(values + swap_lanes<Distance>(values, kEachLane), count);
    }
  }
  return values;
}

// Adds neighbouring groups of Group lanes. In each stretch of Span lanes, a's sums precede b's.
template <int Group, int Span, int... Lane>
Floats add_pairs(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
  constexpr auto even = [](int lane) {
    const int place = lane % (Span / 2);
    return lane % Span / (Span / 2) * kLanes + lane / Span * Span + place + place / Group * Group;
  };
  return __builtin_shufflevector(a, b, even(Lane)...) +
         __builtin_shufflevector(a, b, (even(Lane) + Group)...);
}

// Stores the sum of each vector's lanes. Every round halves the number of vectors, so that a sum
// costs about one addition. The first two stay within 128 bits, where shuffles are cheapest.
template <int Count, int Summed = 1, int Vectors>
INLINE inline void store_sums(float* sums, const Floats (&vectors)[Vectors]) {
  static_assert(Count >= 4 && std::has_single_bit<unsigned>(Count));
  if constexpr (Summed == kLanes) {
    std::memcpy(sums, vectors, Count * sizeof(float));
  } else {
    constexpr int kGroup = Summed < 4 ? 1 : 4;
    constexpr int kSpan = Summed < 4 ? 4 : kLanes;
    Floats halved[(Vectors + 1) / 2];
    UNROLL
    for (int i = 0; i < Vectors; i += 2) {
      halved[i / 2] = add_pairs<kGroup, kSpan>(vectors[i], vectors[(i + 1) % Vectors], kEachLane);
    }
    store_sums<Count, 2 * Summed>(sums, halved);
  }
}

} // namespace mlx_paged::cpu::ISA
