// The two products of a narrow panel, which decode in registers, straight from the cache.

#pragma once

#include "cpu/simd/lookahead.h"
#include "cpu/simd/panel.h"
#include "cpu/simd/products.h"
#include "cpu/simd/tiles.h"

namespace mlx_paged::cpu::ISA {

// A tile is lines of operands. A line is a key, but in columns it is a dim.
template <Order InOrder, class Format>
INLINE inline auto* start_of_line(const Tile<Format>& tile, int64_t line) {
  return InOrder == Order::columns ? tile.origin + line * tile.stride : tile.row(line);
}

template <Order InOrder, class Operands, class Format, class Stored, int Count>
INLINE inline void decode_line(
    const Tile<Format>& tile,
    const Stored* start,
    uint64_t first,
    typename Operands::Vector (&target)[Count]) {
  constexpr int kChunk = kChunkElements<Stored>;
  constexpr int kElements = Operands::kPerLane * kVectorElements<Format>; // of one operand
  constexpr int kAtOnce =
      InOrder == Order::columns ? 1 : std::min(Count, Operands::template kDecodedAtOnce<Format>);
  UNROLL
  for (int i = 0; i < Count; i += kAtOnce) {
    const auto decode = [&](const void* source) INLINE {
      Operands::template decode<Format, kAtOnce>(static_cast<const Stored*>(source), target + i);
    };
    const uint64_t operand = first + i;
    if constexpr (InOrder == Order::rows) {
      decode(start + operand * kElements);
    } else if constexpr (InOrder == Order::columns) {
      decode(start + tile.offsets[operand * kElements]);
    } else if constexpr (kAtOnce * kElements <= kChunk) {
      constexpr int kPerChunk = kChunk / kElements;
      decode(start + int64_t(operand / kPerChunk) * tile.stride + operand % kPerChunk * kElements);
    } else {
      const Stored* chunk = start + int64_t(operand) * (kElements / kChunk) * tile.stride;
      const auto joined = join_chunks<kAtOnce * kElements / kChunk>(chunk, tile.stride);
      decode(&joined);
    }
  }
}

// results[line][row] = the dot product of a tile's line with a row of factors[operand][row].
template <int Width, Order InOrder, class Operands, class Format>
[[gnu::noinline]] void dot_lines(
    const float* factors,
    const Tile<Format>& tile,
    int num_lines,
    int vectors,
    Lookahead& shared_ahead,
    float* __restrict results) {
  using Vector = typename Operands::Vector;
  constexpr int kLines = std::min(4, kNarrowSums / Width);
  Lookahead ahead = shared_ahead; // a copy stays in registers
  for (int64_t first = 0; first < num_lines; first += kLines) {
    const typename Format::Stored* starts[kLines];
    UNROLL
    for (int line = 0; line < kLines; ++line) {
      starts[line] = opaque(start_of_line<InOrder>(tile, first + line));
    }
    Floats sums[Width][kLines] = {};
    for_each_block<2>(0, vectors / Operands::kPerLane, [&](auto size, int64_t operand) INLINE {
      constexpr int kOperands = size;
      constexpr int kVectors = kLines * kOperands * Operands::kPerLane;
      ahead.step<kVectors * kVectorBytes<Format>>(kVectors * Width);
      Vector decoded[kLines][kOperands];
      UNROLL
      for (int line = 0; line < kLines; ++line) {
        decode_line<InOrder, Operands>(tile, starts[line], operand, decoded[line]);
      }
      UNROLL
      for (int i = 0; i < kOperands; ++i) {
        const float* rows = factors + (operand + i) * Width * kLanes;
        add_products(
            [&](int row) INLINE { return Vector(load(rows + row * kLanes)); },
            [&](int line) INLINE { return decoded[line][i]; }, sums);
      }
    });
    Floats by_line[kLines * Width];
    UNROLL
    for (int i = 0; i < kLines * Width; ++i) {
      by_line[i] = sums[i % Width][i / Width];
    }
    store_sums<kLines * Width>(results + first * Width, by_line);
  }
  shared_ahead = ahead;
}

// Dims lie along the lanes, so that keys are used as they are stored. `queries` is [operand][row].
template <int Width, class Operands, class Format>
void score_narrow(
    const float* queries, const Tile<Format>& keys, int count, Lookahead& ahead, float* scores) {
  if constexpr (kHasAnyOrder<Format>) {
    if (keys.order == Order::chunks) {
      return dot_lines<Width, Order::chunks, Operands>(
          queries, keys, count, keys.vectors, ahead, scores);
    }
  }
  dot_lines<Width, Order::rows, Operands>(queries, keys, count, keys.vectors, ahead, scores);
}

// The counts of keys and of vectors must both be multiples of Operands::kPerLane.
template <int Width, class Operands, class Format>
[[gnu::noinline]] void add_value_rows(
    float* weights,
    const float* rescale,
    const Tile<Format>& values,
    int count,
    Lookahead& shared_ahead,
    float* outputs) {
  constexpr int kKeys = Operands::kPerLane;
  constexpr int kMostVectors = std::min(8, kNarrowSums / Width);
  const int vectors = values.vectors;
  Operands::template pack_weights<Width>(Width, count, weights);
  Lookahead ahead = shared_ahead;
  for_each_block<kMostVectors, kKeys>(0, vectors, [&](auto size, int64_t first) INLINE {
    constexpr int kVectors = size;
    const auto* origin = values.origin + first * kVectorElements<Format>;
    Floats sums[Width][kVectors] = {};
    const float* factors = weights;
    for (int64_t key = 0; key < count; key += kKeys, factors += Width) {
      ahead.step<kKeys * kVectors * kVectorBytes<Format>>(kKeys * kVectors * Width);
      const typename Format::Stored* rows[kKeys];
      UNROLL
      for (int i = 0; i < kKeys; ++i) {
        rows[i] = opaque(origin + values.offsets[key + i]);
      }
      typename Operands::Vector decoded[kVectors];
      Operands::template decode_across<Format, kVectors>(rows, decoded);
      add_products(
          [&](int row) INLINE { return Operands::broadcast(factors[row]); },
          [&](int vector) INLINE { return decoded[vector]; }, sums);
    }
    update_outputs(sums, rescale, outputs + first * kLanes, vectors * kLanes);
  });
  shared_ahead = ahead;
}

// With keys along the lanes, this is the scores' product again: weights stand for the queries.
template <int Width, class Format>
[[gnu::noinline]] void add_value_columns(
    float* weights,
    const float* rescale,
    const Tile<Format>& values,
    Lookahead& ahead,
    float* outputs) {
  const int dims = values.vectors * kLanes;
  Floats rows[Width][1];
  for (int key = 0; key < values.count; key += kLanes) {
    load_deinterleaved(weights + key * Width, rows);
    std::memcpy(weights + key * Width, rows, sizeof rows);
  }
  alignas(Floats) float sums[kMaxHeadSize * Width];
  dot_lines<Width, Order::columns, Singles>(
      weights, values, dims, values.count / kLanes, ahead, sums);
  for (int dim = 0; dim < dims; dim += kLanes) {
    load_deinterleaved(sums + dim * Width, rows);
    update_outputs(rows, rescale, outputs + dim, dims);
  }
}

// outputs[row] = outputs[row] * rescale[row] + the sum of weights[key][row] * values[key].
// Overwrites the weights. In columns, `count` must be all of the tile's keys.
template <int Width, class Format>
void add_values_narrow(
    float* weights,
    const float* rescale,
    const Tile<Format>& values,
    int count,
    bool is_paired,
    Lookahead& ahead,
    float* outputs) {
  if constexpr (kHasAnyOrder<Format>) {
    if (values.order == Order::columns) {
      return add_value_columns<Width>(weights, rescale, values, ahead, outputs);
    }
  }
  if (is_paired && count % 2 == 0) {
    add_value_rows<Width, PairsFor<Width, Format>>(weights, rescale, values, count, ahead, outputs);
  } else {
    add_value_rows<Width, Singles>(weights, rescale, values, count, ahead, outputs);
  }
}

} // namespace mlx_paged::cpu::ISA
