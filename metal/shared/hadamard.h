// A Hadamard rotation, which spreads a row's outliers over all its dims, so that integer codes lose
// less. Applied to both q and k, it changes no score. Applied to v, it rotates the output. Shared
// by the GPU and the CPU kernels. Stored caches depend on it, so it must never change.
//
// A `Team` works on one row: it has `lane`, `lanes`, and `sync()`, which orders the lanes'
// accesses.

#pragma once

#include "shared/params.h"
#include "shared/portable.h"

#define ROOT_OF_HALF 0.70710678118654752f

template <typename Row, typename Team>
inline void hadamard(Row row, int size, Team team) {
  for (int span = 1; span < size; span *= 2) {
    for (int pair = team.lane; pair < size / 2; pair += team.lanes) {
      const int i = 2 * pair - (pair & (span - 1));
      const float a = row[i];
      const float b = row[i + span];
      row[i] = (a + b) * ROOT_OF_HALF;
      row[i + span] = (a - b) * ROOT_OF_HALF;
    }
    team.sync();
  }
}

// Where `dims` is no power of two, two transforms overlap. Scrambled signs between them keep the
// second from gathering up again what the first has spread.
template <typename Row, typename Team>
inline void hadamard_rotate(Row row, int dims, bool inverse, Team team) {
  int size = 1;
  while (2 * size <= dims) {
    size *= 2;
  }
  hadamard(row + (inverse ? dims - size : 0), size, team);
  if (size < dims) {
    for (int i = team.lane; i < dims; i += team.lanes) {
      row[i] = (uint32_t(i * i) * 2654435761u) >> 31 != 0u ? -row[i] : row[i];
    }
    team.sync();
    hadamard(row + (inverse ? 0 : dims - size), size, team);
  }
}

// The signs are fixed for each dim, but look random.
inline float with_fixed_sign(float x, int dim) {
  const uint32_t mixed = uint32_t(dim + 1) * 2654435761u;
  const uint32_t sign = ((mixed ^ (mixed >> 15)) * 2246822519u) & 0x80000000u;
  return as_type<float>(as_type<uint32_t>(x) ^ sign);
}

template <typename Row, typename Team>
inline void flip_signs(Row row, int dims, Team team) {
  for (int i = team.lane; i < dims; i += team.lanes) {
    row[i] = with_fixed_sign(row[i], i);
  }
  team.sync();
}

// Without random signs, a row whose dims share an offset would gather in one dim. With them any
// row comes out about normally distributed, which is what the grid of kInt4 is made for.
template <typename Row, typename Team>
inline void apply_rotation(int rotation, Row row, int dims, bool inverse, Team team) {
  if (rotation == kSignedHadamard && !inverse) {
    flip_signs(row, dims, team);
  }
  if (rotation != kNoRotation) {
    hadamard_rotate(row, dims, inverse, team);
  }
  if (rotation == kSignedHadamard && inverse) {
    flip_signs(row, dims, team);
  }
}
