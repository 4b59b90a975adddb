// The two products of a wide panel, on tiles of operands: decoded, but without their scales.

#pragma once

#include "cpu/simd/lookahead.h"
#include "cpu/simd/panel.h"
#include "cpu/simd/products.h"
#include "cpu/simd/tiles.h"

namespace mlx_paged::cpu::ISA {

template <class Vector, int Count>
INLINE inline void store_operands(float* target, const Vector (&operands)[Count]) {
  UNROLL
  for (int i = 0; i < Count; ++i) {
    store(target + i * kLanes, Floats(operands[i]));
  }
}

struct PackedKeys {
  const void* rows[kTileKeys]; // in the buffer, or in the tile if that holds operands already
  TileBuffer buffer;
};

template <class Operands, class Format>
[[gnu::noinline]] void pack_keys(const Tile<Format>& keys, PackedKeys& packed) {
  const int count = ceil_div(keys.count, kMostKeysAtOnce) * kMostKeysAtOnce;
  const int operands = keys.vectors / Operands::kPerLane;
  for (int key = 0; key < count; ++key) {
    const auto* row = keys.row(key);
    if constexpr (std::is_same_v<Format, typename Operands::OwnFormat>) {
      packed.rows[key] = row;
    } else {
      packed.rows[key] = packed.buffer.rows[key];
      for_each_block<2>(0, operands, [&](auto size, int64_t first) INLINE {
        typename Operands::Vector decoded[size()];
        Operands::template decode<Format, size()>(
            row + first * Operands::kPerLane * kVectorElements<Format>, decoded);
        store_operands(packed.buffer.rows[key] + first * kLanes, decoded);
      });
    }
  }
}

// A row of `packed` is Operands::kPerLane keys.
template <class Operands, class Format>
[[gnu::noinline]] void pack_values(const Tile<Format>& values, TileBuffer& packed) {
  constexpr int kKeys = Operands::kPerLane;
  static constexpr typename Format::Stored kFinite[kMaxHeadSize] = {}; // completes a last pair
  const int count = values.count, vectors = values.vectors;
  for (int key = 0; key < count; key += kKeys) {
    const typename Format::Stored* rows[kKeys];
    UNROLL
    for (int i = 0; i < kKeys; ++i) {
      rows[i] = key + i < count ? values.row(key + i) : kFinite;
    }
    for_each_block<2, kKeys>(0, vectors, [&](auto size, int64_t first) INLINE {
      typename Operands::Vector decoded[size()];
      Operands::template decode_across<Format, size()>(rows, decoded);
      store_operands(packed.rows[key / kKeys] + first * kLanes, decoded);
      for (auto& row : rows) {
        row += size * kVectorElements<Format>;
      }
    });
  }
}

// A latent tile's packed values, from keys that pack_keys has decoded. Pairs must be packed again,
// into `spare`: a pair of K is two dims of one key, but a pair of V is one dim of two keys.
template <class Operands>
const TileBuffer& values_among_keys(
    const TileBuffer& keys, int count, int vectors, TileBuffer& spare) {
  if constexpr (Operands::kPerLane == 1) {
    return keys;
  } else {
    using Stored = typename Operands::OwnFormat::Stored;
    Tile<typename Operands::OwnFormat> values;
    values.origin = reinterpret_cast<const Stored*>(&keys);
    values.count = count;
    values.vectors = vectors;
    for (int key = 0; key < count; ++key) {
      values.offsets[key] = key * sizeof(Row) / sizeof(Stored);
    }
    pack_values<Operands>(values, spare);
    return spare;
  }
}

// sums[k % Chains][m][n] += left(k, m) * the nth vector at right(k), for the operands k of `count`
// numbers. Several chains hide the multiply-add's latency where the sums would be too few.
template <class Operands, int Chains, int M, int N, class Left, class Right>
INLINE inline void multiply(
    int count, Left left, Right right, Lookahead& ahead, Floats (&sums)[Chains][M][N]) {
  using Vector = typename Operands::Vector;
  constexpr int kStepsPerPrefetch = 16 / Operands::kPerLane;
  const int64_t depth = ceil_div(count, Operands::kPerLane);
  for (int64_t k = 0; k < depth;) {
    const int64_t end = std::min(k + kStepsPerPrefetch, depth);
    ahead.advance(M * N * Operands::kPerLane * (end - k));
    do {
      UNROLL
      for (int chain = 0; chain < Chains; ++chain) {
        Floats rights[N];
        Singles::decode<Float32, N>(right(k + chain), rights);
        add_products(
            [&](int m) INLINE { return Operands::broadcast(left(k + chain, m)); },
            [&](int n) INLINE { return Vector(rights[n]); }, sums[chain]);
      }
    } while ((k += Chains) < end);
  }
}

INLINE inline float operand_at(const void* row, int64_t index) {
  float operand;
  std::memcpy(&operand, static_cast<const char*>(row) + index * sizeof operand, sizeof operand);
  return operand;
}

// Rows lie along the lanes. `queries` is [dim / Operands::kPerLane][width], padded with zeros.
template <class Operands>
[[gnu::noinline]] void score_wide(
    const float* queries,
    int width,
    int dims,
    const PackedKeys& keys,
    int count,
    Lookahead& ahead,
    float* scores) {
  for_each_block<kBlockVectors>(0, width / kLanes, [&](auto size, int column) INLINE {
    constexpr int kColumns = size;
    constexpr int kKeys = std::clamp(kNarrowSums / kColumns, kBlockRows, kMostKeysAtOnce);
    constexpr int kChains = kColumns == 1 ? Operands::kPerLane : 1;
    for (int first = 0; first < count; first += kKeys) {
      const void* rows[kKeys];
      std::copy_n(keys.rows + first, kKeys, rows);
      Floats sums[kChains][kKeys][kColumns] = {};
      multiply<Operands>(
          dims, [&](int64_t k, int key) { return operand_at(rows[key], k); },
          [&](int64_t k) { return queries + k * width + column * kLanes; }, ahead, sums);
      UNROLL
      for (int key = 0; key < kKeys; ++key) {
        if constexpr (kChains == 2) {
          sums[0][key][0] += sums[1][key][0];
        }
        store_operands(scores + (first + key) * width + column * kLanes, sums[0][key]);
      }
    }
  });
}

// outputs[row] = outputs[row] * rescale[row] + the sum of weights[key][row] * values[key].
// Overwrites the weights. A key that completes a last pair weighs zero, so it must be finite.
template <class Operands>
[[gnu::noinline]] void add_values_wide(
    float* weights,
    Panel panel,
    const float* rescale,
    const TileBuffer& values,
    int vectors,
    int count,
    Lookahead& ahead,
    float* outputs) {
  const int stride = vectors * kLanes;
  std::fill_n(weights + count * panel.width, count % Operands::kPerLane * panel.width, 0.0f);
  Operands::template pack_weights<kWide>(panel.width, count, weights);
  for_each_block<kBlockVectors, Operands::kPerLane>(0, vectors, [&](auto size, int first) INLINE {
    for (int row = 0; row < panel.num_rows(); row += kBlockRows) {
      Floats sums[1][kBlockRows][size()] = {};
      multiply<Operands>(
          count, [&](int64_t k, int m) { return weights[k * panel.width + row + m]; },
          [&](int64_t k) { return values.rows[k] + first * kLanes; }, ahead, sums);
      update_outputs(sums[0], rescale + row, outputs + row * stride + first * kLanes, stride);
    }
  });
}

} // namespace mlx_paged::cpu::ISA
