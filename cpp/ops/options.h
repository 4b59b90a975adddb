// The options of attention, as the binding reads them and the primitives keep them.

#pragma once

#include <cmath>
#include <limits>
#include <variant>

#include "gpu/operations.h"
#include "ops/plan.h"

namespace mlx_paged {

// A member of ScoreOptions, which reaches the kernels of both back ends as it is.
struct ScoreOption {
  const char* name;
  float ScoreOptions::* member;
  float if_absent;
  const char* requirement;
  bool (*is_valid)(float);
};

// The default scale follows the head size, which a shapeless compile may still change.
inline constexpr float kDefaultScale = std::numeric_limits<float>::quiet_NaN();

inline constexpr ScoreOption kScoreOptions[] = {
    {"scale", &ScoreOptions::scale, kDefaultScale, "finite",
     [](float x) -> bool { return std::isfinite(x); }},
    {"softcap", &ScoreOptions::softcap, 0, "finite and not negative",
     [](float x) { return std::isfinite(x) && x >= 0; }},
};

// The options that are not arrays. None of them depends on a shape.
struct ScalarOptions {
  ScoreOptions score = {};
  bool causal = true;
  std::optional<int> window;
  std::optional<int> cyclic_window;
  int key_span = 1;
  bool is_step = false; // each sequence has just stored its last token
};

using NumSplits = std::variant<std::monostate, int, mx::array>;

struct AttentionOptions {
  ScalarOptions scalars;
  gpu::ArrayOptions arrays;
  NumSplits num_splits;
  std::optional<Plan> plan;
  bool in_partitions = false; // of 512 tokens, as in vLLM's v2
};

} // namespace mlx_paged
