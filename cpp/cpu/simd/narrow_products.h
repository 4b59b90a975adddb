// The two products of a narrow panel, which decode in registers, straight from the cache.

#pragma once

#include "cpu/simd/lookahead.h"
#include "cpu/simd/panel.h"
#include "cpu/simd/products.h"
#include "cpu/simd/tiles.h"

namespace mlx_paged::cpu::ISA {

// A tile is lines of vectors. A line is a key, but in columns it is a dim.
template <Order InOrder, class Format>
INLINE inline auto* start_of_line(const Tile<Format>& tile, int64_t line) {
  return InOrder == Order::columns ? tile.origin + line * tile.stride : tile.row(line);
}

template <Order InOrder, class Format, class Stored, int Count>
INLINE inline void decode_line(
    const Tile<Format>& tile, const Stored* start, int64_t vector, Floats (&target)[Count]) {
  constexpr int kChunk = kChunkElements<Stored>;
  if constexpr (InOrder == Order::rows) {
    decode_vectors<Format>(start + vector * kLanes, target);
  } else if constexpr (InOrder == Order::chunks && Count * kLanes <= kChunk) {
    constexpr uint64_t kVectors = kChunk / kLanes;
    const int64_t chunk = vector / kVectors;
    decode_vectors<Format>(start + chunk * tile.stride + vector % kVectors * kLanes, target);
  } else {
    UNROLL
    for (int i = 0; i < Count; ++i) {
      if constexpr (InOrder == Order::columns) {
        target[i] = Format::decode(start + tile.offsets[(vector + i) * kLanes]);
      } else {
        constexpr int kChunks = kLanes / kChunk;
        const Stored* first = start + (vector + i) * kChunks * tile.stride;
        const auto joined = join_chunks<kChunks>(first, tile.stride);
        target[i] = Format::decode(reinterpret_cast<const Stored*>(&joined));
      }
    }
  }
}

// results[line][row] = the dot product of a tile's line with a row of factors[vector][row].
template <int Width, Order InOrder, class Format>
[[gnu::noinline]] void dot_lines(
    const float* factors,
    const Tile<Format>& tile,
    int num_lines,
    int vectors,
    Lookahead& shared_ahead,
    float* __restrict results) {
  constexpr int kLines = std::min(4, kNarrowSums / Width);
  Lookahead ahead = shared_ahead; // a copy stays in registers
  for (int64_t first = 0; first < num_lines; first += kLines) {
    const typename Format::Stored* starts[kLines];
    UNROLL
    for (int line = 0; line < kLines; ++line) {
      starts[line] = opaque(start_of_line<InOrder>(tile, first + line));
    }
    Floats sums[Width][kLines] = {};
    for_each_block<2>(0, vectors, [&](auto size, int64_t vector) INLINE {
      constexpr int kVectors = size;
      ahead.step<kLines * kVectors * kVectorBytes<Format>>(kLines * kVectors * Width);
      Floats decoded[kLines][kVectors];
      UNROLL
      for (int line = 0; line < kLines; ++line) {
        decode_line<InOrder>(tile, starts[line], vector, decoded[line]);
      }
      UNROLL
      for (int i = 0; i < kVectors; ++i) {
        Floats across[kLines];
        UNROLL
        for (int line = 0; line < kLines; ++line) {
          across[line] = decoded[line][i];
        }
        const float* rows = factors + (vector + i) * Width * kLanes;
        add_products([&](int row) INLINE { return load(rows + row * kLanes); }, across, sums);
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

// Dims lie along the lanes, so that keys are used as they are stored. `queries` is [vector][row].
template <int Width, class Format>
void score_narrow(
    const float* queries, const Tile<Format>& keys, int count, Lookahead& ahead, float* scores) {
  if (keys.order == Order::chunks) {
    dot_lines<Width, Order::chunks>(queries, keys, count, keys.vectors, ahead, scores);
  } else {
    dot_lines<Width, Order::rows>(queries, keys, count, keys.vectors, ahead, scores);
  }
}

template <int Width, class Format>
[[gnu::noinline]] void add_value_rows(
    const float* weights,
    const float* rescale,
    const Tile<Format>& values,
    int count,
    Lookahead& shared_ahead,
    float* outputs) {
  constexpr int kMostVectors = std::min(8, kNarrowSums / Width);
  const int vectors = values.vectors;
  Lookahead ahead = shared_ahead;
  for_each_block<kMostVectors>(0, vectors, [&](auto size, int64_t first) INLINE {
    constexpr int kVectors = size;
    const auto* origin = values.origin + first * kLanes;
    Floats sums[Width][kVectors] = {};
    for (int64_t key = 0; key < count; ++key) {
      ahead.step<kVectors * kVectorBytes<Format>>(kVectors * Width);
      Floats decoded[kVectors];
      decode_vectors<Format>(opaque(origin + values.offsets[key]), decoded);
      add_products([&](int row) INLINE { return weights[key * Width + row]; }, decoded, sums);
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
  alignas(Floats) float sums[kMaxHeadDim * Width];
  dot_lines<Width, Order::columns>(weights, values, dims, values.count / kLanes, ahead, sums);
  for (int dim = 0; dim < dims; dim += kLanes) {
    load_deinterleaved(sums + dim * Width, rows);
    update_outputs(rows, rescale, outputs + dim, dims);
  }
}

// outputs[row] = outputs[row] * rescale[row] + the sum of weights[key][row] * values[key].
// May reorder the weights. In columns, `count` must be all of the tile's keys.
template <int Width, class Format>
void add_values_narrow(
    float* weights,
    const float* rescale,
    const Tile<Format>& values,
    int count,
    Lookahead& ahead,
    float* outputs) {
  if (values.order == Order::columns) {
    add_value_columns<Width>(weights, rescale, values, ahead, outputs);
  } else {
    add_value_rows<Width>(weights, rescale, values, count, ahead, outputs);
  }
}

} // namespace mlx_paged::cpu::ISA
