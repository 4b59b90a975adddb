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

// The first piece of a call that multiplies `dims` numbers for each query head and key, and that
// cannot be cut into more than `most` pieces.
Piece first_piece(
    Launcher& launcher, mx::Stream stream, const BatchParams& batch, int dims, int most);

} // namespace mlx_paged::gpu
