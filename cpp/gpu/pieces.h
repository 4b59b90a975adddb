// Cuts long calls into pieces, each of which is a primitive of its own.
//
// macOS kills a command buffer that runs for about five seconds, and MLX commits one only between
// primitives. The host cannot see the lengths, so it goes by the most work that the shapes allow.

#pragma once

#include "gpu/queue.h"

namespace mlx_paged::gpu {

struct Piece {
  int index = 0;
  int count = 1;
  bool asks_for_commit = false;

  // Where the piece begins and ends among `size` things.
  int64_t begin(int64_t size) const { return size * index / count; }
  int64_t end(int64_t size) const { return size * (index + 1) / count; }
};

struct CallSize {
  BatchParams batch;
  int dims; // that are multiplied for each query head and key
  int most_pieces;
};

Piece first_piece(DeviceInfo device, const CallSize& size);

} // namespace mlx_paged::gpu
