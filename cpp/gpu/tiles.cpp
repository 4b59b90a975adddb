#include "gpu/tiles.h"

#include <algorithm>

#include "environment.h"
#include "metal/shared/params.h"

namespace mlx_paged::gpu {
namespace {

struct Limits {
  Tuning defaults;
  int row_registers;  // per thread, for queries and outputs; the rest hold K, V and addresses
  int fma_registers;  // the same without matrices, which leave no operands waiting
  int core_registers; // per lane of a core
  int most_unlisted;  // as in Tiles
};

// docs/architecture.md gives the reasons for each.
constexpr Limits kApple = {
    {.fma_rows = 2, .simdgroups = 4, .keys_per_unit = 128}, 48, 64, 1664, 64};
constexpr Limits kNvidia = {
    {.fma_rows = 0, .simdgroups = 4, .keys_per_unit = 128}, 128, 128, 2048, 128};
static_assert(std::max(kApple.most_unlisted, kNvidia.most_unlisted) <= kMaxUnlistedSequences);

const Limits& limits_for(Vendor vendor) {
  const std::string_view name = environment::text("MLX_PAGED_TILES");
  if (name.empty()) {
    return vendor == Vendor::apple ? kApple : kNvidia;
  }
  if (name != "apple" && name != "nvidia") {
    environment::reject("MLX_PAGED_TILES", "'apple' or 'nvidia'");
  }
  return name == "apple" ? kApple : kNvidia;
}

} // namespace

Tuning tuning_for(Vendor vendor) {
  return tuned(limits_for(vendor).defaults);
}

Tiles choose_tiles(
    Vendor vendor, int item_size, int head_dim, int value_dim, int64_t rows, bool is_decode) {
  const Limits& limits = limits_for(vendor);
  const Tuning tuning = tuned(limits.defaults);
  const int query_registers = head_dim * item_size / 16;
  const int per_row_tile = query_registers + value_dim / 4;
  const int per_fma_row = query_registers + value_dim / 8;
  const bool uses_fma =
      is_decode && rows <= tuning.fma_rows && rows * per_fma_row <= limits.fma_registers;
  const int fma_rows = uses_fma ? int(rows) : 0;
  const int row_tiles = rows > 8 && 2 * per_row_tile <= limits.row_registers ? 2 : 1;
  const int simdgroups = is_decode ? tuning.simdgroups : limits.defaults.simdgroups;
  // The rest hold K, V, addresses and score rules. Fitted to NVRTC's counts at head size 128.
  const int registers =
      row_tiles * (std::max(per_row_tile, fma_rows * per_fma_row) + 40) + 16 * item_size + 8;
  const int resident = std::max(limits.core_registers / (registers * simdgroups), 1);
  return {simdgroups, row_tiles, fma_rows, resident, tuning.keys_per_unit, limits.most_unlisted};
}

int held_key_steps(Vendor vendor, int item_size, int head_dim) {
  // A step's products and sums take registers too.
  const int per_step = head_dim * item_size / 8 + 12;
  return std::clamp(limits_for(vendor).row_registers * 3 / 2 / per_step, 1, 4);
}

} // namespace mlx_paged::gpu
