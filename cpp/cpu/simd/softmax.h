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

// One row's attention to some of its keys.
class RowState {
 public:
  void clear(int dims) {
    dims_ = dims;
    max_ = kNoLogit;
    sum_ = 0;
    std::fill_n(output_, vectors_for(dims) * kLanes, 0.0f);
  }

  // Joins the state of other keys. Null stands for an output of zeros.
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

  void merge(const RowState& other) { merge(other.max_, other.sum_, other.output_); }

  float lse() const { return max_ + std::log(sum_); }

  void write_output(FloatType type, void* array, int64_t first) const {
    encode_row(type, array, first, dims_, sum_ == 0 ? 0 : 1 / sum_, output_);
  }

 private:
  alignas(Floats) float output_[kMaxHeadSize];
  int dims_;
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

  // Chains logits into weights. Each row's output so far must be multiplied by its `rescale`.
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
