// A tile of keys or values, as the products see it.

#pragma once

#include "cpu/simd/formats.h"
#include "cpu/simd/panel.h"

namespace mlx_paged::cpu::ISA {

// Room for a tile in any format.
struct alignas(Floats) TileBuffer {
  Row rows[kTileKeys];
};

// How a key's dims follow each other. Narrow panels read all three, and everything else only rows.
enum class Order {
  rows,    // side by side, in whole vectors that are padded with zero bits
  chunks,  // kChunkBytes at a time, as in vLLM's K
  columns, // one at a time, with each vector's worth of keys side by side, as in vLLM's V
};

// Only pools have four bits, and they lie in rows.
template <class Format>
constexpr bool kHasAnyOrder = kPacking<Format> == 1;

// Keys past `count` repeat the last, so that kernels need no special case for the end of a tile,
// and read no slot outside it.
template <class Format>
struct Tile {
  using Stored = typename Format::Stored;

  const Stored* origin;
  int64_t offsets[kTileKeys];
  // Without the format's unit, which could overflow them. Padded so that a vector can be loaded at
  // any key.
  float scales[kIsScaled<Format> ? kTileKeys + kLanes : 1];
  int count;
  int vectors; // per key
  Order order = Order::rows;
  int64_t stride; // between a key's chunks or columns

  const Stored* row(int64_t key) const { return origin + offsets[key]; }
  float scale(int key) const { return kIsScaled<Format> ? scales[key] : 1; }

  // Before the scale.
  Floats at(int key, int vector) const {
    return Format::decode(row(key) + vector * kVectorElements<Format>);
  }

  void close(int num_keys) {
    count = num_keys;
    std::fill(offsets + count, offsets + kTileKeys, offsets[count - 1]);
  }

  // Multiplies a panel's scores or weights by `factor` and by their keys' scales, which costs less
  // than to scale the rows.
  template <int Width>
  void apply_scales(Panel panel, int num_keys, float factor, float* scores) const {
    if (!kIsScaled<Format> && factor == 1) {
      return;
    }
    if constexpr (kIsScaled<Format>) {
      factor *= Format::kUnit;
    }
    if constexpr (Width == kWide) {
      for (int key = 0; key < num_keys; ++key) {
        const float own = scale(key);
        for (int column = 0; column < panel.columns(); ++column, scores += kLanes) {
          store(scores, load(scores) * factor * own);
        }
      }
    } else {
      for (int key = 0; key < num_keys; key += kLanes / Width, scores += kLanes) {
        const Floats own =
            kIsScaled<Format> ? repeat_lanes<Width>(load(scales + key), kEachLane) : splat(1);
        store(scores, load(scores) * factor * own);
      }
    }
  }

  [[gnu::noinline]] bool is_finite() const {
    Ints largest{}; // as integers, NaN is larger than any number
    for (int key = 0; key < count; ++key) {
      largest = max(largest, Ints(abs(splat(scale(key)))));
      // An integer code is always finite.
      for (int vector = 0; !kIsInteger<Format> && vector < vectors; ++vector) {
        largest = max(largest, Ints(abs(at(key, vector))));
      }
    }
    return periodic_max(largest, 1)[0] < std::bit_cast<int32_t>(kInfinity);
  }
};

} // namespace mlx_paged::cpu::ISA
