// The softmax state: a maximum logit, and sums of weights and of weighted values relative to it.
//
// The maximum starts at the lowest finite number, so that a logit of -inf weighs zero, not NaN. A
// NaN logit may miss the maximum, but not the sums.

#pragma once

#include "cpu/simd/exponential.h"
#include "cpu/simd/formats.h"
#include "cpu/simd/panel.h"

namespace mlx_paged::cpu::ISA {

constexpr float kNoLogit = std::numeric_limits<float>::lowest();

// A sum of weighted values can overflow although their mean is finite. So sums that come out huge
// are made again, with every weight times this. It leaves room for 2^30 keys, each an 8-bit code of
// under 2^9 times the largest scale. Used always, it would push small values into the subnormals.
constexpr float kShrink = 0x1p-40f;

// Calls sum(factor), which returns whether its RowStates all pass `is_moderate`: with 1, and then
// if need be with kShrink.
template <class Sum>
INLINE inline void sum_without_overflow(Sum sum) {
  for (float factor = 1; !sum(factor) && factor == 1;) {
    factor = kShrink;
  }
}

// One row's attention to some of its keys.
class RowState {
 public:
  // `factor` is 1 or kShrink. The output is kept times it, and the sum of the weights is not.
  void clear(int dims, float factor = 1) {
    dims_ = dims;
    factor_ = factor;
    max_ = kNoLogit;
    sum_ = 0;
    std::fill_n(output_, vectors_for(dims) * kLanes, 0.0f);
  }

  // Joins the state of other keys, whose output has our factor. Null stands for an output of zeros.
  void merge(float max, float sum, const float* output) {
    const bool is_larger = max > max_;
    const float ratio = std::exp(is_larger ? max_ - max : max - max_);
    const float ours = is_larger ? ratio : 1;
    const float theirs = is_larger ? 1 : ratio;
    max_ = is_larger ? max : max_;
    sum_ = sum_ * ours + sum * theirs;
    for (int i = 0; i < dims_; i += kLanes) {
      store(
          output_ + i, load(output_ + i) * ours + (output ? load(output + i) : Floats{}) * theirs);
    }
  }

  // Its output and lse become NaN.
  void poison() { merge(kNan, 1, nullptr); }

  // May shrink `other`.
  void merge(RowState& other) {
    if (factor_ != other.factor_) [[unlikely]] {
      (factor_ == 1 ? *this : other).shrink();
    }
    merge(other.max_, other.sum_, other.output_);
  }

  // Whether the output is finite, and so small that any number of such states can be merged.
  bool is_moderate() const {
    Ints largest{}; // as integers, NaN is larger than any number
    for (int i = 0; i < dims_; i += kLanes) {
      largest = max(largest, Ints(abs(load(output_ + i))));
    }
    return periodic_max(largest, 1)[0] < std::bit_cast<int32_t>(0x1p127f * kShrink);
  }

  float lse() const { return max_ + std::log(sum_); }

  void write_output(FloatType type, void* array, int64_t first) const {
    const float inverse = sum_ == 0 ? 0 : 1 / sum_;
    if (factor_ == 1) [[likely]] {
      encode_row(type, array, first, dims_, inverse, output_);
    } else {
      write_shrunk(type, array, first, inverse);
    }
  }

 private:
  void shrink() {
    factor_ = kShrink;
    for (int i = 0; i < dims_; i += kLanes) {
      store(output_ + i, load(output_ + i) * kShrink);
    }
  }

  // Rounding errors can lift a mean of the largest numbers just past them, which must not give inf.
  [[gnu::noinline]] void write_shrunk(
      FloatType type, void* array, int64_t first, float inverse) const {
    const float largest =
        kShrink * (type == FloatType::bfloat16 ? 0x1.fep127f : std::numeric_limits<float>::max());
    alignas(Floats) Row means;
    for (int i = 0; i < dims_; i += kLanes) {
      const Floats mean = load(output_ + i) * inverse;
      const Floats size = abs(mean);
      const Floats capped = size > largest ? copy_sign(splat(largest), mean) : mean;
      store(means + i, size < 1.01f * largest ? capped : mean);
    }
    encode_row(type, array, first, dims_, 1 / kShrink, means);
  }

  alignas(Floats) float output_[kMaxHeadSize];
  int dims_;
  float factor_;
  float max_;
  float sum_;
};

// The running maxima and sums of a panel, lane by lane.
class PanelSoftmax {
 public:
  void clear(Panel panel) {
    panel_ = panel;
    for (int column = 0; column < panel.columns(); ++column) {
      max_[column] = splat(kNoLogit);
      sum_[column] = Floats{};
    }
  }

  // Turns logits into weights. Each row's output so far must be multiplied by its `rescale`.
  [[gnu::noinline]] void update(int num_keys, float* scores, float* rescale) {
    const int extent = panel_.extent(num_keys);
    const int step = panel_.step();
    for (int column = 0; column < panel_.columns(); ++column) {
      const Floats largest =
          periodic_max(max_of(scores, column * kLanes, extent, step, max_[column]), panel_.width);
      Floats sum{};
      for (int i = column * kLanes; i < extent; i += step) {
        const Floats weights = exp(load(scores + i) - largest);
        store(scores + i, weights);
        sum += weights;
      }
      const Floats decay = exp(max_[column] - largest);
      store(rescale + column * kLanes, decay);
      max_[column] = largest;
      sum_[column] = sum_[column] * decay + sum;
    }
  }

  // `row` counts from the panel's first.
  void merge_into(RowState& state, int row, const float* output) const {
    const int column = row / kLanes;
    float sum = 0;
    for (int lane = row % kLanes; lane < kLanes; lane += panel_.width) {
      sum += sum_[column][lane];
    }
    state.merge(max_[column][row % kLanes], sum, output);
  }

 private:
  // Four vectors at a time, so that fewer comparisons wait for each other.
  static Floats max_of(const float* scores, int i, int end, int step, Floats largest) {
    const auto of_two = [=](int at) { return max(load(scores + at), load(scores + at + step)); };
    for (; i + 3 * step < end; i += 4 * step) {
      largest = max(max(of_two(i), of_two(i + 2 * step)), largest);
    }
    for (; i < end; i += step) {
      largest = max(load(scores + i), largest);
    }
    return largest;
  }

  Floats max_[kBlockVectors];
  Floats sum_[kBlockVectors];
  Panel panel_;
};

} // namespace mlx_paged::cpu::ISA
