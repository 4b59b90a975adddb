// A panel: the rows of a query tile whose scores are computed together.

#pragma once

#include "cpu/simd/vector.h"

namespace mlx_paged::cpu::ISA {

// A wide panel's products keep kBlockRows x kBlockVectors sums in registers. A narrow panel's also
// need some for decoding.
constexpr int kBlockRows = 4;
constexpr int kBlockVectors = kRegisters == 32 ? 4 : 3;
constexpr int kNarrowSums = kRegisters / 2;
constexpr int kMostKeysAtOnce = 2 * kBlockRows;

// Up to this many rows go in narrow panels of kBlockRows, and more in wide ones. Those repay the
// decoding of a tile only with many rows, and waste lanes unless the rows fill a vector.
constexpr int kFewRows = kLanes + kBlockRows;
constexpr int kFewPairedRows = 3 * kBlockRows; // pairs are cheaper to pack
constexpr int kWidePanelRows = kBlockVectors * kLanes;
constexpr int kMaxPanels = std::max(kTileRows / kWidePanelRows, kFewRows / kBlockRows);
static_assert(kTileRows % kWidePanelRows == 0 && kFewRows % kBlockRows == 0);

// As a template argument, stands for the width of any wide panel.
constexpr int kWide = 0;

// Scores lie as [key][width], so a lane serves the same row from key to key, and the softmax needs
// next to no work across lanes. A wide panel is several vectors across, its columns. A narrow one,
// of width 1, 2 or 4, has one column, with several keys in each vector.
struct Panel {
  Range rows;
  int width; // the number of rows, padded

  int num_rows() const { return rows.end - rows.begin; }
  int columns() const { return vectors_for(width); }
  int keys_per_vector() const { return std::max(1, kLanes / width); }

  // A column's vectors are `step` floats apart, and those for `keys` keys end before `extent`.
  int step() const { return columns() * kLanes; }
  int extent(int keys) const { return keys * width; }

  // Padding stands for the last row.
  int row_of(int column, int lane) const {
    return std::min(rows.begin + (column * kLanes + lane) % width, rows.end - 1);
  }
  int key_of(int lane) const { return lane / width; }
};

} // namespace mlx_paged::cpu::ISA
