// The attention options that are arrays. It knows nothing of MLX, so both back ends can take it.

#pragma once

#include <cstdint>

namespace mlx_paged {

// `Array<T>` holds one, or nothing: it is an optional mx.array, or for the CPU kernels a pointer.
template <template <typename> class Array>
struct ArrayOptionsOf {
  Array<float> alibi_slopes;
  Array<float> sinks;
  Array<bool> tree_mask;
  Array<int32_t> cache_indirection;
  Array<void> mask; // of MaskParams::type
  Array<int32_t> key_indices;
};

// Calls `visit` for each option, with its Python name and its member in each of `options`.
void for_each_array_option(auto visit, auto&... options) {
  visit("alibi_slopes", options.alibi_slopes...);
  visit("sinks", options.sinks...);
  visit("tree_mask", options.tree_mask...);
  visit("cache_indirection", options.cache_indirection...);
  visit("mask", options.mask...);
  visit("key_indices", options.key_indices...);
}

} // namespace mlx_paged
