#include "gpu/limits.h"

#include <algorithm>

#include "environment.h"
#include "metal/shared/params.h"

namespace mlx_paged::gpu {
namespace {

// docs/architecture.md gives the reasons for each.
constexpr Limits kApple = {
    .tuning =
        {.fma_rows = 1,
         .simdgroups = 4,
         .keys_per_unit = 128,
         .prompt_rows = 32,
         .prompt_keys = 32},
    .thread_registers = 128,
    .core_registers = 1664,
    .threadgroup_bytes = 32 << 10,
    .core_bytes = 60 << 10,
    .streamed_registers = 50,
    .staged_registers = 50,
    .staged_registers_with_scores = 64,
    .light_registers = 32,
    .mass_registers = 72,
    .most_unlisted = 64};

constexpr Limits kNvidia = {
    .tuning =
        {.fma_rows = 0,
         .simdgroups = 4,
         .keys_per_unit = 128,
         .prompt_rows = 128,
         .prompt_keys = 64},
    .thread_registers = 256,
    .core_registers = 2048,
    .threadgroup_bytes = 99 << 10,
    .core_bytes = 224 << 10,
    .streamed_registers = 100,
    .staged_registers = 200,
    .staged_registers_with_scores = 240,
    .light_registers = 256,
    .mass_registers = 192,
    .most_unlisted = 128};

static_assert(std::max(kApple.most_unlisted, kNvidia.most_unlisted) <= kMaxUnlistedSequences);

} // namespace

Limits limits_for(Vendor vendor) {
  const std::string_view name = environment::text("MLX_PAGED_TILES");
  if (!name.empty() && name != "apple" && name != "nvidia") {
    environment::reject("MLX_PAGED_TILES", "'apple' or 'nvidia'");
  }
  const bool is_apple = name.empty() ? vendor == Vendor::apple : name == "apple";
  Limits limits = is_apple ? kApple : kNvidia;
  if (vendor == Vendor::apple) {
    limits.threadgroup_bytes = kApple.threadgroup_bytes; // whichever sizes it was asked to use
  }
  limits.tuning = tuned(limits.tuning);
  return limits;
}

} // namespace mlx_paged::gpu
