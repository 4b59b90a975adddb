#include "gpu/pieces.h"

#include <algorithm>
#include <cmath>

#include "environment.h"

namespace mlx_paged::gpu {
namespace {

// The operations that a core of an Apple GPU gets in a piece: about half a second of an M1's.
constexpr double kPieceFlopsPerCore = 1e11;
// A decode waits for memory about as long as this many rows would take to multiply.
constexpr int kRowsPerRead = 32;
// MLX puts up to 50 launches in a command buffer, so calls that are shorter than a piece add up
// too. A call asks for a commit if this many like it would outlast a piece.
constexpr int kCallsPerPiece = 32;
constexpr double kMega = 1e6;

} // namespace

Piece first_piece(DeviceInfo device, const CallSize& size) {
  const auto& [batch, dims, most] = size;
  const double rows =
      std::max(double(batch.num_queries) * batch.group, double(batch.num_sequences) * kRowsPerRead);
  const int keys = batch.window > 0 ? std::min(batch.window, batch.capacity) : batch.capacity;
  const double flops = 2 * rows * batch.num_kv_heads * keys * dims;

  const std::optional<int> given = environment::positive_integer("MLX_PAGED_PIECE_MFLOP");
  const double allowed = given ? *given * kMega : kPieceFlopsPerCore * device.cores;
  if ((!given && device.vendor != Vendor::apple) || flops * kCallsPerPiece <= allowed) {
    return {};
  }
  return {0, int(std::clamp<double>(std::ceil(flops / allowed), 1, std::max(most, 1))), true};
}

} // namespace mlx_paged::gpu
