#include "ops/storage.h"

#include <cmath>

#include "ops/operation.h"

namespace mlx_paged {
namespace {

CacheFormat check_format(
    const Call& call, const CacheArguments& caches, const char* rows_name, const mx::array& rows) {
  const std::string_view name = caches.kv_cache_dtype;
  const mx::Dtype type = caches.k_cache.dtype();
  if (name == "int4" || name == "k8v4") {
    if (!caches.pooled) {
      call.fail("kv_cache_dtype is '", name, "', which only a KVPool can store");
    }
    return name == "int4" ? kInt4 : kK8V4;
  }
  if (caches.v_cache) {
    call.expect_same_type("v_cache", *caches.v_cache, "k_cache", caches.k_cache);
  }
  if (name == "auto") {
    if (type == mx::uint8) {
      call.fail("k_cache is uint8, so kv_cache_dtype must be 'uint8' or 'fp8', but is 'auto'");
    }
    if (type == mx::int8) {
      return kInt8;
    }
    call.expect_same_type("k_cache", caches.k_cache, rows_name, rows);
    return kPlain;
  }
  if (name != "int8" && name != "uint8" && name != "fp8") {
    call.fail("kv_cache_dtype must be 'auto', 'int8', 'uint8' or 'fp8', but is '", name, "'");
  }
  const mx::Dtype stored = name == "int8" ? mx::int8 : mx::uint8;
  if (type != stored) {
    call.fail("kv_cache_dtype is '", name, "', so k_cache must be ", stored, ", but is ", type);
  }
  return name == "int8" ? kInt8 : (name == "uint8" ? kUint8 : kFp8);
}

Cache check_scale(
    const Call& call,
    const char* name,
    const Scale& scale,
    const mx::array& cache,
    CacheFormat format) {
  const bool is_given = !std::holds_alternative<std::monostate>(scale);
  if (format == kPlain && is_given) {
    call.fail(name, " is only for 8-bit caches, but k_cache is ", cache.dtype());
  }
  if (format != kPlain && !is_given) {
    call.fail("An 8-bit cache needs its scales, but ", name, " is None");
  }
  if (const float* value = std::get_if<float>(&scale)) {
    if (!std::isfinite(*value) || *value == 0) {
      call.fail(name, " must be finite and not 0, but is ", *value);
    }
    return {cache, std::nullopt, *value};
  }
  if (!is_given) {
    return {cache};
  }

  const mx::array& scales = std::get<mx::array>(scale);
  call.expect_float32(name, scales);
  check_scale_shape(call, name, scales, cache);
  return {cache, scales};
}

} // namespace

void check_scale_shape(
    const Call& call,
    const char* name,
    const std::optional<mx::array>& scales,
    const mx::array& cache) {
  if (!scales) {
    return;
  }
  const CacheShape shape = cache_shape(cache);
  const mx::Shape full = {shape.blocks, shape.heads, shape.block_size};
  bool broadcasts = scales->ndim() == 0 || scales->ndim() == 3;
  for (size_t axis = 0; broadcasts && axis < scales->ndim(); ++axis) {
    broadcasts = scales->shape()[axis] == 1 || scales->shape()[axis] == full[axis];
  }
  if (!broadcasts) {
    call.fail(
        name, " must have 0 or 3 axes and broadcast to [blocks, Hkv, block_size], ", describe(full),
        ", but has shape ", describe(scales->shape()));
  }
}

void check_latent_dims(const Call& call, const mx::array& k_cache, int dims) {
  call.expect_rank("A latent k_cache", k_cache, 4, "[blocks, Hkv, block_size, D]");
  if (dims < 8 || dims % 8 != 0 || dims > k_cache.shape(3)) {
    call.fail(
        "v_head_dim must be a multiple of 8 from 8 to the head size of k_cache, ", k_cache.shape(3),
        ", but is ", dims);
  }
}

void check_values(
    const Call& call,
    const mx::array& k_cache,
    const std::optional<mx::array>& v_cache,
    std::optional<int> v_head_dim) {
  if (v_cache && v_head_dim) {
    call.fail("v_head_dim is for a latent cache, so v_cache must be None");
  }
  if (v_cache) {
    check_value_cache(call, k_cache, *v_cache);
  } else if (v_head_dim) {
    check_latent_dims(call, k_cache, *v_head_dim);
  }
}

Storage check_storage(
    const Call& call, const CacheArguments& caches, const char* rows_name, const mx::array& rows) {
  check_key_cache(call, caches.k_cache);
  call.expect_float(rows_name, rows);
  const CacheFormat format = check_format(call, caches, rows_name, rows);
  const Cache keys = check_scale(call, "k_scale", caches.k_scale, caches.k_cache, format);
  check_values(call, caches.k_cache, caches.v_cache, caches.v_head_dim);
  if (caches.v_cache) {
    return {
        keys, check_scale(call, "v_scale", caches.v_scale, *caches.v_cache, format), format,
        caches.pooled};
  }
  if (!std::holds_alternative<std::monostate>(caches.v_scale)) {
    call.fail("The values of a latent cache have the scales of its keys, so v_scale must be None");
  }
  // A write does not need to know which dims are values.
  const int dims = caches.v_head_dim.value_or(kMaxHeadSize);
  return {keys, keys, format, caches.pooled, dims};
}

Storage check_key_storage(const Call& call, const CacheArguments& caches, const mx::array& q) {
  const CacheFormat format = check_format(call, caches, "q", q);
  const Cache keys = check_scale(call, "k_scale", caches.k_scale, caches.k_cache, format);
  return {keys, {keys.data}, format, false};
}

Arrays arrays_of(const Storage& storage) {
  const bool has_scales = storage.format != kPlain;
  if (storage.is_latent()) {
    return has_scales ? Arrays{storage.k.data, *storage.k.scales} : Arrays{storage.k.data};
  }
  Arrays arrays = {storage.k.data, storage.v.data};
  if (has_scales) {
    arrays.insert(arrays.end(), {*storage.k.scales, *storage.v.scales});
  }
  return arrays;
}

ScaleLayout scale_layout(const std::optional<mx::array>& scales, float scale) {
  if (!scales || scales->ndim() == 0) {
    return {.value = scale};
  }
  return {stride(*scales, 0), stride(*scales, 1), short_stride(*scales, 2), scale};
}

} // namespace mlx_paged
