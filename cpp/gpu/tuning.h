// The choices that `mlx-paged tune` can make for a device.

#pragma once

#include <span>
#include <vector>

namespace mlx_paged::gpu {

struct Tuning {
  int fma_rows;      // a decode with at most this many rows per KV head uses no matrix units
  int simdgroups;    // per threadgroup of a decode
  int keys_per_unit; // the planner's grain
  int prompt_rows;   // the most query rows of a threadgroup that stages K and V
  int prompt_keys;   // the most keys that it stages in a step
};

struct TuningChoice {
  const char* name; // in Python, and in the tuning file
  int Tuning::* member;
  std::vector<int> values;
};

std::span<const TuningChoice> tuning_choices();

// In place of a value: the default for the make of GPU.
inline constexpr int kUntuned = -1;

// For the whole process. If a value is not one of its choice's, it throws and changes nothing.
void set_tuning(const Tuning& tuning);

// `defaults`, with the values that were set in their place.
Tuning tuned(Tuning defaults);

} // namespace mlx_paged::gpu
