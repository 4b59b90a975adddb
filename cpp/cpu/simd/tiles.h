// A tile of keys or values, as the products see it.

#pragma once

#include "cpu/simd/formats.h"

namespace mlx_paged::cpu::ISA {

// Room for a tile in any format.
struct alignas(Floats) TileBuffer {
  std::byte bytes[kTileKeys * kMaxHeadDim * sizeof(float)];
};

// How a key's dims follow each other. Narrow panels read all three, and everything else only rows.
enum class Order {
  rows,    // side by side, in whole vectors that are padded with zero bits
  chunks,  // kChunkBytes at a time, as in vLLM's K
  columns, // one at a time, with each vector's worth of keys side by side, as in vLLM's V
};

// Keys past `count` repeat the last, so that kernels need no special case for the end of a tile,
// and read no slot outside it.
template <class Format>
struct Tile {
  using Stored = typename Format::Stored;

  const Stored* origin;
  int64_t offsets[kTileKeys];
  // With the format's unit, and padded so that a vector can be loaded at any key.
  float scales[kIsScaled<Format> ? kTileKeys + kLanes : 1];
  int count;
  int vectors; // per key
  Order order = Order::rows;
  int64_t stride; // between a key's chunks or columns

  const Stored* row(int64_t key) const { return origin + offsets[key]; }
  float scale(int key) const { return kIsScaled<Format> ? scales[key] : 1; }

  // Before the scale.
  Floats at(int key, int vector) const { return Format::decode(row(key) + vector * kLanes); }

  void close(int num_keys) {
    count = num_keys;
    std::fill(offsets + count, offsets + kTileKeys, offsets[count - 1]);
  }

  // Multiplies a narrow panel's scores or weights by their keys' scales, which costs far less than
  // to scale the rows.
  template <int Width>
  void apply_scales(int num_keys, float* scores) const {
    if constexpr (kIsScaled<Format>) {
      for (int key = 0; key < num_keys; key += kLanes / Width) {
        float* vector = scores + key * Width;
        store(vector, load(vector) * repeat_lanes<Width>(load(scales + key), kEachLane));
      }
    }
  }

  [[gnu::noinline]] bool is_finite() const {
    Floats probe{};
    for (int key = 0; key < count; ++key) {
      for (int vector = 0; vector < vectors; ++vector) {
        probe += at(key, vector) * (scale(key) * 0.0f);
      }
    }
    return periodic_max(probe == 0 ? Floats{} : splat(1), 1)[0] == 0;
  }

  // A packed and scaled copy in float32, for when many rows will use it.
  [[gnu::noinline]] Tile<Float32> decoded(TileBuffer& buffer) const {
    float* const target = reinterpret_cast<float*>(buffer.bytes);
    const int dims = vectors * kLanes;
    Tile<Float32> copy;
    copy.origin = target;
    copy.vectors = vectors;
    for (int key = 0; key < count; ++key) {
      const Stored* source = row(key);
      const float factor = scale(key);
      for (int dim = 0; dim < dims; dim += kLanes) {
        store(target + key * dims + dim, Format::decode(source + dim) * factor);
      }
      copy.offsets[key] = key * dims;
    }
    copy.close(count);
    return copy;
  }
};

} // namespace mlx_paged::cpu::ISA
