// What q and k go through before they meet: the rotary embedding, and the Hadamard rotation.

#pragma once

#include "cpu/simd/vector.h"

namespace mlx_paged::cpu::ISA {

// The angles of one position, which all its heads share.
class Rope {
 public:
  void set_position(const RopeParams& params, const float* freqs, int position) {
    pairs_ = params.dims / 2;
    traditional_ = params.traditional;
    const double ratio = double(params.ratio_high) + params.ratio_low;
    const double first_revolutions = position * (double(params.rate_high) + params.rate_low);
    double power = 1;
    for (int64_t i = 0; i < pairs_; ++i, power *= ratio) {
      const double revolutions =
          freqs ? first_revolutions / freqs[i * params.freqs_stride] : first_revolutions * power;
      const double angle = 2 * std::numbers::pi * (revolutions - std::rint(revolutions));
      cos_[i] = std::cos(angle);
      sin_[i] = std::sin(angle);
    }
  }

  void rotate(float* row) const {
    traditional_ ? rotate_pairs<2>(row, row + 1) : rotate_pairs<1>(row, row + pairs_);
  }

 private:
  template <int Stride>
  void rotate_pairs(float* first, float* second) const {
    for (int i = 0; i < pairs_; ++i) {
      const float x = first[i * Stride];
      const float y = second[i * Stride];
      first[i * Stride] = x * cos_[i] - y * sin_[i];
      second[i * Stride] = x * sin_[i] + y * cos_[i];
    }
  }

  float cos_[kMaxHeadSize / 2];
  float sin_[kMaxHeadSize / 2];
  int pairs_;
  bool traditional_;
};

// The team for hadamard_rotate.
struct OneThread {
  static constexpr int lane = 0;
  static constexpr int lanes = 1;
  void sync() const {}
};

// The stages of a Hadamard transform whose pairs lie within one vector.
template <int Span = 1, int... Lane>
Floats hadamard_lanes(Floats values, std::integer_sequence<int, Lane...> lanes) {
  if constexpr (Span == kLanes) {
    return values;
  } else {
    const Floats own = Floats(Bits(values) ^ Bits{(Lane & Span ? kSignBit : 0)...});
    return hadamard_lanes<2 * Span>((swap_lanes<Span>(values, lanes) + own) * ROOT_OF_HALF, lanes);
  }
}

// hadamard_rotate finds this overload through its team. It takes the steps of the one in
// hadamard.h, and so gives the same bits, but a vector at a time.
inline void hadamard(float* row, int size, OneThread team) {
  if (size < kLanes) {
    return ::hadamard(row, size, team);
  }
  for (int i = 0; i < size; i += kLanes) {
    store(row + i, hadamard_lanes(load(row + i), kEachLane));
  }
  for (int span = kLanes; span < size; span *= 2) {
    for (int pair = 0; pair < size / 2; pair += kLanes) {
      float* first = row + 2 * pair - (pair & (span - 1));
      const Floats a = load(first);
      const Floats b = load(first + span);
      store(first, (a + b) * ROOT_OF_HALF);
      store(first + span, (a - b) * ROOT_OF_HALF);
    }
  }
}

} // namespace mlx_paged::cpu::ISA
