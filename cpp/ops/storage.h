// How a pair of caches stores its numbers.

#pragma once

#include <optional>
#include <string_view>
#include <variant>

#include "metal/shared/params.h"
#include "ops/checks.h"

namespace mlx_paged {

using Scale = std::variant<std::monostate, float, mx::array>;

// The caches and their options, as the caller gave them.
struct CacheArguments {
  mx::array k_cache;
  std::optional<mx::array> v_cache; // a latent cache has none
  std::optional<int> v_head_dim;    // of a latent cache
  std::string_view kv_cache_dtype = "auto";
  Scale k_scale;
  Scale v_scale;
  // They are a KVPool's. It has the only handles, so writes need no copy, and every read must
  // return aliases of them: a later write then depends on the read. Its quantised caches have a
  // scale per token and head, and it alone can have four bits.
  bool pooled = false;
};

struct Cache {
  mx::array data;
  std::optional<mx::array> scales;
  float scale = 1; // without an array of them
};

struct Storage {
  Cache k;
  Cache v; // of a latent cache, the same as k
  CacheFormat format;
  bool pooled;
  int latent_dims = 0; // how many of a key's dims are its value; 0 where values have a cache

  bool is_latent() const { return latent_dims > 0; }

  // Queries get it too. A latent cache's keys get none, since they are its values as well.
  Rotation key_rotation() const {
    const bool is_rotated_int8 = pooled && key_format(format) == kInt8 && !is_latent();
    return format == kInt4 ? kSignedHadamard : (is_rotated_int8 ? kHadamard : kNoRotation);
  }

  // Attention's output has it too, until it is undone.
  Rotation value_rotation() const {
    return value_format(format) == kInt4 ? kSignedHadamard : kNoRotation;
  }
};

void check_scale_shape(
    const Call& call,
    const char* name,
    const std::optional<mx::array>& scales,
    const mx::array& cache);

void check_latent_dims(const Call& call, const mx::array& k_cache, int dims);

// Checks the cache of the values, or else how many dims of a latent key they are.
void check_values(
    const Call& call,
    const mx::array& k_cache,
    const std::optional<mx::array>& v_cache,
    std::optional<int> v_head_dim);

// `rows` are the queries or keys whose type a float cache must have.
Storage check_storage(
    const Call& call, const CacheArguments& caches, const char* rows_name, const mx::array& rows);

// For a call that reads no values. The keys stand in for them.
Storage check_key_storage(const Call& call, const CacheArguments& caches, const mx::array& q);

// The caches, then a pool's scales. A latent cache has one of each.
std::vector<mx::array> arrays_of(const Storage& storage);

ScaleLayout scale_layout(const std::optional<mx::array>& scales, float scale);

} // namespace mlx_paged
