// A wide head is cut into slices, one for each of several simdgroups. Each multiplies its own dims
// of the keys and owns those dims of the output, so its registers do not grow with the head.

#pragma once

#include "simd/lanes.h"

template <int SLICES, int ROWS, int COLUMNS>
struct PartialScores {
  float2 at[SLICES][ROWS][COLUMNS][kSimdSize];

  METAL_FUNC void put(const thread Matrices<ROWS, COLUMNS>& own, int slice, int lane_index)
      threadgroup {
    UNROLL
    for (int i = 0; i < ROWS; ++i) {
      UNROLL
      for (int j = 0; j < COLUMNS; ++j) {
        at[slice][i][j][lane_index] = own.at[i][j];
      }
    }
  }

  // After a barrier. Every slice adds in the same order, so that all get the same softmax.
  METAL_FUNC Matrices<ROWS, COLUMNS> sum(int lane_index) const threadgroup {
    Matrices<ROWS, COLUMNS> all;
    UNROLL
    for (int slice = 0; slice < SLICES; ++slice) {
      UNROLL
      for (int i = 0; i < ROWS; ++i) {
        UNROLL
        for (int j = 0; j < COLUMNS; ++j) {
          const float2 partial = at[slice][i][j][lane_index];
          all.at[i][j] = slice == 0 ? partial : all.at[i][j] + partial;
        }
      }
    }
    return all;
  }
};

// A head in one slice takes no memory.
template <int ROWS, int COLUMNS>
struct PartialScores<1, ROWS, COLUMNS> {
  METAL_FUNC void put(const thread Matrices<ROWS, COLUMNS>&, int, int) threadgroup {}

  METAL_FUNC Matrices<ROWS, COLUMNS> sum(int) const threadgroup {
    return Matrices<ROWS, COLUMNS>();
  }
};
