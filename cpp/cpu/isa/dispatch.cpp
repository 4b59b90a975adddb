#include "cpu/isa/isa.h"

namespace mlx_paged::cpu {

void attend(FloatType type, const AttentionParams& params, const AttentionArrays& arrays) {
  active_isa().attend(type, params, arrays);
}

void score_index(FloatType type, const ScoreParams& params, const IndexArrays& arrays) {
  active_isa().score_index(type, params, arrays);
}

void sum_masses(FloatType type, const ScoreParams& params, const ScoreArrays& arrays) {
  active_isa().sum_masses(type, params, arrays);
}

void merge_states(
    FloatType type,
    const MergeParams& params,
    const void* outs,
    const float* lses,
    void* out,
    float* lse) {
  active_isa().merge_states(type, params, outs, lses, out, lse);
}

void store_tokens(FloatType type, const TokenParams& params, const TokenArrays& arrays) {
  active_isa().store_tokens(type, params, arrays);
}

void gather_tokens(FloatType type, const TokenParams& params, const TokenArrays& arrays) {
  active_isa().gather_tokens(type, params, arrays);
}

void write_int8_cache(
    FloatType type,
    const Int8CacheParams& params,
    const void* k,
    const void* v,
    uint8_t* cache,
    std::array<float*, 4> scales) {
  active_isa().write_int8_cache(type, params, k, v, cache, scales);
}

} // namespace mlx_paged::cpu
