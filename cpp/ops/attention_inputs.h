// A checked attention call as a primitive's inputs, and from those to the kernels' arguments.

#pragma once

#include "gpu/operations.h"
#include "ops/attention.h"
#include "ops/operation.h"

namespace mlx_paged {

using gpu::AttentionArrays;

// Holds nothing that depends on a shape, so that a shapeless compile can reuse it. A plan is used
// only where it still fits.
struct AttentionSettings {
  OptionalInputs present; // they follow q, the caches and context_lens
  ScalarOptions options;
  CacheFormat format;
  float k_scale;
  float v_scale;
  int latent_dims; // as in Storage. The keys and their scales then stand in for the values too
  bool returns_caches;
  gpu::Splitting splitting;
  std::optional<gpu::PlanLayout> plan;
  gpu::Piece piece;

  AttentionArrays unpack(const Arrays& inputs) const;

  int value_dim(const mx::array& v_cache) const {
    return latent_dims > 0 ? latent_dims : cache_shape(v_cache).head_dim;
  }

  // Each piece but the first fills in the results of the one before, which are its last inputs.
  void continue_results(const Arrays& inputs, Outputs& outputs) const;

  // Appends aliases of a pool's arrays. The pool keeps those, so that its next write waits for this
  // read.
  void return_caches(const Arrays& inputs, Outputs& outputs) const;

  gpu::Access cache_access() const {
    return returns_caches ? gpu::Access::ordered_read : gpu::Access::read;
  }
};

// Fills the empty `inputs`. A primitive may append its own.
AttentionSettings pack_attention(
    const Attention& attention, const Storage& storage, Arrays& inputs);

using MakePiece = std::function<std::shared_ptr<Operation>(const AttentionSettings&)>;

// Adds a primitive for each piece of the call to the graph, and returns the last one's outputs.
Arrays apply_in_pieces(
    AttentionSettings settings, Arrays inputs, const gpu::CallSize& size, const MakePiece& make);

void check_replayed_attention(
    const Call& call,
    const AttentionArrays& in,
    const AttentionSettings& settings,
    bool has_values);

AttentionParams attention_params(const AttentionArrays& in, const AttentionSettings& settings);

// Without the results.
cpu::AttentionArrays cpu_pointers(const AttentionArrays& in);

inline mx::Shape lse_shape(const mx::array& q) {
  return {q.shape(0), q.shape(1)};
}

void attend_on_gpu(
    gpu::Queue& queue,
    const AttentionArrays& in,
    const AttentionSettings& settings,
    const mx::array& out,
    const std::optional<mx::array>& lse);

// The CPU kernels always write lse. Without an array for it, this gives them scratch.
std::function<void()> attention_task(
    const AttentionArrays& in,
    const AttentionSettings& settings,
    mx::array& out,
    const std::optional<mx::array>& lse);

} // namespace mlx_paged
