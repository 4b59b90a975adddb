#include "gpu/features.h"

#include <cstring>

namespace mlx_paged::gpu {
namespace {

// A cap this high counts as none, since dividing by it could underflow. It would change only scores
// so large that neighbouring floats lie more than 1 apart.
constexpr float kIdleSoftcap = 0x1p64f;
// A GPU may take a subnormal scale for 0, and 0 times a masked product is NaN.
constexpr float kLeastLinearScale = 0x1p-126f;

// The most bytes, up to a load's, of which the array's offset and all of `strides` are multiples.
int alignment(const mx::array& array, std::initializer_list<int64_t> strides) {
  // The strides of four-bit codes count bytes, and those of all else whole items.
  const int64_t unit = array.dtype() == kInt4Words ? 1 : array.itemsize();
  int64_t bits = kWidestAccess | array.offset();
  for (const int64_t stride : strides) {
    bits |= stride * unit;
  }
  return int(bits & -bits);
}

} // namespace

int load_bytes(const mx::array& q, const RowStrides& at) {
  return at.dim == 1 ? alignment(q, {at.token, at.head}) : int(q.itemsize());
}

int load_bytes(const mx::array& cache, const CacheLayout& at) {
  return at.dim_stride == 1 ? alignment(
                                  cache, {at.block_stride, at.head_stride, at.slot_stride,
                                          at.pack_stride, at.pack})
                            : int(cache.itemsize());
}

bool has_value_quads(const AttentionArrays& arrays, const AttentionParams& params) {
  const CacheLayout& at = params.v;
  const int bytes = alignment(
      arrays.v_cache, {at.block_stride, at.head_stride, at.dim_stride, params.block_size});
  return at.slot_stride == 1 && bytes >= kKeysPerQuad * int(arrays.v_cache.itemsize()) &&
         params.cyclic_window == 0 && !arrays.options.cache_indirection &&
         !arrays.options.key_indices;
}

FunctionConstants attention_features(const AttentionParams& params, const AttentionArrays& arrays) {
  const bool has_softcap = params.score.softcap != 0 && params.score.softcap < kIdleSoftcap;
  // Linear scores skip the rules. Comparing the whole struct keeps a new option from being skipped.
  const ScoreOptions only_scaled{.scale = params.score.scale};
  const bool has_bias = arrays.options.alibi_slopes ||
                        (arrays.options.mask && arrays.options.mask->dtype() != mx::bool_);
  const bool is_linear = std::memcmp(&params.score, &only_scaled, sizeof(only_scaled)) == 0 &&
                         !has_bias && params.score.scale >= kLeastLinearScale;
  return {
      {constant::use_linear_scores, is_linear},
      {constant::use_cu_seqlens, arrays.cu_seqlens_q.has_value()},
      {constant::use_alibi, arrays.options.alibi_slopes.has_value()},
      {constant::use_softcap, has_softcap},
      {constant::use_tree_mask, arrays.options.tree_mask.has_value()},
      {constant::mask_type, params.mask.type},
      {constant::key_span, params.selection.span},
      {constant::use_mask, arrays.options.mask.has_value()},
      {constant::use_key_indices, arrays.options.key_indices.has_value()},
      {constant::use_block_table, arrays.block_tables.has_value()},
      {constant::use_cyclic_window, params.cyclic_window > 0},
      {constant::use_beams, arrays.options.cache_indirection.has_value()},
      {constant::query_load_bytes, load_bytes(arrays.q, params.q)},
      {constant::key_pack, params.k.pack},
      {constant::key_load_bytes, load_bytes(arrays.k_cache, params.k)},
      {constant::use_key_scales, arrays.k_scales.has_value()}};
}

} // namespace mlx_paged::gpu
