#pragma once

#include "ops/attention.h"

namespace mlx_paged {

struct RopeOptions {
  int dims = 0;
  double base = 10000;
  bool traditional = false;
  double scale = 1;
  std::optional<mx::array> freqs;
};

// Rotates, stores and attends. Returns out, then the caches, then a pool's scales. With
// `has_token_axis`, q, k, v and out are `[S, heads, 1, D]`, as models have them.
//
// With `write_lens`, those say where the new tokens go, and attention sees only a part of each
// sequence. The results then begin with out `[S, H, D]` and lse, ready to be merged.
std::vector<mx::array> decode_step(
    const Call& call,
    Attention& attention,
    const mx::array& k,
    const std::optional<mx::array>& v,
    const RopeOptions& rope,
    bool has_token_axis,
    const std::optional<mx::array>& write_lens);

} // namespace mlx_paged
