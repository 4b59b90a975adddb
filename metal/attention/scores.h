// The attention mass of each key: the sum over a sequence's queries of exp(score - lse).

#pragma once

#include "attention/check_sequences.h"
#include "attention/held_keys.h"
#include "attention/score_rules.h"

// Adds the weights of this lane's query in `row_tile` to the sums. `lse` is in base 2.
template <bool SEES_ALL, int STEPS, typename Own>
METAL_FUNC void add_weights(
    const constant AttentionParams& params,
    thread Own& own,
    const thread typename Own::Products& products,
    int row_tile,
    const thread ScoreRules& rules,
    float lse,
    Lane lane) {
  UNROLL
  for (int step = 0; step < STEPS; ++step) {
    UNROLL
    for (int i = 0; i < kKeysPerQuad; ++i) {
      const int key = own.key(step, i, lane);
      const float score = rules.unmasked(params, own.product(products, row_tile, step, i), key);
      const float weight = precise::exp2(score - lse);
      own.sums[step][i] += SEES_ALL || rules.allows(params, key) ? weight : 0.0f;
    }
  }
}

// Along x are chunks of keys, then sequences, then KV heads. The threadgroups along y share
// the query heads of a KV head.
template <typename T, int HEAD_SIZE, int STEPS, int FORMAT, int NUM_THREADS>
[[kernel, max_total_threads_per_threadgroup(NUM_THREADS)]] void paged_attention_scores(
    const constant ScoreParams& scoring [[buffer(0)]],
    const device T* q [[buffer(1)]],
    const device uchar* k_cache [[buffer(2)]],
    const device float* lse [[buffer(3)]],
    const device Sequence* sequences [[buffer(4)]],
    const device int* block_tables [[buffer(5), function_constant(use_block_table)]],
    const device float* alibi_slopes [[buffer(6), function_constant(use_alibi)]],
    const device bool* tree_mask [[buffer(7), function_constant(use_tree_mask)]],
    const device float* k_scales [[buffer(8), function_constant(use_key_scales)]],
    const device int* cache_indirection [[buffer(9), function_constant(use_beams)]],
    device float* out [[buffer(10)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint3 grid [[threadgroups_per_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane_index [[thread_index_in_simdgroup]]) {
  constexpr int kKeys = STEPS * kKeysPerStep;
  typedef HeldKeys<T, HEAD_SIZE, STEPS, FORMAT> Own;

  const constant AttentionParams& params = scoring.attention;
  const constant BatchParams& batch = params.batch;
  const int index = scoring.first_threadgroup + int(position.x);
  const int kv_head = index % batch.num_kv_heads;
  const int s = index / batch.num_kv_heads % batch.num_sequences;
  const int chunk = index / batch.num_kv_heads / batch.num_sequences;
  const int first_key = (chunk * (NUM_THREADS / kSimdSize) + int(simdgroup)) * kKeys;
  const int first_head = kv_head * batch.group + int(position.y);
  const int end_head = (kv_head + 1) * batch.group;
  device float* masses = out + int64_t(s) * (batch.num_kv_heads * batch.group) * scoring.width;

  const Sequence sequence = sequences[s];
  const bool causal = batch.causal != 0;
  const Range seen = visible_keys(sequence, Range{0, sequence.num_queries}, causal, batch.window);
  const Range all = Range{first_key, first_key + kKeys};
  const Range keys = overlap(seen, all);
  if (keys.begin >= keys.end) {
    const int end = min(all.end, scoring.width);
    for (int head = first_head; head < end_head; head += int(grid.y)) {
      for (int key = first_key + int(lane_index); key < end; key += kSimdSize) {
        masses[int64_t(head) * scoring.width + key] =
            sequence.length == kPoisonedLength ? NAN : 0.0f;
      }
    }
    return;
  }

  const Lane lane = lane_at(int(lane_index));
  Addressing<0> addressing = {
      use_block_table ? block_tables : nullptr, use_beams ? cache_indirection : nullptr, s,
      sequence.length, keys};
  Own own;
  own.first_key = first_key;
  own.load_keys(
      params, Caches{k_cache, nullptr, use_key_scales ? k_scales : nullptr, nullptr}, addressing,
      kv_head, lane);

  const Range queries = queries_that_see(sequence, keys, causal, batch.window);
  for (int head = first_head; head < end_head; head += int(grid.y)) {
    const device T* rows = q + sequence.first_query * params.q.token + head * params.q.head;
    const device float* sums = lse + sequence.first_query * scoring.per_row_token_stride +
                               head * scoring.per_row_head_stride;
    typename Own::Queries next =
        Own::load_queries(params, rows, params.q.token, queries.begin, queries.end, lane);
    own.clear();
    for (int first = queries.begin; first < queries.end; first += kQueriesPerStep) {
      ScoreRules rules[2];
      float row_lse[2];
      UNROLL
      for (int t = 0; t < 2; ++t) {
        const int row = first + t * kTileSize + lane.row;
        const int query = min(row, queries.end - 1);
        row_lse[t] = sums[query * scoring.per_row_token_stride];
        rules[t] = score_rules(
            params, sequence, query, head,
            RuleArrays{
                use_alibi ? alibi_slopes : nullptr, use_tree_mask ? tree_mask : nullptr, nullptr});
        rules[t].keys.end = row == query ? rules[t].keys.end : 0;
      }
      const typename Own::Products products = own.multiply(next);
      // Asked for now, so that they arrive during the exponentials.
      next = Own::load_queries(
          params, rows, params.q.token, first + kQueriesPerStep, queries.end, lane);

      if (simd_any(!rules[0].sees_all(all) || !rules[1].sees_all(all))) {
        add_weights<false, STEPS>(params, own, products, 0, rules[0], row_lse[0] * M_LOG2E_F, lane);
        add_weights<false, STEPS>(params, own, products, 1, rules[1], row_lse[1] * M_LOG2E_F, lane);
      } else {
        add_weights<true, STEPS>(params, own, products, 0, rules[0], row_lse[0] * M_LOG2E_F, lane);
        add_weights<true, STEPS>(params, own, products, 1, rules[1], row_lse[1] * M_LOG2E_F, lane);
      }
    }
    own.store(masses + int64_t(head) * scoring.width, scoring.width, scoring.width, lane);
  }
}
