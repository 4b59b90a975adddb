#include "gpu/tiles.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "metal/shared/sequence.h"
#include "metal/shared/staging.h"

namespace mlx_paged::gpu {
namespace {

constexpr int kUsualSimdgroups = 4;
// Products take row tiles in pairs, so that each block of K or V that is loaded serves two.
constexpr int kFewestStagedRowTiles = 2;
constexpr int kMostStagedRowTiles = 4;
// In a narrower slice, exchanging partial scores would take as long as the products do.
constexpr int kNarrowestSlice = 64;
// A step is longer than this only while its keys take few bytes. Beyond that, the memory is better
// spent on another threadgroup for the core.
constexpr int kUsualStepKeys = 32;
constexpr int kMostLongStepBytes = 12 << 10;

// A lane holds a quarter of a row's dims.
int query_registers(HeadShape head) {
  return head.key_dims * head.item_size / 16;
}

int row_tile_registers(HeadShape head) {
  return query_registers(head) + head.value_dims / 4;
}

int resident_threadgroups(const Limits& limits, int registers, int simdgroups) {
  return std::max(
      limits.core_registers / (std::min(registers, limits.thread_registers) * simdgroups), 1);
}

// The fewest slices in which `registers` fit the budget, as far as the head divides evenly.
int streamed_slices(HeadShape head, int registers, int budget, int most) {
  const int multiple = head.has_int4_values ? kInt4Dims : 8;
  int slices = 1;
  while (registers > budget * slices && 2 * slices <= most &&
         (head.key_dims | head.value_dims) % (2 * slices * multiple) == 0) {
    slices *= 2;
  }
  return slices;
}

Tiles streamed_tiles(
    const Limits& limits, HeadShape head, int rows, bool is_decode, int most_simdgroups) {
  const int most_slices = std::min(kUsualSimdgroups, most_simdgroups);
  const int budget = limits.streamed_registers;
  const int per_tile = row_tile_registers(head);
  const int per_fma_row = query_registers(head) + head.value_dims / 8;

  Tiles tiles{.row_tiles = 1, .slices = streamed_slices(head, per_tile, budget, most_slices)};
  int registers = per_tile / tiles.slices;
  const int fma_registers = std::max(std::min(rows, 8) * per_fma_row, per_tile);
  const int fma_slices = streamed_slices(head, fma_registers, budget, most_slices);
  if (is_decode && rows <= limits.tuning.fma_rows && fma_registers <= budget * fma_slices) {
    tiles = {.row_tiles = 1, .slices = fma_slices, .fma_rows = rows};
    registers = fma_registers / fma_slices;
  } else if (rows > 8 && 2 * per_tile / tiles.slices <= limits.light_registers) {
    // Otherwise two simdgroups each read all of K and V, for 8 rows apiece.
    const int slices = streamed_slices(head, 2 * per_tile, budget, most_slices);
    if (2 * per_tile <= budget * slices) {
      tiles = {.row_tiles = 2, .slices = slices};
      registers = per_tile / slices;
    }
  }
  const int wanted = is_decode ? limits.tuning.simdgroups : kUsualSimdgroups;
  tiles.simdgroups = std::clamp(wanted, tiles.slices, most_simdgroups);
  tiles.has_spare_registers = registers <= limits.light_registers;
  // The rest hold K, V, addresses and score rules. Fitted to NVRTC's counts at head size 128.
  registers = tiles.row_tiles * registers + 16 * head.item_size + (tiles.row_tiles == 1 ? 48 : 40);
  tiles.resident = resident_threadgroups(limits, registers, tiles.simdgroups);
  return tiles;
}

// Sets the keys of a step and the buffers. Returns false if not even the smallest fit.
bool fit_staging(const Limits& limits, HeadShape head, Tiles& tiles) {
  const int key_pitch = staged_pitch(head.key_dims, tiles.slices, head.item_size);
  const int value_pitch =
      head.is_latent ? 0 : staged_pitch(head.value_dims, tiles.slices, head.item_size);
  const int held = tiles.row_tiles * row_tile_registers(head) / tiles.slices;
  // Copies that overlap the products gain more than longer steps do.
  for (const int buffers : {4, 2, 1}) {
    if (buffers == 1 && head.is_latent) {
      break; // no values come after the keys, so two buffers take no more
    }
    for (int keys = limits.tuning.prompt_keys; keys >= kBlockSide; keys /= 2) {
      const int registers = held + (tiles.row_tiles + (head.has_scales ? 2 : 0)) * keys / 4;
      const int bytes =
          staged_tile_bytes(keys, buffers, key_pitch, value_pitch) +
          staged_extra_bytes(keys, buffers, tiles.slices, tiles.simdgroups, tiles.row_tiles);
      const bool is_too_long =
          keys > kUsualStepKeys && keys * head.key_dims * head.item_size > kMostLongStepBytes;
      if (bytes <= limits.threadgroup_bytes && !is_too_long &&
          (registers <= limits.staged_registers_with_scores || keys == kBlockSide)) {
        tiles.staged_keys = keys;
        tiles.buffers = buffers;
        tiles.staged_bytes = bytes;
        tiles.has_spare_registers = held <= limits.light_registers;
        // The rest hold a block of K or V, addresses and the rows' states.
        tiles.resident = std::min(
            resident_threadgroups(
                limits, registers + (head.has_scales ? 64 : 56), tiles.simdgroups),
            limits.core_bytes / bytes);
        return true;
      }
    }
  }
  return false;
}

std::optional<Tiles> staged_tiles(
    const Limits& limits, HeadShape head, int rows, int most_simdgroups) {
  const int per_tile = row_tile_registers(head);
  // A threadgroup decodes each quantised key once, so more rows make that cheaper for each.
  const int most_rows = limits.tuning.prompt_rows * (head.has_scales ? 2 : 1);
  const int wanted_tiles = int(std::bit_ceil<unsigned>(ceil_div(std::min(rows, most_rows), 8)));

  Tiles tiles{.row_tiles = kFewestStagedRowTiles, .slices = 1};
  while (tiles.row_tiles * per_tile > limits.staged_registers * tiles.slices &&
         tiles.slices < most_simdgroups) {
    tiles.slices *= 2;
  }
  // Each row tile that a simdgroup takes saves one more reading of threadgroup memory.
  while (tiles.row_tiles < kMostStagedRowTiles &&
         2 * tiles.row_tiles * kUsualSimdgroups <= wanted_tiles &&
         2 * tiles.row_tiles * per_tile <= limits.staged_registers * tiles.slices) {
    tiles.row_tiles *= 2;
  }
  const int rows_per_simdgroup = 8 * tiles.row_tiles;
  const int row_groups = int(std::bit_ceil<unsigned>(ceil_div(rows, rows_per_simdgroup)));
  const int most_row_groups =
      std::max(most_rows / rows_per_simdgroup, kUsualSimdgroups / tiles.slices);
  tiles.simdgroups = std::min(
      std::clamp(row_groups, 1, std::max(most_row_groups, 1)) * tiles.slices, most_simdgroups);
  // Few rows would leave few threads to copy and multiply, so then the head is cut finer.
  while (tiles.simdgroups < std::min(kUsualSimdgroups, most_simdgroups) &&
         head.value_dims >= 2 * tiles.slices * kNarrowestSlice) {
    tiles.simdgroups *= 2;
    tiles.slices *= 2;
  }
  return fit_staging(limits, head, tiles) ? std::optional(tiles) : std::nullopt;
}

} // namespace

Tiles choose_tiles(
    const Limits& limits, HeadShape head, int rows, bool is_decode, int most_simdgroups) {
  const Tiles streamed = streamed_tiles(limits, head, rows, is_decode, most_simdgroups);
  // Streamed, a latent token would be read twice: as a key, and as a value.
  if (!head.is_latent && rows <= std::min(kMostStreamedRows, streamed.rows())) {
    return streamed;
  }
  return staged_tiles(limits, head, rows, most_simdgroups).value_or(streamed);
}

int held_key_steps(const Limits& limits, int item_size, int head_dim) {
  // A step's products and sums take registers too.
  const int per_step = head_dim * item_size / 8 + 12;
  return std::clamp(limits.mass_registers / per_step, 1, 4);
}

} // namespace mlx_paged::gpu
