// What simd operations compute. Each takes the operands of a simdgroup's lanes, of which there are
// fewer than 32 at the end of a threadgroup, and gives each lane its result.

#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <type_traits>

#include "launchers/simulator/abi.h"
#include "launchers/simulator/text.h"

namespace mlx_paged::simulator::simd {

struct Shuffle {
  struct Operand {
    unsigned bits;
    unsigned source_lane;
  };
  using Result = unsigned;

  static void run(std::span<const Operand> lanes, Result* results) {
    for (const Operand& lane : lanes) {
      if (lane.source_lane >= lanes.size()) {
        throw Violation(text("is in a shuffle from lane ", lane.source_lane, ", which is absent"));
      }
      *results++ = lanes[lane.source_lane].bits;
    }
  }
};

template <typename T>
struct Reduce {
  struct Operand {
    msl::Reduction reduction;
    T value;
  };
  using Result = T;

  static void run(std::span<const Operand> lanes, Result* results) {
    const msl::Reduction reduction = lanes[0].reduction;
    results[0] = lanes[0].value;
    for (size_t i = 1; i < lanes.size(); ++i) {
      results[i] = combine(reduction, results[i - 1], lanes[i].value);
    }
    if (reduction == msl::Reduction::prefix_exclusive_sum) {
      std::shift_right(results, results + lanes.size(), 1);
      results[0] = 0;
    } else if (reduction != msl::Reduction::prefix_inclusive_sum) {
      std::fill_n(results, lanes.size() - 1, results[lanes.size() - 1]);
    }
  }

  // Like fmax and fmin, these ignore NaN.
  static T combine(msl::Reduction reduction, T a, T b) {
    switch (reduction) {
      case msl::Reduction::max:
        return a < b || std::isnan(a) ? b : a;
      case msl::Reduction::min:
        return b < a || std::isnan(a) ? b : a;
      default:
        return a + b;
    }
  }
};

// a * b + c, in the layout that MLX's steel kernels rely on.
struct MultiplyAccumulate {
  struct Operand {
    msl::Pair a, b, c;
  };
  using Result = msl::Pair;

  static constexpr int row(int lane) { return (lane >> 2 & 4) + (lane >> 1 & 3); }
  static constexpr int column(int lane) { return (lane >> 1 & 4) + (lane & 1) * 2; }

  static void run(std::span<const Operand> lanes, Result* results) {
    if (lanes.size() != kSimdSize) {
      throw Violation(text("multiplies matrices in a simdgroup of ", lanes.size(), " lanes"));
    }
    float a[8][8], b[8][8], c[8][8];
    for (int lane = 0; lane < kSimdSize; ++lane) {
      store(lanes[lane].a, &a[row(lane)][column(lane)]);
      store(lanes[lane].b, &b[row(lane)][column(lane)]);
      store(lanes[lane].c, &c[row(lane)][column(lane)]);
    }
    for (int i = 0; i < 8; ++i) {
      for (int k = 0; k < 8; ++k) {
        for (int j = 0; j < 8; ++j) {
          c[i][j] += a[i][k] * b[k][j];
        }
      }
    }
    for (int lane = 0; lane < kSimdSize; ++lane) {
      results[lane] = {c[row(lane)][column(lane)], c[row(lane)][column(lane) + 1]};
    }
  }

  static void store(msl::Pair pair, float* to) {
    to[0] = pair.x;
    to[1] = pair.y;
  }
};

} // namespace mlx_paged::simulator::simd
