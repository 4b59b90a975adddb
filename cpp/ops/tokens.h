// The primitives that move tokens to and from caches. Their callers have checked the arguments.

#pragma once

#include "cpu/kernels.h"
#include "gpu/operations.h"
#include "ops/storage.h"

namespace mlx_paged {

struct TokenSettings {
  CacheFormat format = kPlain;
  float k_scale = 1;
  float v_scale = 1;
  bool is_step = false;
  bool finds_scales = false;
  Rotation key_rotation = kNoRotation; // of q and k
  Rotation value_rotation = kNoRotation;
  bool unrotates = false; // as in TokenParams
  int cyclic_window = 0;
  RopeParams rope = {};
};

// `places` has an entry for each token.
void check_rows(
    const Call& call,
    const char* name,
    const mx::array& rows,
    const char* cache_name,
    const mx::array& cache,
    const char* places_name,
    const mx::array& places);

void check_found_scales(
    const Call& call, const char* name, const mx::array& scales, const mx::array& cache);

void check_replayed_tokens(
    const Call& call, const gpu::TokenArrays& in, const TokenSettings& settings);

TokenParams token_params(const gpu::TokenArrays& in, const TokenSettings& settings);

cpu::TokenArrays cpu_pointers(const gpu::TokenArrays& in, const std::optional<mx::array>& q_out);

TokenSettings settings_for(const Storage& storage);

// For attention's output over values that have this rotation. It is passed as q.
inline TokenSettings settings_to_undo(Rotation rotation) {
  return {.key_rotation = rotation, .unrotates = true};
}

// Stores in place, by slot mapping, those of k and v that are present. Returns q as attention must
// take it, then the caches, then the scales if it finds them: each only if present.
std::vector<mx::array> store_tokens(
    const gpu::TokenArrays& arrays, const TokenSettings& settings, mx::Stream stream);

// If `out` is an attention's output that still waits for its signed rotation to be undone, this is
// the rotated one. A kernel that reads it next can then undo that on the way, and rounds once less.
std::optional<mx::array> before_unrotation(const mx::array& out);

// Returns k, then v unless the cache is latent, then aliases of a pool's arrays.
std::vector<mx::array> gather_tokens(
    const Storage& storage, const mx::array& slots, mx::Dtype type, mx::Stream stream);

} // namespace mlx_paged
