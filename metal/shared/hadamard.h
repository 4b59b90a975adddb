// A Hadamard rotation, which spreads a row's outliers over all its dims, so that int8 loses less.
// Applied to both q and k, it changes no score. Shared by the GPU and the CPU kernels.
//
// A `Team` works on one row: it has `lane`, `lanes`, and `sync()`, which orders the lanes'
// accesses.

#pragma once

#include "shared/portable.h"

template <typename Row, typename Team>
inline void hadamard(Row row, int size, Team team) {
  for (int span = 1; span < size; span *= 2) {
    for (int pair = team.lane; pair < size / 2; pair += team.lanes) {
      const int i = 2 * pair - (pair & (span - 1));
      const float a = row[i];
      const float b = row[i + span];
      row[i] = (a + b) * 0.70710678118654752f;
      row[i + span] = (a - b) * 0.70710678118654752f;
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
