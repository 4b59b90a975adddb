#pragma once

#include "ops/attention.h"

namespace mlx_paged {

// Returns the masses, then aliases of a pool's arrays. Only a pool's `caches` need have values.
std::vector<mx::array> paged_attention_scores(
    const Call& call, Attention& attention, const mx::array& lse);

// Returns the scores, then aliases of a pool's arrays.
std::vector<mx::array> paged_index_scores(
    const Call& call, Attention& attention, const mx::array& weights);

mx::array calc_reduced_attn_scores(
    const Call& call,
    const mx::array& q,
    const mx::array& k,
    const mx::array& softmax_lse,
    AttentionOptions options);

} // namespace mlx_paged
