#include "ops/checks.h"

#include <limits>

#include "gpu/operations.h"
#include "mlx/ops.h"

namespace mlx_paged {

std::string describe(const mx::Shape& shape) {
  std::string text = "(";
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    text += (axis > 0 ? ", " : "") + std::to_string(shape[axis]);
  }
  return text + (shape.size() == 1 ? ",)" : ")");
}

void Call::expect_rank(
    const char* name, const mx::array& array, size_t rank, const char* axes) const {
  if (array.ndim() != rank) {
    fail(name, " must have shape ", axes, ", but has shape ", describe(array.shape()));
  }
}

void Call::expect_float(const char* name, const mx::array& array) const {
  const mx::Dtype type = array.dtype();
  if (type != mx::float32 && type != mx::float16 && type != mx::bfloat16) {
    fail(name, " must be float32, float16 or bfloat16, but is ", type);
  }
}

void Call::expect_float32(const char* name, const mx::array& array) const {
  if (array.dtype() != mx::float32) {
    fail(name, " must be float32, but is ", array.dtype());
  }
}

void Call::expect_same_type(
    const char* name,
    const mx::array& array,
    const char* other_name,
    const mx::array& other) const {
  if (array.dtype() != other.dtype()) {
    fail(
        name, " must have the type of ", other_name, ", ", other.dtype(), ", but is ",
        array.dtype());
  }
}

void Call::expect_agreement(
    bool agree,
    const char* what,
    const char* name,
    const mx::array& array,
    const char* other_name,
    const mx::array& other) const {
  if (!agree) {
    fail(
        name, " and ", other_name, " must have the same ", what, ", but ", name, " has shape ",
        describe(array.shape()), " and ", other_name, " has shape ", describe(other.shape()));
  }
}

void Call::expect_at_least(const char* name, int64_t value, int64_t least) const {
  if (value < least) {
    fail(name, " must be at least ", least, ", but is ", value);
  }
}

mx::array Call::indices(
    const char* name, const mx::array& array, size_t rank, const char* axes) const {
  const mx::Dtype type = array.dtype();
  if (type != mx::int32 && !mx::issubdtype(type, mx::integer)) {
    fail(name, " must have an integer type, but is ", type);
  }
  expect_rank(name, array, rank, axes);
  // Asking marks a finished array as available, and the CUDA launcher passes only such by value.
  array.is_available();
  if (type == mx::int32) {
    return array;
  }
  mx::array fitting = array;
  if (type == mx::int64 || type == mx::uint64 || type == mx::uint32) {
    fitting = mx::minimum(fitting, mx::array(std::numeric_limits<int32_t>::max(), type), stream_);
  }
  if (type == mx::int64) {
    fitting = mx::maximum(fitting, mx::array(-1, type), stream_);
  }
  return mx::astype(fitting, mx::int32, stream_);
}

CacheShape cache_shape(const mx::array& cache) {
  if (cache.ndim() == 5) {
    return {cache.shape(0), cache.shape(1), cache.shape(3), cache.shape(2) * cache.shape(4)};
  }
  const int dims_per_item = cache.dtype() == gpu::kInt4Words ? gpu::kDimsPerInt4Word : 1;
  return {cache.shape(0), cache.shape(1), cache.shape(2), cache.shape(3) * dims_per_item};
}

CacheShape check_key_cache(const Call& call, const mx::array& k_cache) {
  if (k_cache.ndim() != 5) {
    call.expect_rank(
        "k_cache", k_cache, 4, "[blocks, Hkv, block_size, D] or [blocks, Hkv, D/x, block_size, x]");
  }
  const CacheShape shape = cache_shape(k_cache);
  if (shape.heads == 0) {
    call.fail("k_cache must have at least one head, but has shape ", describe(k_cache.shape()));
  }
  if (int64_t(shape.blocks) * shape.block_size >= std::numeric_limits<int32_t>::max()) {
    call.fail(
        "k_cache must have fewer than 2^31 - 1 slots, but has shape ", describe(k_cache.shape()));
  }
  return shape;
}

CacheShape check_value_cache(const Call& call, const mx::array& k_cache, const mx::array& v_cache) {
  call.expect_rank("v_cache", v_cache, 4, "[blocks, Hkv, block_size, Dv]");
  const CacheShape k = cache_shape(k_cache);
  const CacheShape v = cache_shape(v_cache);
  call.expect_agreement(
      v.blocks == k.blocks, "number of blocks", "v_cache", v_cache, "k_cache", k_cache);
  call.expect_agreement(
      v.heads == k.heads, "number of heads", "v_cache", v_cache, "k_cache", k_cache);
  call.expect_agreement(
      v.block_size == k.block_size, "block size", "v_cache", v_cache, "k_cache", k_cache);
  return v;
}

} // namespace mlx_paged
