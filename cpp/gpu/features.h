// The function constants that follow from a call's options and strides.

#pragma once

#include "gpu/operations.h"

namespace mlx_paged::gpu {

// The widest load of neighbouring dims that is aligned everywhere in the array.
int load_bytes(const mx::array& cache, const CacheLayout& at);
int load_bytes(const mx::array& q, const RowStrides& at);

bool has_value_quads(const AttentionArrays& arrays, const AttentionParams& params);

// Those of addressing, score rules, queries and keys.
FunctionConstants attention_features(const AttentionParams& params, const AttentionArrays& arrays);

} // namespace mlx_paged::gpu
