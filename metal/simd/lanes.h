// Which keys and dims each lane of a simdgroup holds.
//
// Streamed attention runs transposed, as scores = K Q' and out = V' weights, so a column is a query
// row in both products and no matrix changes lanes between them. A sum does not depend on the order
// of its terms, so keys and dims are dealt to lanes in the order that makes their loads widest.

#pragma once

#include "common.h"
#include "shared/params.h"

STATIC_CONST int kTileSize = 8;

// Of an 8 x 8 matrix, a lane holds columns 2 * pair and 2 * pair + 1 of one row.
struct Lane {
  int row;
  int pair;
};

template <int ROWS, int COLUMNS>
struct Matrices {
  float2 at[ROWS][COLUMNS];

  METAL_FUNC void clear() thread {
    UNROLL
    for (int i = 0; i < ROWS; ++i) {
      UNROLL
      for (int j = 0; j < COLUMNS; ++j) {
        at[i][j] = float2(0.0f, 0.0f);
      }
    }
  }
};

// A 16 x 16 matrix that is ready to be the right operand of products, by row and column of 8.
template <typename T>
struct RightOperands {
  vec<T, 2> at[2][2];
};

METAL_FUNC Lane lane_at(int i) {
  return Lane{((i >> 2) & 4) + ((i >> 1) & 3), ((i >> 2) & 2) + (i & 1)};
}

METAL_FUNC int lane_index_of(Lane lane) {
  return (lane.row & 4) * 4 + (lane.row & 3) * 2 + (lane.pair & 2) * 4 + (lane.pair & 1);
}

// How many lanes further an even row's successor lies.
STATIC_CONST int kNextRow = 2;

METAL_FUNC float2 transposed(float2 matrix, Lane lane) {
  const int source = lane_index_of(Lane{2 * lane.pair, lane.row / 2});
  const float2 upper = simd_shuffle(matrix, ushort(source));
  const float2 lower = simd_shuffle(matrix, ushort(source + kNextRow));
  return lane.row % 2 == 0 ? float2(upper.x, lower.x) : float2(upper.y, lower.y);
}

// Turns a number per row, which all of the row's lanes hold, into one per column.
METAL_FUNC float2 by_column(float x, Lane lane) {
  const int source = lane_index_of(Lane{2 * lane.pair, 0});
  return float2(simd_shuffle(x, ushort(source)), simd_shuffle(x, ushort(source + kNextRow)));
}

METAL_FUNC float column_max(float x) {
  x = precise::max(x, simd_shuffle_xor(x, ushort(2)));
  x = precise::max(x, simd_shuffle_xor(x, ushort(4)));
  return precise::max(x, simd_shuffle_xor(x, ushort(16)));
}

METAL_FUNC float column_sum(float x) {
  x += simd_shuffle_xor(x, ushort(2));
  x += simd_shuffle_xor(x, ushort(4));
  return x + simd_shuffle_xor(x, ushort(16));
}

// Of one number from each lane of a row.
METAL_FUNC float row_max(float x) {
  x = precise::max(x, simd_shuffle_xor(x, ushort(1)));
  return precise::max(x, simd_shuffle_xor(x, ushort(8)));
}

METAL_FUNC float row_sum(float x) {
  x += simd_shuffle_xor(x, ushort(1));
  return x + simd_shuffle_xor(x, ushort(8));
}

// The key of a step at `index` of its key tile 0 or 1. The order gives each pair of columns of V'
// four neighbouring keys, a quad.
METAL_FUNC int key_in_step(int key_tile, int index) {
  return index / 2 * kKeysPerQuad + key_tile * 2 + index % 2;
}

// Deals a head's dims to LANES lanes in vectors, each of which is one load of up to 16 bytes.
template <typename Format, int DIMS, int LANES>
struct DimVectors {
  STATIC_CONST int kPerLane = DIMS / LANES;
  STATIC_CONST int kWidest = 16 * Format::kPacking / sizeof(typename Format::Stored);
  STATIC_CONST int kLength = kPerLane % kWidest == 0 ? kWidest : kPerLane & -kPerLane;

  static METAL_FUNC int dim(int element, int lane) {
    return (element / kLength * LANES + lane) * kLength + element % kLength;
  }
};
