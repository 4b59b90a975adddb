#include "gpu/tuning.h"

#include <algorithm>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>

namespace mlx_paged::gpu {
namespace {

std::mutex mutex;
std::optional<Tuning> in_force;

void check(const TuningChoice& choice, int value) {
  if (value != kUntuned && std::ranges::count(choice.values, value) == 0) {
    std::string list;
    for (const int allowed : choice.values) {
      list += (list.empty() ? "" : ", ") + std::to_string(allowed);
    }
    throw std::invalid_argument(
        "[mlx_paged] " + std::string(choice.name) + " must be one of " + list + ", but is " +
        std::to_string(value) + ".");
  }
}

} // namespace

std::span<const TuningChoice> tuning_choices() {
  static const TuningChoice choices[] = {
      {"fma_rows", &Tuning::fma_rows, {0, 1, 2}},
      {"simdgroups", &Tuning::simdgroups, {2, 4, 8}},
      {"tokens_per_split", &Tuning::keys_per_unit, {64, 128, 256, 512, 1024}},
      {"prompt_rows", &Tuning::prompt_rows, {32, 64, 128}},
      {"prompt_keys", &Tuning::prompt_keys, {16, 32, 64}},
  };
  return choices;
}

void set_tuning(const Tuning& tuning) {
  for (const TuningChoice& choice : tuning_choices()) {
    check(choice, tuning.*choice.member);
  }
  const std::lock_guard lock(mutex);
  in_force = tuning;
}

Tuning tuned(Tuning defaults) {
  const std::lock_guard lock(mutex);
  for (const TuningChoice& choice : tuning_choices()) {
    if (in_force && *in_force.*choice.member != kUntuned) {
      defaults.*choice.member = *in_force.*choice.member;
    }
  }
  return defaults;
}

} // namespace mlx_paged::gpu
