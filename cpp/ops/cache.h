// Operations on a cache's contents.
//
// Every writing primitive changes its cache's buffer in place. Unless the cache is a pool's, it
// first goes through donate_or_copy, so that no other array sees the change.

#pragma once

#include "ops/storage.h"

namespace mlx_paged {

// An array with the contents of `cache`, whose buffer nothing else can read.
mx::array donate_or_copy(const mx::array& cache, mx::Stream stream);

// `places` has an entry for each token. A latent cache takes no `v`.
void check_new_tokens(
    const Call& call,
    const mx::array& k,
    const std::optional<mx::array>& v,
    const Storage& storage,
    const char* places_name,
    const mx::array& places);

// Returns the caches, then their scales if it finds them, as it always does for a quantised pool.
std::vector<mx::array> write_tokens(
    const Call& call,
    const mx::array& k,
    const std::optional<mx::array>& v,
    const CacheArguments& caches,
    const mx::array& slot_mapping,
    bool finds_scales);

// Returns k, then v unless the cache is latent, then aliases of the pool's arrays.
std::vector<mx::array> gather(
    const Call& call, const CacheArguments& caches, const mx::array& slot_mapping, mx::Dtype type);

std::vector<mx::array> copy_blocks(
    const Call& call,
    const std::vector<mx::array>& caches,
    const mx::array& src,
    const mx::array& dst,
    bool pooled);

// Returns the cache, the quant scales of k and v, and their dequant scales.
std::vector<mx::array> write_int8_cache_kv(
    const Call& call, const mx::array& k, const mx::array& v, const mx::array& cache_kv);

} // namespace mlx_paged
