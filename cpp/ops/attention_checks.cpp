#include <algorithm>

#include "mlx/ops.h"
#include "ops/attention.h"

namespace mlx_paged {
namespace {

void check_per_head(
    const Call& call, const char* name, std::optional<mx::array>& values, const mx::array& q) {
  if (values) {
    call.expect_rank(name, *values, 1, "[H]");
    call.expect_float(name, *values);
    call.expect_agreement(values->shape(0) == q.shape(1), "number of heads", name, *values, "q", q);
    values = mx::astype(*values, mx::float32, call.stream());
  }
}

void check_windows(const Call& call, ScalarOptions& options) {
  if (options.window && !options.causal) {
    call.fail("window needs causal=True, but window is ", *options.window, " and causal is False");
  }
  if (options.cyclic_window) {
    call.expect_at_least("cyclic_window", *options.cyclic_window, 1);
    options.window =
        std::min(options.window.value_or(*options.cyclic_window), *options.cyclic_window);
  }
}

void check_tree_mask(const Call& call, const std::optional<mx::array>& mask, const mx::array& q) {
  if (mask) {
    call.expect_rank("tree_mask", *mask, 2, "[T, >= longest query]");
    if (mask->dtype() != mx::bool_) {
      call.fail("tree_mask must be bool, but is ", mask->dtype());
    }
    call.expect_agreement(
        mask->shape(0) == q.shape(0), "number of queries", "tree_mask", *mask, "q", q);
    if (mask->shape(0) > 0 && mask->shape(1) == 0) {
      call.fail(
          "tree_mask must have a column for each query of a sequence, but has shape ",
          describe(mask->shape()));
    }
  }
}

void check_mask(const Call& call, const std::optional<mx::array>& mask, const mx::array& q) {
  if (!mask) {
    return;
  }
  if (mask_type(mask->dtype()) == kNoMask) {
    call.fail("mask must be bool, float32, float16 or bfloat16, but is ", mask->dtype());
  }
  const int rank = int(mask->ndim());
  const auto fits = [&](int axis, int size) {
    return rank < -axis || mask->shape(axis) == 1 || mask->shape(axis) == size;
  };
  if (rank > 3 || !fits(-3, q.shape(0)) || !fits(-2, q.shape(1))) {
    call.fail(
        "mask must broadcast to [T, H, N], here (", q.shape(0), ", ", q.shape(1),
        ", N), but has shape ", describe(mask->shape()),
        rank == 2 ? ". One that the heads share has shape [T, 1, N]" : "");
  }
}

void check_selection(const Call& call, AttentionOptions& options, const Batch& batch) {
  const int span = options.scalars.key_span;
  call.expect_at_least("key_span", span, 1);
  std::optional<mx::array>& indices = options.arrays.key_indices;
  if (!indices) {
    if (span != 1) {
      call.fail("key_span is ", span, ", but there are no key_indices for it to apply to");
    }
    return;
  }
  indices = call.indices("key_indices", *indices, 3, "[T, 1 or Hkv, K]");
  call.expect_agreement(
      indices->shape(0) == batch.q.shape(0), "number of queries", "key_indices", *indices, "q",
      batch.q);
  const int kv_heads = batch.k_cache.shape(1);
  if (indices->shape(1) != 1 && indices->shape(1) != kv_heads) {
    call.fail(
        "key_indices must have one row for each of the ", kv_heads,
        " heads of k_cache, or one for all, but has shape ", describe(indices->shape()));
  }
  if (int64_t(indices->shape(2)) * span > kLongestContext) {
    call.fail(
        "A query must select at most ", kLongestContext, " keys, but key_indices has shape ",
        describe(indices->shape()), " and key_span is ", span);
  }
}

void check_beams(
    const Call& call, std::optional<mx::array>& indirection, const mx::array& context_lens) {
  if (indirection) {
    indirection = call.indices(
        "cache_indirection", *indirection, 3, "[S / beams, beams, >= longest context]");
    const int64_t sequences = int64_t(indirection->shape(0)) * indirection->shape(1);
    call.expect_agreement(
        sequences == context_lens.shape(0), "number of sequences, groups times beams",
        "cache_indirection", *indirection, "context_lens", context_lens);
  }
}

void check_splitting(const Call& call, AttentionOptions& options, const Batch& batch) {
  if (const int* count = std::get_if<int>(&options.num_splits)) {
    call.expect_at_least("num_splits", *count, 1);
  } else if (mx::array* counts = std::get_if<mx::array>(&options.num_splits)) {
    *counts = call.indices("num_splits", *counts, 1, "[S]");
    call.expect_agreement(
        counts->shape() == batch.context_lens.shape(), "number of sequences", "num_splits", *counts,
        "context_lens", batch.context_lens);
  }
  if (options.plan) {
    if (!std::holds_alternative<std::monostate>(options.num_splits)) {
      call.fail("plan fixes the splits, so num_splits must be None");
    }
    check_plan(
        call, *options.plan, batch_params(batch, options.scalars.causal, options.scalars.window),
        batch.cu_seqlens_q.has_value());
  }
}

} // namespace

MaskType mask_type(mx::Dtype type) {
  switch (type) {
    case mx::bool_:
      return kBoolMask;
    case mx::float32:
      return kFloatMask;
    case mx::float16:
      return kHalfMask;
    case mx::bfloat16:
      return kBfloatMask;
    default:
      return kNoMask;
  }
}

void check_attention_shapes(
    const Call& call, Batch& batch, const mx::array* v_cache, AttentionOptions& options) {
  check_batch(call, batch, options.scalars.window);
  if (v_cache) {
    check_head_size(
        call, "v_cache", *v_cache, check_value_cache(call, batch.k_cache, *v_cache).head_dim);
  }
  check_windows(call, options.scalars);
  check_per_head(call, "alibi_slopes", options.arrays.alibi_slopes, batch.q);
  check_per_head(call, "sinks", options.arrays.sinks, batch.q);
  check_tree_mask(call, options.arrays.tree_mask, batch.q);
  check_mask(call, options.arrays.mask, batch.q);
  check_selection(call, options, batch);
  check_beams(call, options.arrays.cache_indirection, batch.context_lens);
  check_splitting(call, options, batch);
}

Storage check_attention(const Call& call, Attention& attention) {
  auto& [caches, batch, options] = attention;
  check_attention_shapes(call, batch, caches.v_cache ? &*caches.v_cache : nullptr, options);
  return check_storage(call, caches, "q", batch.q);
}

} // namespace mlx_paged
