// Every kernel, for the instruction set whose source includes this.

#pragma once

#include "cpu/simd/attention.h"
#include "cpu/simd/index_scores.h"
#include "cpu/simd/int8_cache.h"
#include "cpu/simd/masses.h"
#include "cpu/simd/merge.h"
#include "cpu/simd/tokens.h"

namespace mlx_paged::cpu::ISA {

constexpr Isa kKernels{kName,        attend,       sum_masses,    score_index,
                       merge_states, store_tokens, gather_tokens, write_int8_cache};

} // namespace mlx_paged::cpu::ISA
